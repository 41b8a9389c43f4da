"""A Markov chain as a block. A belief is a chain, with a weight for each state at each step."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.blocks.algebra.expressions import Expression
from tractax.blocks.algebra.probabilities import Sticky
from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import dot
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.core.reductions import finite
from tractax.sequences.discrete import chain as chains
from tractax.sequences.discrete.moves import Dense

Two = tuple[Float[Array, "rows steps K"], Float[Array, "rows K K"]]
"""For the states, and for the moves."""


class StatePath(eqx.Module):
    """As a `Belief`. The statistics are each state's indicator, and how often each move is made."""

    logs: Two
    means: Two
    entropy: Float[Array, " rows"]
    lengths: Int[Array, " rows"]
    value: Float[Array, "rows steps"] | None = None
    shift: Two | None = None

    def natural(self) -> Two:
        return self.logs

    def probed(self, shift: Two | None) -> Self:
        return type(self)(self.logs, self.means, self.entropy, self.lengths, self.value, shift)

    def statistics(self) -> Float[Array, "rows steps K"]:
        return self.means[0] if self.shift is None else self.means[0] + self.shift[0]

    def choice(self) -> tuple[Array, Array | None]:
        return self.means[0], self.shift and self.shift[0]

    def is_valid(self) -> Bool[Array, " rows"]:
        return self.entropy == self.entropy

    def change_from(self, old: Self) -> Array:
        return abs(self.means[0] - old.means[0])

    def at_point(self, value: Array) -> Self:
        value = jnp.where(jnp.arange(value.shape[1]) < self.lengths[:, None], value, -1)
        states = jax.nn.one_hot(value, self.logs[0].shape[-1], dtype=self.entropy.dtype)
        means, zeros = (states, states[:, :-1].mT @ states[:, 1:]), jnp.zeros_like(self.entropy)
        return type(self)(self.logs, means, zeros, self.lengths, value.astype(float))


class MarkovChain(Conditional):
    """Its arguments are the first state's probabilities, the transition's, and perhaps lengths."""

    @property
    def inexact(self) -> str | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "its stays are summed out" if isinstance(self.arguments[1], Sticky) else None

    def ranks(self) -> tuple[int, ...]:
        return (1, 2, 0)[: len(self.arguments)]

    def member(self, scope: Scope) -> Two:
        """The natural parameters of the prior."""
        rows, (steps,) = len(scope.weights), self.child.plate
        initial, transition = (own.logs(scope)[0] for own in self.arguments[:2])
        states = jnp.zeros((rows, steps, len(initial))).at[:, 0].set(initial)
        return states, jnp.broadcast_to(transition, (rows, *transition.shape))

    def bound(self, scope: Scope) -> Bound:
        belief, prior = scope.values[self.name], self.member(scope)
        weighted = [scope.weights[:, None, None] * own for own in prior]
        probe = jnp.zeros(()) if belief.shift is None else dot(tuple(weighted), belief.shift)
        return Bound(_paired(belief.means, prior) + belief.entropy, probe)

    def first_belief(self, scope: Scope) -> StatePath:
        """Independent, uniform states, which cost nothing to find."""
        logs, lengths = self.member(self.within(scope)), lengths_in(scope, self, self.arguments[2:])
        is_active = jnp.arange(logs[0].shape[1]) < lengths[:, None]
        states = is_active[..., None] * jnp.ones_like(logs[0]) / logs[0].shape[2]
        means = states, states[:, :-1].mT @ states[:, 1:]
        return StatePath(logs, means, lengths.astype(float) * math.log(logs[0].shape[2]), lengths)

    def draw(self, key: PRNGKeyArray, scope: Scope) -> Any:
        return self.at_draw(self.first_belief(scope), key).value

    def at(self, belief: StatePath, natural: Two) -> StatePath:
        # Each step's largest entry becomes zero, so that the entropy does not cancel.
        logs = natural[0] - finite(natural[0].max(axis=2, keepdims=True)), natural[1]
        log_z, states, moves = chains.expected(_chain(logs, belief.lengths))
        means = states.transpose(2, 0, 1), moves.matrix[0].transpose(2, 0, 1)  # pyright: ignore
        return StatePath(logs, means, log_z - _paired(means, logs), belief.lengths)

    def at_peak(self, belief: StatePath) -> StatePath:
        return belief.at_point(chains.heaviest(_chain(belief.logs, belief.lengths))[1].T)

    def at_draw(self, belief: StatePath, key: PRNGKeyArray) -> StatePath:
        return belief.at_point(chains.paths(key, _chain(belief.logs, belief.lengths), 1)[1][0].T)

    def shown(self, belief: StatePath) -> Array:
        return belief.means[0] if belief.value is None else belief.value.astype(int)


def lengths_in(
    scope: Scope, block: Conditional, given: tuple[Expression, ...]
) -> Int[Array, " rows"]:
    lengths = given[0].read(scope.but(gates=())) if given else block.child.plate[0]
    return jnp.broadcast_to(lengths, scope.weights.shape).astype(jnp.int32)


def _chain(logs: Two, lengths: Array) -> chains.Chain:
    """All the rows have the same moves, since those depend on no local block."""
    moves = Dense(logs[1][:1, ..., None])
    return chains.Chain(
        jnp.zeros_like(moves.matrix[0, 0]), moves, logs[0].transpose(1, 2, 0), lengths
    )


def _paired(means: Two, logs: Two) -> Float[Array, " rows"]:
    first, second = (
        x * jnp.where((x == 0) & (own == -jnp.inf), 0, own)
        for x, own in zip(means, logs, strict=True)
    )
    return first.sum(axis=(1, 2)) + second.sum(axis=(1, 2))
