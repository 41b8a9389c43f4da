"""Chains that draw variables, or blocks of them, given all the others."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tractax.circuits import queries
from tractax.core.arrays import stored, take
from tractax.core.errors import require_count
from tractax.core.reductions import finite
from tractax.graphs.cells import factor_values
from tractax.graphs.model import GraphicalModel
from tractax.inference.approximation import Row, indicators
from tractax.inference.partition import Blocks, Partition, checked_blocks, partition_of
from tractax.inference.passing.layout import layout_of
from tractax.inference.passing.propagation import possible_states
from tractax.inference.sampling.chains import Chains, Kernel, Plan
from tractax.inference.sampling.sweeps import PENALTY, Placed, conditionals, penalised, sweeper


@dataclasses.dataclass(frozen=True)
class Gibbs(Chains):
    """Gibbs sampling, in which all the variables of one colour are drawn at once.

    A sweep costs, for each chain, each variable's states times the other variables of its factors.

    Attributes:
        blocks: Sets of names to draw jointly, by circuits; or `"trees"`. Variables in no set go in
            forests. A sweep then costs all the tables' entries for each block.
    """

    blocks: Blocks = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "blocks", checked_blocks(self.blocks))

    def _plan(self, graph: GraphicalModel) -> Plan:
        own = partition_of(graph, self.blocks)
        if own is None and graph.skeleton.structure.has_zeros.any():
            own = layout_of(graph.skeleton)
        return super()._plan(graph)._replace(own=own)

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        if not isinstance(plan.own, Partition):
            return sweeper(plan.shelves, row.entries, row.fields)

        def sweep(key: PRNGKeyArray, states: Placed) -> Placed:
            given = jax.random.split(key, self.chains), plan.shelves.in_order(states).T
            return plan.shelves.placed(jax.lax.map(lambda x: _by_block(plan.own, row, *x), given).T)

        return sweep

    def _is_sound(self, plan: Plan, row: Row, probs: Array, last: Placed) -> Bool[Array, ""]:
        """Chains may all be stuck together: zeros bar a state that nothing shows impossible."""
        if plan.own is None or isinstance(plan.own, Partition):
            return jnp.array(True)
        is_barred = conditionals(plan.shelves, row.entries, row.fields, last).max(1) < -PENALTY / 2
        return ~(is_barred & (probs == 0) & possible_states(plan.own, row)).any()


def _by_block(partition: Partition, row: Row, key: PRNGKeyArray, state: Array) -> Array:
    logs, parts = take(row.entries, partition.entries), partition.parts
    for number, part in enumerate(parts):
        probs = indicators(row.domain, state[:, None])[:, 0].astype(logs.dtype)
        others = (own.shares(probs) for own in parts if own is not part)
        tables = part.averaged(logs, math.prod(others, start=jnp.ones_like(logs)))
        circuit, evidence = part.circuit(tables, take(row.fields, part.states))
        own, _ = queries.sample(jax.random.fold_in(key, number), circuit, evidence, ())
        state = state.at[part.variables].set(own)
    return state


def tempered(entries: Array, coldness: Array) -> Float[Array, " entries"]:
    """From no factor at zero to all at one. Zeros fade in too, so that warm chains cross them."""
    faded = coldness * finite(entries).min(initial=0) + 4 * jnp.log1p(-coldness)
    return stored(penalised(jnp.where(entries == -jnp.inf, faded, coldness * entries)))


@dataclasses.dataclass(frozen=True)
class ParallelTempering(Chains):
    """Gibbs sampling with a ladder of warmer copies of each chain, whose neighbours swap states.

    The factors on several variables are scaled by evenly spaced numbers from one down to zero, and
    their zeros soften. A sweep costs about twice Gibbs's for each temperature.

    Attributes:
        temperatures: The rungs. Swaps need about the square root of the number of variables.
    """

    temperatures: int = 8
    _advice = "raise sweeps= or temperatures="

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.temperatures, "temperatures")

    def _copies(self) -> int:
        return self.chains * self.temperatures

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        count, shelves = self.temperatures, plan.shelves
        ladder = jnp.linspace(1, 0, count, dtype=row.entries.dtype)
        entries = jax.vmap(tempered, (None, 0))(row.entries, ladder)

        def gibbs(entries: Array, key: PRNGKeyArray, states: Placed) -> Placed:
            return sweeper(shelves, entries, row.fields)(key, states)

        def gain(change: Array, states: Placed) -> Array:
            return factor_values(plan.lookups, change, shelves.in_order(states)).sum(axis=0)

        def sweep(key: PRNGKeyArray, states: Placed) -> Placed:
            keys, changes = jax.random.split(key, count + 1), jnp.diff(entries, axis=0)
            rungs = states.reshape(-1, count, self.chains).swapaxes(0, 1)
            rungs = jax.vmap(gibbs)(entries, keys[1:], rungs)
            odds = jax.vmap(gain)(changes, rungs[:-1]) - jax.vmap(gain)(changes, rungs[1:])
            uniform = jax.random.uniform(keys[0], (count, self.chains), odds.dtype)
            is_turn = (np.arange(count - 1) % 2)[:, None] == (uniform[-1] < 0.5)
            swaps = (is_turn & (jnp.log(uniform[:-1]) < odds)).astype(np.int32)
            moves = jnp.pad(swaps, ((0, 1), (0, 0))) - jnp.pad(swaps, ((1, 0), (0, 0)))
            sources = (np.arange(count)[:, None] + moves)[:, None]
            return jnp.take_along_axis(rungs, sources, 0).swapaxes(0, 1).reshape(states.shape)

        return sweep
