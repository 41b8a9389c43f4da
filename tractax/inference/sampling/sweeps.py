"""A Gibbs sweep as gathers: variables that share no factor are drawn together.

Variables of about one width and degree form a shelf. Each colour of a shelf is cut into chunks of
one size, so the program does not grow with the colours. States are held in the order of the chunks.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tractax.core.arrays import (
    Indices,
    alike,
    drawn,
    power_of_two,
    run_of,
    small,
    starts_of,
    stored,
    take,
)
from tractax.core.reductions import top, total
from tractax.graphs.colouring import colours_of
from tractax.graphs.skeleton import RULES, Skeleton, entry_under

PENALTY = 2.0**90
"""The nats that a zero costs. From a possible state it is as good as infinite, and from any other a
sweep moves to fewer zeros."""
_FEW_WIDTHS, _UNROLLED, _CHUNK_OVERHEAD = 3, 4, 32

Placed = Int[Array, "places chains"]


class Chunks(eqx.Module):
    """Each variable's factors. Padding has no strides, and starts one past the last entry.

    Attributes:
        states: Each variable's entries in the domain; -1 for padding.
        neighbours, strides: The places and strides of the factors' other variables.
    """

    states: Int[np.ndarray, "chunks width size"]
    starts: Int[np.ndarray, "chunks degree size"]
    own_strides: Int[np.ndarray, "chunks degree size"]
    rules: Int[np.ndarray, "chunks degree size"]
    neighbours: Int[np.ndarray, "chunks others degree size"]
    strides: Int[np.ndarray, "chunks others degree size"]
    first: int = eqx.field(static=True)
    used_rules: tuple[int, ...] = eqx.field(static=True)

    def terms(self, entries: Array, others: Array) -> Float[Array, "degree width size chains"]:
        """For one chunk, each factor's entry at each state, given those of the other variables."""
        steps = np.arange(len(self.states), dtype=np.int32)[:, None, None]
        totals = total(others.astype(np.int32) * self.strides[..., None])[:, None]
        cells = totals = totals + steps * self.own_strides[:, None, :, None]
        for rule in self.used_rules:
            is_ruled = self.rules[:, None, :, None] == rule
            cells = jnp.where(is_ruled, entry_under(RULES[rule], totals), cells)
        return take(entries, self.starts[:, None, :, None] + cells)


class Shelves(eqx.Module):
    """Attributes:
    places: Where each variable is in a state.
    variables: The inverse, with any variable for padding.
    entries: Where each state of the domain is in the shelves' `states`, laid end to end.
    """

    shelves: tuple[Chunks, ...]
    places: Int[np.ndarray, " V"]
    variables: Int[np.ndarray, " places"]
    entries: Int[np.ndarray, " states"]
    is_ising: bool = eqx.field(static=True)

    def placed(self, states: Int[Array, "V chains"]) -> Placed:
        is_narrow = max(own.states.shape[1] for own in self.shelves) < 128
        return take(states, self.variables).astype(np.int8 if is_narrow else np.int32)

    def in_order(self, states: Placed) -> Int[Array, "V chains"]:
        return take(states, self.places).astype(np.int32)

    def split(self, values: Array) -> list[Array]:
        """For each shelf, `[chunks, size, chains]`."""
        shapes = [(own.first, *own.states.shape[::2]) for own in self.shelves]
        return [values[first : first + n * size].reshape(n, size, -1) for first, n, size in shapes]

    def flattened(self, parts: list[Float[Array, "chunks width size chains"]]) -> Array:
        return take(jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in parts]), self.entries)


@lru_cache(maxsize=8)
def shelves_of(skeleton: Skeleton) -> Shelves:
    structure, sizes = skeleton.structure, skeleton.structure.domain.cardinalities
    factors, members = run_of(structure.arities), structure.scope_variables
    slots = np.flatnonzero(structure.arities[factors] > 1)
    slots = slots[np.argsort(members[slots], kind="stable")]
    degrees = np.bincount(members[slots], minlength=len(sizes))
    widths = sizes if len(np.unique(sizes)) <= _FEW_WIDTHS else power_of_two(sizes)
    classes = np.ceil(np.log2(degrees.clip(4)) / 2)
    grids = [
        _chunked(own, colours_of(structure)[own]) for own in alike(np.stack([widths, classes]))
    ]
    variables = np.concatenate([grid.ravel() for grid in grids])
    places = np.empty(len(sizes), np.int64)
    places[variables[variables >= 0]] = np.flatnonzero(variables >= 0)

    # A last factor, on no variable, stands for all the padding.
    slots, firsts = np.append(slots, len(members)), starts_of(degrees)
    factors, arities = np.append(factors, -1), np.append(structure.arities, 0)
    strides, homes = np.append(skeleton.strides, 0), np.append(places[members], 0)
    starts = np.append(structure.table_starts[structure.table_of], len(structure.support))
    rules, shelves = np.pad(skeleton.factor_rules, (0, 1)), []
    for grid, first in zip(grids, starts_of([grid.size for grid in grids]).tolist(), strict=False):
        is_real, grid = grid[:, None] >= 0, grid[:, None]
        turns = np.arange(degrees[grid[is_real]].max(initial=1))[:, None]
        own = slots[np.where(is_real & (turns < degrees[grid]), firsts[grid] + turns, -1)]
        factor = factors[own]
        axes = np.arange(arities[factor].max(initial=2) - 1)[:, None, None]
        others = structure.scope_starts[factor][:, None] + axes
        others += others >= own[:, None]
        others = np.where(axes < arities[factor][:, None] - 1, others, -1)
        steps = np.arange(widths[grid[is_real]].max())[:, None]
        states = np.where(
            is_real & (steps < sizes[grid]), structure.domain.starts[grid] + steps, -1
        )
        arrays = states, starts[factor], strides[own], rules[factor], homes[others], strides[others]
        used = tuple(sorted({*np.unique(rules[factor]).tolist()} - {0}))
        shelves.append(Chunks(*map(small, arrays), first=first, used_rules=used))
    states = np.concatenate([own.states.ravel() for own in shelves])
    entries = np.empty(structure.domain.state_count, np.int32)
    entries[states[states >= 0]] = np.flatnonzero(states >= 0)
    is_ising = bool((sizes == 2).all() and arities.max() <= 2)
    return Shelves(tuple(shelves), small(places), small(variables.clip(0)), entries, is_ising)


def _chunked(variables: Indices, colours: Indices) -> Int[np.ndarray, "chunks size"]:
    sets = [variables[own] for own in alike(colours[None])]
    lengths = np.array(list(map(len, sets)))
    options = np.unique(-(-lengths.max() // np.arange(1, 33)))
    size = min(options, key=lambda size: (-(-lengths // size)).sum() * (size + _CHUNK_OVERHEAD))
    padded = [np.pad(own, (0, -len(own) % int(size)), constant_values=-1) for own in sets]
    return np.concatenate(padded).reshape(-1, size)


def penalised(logs: Array) -> Array:
    return jnp.maximum(logs, -PENALTY)


def quick(key: PRNGKeyArray) -> PRNGKeyArray:
    """On a CPU, Philox takes half the time of JAX's usual generator."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl="philox4x32")


def conditionals(plan: Shelves, entries: Array, fields: Array, states: Placed) -> Array:
    """Each state's log weight given the other variables, `[states, chains]`."""
    entries = jnp.append(penalised(entries), 0)

    def of_chunk(chunk: Chunks) -> Array:
        return _logits(chunk, entries, _fields(chunk, fields), states)

    return plan.flattened([lax.map(of_chunk, shelf) for shelf in plan.shelves])


def sweeper(plan: Shelves, entries: Array, fields: Array) -> Callable[..., Placed]:
    """`sweep(key, states, is_held=None)` draws each variable once, given the others."""
    entries = jnp.append(penalised(entries), 0)
    tables = [_fields(shelf, fields) for shelf in plan.shelves]
    if plan.is_ising:
        tables = [
            jax.vmap(_contrasts, (0, None, 0))(shelf, entries, own)
            for shelf, own in zip(plan.shelves, tables, strict=True)
        ]

    def turn(states: Placed, given: tuple) -> tuple[Placed, None]:
        start, chunk, table, uniform, is_held = given
        if plan.is_ising:
            field, contrasts = table
            picked = jnp.where(
                stored(_neighbours(chunk, states))[0] > 0, contrasts[1], contrasts[0]
            )
            new = uniform * (1 + jnp.exp(-field - total(picked))) < 1
        else:
            logits = stored(_logits(chunk, entries, table, states))
            new = drawn(jnp.moveaxis(jnp.exp(logits - top(logits)), 0, -1), uniform)
        new = new.astype(states.dtype)
        if is_held is not None:
            new = jnp.where(is_held, lax.dynamic_slice_in_dim(states, start, len(new)), new)
        # XLA vectorises the draws only if they are fused with no gather and no write in place.
        return lax.dynamic_update_slice_in_dim(states, stored(new), start, 0), None

    def sweep(key: PRNGKeyArray, states: Placed, is_held: Any = None) -> Placed:
        uniforms = plan.split(stored(jax.random.uniform(key, states.shape, entries.dtype)))
        held = [None] * len(tables) if is_held is None else plan.split(is_held)
        for shelf, *rest in zip(plan.shelves, tables, uniforms, held, strict=True):
            count, _, size = shelf.states.shape
            given = shelf.first + size * np.arange(count, dtype=np.int32), shelf, *rest
            states = lax.scan(turn, states, given, unroll=count <= _UNROLLED)[0]
        return states

    return sweep


def _fields(chunks: Chunks, fields: Array) -> Float[Array, "... width size 1"]:
    return jnp.where(chunks.states < 0, -jnp.inf, take(fields, chunks.states))[..., None]


def _neighbours(chunk: Chunks, states: Placed) -> Int[Array, "others degree size chains"]:
    if states.shape[1] == 1:  # single entries are quicker to gather than rows
        return take(states[:, 0], chunk.neighbours)[..., None]
    return take(states, chunk.neighbours)


def _logits(chunk: Chunks, entries: Array, fields: Array, states: Placed) -> Array:
    return fields + total(chunk.terms(entries, _neighbours(chunk, states)))


def _contrasts(chunk: Chunks, entries: Array, fields: Array) -> tuple[Array, Array]:
    """The log odds of a bit from its field, and from each neighbour in each of its two states."""
    terms = chunk.terms(entries, jnp.arange(2).reshape(1, 1, 1, 2))
    return fields[1] - fields[0], jnp.moveaxis(terms[:, 1] - terms[:, 0], -1, 0)[..., None]
