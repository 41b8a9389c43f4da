"""A graph as a few index arrays, so that a round of messages is gathers and no scatter.

Variables of one width form a bank, and factors of one shape a group. An edge joins a factor to one
of its variables, and its message is a column in that variable's bank.
"""

from collections.abc import Iterator
from functools import lru_cache

import equinox as eqx
import numpy as np
from jaxtyping import Int

from tractax.core.arrays import Indices, ranges, starts_of
from tractax.graphs.structure import Structure

_FEW_SHAPES, _FEW_TABLES = 8, 4


class Group(eqx.Module):
    """Attributes:
    entries: The position of each entry among the parameters, or -1 for a zero.
    slots: The position of each edge in `Structure.scope_variables`.
    spans: For each axis, its bank and the first column of its messages there.
    """

    entries: Int[np.ndarray, "*widths #factors"]
    slots: Int[np.ndarray, "arity factors"]
    spans: tuple[tuple[int, int], ...] = eqx.field(static=True)


class Bank(eqx.Module):
    """Its last message is a spare, which is zero.

    Attributes:
        states: Each variable's entries in the domain; -1 for padding.
        slots, owners: For each message, its edge and the column of its variable.
        inboxes: The messages of each variable, in blocks of about one degree.
    """

    states: Int[np.ndarray, "width variables"]
    slots: Int[np.ndarray, " messages"]
    owners: Int[np.ndarray, " messages"]
    inboxes: tuple[Int[np.ndarray, "degree block"], ...]


class Layout(eqx.Module):
    """Attributes:
    lone: For each entry of a factor on under two variables, its parameter, and its entry in the
        domain, or one past the end for a constant.
    places: Where each entry of the domain is in the flattened banks.
    """

    groups: tuple[Group, ...]
    banks: tuple[Bank, ...]
    lone: Int[np.ndarray, "2 entries"]
    places: Int[np.ndarray, " states"]
    has_zeros: bool = eqx.field(static=True)


@lru_cache(maxsize=8)
def layout_of(structure: Structure) -> Layout:
    domain = structure.domain
    shapes = list(_by_shape(structure, widths := domain.cardinalities))
    if len(shapes) > _FEW_SHAPES:  # each shape is compiled, so many are rounded to a few
        shapes = list(_by_shape(structure, widths := _power_of_two(widths)))
    distinct = np.unique(widths).tolist()
    edges: list[list[Indices]] = [[] for _ in distinct]
    groups = []
    for shape, factors, slots in shapes:
        for entries, own in _tables(structure, shape, factors, slots):
            spans = []
            for bank, edge in zip(map(distinct.index, shape), own, strict=True):
                spans.append((bank, sum(map(len, edges[bank]))))
                edges[bank].append(edge)
            groups.append(Group(_small(entries), _small(own), tuple(spans)))
    banks = [
        _bank(structure, width, np.flatnonzero(widths == width), np.concatenate([[], *own]))
        for width, own in zip(distinct, edges, strict=True)
    ]
    states = np.concatenate([bank.states.ravel() for bank in banks])
    places = np.empty(domain.state_count, np.int32)
    places[states[states >= 0]] = np.flatnonzero(states >= 0)
    has_zeros = any((group.entries < 0).any() for group in groups)
    return Layout(tuple(groups), tuple(banks), _lone(structure), places, has_zeros)


def _by_shape(
    structure: Structure, widths: Indices
) -> Iterator[tuple[list[int], Indices, Indices]]:
    """The factors on several variables, and their slots, with the axes in order of width."""
    for arity in np.unique(structure.arities[structure.arities > 1]):
        factors = np.flatnonzero(structure.arities == arity)
        slots = structure.scope_starts[factors] + np.arange(arity)[:, None]
        own = widths[structure.scope_variables[slots]]
        slots = np.take_along_axis(slots, own.argsort(axis=0, kind="stable"), axis=0)
        own.sort(axis=0)
        for chosen in _alike(own):
            yield own[:, chosen[0]].tolist(), factors[chosen], slots[:, chosen]


def _alike(keys: Int[np.ndarray, "parts items"]) -> list[Indices]:
    """The items, in sets with equal keys."""
    order = np.lexsort(keys)
    return np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0)))


def _tables(
    structure: Structure, shape: list[int], factors: Indices, slots: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Entries and slots: a table for each factor, or a group for each of a few shared ones."""
    tables, axes = structure.table_of[factors], slots - structure.scope_starts[factors]
    sizes = structure.domain.cardinalities[structure.scope_variables[slots]]
    is_shared = len(np.unique(tables)) <= min(_FEW_TABLES, len(factors) // 2)
    for chosen in _alike(np.vstack([tables, axes, sizes])) if is_shared else [slice(None)]:
        shown = chosen[:1] if isinstance(chosen, np.ndarray) else chosen
        cells = structure.table_starts[tables[shown]]
        for axis, states in enumerate(np.indices(shape, sparse=True)):
            stride = np.where(axes[:, shown] > axes[axis, shown], sizes[:, shown], 1).prod(axis=0)
            # Padding repeats the last state, which leaves a table's range as it was.
            cells = cells + stride * np.minimum(states[..., None], sizes[axis, shown] - 1)
        yield structure.parameter_of[cells], slots[:, chosen]


def _bank(structure: Structure, width: int, variables: Indices, slots: np.ndarray) -> Bank:
    domain, slots = structure.domain, slots.astype(np.int64)
    owners = structure.scope_variables[slots]
    degrees = np.bincount(owners, minlength=len(domain))
    rounded = _power_of_two(degrees).clip(min(4, degrees.max()) or 1)
    blocks = [variables[own] for own in _alike(rounded[variables][None])]
    variables, columns = np.concatenate(blocks), np.empty(len(domain), np.int64)
    columns[variables] = np.arange(len(variables))
    by_owner, firsts = np.append(np.argsort(owners, kind="stable"), len(slots)), starts_of(degrees)
    inboxes = []
    for block in blocks:
        turns = np.arange(rounded[block].max())[:, None]
        inboxes.append(
            _small(by_owner[np.where(turns < degrees[block], firsts[block] + turns, -1)])
        )
    steps = np.arange(width)[:, None]
    states = np.where(steps < domain.cardinalities[variables], domain.starts[variables] + steps, -1)
    spare = np.append(slots, 0), np.append(columns[owners], 0)
    return Bank(_small(states), _small(spare[0]), _small(spare[1]), tuple(inboxes))


def _lone(structure: Structure) -> Indices:
    factors, domain = np.flatnonzero(structure.arities < 2), structure.domain
    tables = structure.table_of[factors]
    sizes = np.diff(structure.table_starts)[tables]
    variables = np.append(structure.scope_variables, 0)[structure.scope_starts[factors]]
    starts = domain.starts[np.where(structure.arities[factors], variables, -1)]
    parameters = structure.parameter_of[ranges(structure.table_starts[tables], sizes)]
    return _small(np.stack([parameters, ranges(starts, sizes)]))


def _power_of_two(counts: Indices) -> Indices:
    return 2 ** np.ceil(np.log2(counts.clip(1))).astype(np.int64)


def _small(indices: np.ndarray) -> Indices:
    return np.ascontiguousarray(indices, np.int32)
