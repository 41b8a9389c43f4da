"""Factors whose tables may follow a rule, and the entry of each that a joint state picks.

Under a rule a table has two entries, for where the rule fails and where it holds. With or without
one, a factor's entry follows from a sum of its variables' states times their strides.
"""

from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from tractax.core.arrays import Indices, ranges, run_of, starts_of
from tractax.core.errors import TooLarge
from tractax.core.frozen import Frozen
from tractax.graphs.structure import Structure

Rule = Literal["equal", "odd"]
RULES = (None, "equal", "odd")
MAX_LISTED = 2**27


def entry_under(rule: Rule | None, total: Any) -> Any:
    """The position in a table, from the sum of states times strides."""
    return total if rule is None else 1 * (total == 0) if rule == "equal" else total & 1


class Skeleton(Frozen):
    """A structure, with the position in `rules` of the rule that each table follows."""

    structure: Structure
    rule_of: Int[np.ndarray, " T"]
    rules: tuple[Any, ...] = RULES

    @staticmethod
    def of_tables(structure: Structure) -> Skeleton:
        return Skeleton(structure, np.zeros(len(structure.table_starts) - 1, np.int8))

    @property
    def factor_rules(self) -> Int[np.ndarray, " F"]:
        return self.rule_of[self.structure.table_of]

    @property
    def strides(self) -> Int[np.ndarray, " slots"]:
        structure = self.structure
        strides, rules = table_strides(structure), self.factor_rules
        strides[np.repeat(rules > 0, structure.arities)] = 1
        strides[structure.scope_starts[:-1][rules == RULES.index("equal")]] = -1
        return strides

    def listed(self, factors: Indices) -> tuple[Listing, Indices]:
        """A listing of these factors, and the entry that each of its rows picks."""
        listing = _listing(self.structure, factors)
        totals = listing.summed(listing.states * self.strides[listing.slots])
        tables = self.structure.table_of[listing.factors]
        for number, rule in enumerate(self.rules):
            totals = np.where(self.rule_of[tables] == number, entry_under(rule, totals), totals)
        return listing, self.structure.table_starts[tables] + totals

    @cached_property
    def expanded(self) -> tuple[Structure, Indices]:
        """The structure with whole tables, and which parameter each of its own repeats."""
        structure = self.structure
        tables, factors = np.unique(structure.table_of, return_index=True)
        listing, entries = self.listed(factors)
        sources = structure.parameter_of[entries]
        whole = Structure(
            structure.domain,
            structure.scope_starts,
            structure.scope_variables,
            np.searchsorted(tables, structure.table_of),
            starts_of(np.bincount(listing.factors, minlength=structure.factor_count)[factors]),
            sources >= 0,
        )
        return whole, sources[sources >= 0]


def slots_of(structure: Structure, factors: Indices, arity: int) -> Int[np.ndarray, "arity F"]:
    """Where the variables of these factors are in `scope_variables`."""
    return structure.scope_starts[factors] + np.arange(arity)[:, None]


def table_strides(structure: Structure, counted: Any = True) -> Int[np.ndarray, " slots"]:
    """The stride of each slot in a whole table over the slots that are `counted`."""
    sizes = np.where(counted, structure.domain.cardinalities[structure.scope_variables], 1)
    strides = np.ones(len(sizes), np.int64)
    for arity in np.unique(structure.arities[structure.arities > 1]):
        slots = slots_of(structure, np.flatnonzero(structure.arities == arity), arity)
        strides[slots[-2::-1]] = np.cumprod(sizes[slots[:0:-1]], axis=0)
    return strides * counted


class Listing(NamedTuple):
    """Every joint state of each of some factors is a row, and has a term for each variable.

    Attributes:
        factors: That of each row.
        rows, slots, states: For each term, its row, its slot, and the state of its variable.
    """

    factors: Indices
    rows: Indices
    slots: Indices
    states: Indices

    def summed(self, terms: np.ndarray) -> Indices:
        return np.bincount(self.rows, terms, len(self.factors)).astype(np.int64)


def _listing(structure: Structure, factors: Indices) -> Listing:
    sizes = structure.domain.cardinalities[structure.scope_variables]
    bits = np.bincount(run_of(structure.arities), np.log2(sizes), structure.factor_count)
    counts, arities = np.exp2(bits[factors].clip(max=100)).round(), structure.arities[factors]
    if (terms := counts @ arities) > MAX_LISTED:
        raise TooLarge(
            f"this needs whole tables, which list {terms:.3g} states, but the limit is "
            f"{MAX_LISTED:.3g}; BeliefPropagation, MeanField and Gibbs do not"
        )
    owners = run_of(counts := counts.astype(np.int64))
    cells, rows = ranges(np.zeros_like(counts), counts), run_of(arities[owners])
    slots = ranges(structure.scope_starts[factors][owners], arities[owners])
    states = cells[rows] // table_strides(structure)[slots] % sizes[slots]
    return Listing(factors[owners], rows, slots, states)
