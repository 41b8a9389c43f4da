"""Sampling a network parents first. It needs no circuit, so any width will do."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from tractax.core.arrays import take
from tractax.core.evidence import UNOBSERVED
from tractax.core.tiling import map_tiles
from tractax.graphs.dag import topological_order
from tractax.graphs.network import BayesNet

_TILE_STATES = 2**20
"""The most states, over all its samples, that a tile holds."""


@partial(jax.jit, static_argnames="shape")
def sample(key: PRNGKeyArray, net: BayesNet, shape: tuple[int, ...]) -> Int[Array, "*shape V"]:
    """A draw costs a step for each arc and for each state of each variable."""
    draw = drawer(net)

    def tile(numbers: Int[Array, " rows"]) -> list[Array]:
        states, _ = draw(jax.random.fold_in(key, numbers[0]), len(numbers), None)
        # Only a row of NaN leaves a variable without a state.
        return [jnp.where(states.min(axis=0, keepdims=True) < 0, UNOBSERVED, states).T]

    most = max(1, min(1024, _TILE_STATES // len(net.domain)))
    (states,) = map_tiles(tile, [jnp.arange(math.prod(shape))], most, summed=[False])
    return states.reshape(*shape, len(net.domain))


def drawer(net: BayesNet) -> Callable[[PRNGKeyArray, int, Array | None], tuple[Array, Array]]:
    """`draw(key, rows, observed)` gives states `[V, rows]`, which keep to the observed ones, and
    the log chance of drawing each.
    """
    structure, count = net.structure, len(net.domain)
    probs = jnp.exp(lax.stop_gradient(net.log_weights()))
    entries = jnp.append(probs, 0)[structure.parameter_of]
    order, sizes, scope_starts, scopes, table_starts = (
        jnp.asarray(array, np.int32)
        for array in (
            topological_order(structure),
            net.domain.cardinalities,
            structure.scope_starts,
            structure.scope_variables,
            structure.table_starts[structure.table_of],
        )
    )

    def draw(key: PRNGKeyArray, rows: int, observed: Array | None) -> tuple[Array, Array]:
        uniforms = jax.random.uniform(key, (count, rows), probs.dtype)

        def turn(step: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            (states, logs), child = carried, order[step]

            def with_parent(at: Array, row: Array) -> Array:
                return row * sizes[scopes[at]] + states[scopes[at]]

            zeros = jnp.zeros(rows, np.int32)
            row = lax.fori_loop(
                scope_starts[child], scope_starts[child + 1] - 1, with_parent, zeros
            )
            first = table_starts[child] + row * sizes[child]

            def pass_state(state: Array, search: tuple[Array, Array]) -> tuple[Array, Array]:
                # The last possible state that starts at or below the draw: never a zero.
                left, chosen = search
                prob = take(entries, first + state)
                return left - prob, jnp.where((left >= 0) & (prob > 0), state, chosen)

            _, chosen = lax.fori_loop(
                np.int32(0), sizes[child], pass_state, (uniforms[child], zeros + UNOBSERVED)
            )
            if observed is not None:
                logs += jnp.where(observed[child] < 0, jnp.log(take(entries, first + chosen)), 0)
                chosen = jnp.where(observed[child] < 0, chosen, observed[child])
            return states.at[child].set(chosen), logs

        start = jnp.zeros((count, rows), np.int32), jnp.zeros(rows, probs.dtype)
        return lax.fori_loop(0, count, turn, start)

    return draw
