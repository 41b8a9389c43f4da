"""The static part of a graphical model: the variables and the zeros of each factor."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import DTypeLike

from tractax.core.arrays import AnyArray, Indices, first_of, ranges, run_of, starts_of
from tractax.core.errors import ModelError
from tractax.core.frozen import Frozen
from tractax.core.variables import Domain

Support = Literal["nonzero", "full"]


class Structure(Frozen):
    """Factors as flat arrays, so that a million of them are a few objects.

    Tables are flattened, last axis fastest, and laid end to end. The entries that `support` marks
    are the model's parameters, in the same order; the others are zeros.
    """

    domain: Domain
    scope_starts: Int[np.ndarray, " F+1"]
    scope_variables: Indices
    table_of: Int[np.ndarray, " F"]
    table_starts: Int[np.ndarray, " T+1"]
    support: Bool[np.ndarray, " entries"]

    @property
    def factor_count(self) -> int:
        return len(self.table_of)

    @cached_property
    def arities(self) -> Int[np.ndarray, " F"]:
        return np.diff(self.scope_starts)

    @property
    def has_zeros(self) -> Bool[np.ndarray, " F"]:
        zeros = np.flatnonzero(~self.support)
        return np.isin(self.table_of, np.searchsorted(self.table_starts, zeros, "right") - 1)

    def scope(self, factor: int) -> tuple[int, ...]:
        start, end = self.scope_starts[factor : factor + 2]
        return tuple(self.scope_variables[start:end].tolist())

    def shape(self, factor: int) -> tuple[int, ...]:
        return tuple(self.domain.cardinalities[list(self.scope(factor))].tolist())

    @cached_property
    def parameter_of(self) -> Int[np.ndarray, " entries"]:
        """The position of each entry among the parameters, or -1 for a zero."""
        return np.where(self.support, np.cumsum(self.support) - 1, -1)

    def parameters(self, factor: int) -> Indices:
        """`parameter_of` for one factor, in the shape of its table."""
        table = self.table_of[factor]
        start, end = self.table_starts[table : table + 2]
        return self.parameter_of[start:end].reshape(self.shape(factor))

    def parameters_of(self, factors: Indices) -> Bool[np.ndarray, " P"]:
        """Which parameters are in these factors' tables."""
        tables = run_of(np.diff(self.table_starts))[self.support]
        return np.isin(tables, self.table_of[factors])

    def select(self, factors: Indices) -> tuple[Structure, Indices]:
        """The structure of these factors in this order, and the parameters that it keeps.

        Tables are numbered by first use, so equal models get equal structures however they arose.
        """
        tables, first_use, table_of = np.unique(
            self.table_of[factors], return_index=True, return_inverse=True
        )
        by_use = np.argsort(first_use)
        sizes = np.diff(self.table_starts)[tables[by_use]]
        entries = ranges(self.table_starts[tables[by_use]], sizes)
        selected = Structure(
            self.domain,
            starts_of(self.arities[factors]),
            self.scope_variables[ranges(self.scope_starts[factors], self.arities[factors])],
            np.argsort(by_use)[table_of],
            starts_of(sizes),
            self.support[entries],
        )
        return selected, self.parameter_of[entries][selected.support]


class Factors(NamedTuple):
    """Factors of one shape, with a table each or one that they share."""

    scopes: Int[np.ndarray, "F arity"]
    tables: Float[AnyArray, "#F *shape"]

    def finite(self, label: Callable[[int], str]) -> Factors:
        """Checked as log potentials, if they are known."""
        if isinstance(self.tables, np.ndarray):
            for row, *entry in first_of(~(self.tables < np.inf)):
                raise ModelError(
                    f"{label(row)} has the log potential {self.tables[row, *entry]} at {entry}; "
                    "it must be finite or -inf"
                )
        return self


Part = tuple[Structure, Float[AnyArray, " P"]]
"""A structure with its parameters."""


def checked_scopes(domain: Domain, scopes: object, label: Callable[[int], str]) -> Indices:
    """`label` names a factor by its row of `scopes`."""
    scopes = np.asarray(scopes)
    if scopes.ndim != 2 or (scopes.size and scopes.dtype.kind not in "iu"):
        raise ModelError(f"scopes must be integers of shape [factors, arity], not {scopes.shape}")
    scopes = scopes.astype(np.int64)
    for row, column in first_of((scopes < 0) | (scopes >= len(domain))):
        raise ModelError(
            f"{label(row)} names variable {scopes[row, column]}, "
            f"but the variables are numbered 0 to {len(domain) - 1}"
        )
    ordered = np.sort(scopes, axis=1)
    for row, column in first_of(ordered[:, 1:] == ordered[:, :-1]):
        raise ModelError(f"{label(row)} names {domain.name(ordered[row, column])!r} twice")
    return scopes


def shaped(
    domain: Domain, scopes: object, tables: AnyArray, label: Callable[[int], str]
) -> Factors:
    """Check that tables fit their scopes."""
    count, arity = (scopes := checked_scopes(domain, scopes, label)).shape
    stacked = tables.ndim == arity + 1 and len(tables) == count
    given = tables.shape[1:] if stacked else tables.shape
    needed = domain.cardinalities[scopes]
    misfits = (needed != given).any(axis=1) if len(given) == arity else np.ones(count, bool)
    for (row,) in first_of(misfits):
        axes = ", ".join(map(domain.name, scopes[row]))
        raise ModelError(
            f"{label(row)} needs a table of shape {tuple(needed[row].tolist())}, "
            f"with axes [{axes}], but has {tables.shape}"
        )
    return Factors(scopes, tables if stacked else tables[None])


def assemble(domain: Domain, groups: Sequence[Factors], support: Support) -> Part:
    """Lay out factors whose tables hold logarithms. A traced table keeps every entry."""
    if support not in ("nonzero", "full"):
        raise ModelError(f"support must be 'nonzero' or 'full', not {support!r}")
    arities, table_of, sizes, kept, values = [], [], [], [], []
    table_count = 0
    for scopes, tables in groups:
        entries = tables.reshape(-1)
        sparse = support == "nonzero" and isinstance(entries, np.ndarray)
        kept.append(entries != -np.inf if sparse else np.ones(entries.size, bool))
        values.append(entries[kept[-1]] if sparse else entries)
        arities.append(np.full(len(scopes), scopes.shape[1]))
        table_of.append(table_count + np.arange(len(scopes)) % max(len(tables), 1))
        sizes.append(np.full(len(tables), math.prod(tables.shape[1:])))
        table_count += len(tables)
    structure = Structure(
        domain,
        starts_of(_joined(arities, np.int64)),
        _joined([group.scopes.ravel() for group in groups], np.int64),
        _joined(table_of, np.int64),
        starts_of(_joined(sizes, np.int64)),
        _joined(kept, np.bool_),
    )
    known = all(isinstance(value, np.ndarray) for value in values)
    return structure, _joined(values, jnp.result_type(float)) if known else jnp.concatenate(values)


def joined(first: Structure, second: Structure) -> Structure:
    """The factors of both, in the domain of the first."""
    return Structure(
        first.domain,
        starts_of(np.concatenate([first.arities, second.arities])),
        np.concatenate([first.scope_variables, second.scope_variables]),
        np.concatenate([first.table_of, second.table_of + len(first.table_starts) - 1]),
        np.concatenate([first.table_starts, second.table_starts[1:] + first.table_starts[-1]]),
        np.concatenate([first.support, second.support]),
    )


def replace_factors(old: Part, factors: Sequence[int], new: Part) -> tuple[Structure, Array]:
    """`old` with the factors of `new` in place of `factors`."""
    (first, first_values), (second, second_values) = old, new
    chosen = np.arange(first.factor_count)
    chosen[list(factors)] = first.factor_count + np.arange(second.factor_count)
    structure, kept = joined(first, second).select(chosen)
    values = jnp.concatenate([first_values, jnp.asarray(second_values, first_values.dtype)])
    return structure, values[kept]


def _joined(arrays: list, dtype: DTypeLike) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays], dtype=dtype)
