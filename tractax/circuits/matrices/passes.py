"""The loop up through the partitions, and the loop down. Units are the last axis throughout."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from tractax.circuits.matrices.arithmetic import Arithmetic, Scales, Vectors, shifted
from tractax.circuits.matrices.program import ONES, Program, at_once, program_of
from tractax.circuits.structures.regions import Regions
from tractax.core.arrays import entry, over_runs, take

_put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class Tile(NamedTuple):
    """Rows of evidence and their weights: matrices in the arithmetic, and the rest as logarithms.

    A table is still to be divided by its `totals`. `soft` is only on numeric leaves.
    """

    states: Int[Array, "V rows"]
    matrices: Float[Array, "partitions fan_in units"]
    tables: Float[Array, "states units"]
    totals: Float[Array, "tables units"]
    soft: Float[Array, "rows entries"] | None


class Leaf(NamedTuple):
    """A row of `Program.leaves`."""

    variable: Int[Array, ""]
    start: Int[Array, ""]
    entry: Int[Array, ""]
    size: Int[Array, ""]
    table: Int[Array, ""]


class Record(NamedTuple):
    """What the way down needs of a partition.

    Attributes:
        shares: Where regions have several partitions: this one's part of the sum so far, and the
            part of those before it.
    """

    products: list[Vectors]
    outputs: Vectors
    shares: tuple[Vectors, Vectors] | None


class Upward(NamedTuple):
    """Attributes:
    records: Stacked over the partitions.
    least: The least output of any partition.
    """

    log_z: Scales
    records: Record
    least: Float[Array, "..."]


def inputs_of(arithmetic: Arithmetic, products: list[Vectors]) -> Vectors:
    if len(products) == 1:
        return products[0]
    pairs = arithmetic.multiply(products[0][:, :, None], products[1][:, None, :])
    return pairs.reshape(len(pairs), -1)


def _on_device(regions: Regions) -> Program:
    return jax.tree.map(jnp.asarray, program_of(regions))


def upward(regions: Regions, arithmetic: Arithmetic, tile: Tile) -> Upward:
    program, arity = _on_device(regions), regions.arities.shape[1]
    shape, dtype, wide = (
        (tile.states.shape[1], regions.width),
        tile.matrices.dtype,
        jnp.result_type(float),
    )

    most_leaves, most_messages = at_once(regions)
    known = program_of(regions)
    is_short = (
        np.diff(known.leaf_starts).max() <= most_leaves
        and np.diff(known.message_starts).max() <= most_messages
    )
    # With few states, it is quicker to finish the tables once than to do so for each row.
    is_small = len(tile.tables) < shape[0] * len(regions.leaf_variables) // 4
    tables = tile.tables - over_runs(tile.totals, regions.runs[1]) if is_small else tile.tables
    factors = arithmetic.of_logs(tables.astype(dtype)) if is_small and tile.soft is None else None

    def leaves(first: Array, end: Array, tables: Array, one: float) -> list[Vectors]:
        """The values of a group of leaves from `first`; `one` for a gap, and from `end` on."""
        found = []
        for n in range(most_leaves):
            leaf, own = Leaf(*entry(program.leaves, first + n)), jnp.zeros(shape, dtype)
            if len(tables):
                states = entry(tile.states, jnp.maximum(leaf.variable, 0))
                counts = (states >= 0) & (leaf.size > 0) & (first + n < end)
                own = take(tables, leaf.start + jnp.maximum(states, 0)).astype(dtype)
                own = own if is_small else own - entry(tile.totals, leaf.table)[None]
                own = jnp.where(counts[:, None], own, one)
            if tile.soft is not None:
                given = lax.dynamic_slice_in_dim(tile.soft, leaf.entry, regions.width, axis=1)
                own = jnp.where((leaf.variable < 0) & (first + n < end), given, own)
            found.append(own)
        return found

    def leaf_logs(first: Array, end: Array) -> Vectors:
        return reduce(jnp.add, leaves(first, end, tables, 0))

    def product(number: Array, buffer: Array, scales: Array) -> tuple[Vectors, Scales]:
        first, end = (entry(program.leaf_starts, number + n) for n in (0, 1))
        since, until = (entry(program.message_starts, number + n) for n in (0, 1))

        def short() -> tuple[Vectors, Scales]:
            logs, top = leaf_logs(first, end), jnp.zeros(shape[0], wide)
            if tile.soft is not None:  # densities may exceed one, or all be tiny
                logs, top = shifted(logs)
            own = (
                [arithmetic.of_logs(logs)]
                if factors is None
                else leaves(first, end, factors, arithmetic.one)
            )
            slots = [
                jnp.where(since + n < until, entry(program.messages, since + n), ONES)
                for n in range(most_messages)
            ]
            own += [entry(buffer, slot) for slot in slots]
            return reduce(arithmetic.multiply, own), sum((entry(scales, s) for s in slots), top)

        def long() -> tuple[Vectors, Scales]:
            """In logarithms, since an entry that falls far behind may yet win."""

            def with_message(at: Array, so_far: tuple) -> tuple:
                slot = entry(program.messages, at)
                logs = arithmetic.to_logs(entry(buffer, slot))
                return so_far[0] + logs, so_far[1] + entry(scales, slot)

            def with_leaves(group: Array, logs: Array) -> Array:
                return logs + leaf_logs(first + group * most_leaves, end)

            zeros = jnp.zeros(shape, wide), jnp.zeros(shape[0], wide)
            logs, scale = lax.fori_loop(since, until, with_message, zeros)
            groups = (end - first + most_leaves - 1) // most_leaves
            logs, top = shifted(lax.fori_loop(np.int32(0), groups, with_leaves, logs))
            return arithmetic.of_logs(logs.astype(dtype)), scale + top

        if is_short:
            return short()
        return lax.cond((end - first > most_leaves) | (until - since > most_messages), long, short)

    def joined(old: tuple[Vectors, Scales], new: tuple[Vectors, Scales]) -> tuple:
        """The sum of two partitions, its scale, and their shares of it."""
        scale = jnp.maximum(old[1], new[1])
        parts = [
            arithmetic.multiply(values, arithmetic.of_logs((own - scale).astype(dtype))[:, None])
            for values, own in (new, old)
        ]
        total = arithmetic.add(*parts)
        return total, scale, tuple(arithmetic.ratio(part, total) for part in parts)

    def step(carried: tuple, number: Array) -> tuple[tuple, Record]:
        buffer, scales, least = carried
        found = [product(number * arity + n, buffer, scales) for n in range(arity)]
        products, scale = [values for values, _ in found], reduce(jnp.add, (x for _, x in found))
        outputs = arithmetic.through(inputs_of(arithmetic, products), entry(tile.matrices, number))
        target, total, shares = entry(program.targets, number), outputs, None
        if not known.opens.all():
            total, scale, shares = lax.cond(
                entry(program.opens, number),
                lambda: (outputs, scale, (jnp.ones_like(outputs), jnp.zeros_like(outputs))),
                lambda: joined((entry(buffer, target), entry(scales, target)), (outputs, scale)),
            )
        message, top = arithmetic.rescaled(total)
        following = _put(buffer, message, target), _put(scales, scale + top, target)
        return (*following, jnp.minimum(least, outputs)), Record(products, outputs, shares)

    slots, root = known.targets.max() + 1, known.targets[-1]
    ones = jnp.full((slots, *shape), arithmetic.one, dtype)
    start = ones, jnp.zeros((slots, shape[0]), wide), ones[0]
    numbers = jnp.arange(len(regions.targets), dtype=np.int32)
    (buffer, scales, least), records = lax.scan(step, start, numbers)
    return Upward(scales[root] + arithmetic.to_logs(buffer[root, :, 0]), records, least)


class Descent(NamedTuple):
    """What passes from the root to the leaves: flows, or the unit that each walk has reached.

    Attributes:
        nothing: What a region has before any parent is visited.
        merge: Joins what two parents send.
        split: `(number, record, arrived)` gives what each product gets, what is left for the
            region's other partitions, and a result to keep.
        absorb: `(total, position, leaf, arrived)` gives the next total.
    """

    nothing: float
    merge: Callable[[Array, Array], Array]
    split: Callable[[Array, Record, Array], tuple[list[Array], Array | None, Any]]
    absorb: Callable[[Any, Array, Leaf, Array], Any]


def downward(
    regions: Regions, records: Record, descent: Descent, at_root: Array, total: Any
) -> tuple[Any, Any]:
    """The total over the leaves, and the partitions' results."""
    program, known, arity = _on_device(regions), program_of(regions), regions.arities.shape[1]
    used = regions.operands[regions.operands >= 0]
    is_tree = len(np.unique(used)) == len(used)

    def step(carried: tuple, partition: tuple[Array, Record]) -> tuple[tuple, Any]:
        (buffer, total), (number, record) = carried, partition
        target = entry(program.targets, number)
        sent, left, kept = descent.split(number, record, entry(buffer, target))
        if left is not None:  # its first partition leaves nothing, which frees the slot
            buffer = _put(buffer, left, target)
        elif not is_tree:
            buffer = _put(buffer, jnp.full_like(at_root, descent.nothing), target)
        for n, arrived in enumerate(sent):

            def to_region(at: Array, buffer: Array, arrived: Array = arrived) -> Array:
                slot = entry(program.messages, at)
                return _put(
                    buffer,
                    arrived if is_tree else descent.merge(entry(buffer, slot), arrived),
                    slot,
                )

            def to_leaf(at: Array, total: Any, arrived: Array = arrived) -> Any:
                return descent.absorb(total, at, Leaf(*entry(program.leaves, at)), arrived)

            def span(starts: Array, product: Array = number * arity + n) -> tuple[Array, Array]:
                return entry(starts, product), entry(starts, product + 1)

            buffer = lax.fori_loop(*span(program.message_starts), to_region, buffer)
            total = lax.fori_loop(*span(program.leaf_starts), to_leaf, total)
        return (buffer, total), kept

    empty = jnp.full((known.targets.max() + 1, *at_root.shape), descent.nothing, at_root.dtype)
    start = empty.at[known.targets[-1]].set(at_root), total
    numbers = jnp.arange(len(regions.targets), dtype=np.int32)
    (_, total), kept = lax.scan(step, start, (numbers, records), reverse=True)
    return total, kept
