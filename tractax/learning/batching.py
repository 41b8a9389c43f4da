"""Cutting rows into batches of one shape, from memory or from a stream."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Int, PRNGKeyArray

from tractax.blocks.bags import strips_of
from tractax.blocks.data import Batch, Columns, packed, rows_in, weights_for
from tractax.blocks.model import Model
from tractax.circuits.circuit import Circuit
from tractax.core.errors import require_count
from tractax.core.evidence import Evidence
from tractax.core.frames import is_frame, is_series
from tractax.inference.variational.seeding import GOLDEN
from tractax.learning.subjects import Subject, subject_of
from tractax.sequences.evidence import Sequences


class Numbered(NamedTuple):
    """A batch, and the place of each of its rows in the user's data."""

    batch: Batch
    numbers: Any


class Partition:
    """Rows in memory, dealt into batches that differ by at most one row.

    Row `i` of the deal is `(offset + i * stride) mod rows`. With the stride at the golden section,
    each batch is spread evenly over the data however that is sorted, and no permutation is stored.
    """

    def __init__(self, key: PRNGKeyArray, subject: Subject, data: Any, weights: Any) -> None:
        columns = subject.columns(data)
        self.columns: Columns = {
            name: np.asarray(x) if isinstance(x, jax.Array) else x for name, x in columns.items()
        }
        self.counted, self.weights = subject.counted, weights_for(columns, weights)
        self.rows = rows_in(columns)
        self.offset = int(jax.random.bits(key, (), np.uint32)) % self.rows
        self.stride = max(1, round(GOLDEN * self.rows))
        while math.gcd(self.stride, self.rows) > 1:
            self.stride += 1

    def dealt(self, count: int) -> Iterator[Numbered]:
        size, strips = -(-self.rows // count), 0
        starts = [self.rows * n // count for n in range(count + 1)]
        for name in self.counted:
            each = strips_of(self.columns[name])
            strips = max(
                strips, *(int(each[self._numbers(start, size)].sum()) for start in starts[:-1])
            )
        for start, end in itertools.pairwise(starts):
            yield self.taken(start, size, end - start, strips)

    def taken(self, start: int, size: int, real: int, strips: int = 0) -> Numbered:
        numbers = self._numbers(start, size)
        weights = None if self.weights is None else np.asarray(self.weights)[numbers]
        return Numbered(
            packed(_rows_of(self.columns, numbers), self.counted, weights, real, strips), numbers
        )

    def _numbers(self, start: int, size: int) -> Int[np.ndarray, " size"]:
        return (
            (self.offset + start * self.stride) % self.rows + np.arange(size) * self.stride
        ) % self.rows


def streamed(subject: Subject, stream: Iterable[Any]) -> Iterator[Numbered]:
    """The user's batches, each padded to the longest so far so that few shapes are compiled."""
    size = strips = seen = 0
    for data in stream:
        if isinstance(data, Batch):
            yield Numbered(data, None)
            continue
        columns = subject.columns(data)
        rows, size = rows_in(columns), max(size, rows_in(columns))
        numbers = np.arange(size) % rows
        batch = packed(
            columns if rows == size else _rows_of(columns, numbers),
            subject.counted,
            None,
            rows,
            strips,
        )
        strips = max([strips, *(len(bags.words) for bags in batch.bags)])
        yield Numbered(batch, seen + numbers)
        seen += rows


def is_stream(data: Any) -> bool:
    """Whether the data is a source of batches, and not the rows themselves."""
    if isinstance(data, list | tuple):
        return any(_is_table(first) or getattr(first, "ndim", 0) > 1 for first in data[:1])
    is_rows = (
        _is_table(data)
        or isinstance(data, os.PathLike)
        or is_series(data)
        or isinstance(data, jax.Array | np.ndarray | str | range)
    )
    return not is_rows and (callable(data) or isinstance(data, Iterable))


def batches(key: PRNGKeyArray, model: Model | Circuit, data: Any, size: int) -> Batch:
    """All the rows, shuffled into a stack of batches of at most `size`, for `jax.lax.scan`.

    It is the way to scan over a sparse matrix, or over rows that do not divide evenly. Index the
    result for one batch.
    """
    partition = Partition(key, subject_of(model, data), data, None)
    dealt = [part.batch for part in partition.dealt(count_of(partition.rows, size))]
    complete = all(batch.complete for batch in dealt)
    dealt = [Batch(batch.columns, batch.weights, batch.size, complete) for batch in dealt]
    return jax.tree.map(lambda *parts: np.stack(parts), *dealt)


def count_of(rows: int, size: int) -> int:
    require_count(size, "the size of a batch")
    return -(-rows // int(size))


def _is_table(data: Any) -> bool:
    return (
        isinstance(data, Mapping | Batch | Evidence | Sequences)
        or is_frame(data)
        or scipy.sparse.issparse(data)
    )


def _rows_of(columns: Columns, numbers: np.ndarray) -> Columns:
    return {name: x[numbers] for name, x in columns.items()}
