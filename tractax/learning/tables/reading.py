"""A table read for the first time, when no model yet says what its variables are."""

import itertools
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import narwhals as nw

from tractax.blocks.data import require_resolved, weights_for
from tractax.core.errors import EvidenceError, ModelError, QueryError, TooLarge, listing
from tractax.core.evidence import UNOBSERVED, is_known
from tractax.core.frames import columns_of_frame, is_frame, is_series
from tractax.core.labels import is_gap
from tractax.core.variables import Domain
from tractax.expfam import Bernoulli, Categorical, Family, Normal
from tractax.learning.tables.table import Table, require_counts, states_in

MAX_STATES = 4096
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_FEW_LABELS, _ROWS_FOR_A_STATE = 32, 20
_WHOLE_STATES = 256
"""Whole numbers that span more than this are measurements, and not labels."""


def read_table(table: Any, variables: Any = None, *others: Any, weights: Any = None) -> Table:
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
        if any(isinstance(own, np.ndarray) for own in others):
            raise EvidenceError(
                "the table has named columns, so held-out rows need them too; an array would hold "
                "the positions of states, not their values"
            )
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
    if not is_named and variables is None:
        _refuse_signs(tables[0])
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
    states = states_in(domain, tables[0])
    require_resolved({name: states[:, domain.index(name)] for name in families})
    counts = weights_for({"": states}, weights)
    counts = np.ones(len(states)) if counts is None else np.asarray(counts, float)
    require_counts(counts)
    return Table(
        domain, states, {domain.index(name): own for name, own in families.items()}, counts
    )


def _refuse_signs(array: np.ndarray) -> None:
    """Where no column has both -1 and 0, one of only -1 and 1 is likelier signs than gaps."""
    if array.dtype.kind == "u" or not (has_gaps := (array == UNOBSERVED).any(axis=0)).any():
        return
    own = array[:, has_gaps]
    are_signs = ~(abs(abs(own) - 1) > 0).any(axis=0) & (own == 1).any(axis=0)
    if are_signs.any() and not (own == 0).any():
        raise EvidenceError(
            f"column {np.flatnonzero(has_gaps)[are_signs][0]} holds only -1 and 1, and in an array "
            "-1 is a gap; write signs as 0 and 1 or in a DataFrame, or declare variables="
        )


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
    declared = _levels(series[0]) if series else []
    if declared and all(_levels(own) == declared for own in series):
        return declared
    cells = [own.unique().to_list() for own in series] if series else map(_cells, parts)
    values = [x for x in dict.fromkeys(itertools.chain(declared, *cells)) if not is_gap(x)]
    if not values:
        raise EvidenceError(f"column {name!r} has only gaps; drop it, or declare it in variables=")
    if all(isinstance(x, bool | np.bool_) for x in values):
        return [False, True]
    if declared or not all(isinstance(x, numbers.Number) for x in values):
        return (
            values
            if declared
            else _labels(name, sorted(set(map(str, values))), sum(map(len, parts)))
        )
    measured = np.array(values, float)
    most = np.clip(sum(map(len, parts)) / _ROWS_FOR_A_STATE, _FEW_LABELS, _WHOLE_STATES)
    if (measured != measured.round()).any() or not np.ptp(measured) < most:
        return float
    low, high = int(measured.min()), int(measured.max())
    return range(2) if low >= 0 and high <= 1 else range(low, high + 1)


def _labels(name: str, texts: list[str], rows: int) -> list[str]:
    """One stray cell makes a table's reader keep a whole column of numbers as text."""
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    if words and len(texts) > 10 * len(words):
        problem = f"holds numbers, but also {listing(words, 3)}; make those gaps and convert it"
    elif not words and len(texts) > _FEW_LABELS and not all(float(x).is_integer() for x in texts):
        problem = "holds numbers as text; convert it"
    elif len(texts) > max(_FEW_LABELS, 0.9 * rows):
        problem = "has another value in nearly every row; drop it if it is an identifier"
    else:
        return texts
    raise EvidenceError(f"column {name!r} {problem}, or list its states in variables=")


def _levels(series: nw.Series) -> list:
    """The values that its type lists. Polars' `Categorical` has no list of its own."""
    if isinstance(series.dtype, nw.Enum):
        return list(series.dtype.categories)
    is_listed = series.dtype == nw.Categorical and series.implementation.is_pandas()
    return series.to_native().cat.categories.tolist() if is_listed else []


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
