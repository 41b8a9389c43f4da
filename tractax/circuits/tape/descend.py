"""Walking down from the root, taking one term at each node, to the leaves of one joint state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from tractax.circuits.plan import Plan
from tractax.circuits.tape.format import FIRST_INPUT, ZERO, Tape
from tractax.core.arithmetic import Arithmetic
from tractax.core.arrays import drawn, take
from tractax.core.semirings import Element, select


class _Walks(NamedTuple):
    """Walks side by side. One that has ended rests at `ZERO`, the bottom of its stack."""

    visit: Int[Array, ""]
    node: Int[Array, " W"]
    stack: Int[Array, "W depth"]
    height: Int[Array, " W"]
    states: Int[Array, "W V+1"]


def descend(
    plan: Plan,
    tape: Tape,
    arithmetic: Arithmetic,
    buffer: Element,
    weights: Element,
    uniforms: Float[Array, "visits rows draws"] | None,
) -> Int[Array, "rows draws V"]:
    """Joint states, after an upward pass: random ones, or without `uniforms`, the heaviest.

    A walk visits a node or two for each layer, however large the layers are.
    """
    rows, count = jax.tree.leaves(buffer)[0].shape[1], len(plan.domain)
    draws = 1 if uniforms is None else uniforms.shape[2]
    row, draw = jnp.indices((rows, draws), np.int32)
    first_inner = FIRST_INPUT + len(plan.leaves)
    step_of_page = np.zeros(tape.size // tape.page_size, np.int32)
    step_of_page[tape.pages] = np.arange(len(tape.pages))
    is_weighted = np.array([kind.weighted for kind in tape.kinds])[tape.kind_of]
    # Everything but an indicator records its state in a spare column.
    variable_at, state_at = np.full((2, first_inner + 1), count, np.int32)
    indicators = slice(FIRST_INPUT, FIRST_INPUT + plan.indicator_count)
    variable_at[indicators] = plan.leaf_variables[: plan.indicator_count]
    state_at[indicators] = plan.leaf_states[: plan.indicator_count]

    def values(nodes: Element, addresses: Array) -> Element:
        def own(array: Array) -> Array:
            if array.shape[1] == 1:
                return take(array[:, 0], addresses)
            flat = addresses.reshape(1, rows, -1)[0]
            picked = jnp.take_along_axis(
                array, flat.T, axis=0, mode="promise_in_bounds", wrap_negative_indices=False
            )
            return picked.T.reshape(addresses.shape)

        return jax.tree.map(own, nodes)

    def visit(walks: _Walks) -> _Walks:
        step, column = take(step_of_page, walks.node // tape.page_size), walks.node % tape.page_size
        offsets = take(tape.pattern_of, step) * tape.page_size + column[..., None, None]
        addresses = take(tape.patterns.ravel(), offsets) + take(tape.bases, step)
        left, right, weighted = (
            addresses[..., 0, :],
            addresses[..., 1, :],
            take(is_weighted, step)[..., None],
        )
        right_node = jnp.where(weighted, ZERO, right)
        factors = select(
            weighted, values(weights, jnp.where(weighted, right, ZERO)), values(buffer, right_node)
        )
        terms = arithmetic.multiply(values(buffer, left), factors)
        shares = arithmetic.ratio(terms, values(buffer, walks.node[..., None]))
        term = _heaviest(shares) if uniforms is None else drawn(shares, uniforms[walks.visit])
        taken = (jnp.arange(shares.shape[-1])[None, None] == term[..., None]) & (
            walks.node >= first_inner
        )[..., None]
        first, second = (jnp.where(taken, side, ZERO).max(axis=-1) for side in (left, right_node))

        leaves = jnp.minimum(jnp.stack([first, second], axis=-1), first_inner)
        place = row[..., None], draw[..., None], take(variable_at, leaves)
        states = walks.states.at[place].set(take(state_at, leaves), mode="promise_in_bounds")
        # Go on with an inner child; if both are, the other waits, and if neither is, one resumes.
        near, far = jnp.maximum(first, second), jnp.minimum(first, second)
        stack = walks.stack.at[row, draw, walks.height + 1].set(far, mode="promise_in_bounds")
        waiting = jnp.take_along_axis(stack, walks.height[..., None], axis=-1)[..., 0]
        height = jnp.maximum(walks.height + (far >= first_inner) - (near < first_inner), 0)
        node = jnp.where(near >= first_inner, near, waiting)
        return _Walks(walks.visit + 1, node, stack, height, states)

    def unfinished(walks: _Walks) -> Array:
        return (walks.visit < tape.visits) & (walks.node >= first_inner).any()

    start = _Walks(
        jnp.zeros((), np.int32),
        jnp.full((rows, draws), tape.root, np.int32),
        jnp.full((rows, draws, tape.depth + 2), ZERO, np.int32),
        jnp.zeros((rows, draws), np.int32),
        jnp.full((rows, draws, count + 1), -1, np.int32),
    )
    return lax.while_loop(unfinished, visit, start).states[..., :count]


def _heaviest(shares: Float[Array, "*walks K"]) -> Int[Array, "*walks"]:
    return jnp.argmax(shares, axis=-1)
