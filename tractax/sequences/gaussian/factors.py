"""Square roots of covariances. They may be singular."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tractax.core.arrays import entry

_UNROLLED, _SMALL = 12, 2048


def dot(left: Array, right: Array, *more: Array) -> Array:
    """`left @ right @ ...` for one step. A CPU compiles a loop whole only if it has no product."""
    if left.size * (right.size // len(right)) > _SMALL:
        found = left @ right
    elif right.ndim == 1:
        found = (left * right.reshape((1,) * (left.ndim - 1) + (-1,))).sum(axis=-1)
    else:
        found = (left[..., None] * right.reshape((1,) * (left.ndim - 1) + right.shape)).sum(axis=-2)
    return dot(found, *more) if more else found


def _by_pivots(step: Callable, start: Array, count: int) -> tuple[Array, Array]:
    rest, columns = lax.scan(step, start, jnp.arange(count), unroll=count <= _UNROLLED)
    return columns.T, rest


def _root_and_inverse(square: Array, is_kept: Array) -> tuple[Array, Array]:
    root = jnp.sqrt(jnp.where(is_kept, square, 1))
    return jnp.where(is_kept, root, 0), jnp.where(is_kept, 1 / root, 0)


def triangular(rows: Float[Array, "n m"], count: int) -> tuple[Float[Array, "n count"], Array]:
    """Each row in the orthonormal basis that the first `count` span, and what is left of it.

    If the rows are variables written in independent unit normals, this rewrites them in fewer. It
    is modified Gram-Schmidt, whose triangle is as accurate as Householder's, and which XLA compiles
    into the loop round it where LAPACK's would be a call.
    """
    numbers = jnp.arange(len(rows))

    def step(columns: Array, pivot: Array) -> tuple[Array, Array]:
        own = entry(columns, pivot, 1)
        products = dot(own, columns)
        _, inverse = _root_and_inverse(square := entry(products, pivot, 0), square > 0)
        shares = jnp.where(numbers >= pivot, products * inverse, 0)
        return columns - (own * inverse)[:, None] * shares[None], shares

    lower, rest = _by_pivots(step, rows.T, count)
    return lower, rest.T


def root(covariance: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """Cholesky's factor, with no column for a pivot that is rounding; NaN for a negative one."""
    numbers = jnp.arange(size := len(covariance))
    rounding = 2 * size * jnp.finfo(covariance.dtype).eps * jnp.diagonal(covariance)

    def step(rest: Array, pivot: Array) -> tuple[Array, Array]:
        row, least = entry(rest, pivot, 0), entry(rounding, pivot, 0)
        _, inverse = _root_and_inverse(square := entry(row, pivot, 0), square > least)
        column = jnp.where(numbers >= pivot, row * inverse, 0)
        column = jnp.where(square >= -1000 * least, column, jnp.nan)
        return rest - column[:, None] * column[None], column

    return _by_pivots(step, (covariance + covariance.T) / 2, size)[0]


def squared(factor: Float[Array, "D n"]) -> Float[Array, "D D"]:
    return dot(factor, factor.T)
