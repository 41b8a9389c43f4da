"""The sets in which parameters and values lie."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tractax.expfam.numerics import matrices
from tractax.expfam.numerics.basics import Floats, safe_log
from tractax.expfam.numerics.vectors import everywhere, total

_TOLERANCE = 1.001e-3
"""How far from one a sum or a norm may be: enough for thirds written with three digits."""


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A set of scalars, vectors or matrices.

    Attributes:
        description: Completes "it must be ...".
        test: Which entries, or which whole items, are in the set. It takes NumPy arrays too.
        constrain: A smooth map onto the set, from any array of the same shape.
        unconstrain: Its inverse, or `None` for a discrete set.
        axes: A name for each axis of an item. Within a family, axes of one name have one size.
    """

    description: str
    test: Callable[[Any], Any]
    constrain: Callable[[Floats], Floats]
    unconstrain: Callable[[Floats], Floats] | None
    axes: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.axes)

    def over(self, *axes: str) -> Constraint:
        """This set with other names for its axes or, if it has none, for each entry of an array."""
        return dataclasses.replace(self, axes=axes)

    def holds(self, x: Floats) -> Bool[Array, "*batch"]:
        flags = self.test(x)
        return everywhere(flags, flags.ndim - (x.ndim - self.rank))

    def example(self, like: Floats) -> Floats:
        """An item of the set, in the shape of one of these."""
        return self.constrain(jnp.zeros(like.shape[like.ndim - self.rank :], like.dtype))


def _same(x: Floats) -> Floats:
    return x


def greater_than(bound: float) -> Constraint:
    return Constraint(
        f"finite and greater than {bound:g}" if bound else "positive and finite",
        lambda x: (x > bound) & (x < np.inf),
        lambda y: bound + jnp.exp(y),
        lambda x: jnp.log(x - bound),
    )


def _is_count(x: Floats) -> Array:
    return (x >= 0) & (x < np.inf) & (x == x.round())


def _is_on_simplex(x: Floats) -> Array:
    return everywhere(x >= 0) & (abs(total(x) - 1) <= _TOLERANCE)


def _direction(y: Floats) -> Floats:
    y = jnp.where((y == 0).all(axis=-1, keepdims=True), matrices.identity(y)[0], y)
    return y / jnp.linalg.norm(y, axis=-1, keepdims=True)


def _from_factor(y: Floats) -> Floats:
    """Each row has a log scale on the diagonal, so the other entries have no units."""
    factor = jnp.exp(matrices.diagonal(y))[..., None] * (matrices.identity(y) + jnp.tril(y, -1))
    return matrices.product(factor, factor.mT)


def _to_factor(x: Floats) -> Floats:
    factor = matrices.cholesky(x)
    scales = matrices.diagonal(factor)[..., None]
    return jnp.tril(factor / scales, -1) + matrices.identity(x) * jnp.log(scales)


real = Constraint("finite", lambda x: abs(x) < np.inf, _same, _same)
positive = greater_than(0)
nonnegative = Constraint(
    "finite and not negative", lambda x: (x >= 0) & (x < np.inf), jnp.exp, safe_log
)
unit_interval = Constraint(
    "between 0 and 1", lambda x: (x >= 0) & (x <= 1), jax.nn.sigmoid, jax.scipy.special.logit
)
count = Constraint("a whole number that is not negative", _is_count, _same, None)
simplex = Constraint(
    "probabilities that sum to one", _is_on_simplex, jax.nn.softmax, safe_log, axes=("D",)
)
sphere = Constraint(
    "a unit vector",
    lambda x: abs(total(x**2) - 1) <= 2 * _TOLERANCE,
    _direction,
    _same,
    axes=("D",),
)
positive_definite = Constraint(
    "symmetric and positive definite",
    jax.jit(matrices.is_positive_definite),
    _from_factor,
    _to_factor,
    axes=("D", "D"),
)
