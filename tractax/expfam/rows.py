"""Weighted sums over rows of data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tractax.expfam.numerics.basics import Floats, Shape
from tractax.expfam.numerics.matrices import Matrix
from tractax.expfam.numerics.vectors import Vector

_BLOCK = 8192
"""Matrix products and scatters keep running sums, which lose digits over many more rows."""


class Rows(NamedTuple):
    """A weight for each datum and each member of a batch.

    Attributes:
        shape: The batch's shape. Sums run over the axes that it lacks, or has only one of.
    """

    weights: Float[Array, "*rows_and_batch"]
    shape: Shape

    @property
    def weight(self) -> Floats:
        return self.pooled(self.weights)

    def sum(self, values: Floats, rank: int = 0) -> Floats:
        """The values have `rank` axes of their own, after those of the weights."""
        weights = self.weights.reshape(self.weights.shape + (1,) * rank)
        return self.pooled(weights * jnp.where(jnp.isinf(values) & (weights == 0), 0, values))

    def pooled(self, weighted: Floats) -> Floats:
        """The sum of values that have been multiplied by the weights."""
        return weighted.sum(self._pooled).reshape(self.shape + weighted.shape[self.weights.ndim :])

    def anywhere(self, flags: Bool[Array, "..."]) -> Bool[Array, "..."]:
        return jnp.broadcast_to(flags, self.weights.shape).any(self._pooled).reshape(self.shape)

    def mean(self, values: Floats, rank: int = 0) -> Floats:
        return self.sum(values, rank) / self._divisor(rank)

    def centre(self, values: Floats, rank: int = 0) -> Floats:
        """The mean, with its rounding corrected, for subtracting from the values."""
        rough = self.mean(values, rank)
        return rough + self.mean(values - rough, rank)

    def scatter(self, values: Vector) -> Matrix:
        """The sum of outer products, without forming them."""
        size, pooled = values.shape[-1], self._pooled
        values = jnp.broadcast_to(values, (*self.weights.shape, size))
        rows = math.prod(self.weights.shape[axis] for axis in pooled)
        blocks = max(1, -(-rows // _BLOCK))

        def blocked(array: Vector) -> Float[Array, "members blocks rows D"]:
            array = jnp.moveaxis(array, pooled, range(-1 - len(pooled), -1))
            array = array.reshape(math.prod(self.shape), rows, size)
            array = jnp.pad(array, ((0, 0), (0, -rows % blocks), (0, 0)))
            return array.reshape(len(array), blocks, -(-rows // blocks), size)

        sums = blocked(self.weights[..., None] * values).mT @ blocked(values)
        return sums.sum(axis=1).reshape(*self.shape, size, size)

    def covariance(self, centred: Vector) -> Matrix:
        return self.scatter(centred) / self._divisor(2)

    def histogram(self, categories: Floats, size: int) -> Vector:
        """The sum of one-hot vectors, without forming them."""
        members = math.prod(self.shape)
        starts = jnp.arange(0, members * size, size).reshape(self.shape)
        cells = starts + jnp.minimum(categories, size - 1).astype(int)
        cells, weights = jnp.broadcast_to(cells, self.weights.shape).ravel(), self.weights.ravel()
        blocks = max(1, min(cells.size // _BLOCK, cells.size // (members * size)))
        block = jnp.arange(cells.size) % blocks
        sums = jnp.zeros((blocks, members * size), weights.dtype).at[block, cells].add(weights)
        return sums.sum(axis=0).reshape(*self.shape, size)

    def in_tiles(self, function: Callable[[Vector, Rows], Any], x: Vector, most: int) -> Any:
        """The sum of a function of vectors and their rows, over tiles of about `most` weights."""
        pooled, ndim = self._pooled, self.weights.ndim
        rows = math.prod(self.weights.shape[axis] for axis in pooled)
        tiles = max(1, min(rows, -(-self.weights.size // max(most, 1))))

        def tiled(array: Array, rank: int) -> Array:
            """With axes for the tile, its rows and the batch. Added rows have no weight."""
            shape = (1,) * (ndim + rank - array.ndim) + array.shape
            kept = [1 if axis in pooled else size for axis, size in enumerate(shape)]
            shape = [self.weights.shape[n] if n in pooled else size for n, size in enumerate(shape)]
            array = jnp.moveaxis(jnp.broadcast_to(array, shape), pooled, range(len(pooled)))
            array = array.reshape(rows, *kept[ndim - len(self.shape) :])
            array = jnp.pad(array, [(0, -rows % tiles)] + [(0, 0)] * (array.ndim - 1))
            return array.reshape(tiles, -1, *array.shape[1:])

        one = jax.checkpoint(lambda tile: function(tile[0], Rows(tile[1], self.shape)))  # pyright: ignore
        sums = jax.lax.map(one, (tiled(x, 1), tiled(self.weights, 0)))
        return jax.tree.map(lambda x: x.sum(axis=0), sums)

    @property
    def _pooled(self) -> tuple[int, ...]:
        sizes = (1,) * (self.weights.ndim - len(self.shape)) + self.shape
        return tuple(axis for axis, size in enumerate(sizes) if size == 1)

    def _divisor(self, rank: int) -> Floats:
        return jnp.where(self.weight > 0, self.weight, 1).reshape(self.shape + (1,) * rank)
