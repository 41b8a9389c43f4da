"""Chains that draw variables, or blocks of them, given all the others."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tractax.circuits import queries
from tractax.core.arrays import stored, take
from tractax.core.errors import require_count
from tractax.core.reductions import finite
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
        layout = layout_of(graph.skeleton) if graph.skeleton.structure.has_zeros.any() else None
        return super()._plan(graph)._replace(own=(partition_of(graph, self.blocks), layout))

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        if (partition := plan.own[0]) is None:
            return sweeper(plan.shelves, row.entries, row.fields)

        def sweep(key: PRNGKeyArray, states: Placed) -> Placed:
            given = jax.random.split(key, self.chains), plan.shelves.in_order(states).T
            return plan.shelves.placed(
                jax.lax.map(lambda x: _by_block(partition, row, *x), given).T
            )

        return sweep

    def _is_sound(self, plan: Plan, row: Row, probs: Array, last: Placed) -> Bool[Array, ""]:
        """Chains may all be stuck together: zeros bar a state that nothing shows impossible."""
        partition, layout = plan.own
        entries = row.entries if partition is None else partition.between(row.entries)
        is_barred = conditionals(plan.shelves, entries, row.fields, last).max(1) < -PENALTY / 2
        is_possible = row.fields > -jnp.inf if layout is None else possible_states(layout, row)
        return ~(is_barred & (probs == 0) & is_possible).any()


def _by_block(partition: Partition, row: Row, key: PRNGKeyArray, state: Array) -> Array:
    logs, parts = take(row.entries, partition.entries), partition.parts
    for number, part in enumerate(parts):
        probs = indicators(row.domain, state[:, None])[:, 0].astype(logs.dtype)
        others = (own.shares(probs) for own in parts if own is not part)
        tables = part.averaged(logs, math.prod(others, start=jnp.ones_like(logs)), row.fields)
        circuit, evidence = part.circuit(tables, take(row.fields, part.states))
        own, _ = queries.sample(jax.random.fold_in(key, number), circuit, evidence, ())
        state = state.at[part.variables].set(own)
    return state


def tempered(row: Row, coldness: Array) -> tuple[Float[Array, " entries"], Float[Array, " states"]]:
    """From uniform at zero to the model at one.

    The zeros between variables fade in too, so that warm chains cross them.
    """
    faded = coldness * finite(row.entries).min(initial=0) + 4 * jnp.log1p(-coldness)
    entries = penalised(jnp.where(row.entries == -jnp.inf, faded, coldness * row.entries))
    return stored(entries), jnp.where(row.fields == -jnp.inf, -jnp.inf, coldness * row.fields)


def gain(
    plan: Plan, row: Row, old: Sequence, new: Sequence, states: Placed
) -> Float[Array, " chains"]:
    """How much each chain's log weight rises, from one result of `tempered` to another."""
    change = row._replace(entries=stored(new[0] - old[0]), fields=finite(new[1]) - finite(old[1]))
    return change.terms(plan.lookups, plan.shelves.in_order(states)).sum(axis=0)


@dataclasses.dataclass(frozen=True)
class ParallelTempering(Chains):
    """Gibbs sampling with a ladder of warmer copies of each chain, whose neighbours swap states.

    The log potentials are scaled by evenly spaced numbers from one down to zero, and
    the zeros soften. A sweep costs about twice Gibbs's for each temperature.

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
        tables = jax.vmap(partial(tempered, row))(ladder)
        colder, warmer = ([own[part] for own in tables] for part in (slice(-1), slice(1, None)))
        gains = partial(jax.vmap(partial(gain, plan, row)), colder, warmer)

        def gibbs(tables: tuple, key: PRNGKeyArray, states: Placed) -> Placed:
            return sweeper(shelves, *tables)(key, states)

        def sweep(key: PRNGKeyArray, states: Placed) -> Placed:
            keys = jax.random.split(key, count + 1)
            rungs = states.reshape(-1, count, self.chains).swapaxes(0, 1)
            rungs = jax.vmap(gibbs)(tables, keys[1:], rungs)
            odds = gains(rungs[:-1]) - gains(rungs[1:])
            uniform = jax.random.uniform(keys[0], (count, self.chains), odds.dtype)
            is_turn = (np.arange(count - 1) % 2)[:, None] == (uniform[-1] < 0.5)
            swaps = (is_turn & (jnp.log(uniform[:-1]) < odds)).astype(np.int32)
            moves = jnp.pad(swaps, ((0, 1), (0, 0))) - jnp.pad(swaps, ((1, 0), (0, 0)))
            sources = (np.arange(count)[:, None] + moves)[:, None]
            return jnp.take_along_axis(rungs, sources, 0).swapaxes(0, 1).reshape(states.shape)

        return sweep
