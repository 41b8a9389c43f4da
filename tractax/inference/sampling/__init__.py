"""Monte Carlo: chains, and weighted draws."""
