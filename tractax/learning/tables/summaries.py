"""What a table says without a model: bins for its numbers, and information between its columns."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
lazy import narwhals as nw

from tractax.core.errors import EvidenceError, listing, require_count
from tractax.core.files.tables import opened
from tractax.core.frames import columns_of_frame, eager, is_frame
from tractax.expfam.values import read_numbers
from tractax.learning.tables.dependence import pair_entropies, shared
from tractax.learning.tables.reading import is_measurement, read_table
from tractax.learning.tables.table import edges_of


class Information(NamedTuple):
    """In nats. A pair's figures are over the rows that have both, and NaN if none has.

    Attributes:
        conditional: The entropy of the first index given the second.
    """

    names: tuple[str, ...]
    entropy: Float[np.ndarray, " V"]
    conditional: Float[np.ndarray, "V V"]
    mutual: Float[np.ndarray, "V V"]


def information(table: Any, *, weights: Any = None, variables: Any = None) -> Information:
    """The entropies of a table's categorical columns, and those of every pair.

    They are those of its frequencies, which overstate dependence where there are few rows for each
    pair of states. It costs `rows * states²` operations, in matrix products.
    """
    table = read_table(table, variables, weights=weights, categorical=True)
    joint, own = pair_entropies(table.states, table.weights)
    names, mutual = tuple(table.domain.index_of), shared(joint, own)
    return Information(names, own.diagonal().copy(), (joint - own.T).clip(0), mutual)


@dataclasses.dataclass(frozen=True)
class Bins:
    """Call it on a table, to get a copy with labels in place of those columns' numbers.

    Attributes:
        edges: For each column, the top of each bin but the last.
    """

    edges: dict[str, tuple[float, ...]]

    @property
    def variables(self) -> dict[str, list[str]]:
        """Each column's labels, from the lowest bin, as `variables=` takes them."""
        return {name: _labels(edges) for name, edges in self.edges.items()}

    def __call__(self, table: Any) -> Any:
        """A DataFrame keeps its kind, and a CSV file gives a dict. Absent columns are skipped."""
        columns, labelled = _columns(table := opened(table)), {}
        for name, labels in self.variables.items():
            if name in columns:
                values = _numbers(name, columns[name])
                bins = np.where(np.isnan(values), -1, np.searchsorted(self.edges[name], values))
                labelled[name] = np.array([*labels, None], object)[bins]
        if not is_frame(table):
            return columns | labelled
        frame, variables = eager(table), self.variables
        backend: Any = frame.implementation
        names = {str(name): name for name in frame.columns}
        series = (
            nw.new_series(names[name], own.tolist(), backend=backend).cast(
                nw.String if backend.is_pyarrow() else nw.Enum(variables[name])
            )
            for name, own in labelled.items()
        )
        return frame.with_columns(*series).to_native()


def quantile_bins(table: Any, bins: int = 4, *, columns: Iterable[str] | None = None) -> Bins:
    """Bins with about equal numbers of rows. A value that is very common gets one of its own.

    Args:
        columns: By default, all that hold measurements and so cannot be in a network as they are.
    """
    require_count(bins, "bins")
    given = _columns(opened(table))
    if columns is None:
        columns = [name for name, own in given.items() if is_measurement(own)]
    names, edges = [columns] if isinstance(columns, str) else list(map(str, columns)), {}
    for name in names:
        if name not in given:
            raise EvidenceError(f"the table has no column {name!r}, only {listing(given)}")
        values = _numbers(name, given[name])
        values = values[~np.isnan(values)]
        edges[name] = tuple(x for x in edges_of(values, bins).tolist() if x < values.max())
    return Bins(edges)


def _columns(table: Any) -> dict[str, Any]:
    if is_frame(table):
        return columns_of_frame(table)
    if not isinstance(table, Mapping):
        raise EvidenceError("bins need named columns: a DataFrame, a dict of columns or a file")
    return {str(name): own for name, own in table.items()}


def _numbers(name: str, column: Any) -> np.ndarray:
    return np.asarray(read_numbers(column, f"column {name!r}", np.float64), np.float64)


def _labels(edges: tuple[float, ...]) -> list[str]:
    """With as few digits as tell the edges apart, and at least six."""
    digits = next(n for n in range(6, 18) if len({f"{x:.{n}g}" for x in edges}) == len(edges))
    texts = ["-inf", *(f"{x:.{digits}g}" for x in edges), "inf"]
    return [f"({low}, {high}]" for low, high in itertools.pairwise(texts)]
