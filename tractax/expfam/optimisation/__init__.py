"""Training families with Optax: by natural gradients, or in unconstrained coordinates."""
