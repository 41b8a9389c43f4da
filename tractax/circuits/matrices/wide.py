"""The passes in plain floats, a stage of partitions at a time, with no branch and no inner loop.

A product is kept as logarithms whose largest is zero. It starts with all its leaves, and each
region adds itself to the products that it is in, so their number of operands does not matter.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from tractax.circuits.matrices.arithmetic import Plain, shifted
from tractax.circuits.matrices.passes import (
    Descent,
    Leaf,
    Record,
    Tile,
    Upward,
    inputs_of,
    joined,
)
from tractax.circuits.matrices.program import MOST_AT_ONCE, program_of
from tractax.circuits.matrices.stages import Stages, stages_of
from tractax.circuits.structures.regions import Regions
from tractax.core.arrays import Indices, ranges, run_of, take


class Records(NamedTuple):
    """Every slot after the way up, and the `Record.shares` of each stage's members."""

    logs: Float[Array, "slots rows units"]
    shares: tuple[Array, Array] | None


def _product_slots(regions: Regions, stages: Stages) -> Indices:
    return (np.arange(len(regions.targets))[:, None] * stages.span + _arity(regions)).ravel()


def _arity(regions: Regions) -> Indices:
    return np.arange(regions.arities.shape[1], dtype=np.int32)


def _with_leaves(regions: Regions, stages: Stages, tile: Tile) -> tuple[Array, Array]:
    """The logarithms and the scale of each slot, before any region is added."""
    program, slots = program_of(regions), _product_slots(regions, stages)
    firsts, counts = np.zeros((2, stages.root + 2), np.int32)
    firsts[slots], counts[slots] = program.leaf_starts[:-1], np.diff(program.leaf_starts)

    @jax.vmap
    def logs_of(leaf: Any, is_real: Any) -> Array:
        return tile.leaf_logs(Leaf(*leaf), is_real)

    usual = min(counts.max(), MOST_AT_ONCE)
    logs = reduce(jnp.add, (logs_of(program.leaves[firsts + n], n < counts) for n in range(usual)))
    if (extra := counts - np.minimum(counts, usual)).any():  # long sums need doubles
        others = logs_of(program.leaves[ranges(firsts + usual, extra)], np.ones(extra.sum(), bool))
        logs = logs.astype(float).at[run_of(extra)].add(others, indices_are_sorted=True)
    logs, tops = jax.vmap(shifted)(logs)
    is_empty_sum = np.zeros((len(counts), 1), bool)
    if stages.span > len(_arity(regions)):
        is_empty_sum[stages.span - 1 : stages.root : stages.span, 0] = program.opens
    return logs.astype(tile.totals.dtype), jnp.where(is_empty_sum, -jnp.inf, tops.astype(float))


def _products(regions: Regions, stages: Stages, logs: Array, number: Array) -> list[Array]:
    return [jnp.exp(take(logs, number * stages.span + n)) for n in _arity(regions)]


def upward(regions: Regions, tile: Tile) -> Upward:
    stages, arity = stages_of(regions, tile.states.shape[1]), _arity(regions)

    def result(logs: Array, scales: Array, number: Array) -> tuple:
        inputs = inputs_of(Plain, _products(regions, stages, logs, number))
        outputs = Plain.through(inputs, tile.matrix(regions, Plain, number))
        scale = take(scales, number * stages.span + arity).sum(axis=0)
        if stages.span == len(arity):
            return outputs, outputs, scale, None
        so_far = number * stages.span + len(arity)
        old = jnp.exp(take(logs, so_far)), take(scales, so_far)
        return outputs, *joined(Plain, old, (outputs, scale))

    def step(carried: tuple, stage: tuple[Array, Array]) -> tuple[tuple, Any]:
        (logs, scales, least), (members, receivers) = carried, stage
        outputs, totals, scale, shares = jax.vmap(partial(result, logs, scales))(members)
        own, top = jax.vmap(jax.vmap(shifted))(take(logs, receivers) + jnp.log(totals)[:, None])
        scale = take(scales, receivers) + scale[:, None] + top
        logs, scales = _put(logs, receivers, own), _put(scales, receivers, scale)
        return (logs, scales, jnp.minimum(least, outputs.min(axis=-1))), shares

    logs, scales = _with_leaves(regions, stages, tile)
    least = jnp.ones((stages.members.shape[1], logs.shape[1]), logs.dtype)
    (logs, scales, least), shares = lax.scan(step, (logs, scales, least), stages[:2])
    return Upward(scales[stages.root] + logs[stages.root, :, 0], Records(logs, shares), least)


def downward(
    regions: Regions, records: Records, descent: Descent, at_root: Array, total: Any
) -> tuple[Any, Any]:
    """As `passes.downward`. A partition gathers from its receivers, and the leaves come last."""
    stages, program = stages_of(regions, len(at_root)), program_of(regions)

    def split(sent: Array, number: Array, receivers: Array, shares: Any) -> tuple[Array, Any]:
        record = Record(_products(regions, stages, records.logs, number), shares)
        own, left, kept = descent.split(
            number, record, reduce(descent.merge, take(sent, receivers))
        )
        return jnp.stack(own if left is None else [*own, left]), kept

    def step(sent: Array, stage: tuple) -> tuple[Array, Any]:
        members, receivers, shares, slots = stage
        own, kept = jax.vmap(partial(split, sent))(members, receivers, shares)
        return _put(sent, slots, own), kept

    slots = np.full((stages.members.size, stages.span), stages.root + 1, np.int32)
    slots[stages.places] = np.arange(stages.root).reshape(-1, stages.span)
    slots = slots.reshape(*stages.members.shape, -1)
    sent = jnp.full((stages.root + 2, *at_root.shape), descent.nothing, at_root.dtype)
    start, each = sent.at[stages.root].set(at_root), (*stages[:2], records.shares, slots)
    sent, kept = lax.scan(step, start, each, reverse=True)

    owners = _product_slots(regions, stages)[run_of(np.diff(program.leaf_starts))]
    positions, leaves = jnp.arange(len(owners), dtype=np.int32), program.leaves[: len(owners)]
    parts = jax.vmap(descent.at_leaf)(positions, Leaf(*leaves.T), take(sent, owners))
    kept = jax.tree.map(lambda x: take(x.reshape(-1, *x.shape[2:]), stages.places), kept)
    return descent.absorb(total, parts), kept


def _put(array: Array, slots: Array, values: Array) -> Array:
    """The last slot stands for none, and stays as it is."""
    past_the_end = len(array) + np.arange(slots.size, dtype=np.int32).reshape(slots.shape)
    slots = jnp.where(slots == len(array) - 1, past_the_end, slots)
    return array.at[slots].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
