"""Sparse counts, in arrays whose shapes change little from one batch to the next."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float, Int

from tractax.core.arrays import AnyArray, ranges, run_of, starts_of

_STRIP = 32
"""Entries in a strip. A row wastes half of one, and the work on a strip fills a CPU's vectors."""
_TILE = 256
"""Rows that are worked on together."""


class Bags(eqx.Module):
    """The entries of each row that are not zero, cut into strips that are padded with zeros.

    Attributes:
        owners: The row of each strip, in order. Strips that only pad have none of the rows.
        firsts: The first strip of each row.
        tile: How many rows to take at a time.
        span: At least the number of strips in any so many rows.
    """

    words: Int[AnyArray, "strips entries"]
    counts: Float[AnyArray, "strips entries"]
    owners: Int[AnyArray, " strips"]
    firsts: Int[AnyArray, " rows"]
    size: int = eqx.field(static=True)
    tile: int = eqx.field(static=True)
    span: int = eqx.field(static=True)

    @staticmethod
    def of_sparse(matrix: scipy.sparse.csr_array, least: int = 0) -> Bags:
        """`least` strips are kept, so that several batches can share their shapes."""
        (rows, size), lengths = matrix.shape, np.diff(matrix.indptr)  # pyright: ignore
        needed = strips_of(matrix)
        firsts, tile = starts_of(needed), min(rows, _TILE)
        strips = _rounded_up(max(firsts[-1], least))
        places = ranges(firsts[:-1] * _STRIP, lengths)
        words, counts = np.zeros(strips * _STRIP, np.int32), np.zeros(strips * _STRIP, matrix.dtype)
        words[places], counts[places] = matrix.indices, matrix.data
        owners = np.pad(run_of(needed), (0, strips - firsts[-1]), constant_values=rows)
        span = (
            strips if rows == tile or least else _rounded_up((firsts[tile:] - firsts[:-tile]).max())
        )
        arrays = words.reshape(strips, -1), counts.reshape(strips, -1), owners.astype(np.int32)
        return Bags(
            *arrays, firsts[:-1].astype(np.int32), size, rows if span == strips else tile, span
        )

    @staticmethod
    def of_traced(counts: Float[Array, "rows size"]) -> Bags:
        """With a strip for each whole row, since its zeros cannot be found."""
        (rows, size), numbers = counts.shape, jnp.arange(len(counts), dtype=np.int32)
        words, tile = jnp.arange(size, dtype=np.int32), max(1, min(rows, _TILE * 128 // size))
        return Bags(
            jnp.broadcast_to(words, counts.shape), counts, numbers, numbers, size, tile, tile
        )

    def __len__(self) -> int:
        return self.firsts.shape[-1]

    def window(self, start: Any, rows: int) -> Bags:
        """So many rows, at most `tile`. Strips of other rows are emptied."""
        if rows == len(self):
            return self
        words, counts, owners = (
            lax.dynamic_slice_in_dim(x, self.firsts[start], self.span)
            for x in (self.words, self.counts, self.owners - start)
        )
        counts = jnp.where(((owners >= 0) & (owners < rows))[:, None], counts, 0)
        return Bags(words, counts, owners, jnp.zeros(rows, np.int32), self.size, rows, self.span)


def strips_of(matrix: scipy.sparse.csr_array) -> Int[np.ndarray, " rows"]:
    return -(-np.diff(matrix.indptr) // _STRIP)


def _rounded_up(count: int) -> int:
    """To four binary digits, so that few sizes are compiled."""
    step = 1 << max(int(count).bit_length() - 4, 0)
    return max(1, int(-(-count // step) * step))
