"""A table read for the first time, when no model yet says what its variables are."""

import itertools
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int, Real

from tractax.blocks.data import require_resolved
from tractax.core.arrays import Indices
from tractax.core.errors import EvidenceError, ModelError, QueryError, TooLarge, listing
from tractax.core.evidence import UNOBSERVED, is_known, is_observed
from tractax.core.frames import columns_of_frame, is_frame, is_series
from tractax.core.labels import is_gap, numbers_of_states
from tractax.core.observe import observe
from tractax.core.variables import Domain
from tractax.expfam import Bernoulli, Categorical, Family, Normal
from tractax.learning.subjects import as_rows

MAX_STATES = 4096
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_MOST_CELLS = 2**24
_WHOLE_STATES = 256
"""Whole numbers that span more than this are measurements, and not labels."""


class Table(NamedTuple):
    """Attributes:
    families: For each numeric variable, a member of the family of its leaves.
    """

    domain: Domain
    states: Real[np.ndarray, "rows V"]
    families: dict[int, Family]

    def require_categorical(self, purpose: str) -> None:
        if self.families:
            names = listing(map(self.domain.name, self.families))
            raise QueryError(
                f"{purpose} needs categorical columns, but {names} hold numbers; bin them, or "
                "declare their states in variables="
            )

    def rows_of(self, other: Any) -> Real[np.ndarray, "rows V"]:
        """The states of another table with these variables."""
        return _states(self.domain, other)

    def frequencies(self, variables: Indices) -> Float[np.ndarray, " states"]:
        """Those of the states of each of these variables in turn. None is zero."""
        domain, counts = self.domain, np.full(self.domain.state_count, 0.5)
        sample = self.states[:: -(-self.states.size // _MOST_CELLS)]
        seen = is_observed(domain, sample) & ~domain.numeric
        entries = (domain.starts[:-1] + np.where(seen, sample, 0).astype(int))[seen]
        counts += np.bincount(entries, minlength=len(counts))
        shares = counts / np.bincount(domain.owners, counts)[domain.owners]
        return shares[domain.entries(variables)]

    def codes(self, most: int) -> Int[np.ndarray, "rows V"]:
        """Each column in at most so many classes, with -1 for a gap.

        Numbers and numbered states go by quantile. Of named states, the rarest go together.
        """
        seen, sizes = is_observed(self.domain, self.states), self.domain.cardinalities
        codes = np.where(seen & ~self.domain.numeric, self.states, np.int16(UNOBSERVED)).astype(
            np.int16
        )
        for v in np.flatnonzero((sizes == 0) | (sizes > most)):
            values = self.states[seen[:, v], v]
            if not len(values):
                continue
            if numbers_of_states(self.domain.variable(v)) is None:
                order = np.argsort(
                    -np.bincount(values.astype(int), minlength=sizes[v]), kind="stable"
                )
                codes[seen[:, v], v] = np.argsort(order).clip(max=most - 1)[values.astype(int)]
            else:
                codes[seen[:, v], v] = np.searchsorted(edges_of(values, most), values)
        return codes


def edges_of(values: np.ndarray, classes: int) -> np.ndarray:
    """The tops of all classes but the last, by quantile. A common value gets one of its own."""
    (distinct, counts), edges, first = np.unique(values, return_counts=True), [], 0
    ends = np.cumsum(counts)
    while first < len(distinct) and len(edges) < classes - 1:
        before = ends[first] - counts[first]
        share = (ends[-1] - before) / (classes - len(edges))
        last = min(int(np.searchsorted(ends, before + share)), len(distinct) - 1)
        if len(common := np.flatnonzero(counts[first : last + 1] > share / 2)):
            last = first + max(0, common[0] - 1)
        edges.append(distinct[last])
        first = last + 1
    return np.array(edges)


def _states(domain: Domain, table: Any) -> Real[np.ndarray, "rows V"]:
    states = np.asarray(observe(domain, as_rows(table)).states)
    if states.ndim != 2 or not len(states):
        raise EvidenceError("the table has no rows")
    return states


def read_table(table: Any, variables: Any = None, *others: Any) -> Table:
    """Args:
    variables: Declarations for some columns by name, or a list for all; the rest are inferred.
    others: More tables, such as held-out rows, whose values must be states too.
    """
    if isinstance(table, Table):
        return table
    if not is_known(table):
        raise QueryError("a structure is learned on the host, from a table that is not traced")
    tables = [own for own in (table, *others) if own is not None]
    is_named = is_frame(table) or isinstance(table, Mapping)
    if is_named:
        named = [columns_of_frame(own) if is_frame(own) else own for own in tables]
        columns = {
            str(name): [own[name] for own in named if isinstance(own, Mapping) and name in own]
            for name in named[0]
        }
    else:
        tables = list(map(_array, tables))
        columns = dict(zip(map(str, itertools.count()), _numbered(tables), strict=False))
    if not isinstance(variables, Mapping | None):
        if len(variables := list(variables)) != len(columns):
            raise ModelError(
                f"variables= lists {len(variables)} declarations for {len(columns)} columns"
            )
        variables = dict(zip(columns, variables, strict=True))
    given = {str(name): own for name, own in (variables or {}).items()}
    if odd := given.keys() - columns.keys():
        raise ModelError(
            f"variables= names {listing(sorted(odd))}, but the columns are {listing(columns)}"
        )
    declared = {
        name: given[name] if name in given else _inferred(name, own) if is_named else own
        for name, own in columns.items()
    }
    families = {
        name: own for name, kind in declared.items() if (own := _family(name, kind)) is not None
    }
    domain = Domain.declare(
        {name: () if name in families else own for name, own in declared.items()}, families
    )
    for v in np.flatnonzero(domain.cardinalities > MAX_STATES):
        raise TooLarge(
            f"column {domain.name(v)!r} has {domain.cardinalities[v]:,} distinct values, and the "
            f"limit is {MAX_STATES:,}; drop it if it is an identifier"
        )
    states = _states(domain, tables[0])
    require_resolved({name: states[:, domain.index(name)] for name in families})
    return Table(domain, states, {domain.index(name): own for name, own in families.items()})


def _array(table: Any) -> np.ndarray:
    array = (
        np.ma.filled(table.astype(float), np.nan)
        if isinstance(table, np.ma.MaskedArray)
        else np.asarray(table)
    )
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
        raise EvidenceError(
            "a table is a DataFrame, a dict of columns, or an array of numbers [rows, variables], "
            f"not {type(table).__name__} of the shape {array.shape} and the type {array.dtype}"
        )
    return array.astype(np.int8) if array.dtype == bool else array


def _numbered(arrays: list[np.ndarray]) -> list[Any]:
    """In an array, a state is its own index. Pixels, and the like, all take the same range."""
    if len({array.shape[1] for array in arrays}) > 1:
        raise EvidenceError(f"the tables differ in their columns: {[x.shape for x in arrays]}")
    low = np.fmin.reduce([np.fmin.reduce(array) for array in arrays])
    high = np.nan_to_num(np.fmax.reduce([np.fmax.reduce(array) for array in arrays]))
    is_label = ~(low < UNOBSERVED) & (high < _WHOLE_STATES)
    for array in (array for array in arrays if array.dtype.kind == "f"):
        is_label &= ~(abs(array - array.round()) > 0).any(axis=0)
    tops = high[is_label]
    if len(tops) > 16 and 2 * (tops >= 0.99 * tops.max()).sum() >= len(tops):
        high = np.full_like(high, tops.max())
    return [max(2, int(top) + 1) if own else float for top, own in zip(high, is_label, strict=True)]


def _cells(column: Any) -> list:
    return (
        nw.from_native(column, series_only=True).to_list()
        if is_series(column)
        else np.ma.asarray(column, object).ravel().tolist()
    )


def _inferred(name: str, parts: list[Any]) -> Any:
    """Text and Booleans are states, and so are whole numbers over a short range."""
    series = [nw.from_native(part, series_only=True) for part in parts if is_series(part)]
    if series and (series[0].dtype.is_temporal() or series[0].dtype.is_nested()):
        raise EvidenceError(
            f"column {name!r} holds {series[0].dtype}; convert it to numbers or to text"
        )
    declared = series[0].cat.get_categories().to_list() if series and _has_levels(series[0]) else []
    cells = [own.unique().to_list() for own in series] if series else map(_cells, parts)
    values = [x for x in dict.fromkeys(itertools.chain(declared, *cells)) if not is_gap(x)]
    if not values:
        raise EvidenceError(f"column {name!r} has only gaps; drop it, or declare it in variables=")
    if all(isinstance(x, bool | np.bool_) for x in values):
        return [False, True]
    if declared or not all(isinstance(x, numbers.Number) for x in values):
        return values if declared else _labels(name, sorted(set(map(str, values))))
    measured = np.array(values, float)
    if (measured != measured.round()).any() or not np.ptp(measured) < _WHOLE_STATES:
        return float
    low, high = int(measured.min()), int(measured.max())
    return range(2) if low >= 0 and high <= 1 else range(low, high + 1)


def _labels(name: str, texts: list[str]) -> list[str]:
    """One stray cell makes a table's reader keep a whole column of numbers as text."""
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    if words and len(texts) > 10 * len(words):
        raise EvidenceError(
            f"column {name!r} holds numbers, but also {listing(words, 3)}; make those gaps and "
            "convert the column, or list its states in variables="
        )
    return texts


def _has_levels(series: nw.Series) -> bool:
    """Whether its type lists its own values. Polars' `Categorical` columns share one list."""
    return series.dtype == nw.Enum or (
        series.dtype == nw.Categorical and series.implementation.is_pandas()
    )


def _family(name: str, declared: Any) -> Family | None:
    kind = Normal if declared is float else declared
    if isinstance(kind, type) and issubclass(kind, Family):
        fields = kind._declared()
        if any(own.known or own.constraint.rank for own in fields.values()):
            raise ModelError(
                f"declare {name!r} with a member of {kind.__name__}, or with its states"
            )
        zero: Any = np.zeros((), np.float32)
        kind = kind(**{n: own.constraint.example(zero) for n, own in fields.items()})
    if not isinstance(kind, Family):
        return None
    if kind.batch_shape or kind.event_shape != () or isinstance(kind, Bernoulli | Categorical):
        raise ModelError(
            f"declare {name!r} with its states, or with a family of single numbers, not {kind!r}"
        )
    return kind
