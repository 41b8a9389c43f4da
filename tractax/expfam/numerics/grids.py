"""Every one of many centres against every one of many vectors, as single matrix products.

The centres are `[*batch, 1, D]` and the vectors `[1, ..., rows, D]`. Both are measured from the
entries of the centres that are nearest to zero, so the error is no more than rounding the vectors
would make. No difference is squared before a centre has been taken from it.
"""

import math
from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tractax.core.arrays import stored
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.matrices import Matrix, apply, outer, symmetric, whitener
from tractax.expfam.numerics.vectors import Vector

_UNROLLED = 32
"""Up to so many squares, a CPU adds them faster one by one."""


def is_grid(centres: Vector, x: Vector) -> bool:
    rows = x.shape[-2] if x.ndim == centres.ndim > 1 else 0
    return rows > 1 and x.size == rows * x.shape[-1] and centres.shape[-2] == 1


def mahalanobis(matrices: Matrix, centres: Vector, x: Vector) -> Float[Array, "*batch rows"]:
    """`(x - centre)ᵀ matrix⁻¹ (x - centre)`, with a matrix for each centre."""
    (offsets, columns), size = _measured(centres, x), x.shape[-1]
    factors = jnp.broadcast_to(whitener(matrices), (*centres.shape, size)).reshape(-1, size, size)
    affine = jnp.concatenate([factors, -apply(factors, offsets)[..., None]], axis=-1)
    whitened = stored(affine.swapaxes(0, 1).reshape(-1, size + 1) @ columns)
    if size <= _UNROLLED:
        squares = reduce(jnp.add, [part**2 for part in jnp.split(whitened, size)])
    else:
        squares = (whitened.reshape(size, len(factors), -1).swapaxes(0, 1) ** 2).sum(axis=1)
    return stored(squares).reshape(*centres.shape[:-2], -1)


def sums(weights: Floats, centres: Vector, x: Vector) -> tuple[Vector, Matrix]:
    """The weighted sums over rows of `x - centre`, and of its outer products."""
    (offsets, columns), size = _measured(centres, x), x.shape[-1]
    weights = stored(weights.reshape(math.prod(centres.shape[:-1]), 1, -1))
    weighted = (weights * (columns[:size] - offsets[..., None])).reshape(-1, x.shape[-2])
    first = weighted.sum(axis=-1).reshape(offsets.shape)
    second = (weighted @ stored(columns[:size].T)).reshape(-1, size, size)
    second = symmetric(second - outer(first, offsets))
    return first.reshape(centres.shape), second.reshape(*centres.shape, size)


def _measured(centres: Vector, x: Vector) -> tuple[Float[Array, "K D"], Float[Array, "D+1 rows"]]:
    """The centres, and the vectors as columns above a row of ones."""
    centres, x = centres.reshape(-1, x.shape[-1]), x.reshape(-1, x.shape[-1])
    nearest = jnp.argmin(abs(centres), axis=0, keepdims=True)
    zero = lax.stop_gradient(jnp.take_along_axis(centres, nearest, axis=0))
    return centres - zero, stored(jnp.concatenate([(x - zero).T, jnp.ones((1, len(x)), x.dtype)]))
