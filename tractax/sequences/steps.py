"""Arrays that hold a value for each step, or one for all."""

from typing import Any

import jax
from jaxtyping import Array

from tractax.core.arrays import entry


def at_step(tree: Any, step: Array | int) -> Any:
    """A step that is out of range gets the nearest, which the recursions then never use."""
    return jax.tree.map(lambda x: x[0] if len(x) == 1 else entry(x, step, 0), tree)


def is_accelerator() -> bool:
    """Where a step of a loop costs microseconds, however little it does."""
    return jax.default_backend() != "cpu"
