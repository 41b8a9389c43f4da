"""A graph as a few index arrays, so that a round of messages is gathers and no scatter.

Variables of one width form a bank, and factors of one shape a group. An edge joins a factor to one
of its variables, and its message is a column in that variable's bank.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from tractax.core.arrays import Indices, alike, power_of_two, small, starts_of
from tractax.graphs.skeleton import RULES, Skeleton, slots_of
from tractax.graphs.structure import Structure

_FEW_SHAPES, _FEW_TABLES = 8, 4


class Group(eqx.Module):
    """Attributes:
    entries: The position of each entry of each table. Under a rule, a table has one axis.
    slots: The position of each edge in `Structure.scope_variables`.
    spans: For each axis, its bank and the first column of its messages there.
    """

    entries: Int[np.ndarray, "*widths #factors"]
    slots: Int[np.ndarray, "arity factors"]
    spans: tuple[tuple[int, int], ...] = eqx.field(static=True)
    rule: Any = eqx.field(static=True)


class Bank(eqx.Module):
    """Its last message is a spare, which is zero.

    Attributes:
        states: Each variable's entries in the domain; -1 for padding.
        slots, owners: For each message, its edge and the column of its variable.
        inboxes: The messages of each variable, in blocks of about one degree.
    """

    variables: Int[np.ndarray, " variables"]
    states: Int[np.ndarray, "width variables"]
    slots: Int[np.ndarray, " messages"]
    owners: Int[np.ndarray, " messages"]
    inboxes: tuple[Int[np.ndarray, "degree block"], ...]


class Layout(eqx.Module):
    """Attributes:
    columns: Where each variable is in the banks, side by side.
    places: Where each entry of the domain is in the flattened banks.
    """

    groups: tuple[Group, ...]
    banks: tuple[Bank, ...]
    columns: Int[np.ndarray, " V"]
    places: Int[np.ndarray, " states"]
    has_zeros: bool = eqx.field(static=True)


@lru_cache(maxsize=8)
def layout_of(skeleton: Skeleton) -> Layout:
    structure, domain = skeleton.structure, skeleton.structure.domain
    shapes = list(_by_shape(skeleton, widths := domain.cardinalities))
    if len(shapes) > _FEW_SHAPES and skeleton.rules == RULES:
        # Each shape is compiled, so many are rounded to a few.
        shapes = list(_by_shape(skeleton, widths := power_of_two(widths)))
    distinct = np.unique(widths).tolist()
    edges: list[list[Indices]] = [[] for _ in distinct]
    groups = []
    for rule, shape, factors, slots in shapes:
        for entries, own in (_ruled if rule else _tables)(structure, shape, factors, slots):
            spans = []
            for bank, edge in zip(map(distinct.index, shape), own, strict=True):
                spans.append((bank, sum(map(len, edges[bank]))))
                edges[bank].append(edge)
            groups.append(Group(small(entries), small(own), tuple(spans), rule))
    banks = [
        _bank(structure, width, np.flatnonzero(widths == width), np.concatenate([[], *own]))
        for width, own in zip(distinct, edges, strict=True)
    ]
    states = np.concatenate([bank.states.ravel() for bank in banks])
    places = np.empty(domain.state_count, np.int32)
    places[states[states >= 0]] = np.flatnonzero(states >= 0)
    columns = np.argsort(np.concatenate([bank.variables for bank in banks]))
    has_zeros = bool(structure.has_zeros[structure.arities > 1].any())
    return Layout(tuple(groups), tuple(banks), small(columns), places, has_zeros)


def _by_shape(
    skeleton: Skeleton, widths: Indices
) -> Iterator[tuple[Any, list[int], Indices, Indices]]:
    """The factors on several variables, and their slots, with the axes in order of width."""
    structure = skeleton.structure
    for arity in np.unique(structure.arities[structure.arities > 1]):
        factors = np.flatnonzero(structure.arities == arity)
        slots, rules = slots_of(structure, factors, arity), skeleton.factor_rules[factors]
        own = widths[structure.scope_variables[slots]]
        slots = np.take_along_axis(slots, own.argsort(axis=0, kind="stable"), axis=0)
        own.sort(axis=0)
        for chosen in alike(np.vstack([rules, own])):
            rule, shape = skeleton.rules[rules[chosen[0]]], own[:, chosen[0]].tolist()
            yield rule, shape, factors[chosen], slots[:, chosen]


def _ruled(
    structure: Structure, shape: list[int], factors: Indices, slots: Indices
) -> Iterator[tuple[Indices, Indices]]:
    tables = structure.table_of[factors]
    tables = tables[:1] if (tables == tables[0]).all() else tables
    size = structure.table_starts[tables[0] + 1] - structure.table_starts[tables[0]]
    yield structure.table_starts[tables] + np.arange(int(size))[:, None], slots


def _tables(
    structure: Structure, shape: list[int], factors: Indices, slots: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Entries and slots: a table for each factor, or a group for each of a few shared ones."""
    tables, axes = structure.table_of[factors], slots - structure.scope_starts[factors]
    sizes = structure.domain.cardinalities[structure.scope_variables[slots]]
    is_shared = len(np.unique(tables)) <= min(_FEW_TABLES, len(factors) // 2)
    for chosen in alike(np.vstack([tables, axes, sizes])) if is_shared else [slice(None)]:
        shown = chosen[:1] if isinstance(chosen, np.ndarray) else chosen
        cells = structure.table_starts[tables[shown]]
        for axis, states in enumerate(np.indices(shape, sparse=True)):
            stride = np.where(axes[:, shown] > axes[axis, shown], sizes[:, shown], 1).prod(axis=0)
            # Padding repeats the last state, which leaves a table's range as it was.
            cells = cells + stride * np.minimum(states[..., None], sizes[axis, shown] - 1)
        yield cells, slots[:, chosen]


def _bank(structure: Structure, width: int, variables: Indices, slots: np.ndarray) -> Bank:
    domain, slots = structure.domain, slots.astype(np.int64)
    owners = structure.scope_variables[slots]
    degrees = np.bincount(owners, minlength=len(domain))
    rounded = power_of_two(degrees).clip(min(4, degrees.max()) or 1)
    blocks = [variables[own] for own in alike(rounded[variables][None])]
    variables, columns = np.concatenate(blocks), np.empty(len(domain), np.int64)
    columns[variables] = np.arange(len(variables))
    by_owner, firsts = np.append(np.argsort(owners, kind="stable"), len(slots)), starts_of(degrees)
    inboxes = []
    for block in blocks:
        turns = np.arange(rounded[block].max())[:, None]
        inboxes.append(small(by_owner[np.where(turns < degrees[block], firsts[block] + turns, -1)]))
    steps = np.arange(width)[:, None]
    states = np.where(steps < domain.cardinalities[variables], domain.starts[variables] + steps, -1)
    spare = np.append(slots, 0), np.append(columns[owners], 0)
    return Bank(*map(small, (variables, states, *spare)), inboxes=tuple(inboxes))
