"""Counts of a family, and its counts among the rows that have each state of each variable.

The second skip each column's commonest state, whose counts are what the others leave. A small table
of rows that weigh the same is counted in bits, 64 rows at a time; any other, row by row.
"""

import math
from functools import cached_property

import numpy as np
from jaxtyping import Float, UInt64
from scipy import sparse

from tractax.core.arrays import starts_of
from tractax.learning.counts import cells_of, columns_of
from tractax.learning.tables.table import Table

_MOST_WORDS = 2**24


class Tallies:
    """For a table without gaps.

    Attributes:
        work: The nanoseconds so far, about, from the sizes alone: the same on every machine.
    """

    def __init__(self, table: Table) -> None:
        self.domain, self.weights, self.work = table.domain, table.weights, 0
        self.columns = columns_of(table.states)
        pairs = zip(self.columns, self.domain.cardinalities, strict=True)
        self.rows_with = np.concatenate([np.bincount(own, minlength=size) for own, size in pairs])
        runs = np.split(self.rows_with, self.domain.starts[1:-1])
        self.common = self.domain.starts[:-1] + [own.argmax() for own in runs]
        self.others = np.delete(np.arange(self.domain.state_count), self.common)
        self.words = -(-len(self.weights) // 64)
        self.has_bits = (
            np.ptp(self.weights) == 0 and self.domain.state_count * self.words <= _MOST_WORDS
        )

    def of(
        self, scope: tuple[int, ...], by_state: bool
    ) -> tuple[Float[np.ndarray, " cells"], Float[np.ndarray, "states cells"] | None]:
        shape = tuple(self.domain.cardinalities[list(scope)].tolist())
        in_bits = math.prod(shape) * (by_state * len(self.others) + 2) * (self.words + 10)
        in_rows = 2 * by_state * self.rows_with[self.others].sum() + 4 * len(self.weights)
        if self.has_bits and in_bits < in_rows:
            self.work, (counts, found) = self.work + in_bits, self._in_bits(scope, by_state)
        else:
            self.work, (counts, found) = self.work + in_rows, self._in_rows(scope, shape, by_state)
        if found is not None:
            found[self.common] = (counts - np.add.reduceat(found, self.domain.starts[:-1])).clip(0)
        return counts, found

    def _in_bits(self, scope: tuple[int, ...], by_state: bool) -> tuple:
        cells, *factors = (self._bits[slice(*self.domain.starts[v : v + 2])] for v in scope)
        for factor in factors:
            cells = (cells[:, None] & factor).reshape(-1, self.words)
        counts = np.bitwise_count(cells).sum(axis=1)
        if not by_state:
            return self.weights[0] * counts, None
        own, largest = np.zeros((len(cells), len(self.others))), counts.argmax()
        for cell in np.flatnonzero(counts):
            if cell != largest:
                own[cell] = np.bitwise_count(self._other_bits & cells[cell]).sum(1, np.uint32)
        own[largest] = self.rows_with[self.others] - own.sum(axis=0)
        found = np.zeros((self.domain.state_count, len(cells)))
        found[self.others] = self.weights[0] * own.T
        return self.weights[0] * counts, found

    def _in_rows(self, scope: tuple[int, ...], shape: tuple[int, ...], by_state: bool) -> tuple:
        cells = cells_of(self.columns, scope, shape)
        counts = np.bincount(cells, self.weights, math.prod(shape))
        if not by_state:
            return counts, None
        (rows, starts, weights), size = self._other_rows, (self.domain.state_count, len(counts))
        # Making the matrix dense adds up its repeated entries, in one compiled loop.
        return counts, sparse.csr_array((weights, cells.take(rows), starts), size).toarray()

    @cached_property
    def _bits(self) -> UInt64[np.ndarray, "states words"]:
        packed = np.zeros((self.domain.state_count, 8 * self.words), np.uint8)
        for entry, variable in enumerate(self.domain.owners):
            own = np.packbits(self.columns[variable] == int(entry - self.domain.starts[variable]))
            packed[entry, : len(own)] = own
        return packed.view(np.uint64)

    @cached_property
    def _other_bits(self) -> UInt64[np.ndarray, "others words"]:
        return self._bits[self.others]

    @cached_property
    def _other_rows(self) -> tuple[np.ndarray, ...]:
        """The rows of each state but the commonest, where each state's start, and their weights."""
        rows, lengths = [], self.rows_with.copy()
        lengths[self.common] = 0
        for column, common in zip(self.columns, self.common - self.domain.starts[:-1], strict=True):
            own = np.flatnonzero(column != int(common))
            rows.append(own[np.argsort(column[own], kind="stable")])
        rows = np.concatenate(rows)
        starts = starts_of(lengths).astype(np.int32 if len(rows) < 2**31 else np.int64)
        return rows, starts, self.weights[rows]
