"""Rounds of messages from factors to variables, all at once, as logarithms.

With a weight `w` for each factor and a power `p` for each variable, which are one for belief
propagation:

    belief[v] = p[v] (θ[v] + Σ w[f] message[f → v])
    message[f → v] = log Σ exp(θ[f] / w[f] + Σ belief[u] - message[f → u])    over the others, u

A message of -inf proves its state impossible. Taking it from that state's belief leaves -inf, which
changes only the messages of other impossible states.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from tractax.core.arrays import take
from tractax.core.reductions import finite, largest, log_of, top, total
from tractax.inference.passing.layout import Group, Layout
from tractax.inference.passing.rules import PRODUCTS, Algebra, sent

_LEAST = -1e30
"""Round a loop with zeros, a logarithm may double until it overflows into a false zero."""

Banked = list[Float[Array, "width columns"]]


class Problem(NamedTuple):
    """One row. Each bank has `fields`, and may have `weights` and `powers`."""

    layout: Layout
    tables: list[Float[Array, "*widths #factors"]]
    fields: Banked
    weights: list[Float[Array, " messages"]] | None = None
    powers: list[Float[Array, " variables"]] | None = None

    @staticmethod
    def of(layout: Layout, entries: Array, fields: Array) -> Problem:
        banked = [jnp.where(x.states < 0, -jnp.inf, take(fields, x.states)) for x in layout.banks]
        return Problem(layout, [take(entries, group.entries) for group in layout.groups], banked)

    def silence(self) -> Banked:
        """Messages that say nothing."""
        pairs = zip(self.layout.banks, self.fields, strict=True)
        return [jnp.zeros((len(own), len(bank.owners)), own.dtype) for bank, own in pairs]

    def flattened(self, banked: Banked) -> Float[Array, " states"]:
        return take(jnp.concatenate([own.ravel() for own in banked]), self.layout.places)

    def beliefs(self, messages: Banked) -> Banked:
        """They are not normalised."""
        found = []
        for bank, field, own in zip(
            self.layout.banks, self.fields, _scaled(messages, self.weights), strict=True
        ):
            blocks = [total(_taken(own, inbox).swapaxes(0, 1)) for inbox in bank.inboxes]
            found.append(field + jnp.concatenate(blocks, axis=1))
        return _scaled(found, self.powers)

    def at_edges(self, banked: Banked) -> Banked:
        """Each variable's column, for each of its messages."""
        return list(map(_taken, banked, (bank.owners for bank in self.layout.banks), strict=True))

    def cavities(self, beliefs: Banked, messages: Banked) -> Banked:
        return [x - finite(own) for x, own in zip(self.at_edges(beliefs), messages, strict=True)]

    def replies(self, algebra: Algebra, given: Banked, spare: float = 0.0) -> Banked:
        """What the factors send, if they get this."""
        parts: list[list[Array]] = [[] for _ in given]
        for group, table in zip(self.layout.groups, self.tables, strict=True):
            columns = sent(algebra, group.rule, table, of_group(group, given))
            for (bank, _), own in zip(group.spans, columns, strict=True):
                parts[bank].append(jnp.broadcast_to(own, (len(own), group.slots.shape[1])))
        return [
            jnp.concatenate([*own, jnp.full_like(like[:, :1], spare)], axis=1)
            for own, like in zip(parts, given, strict=True)
        ]


def of_group(group: Group, banked: Sequence[Array]) -> list[Array]:
    count = group.slots.shape[1]
    return [banked[bank][..., start : start + count] for bank, start in group.spans]


def _scaled(banked: Banked, factors: list[Array] | None) -> Banked:
    if factors is None:
        return banked
    return [own * factor[None] for own, factor in zip(banked, factors, strict=True)]


def _taken(array: Array, columns: Any) -> Array:
    """Single entries are quicker to gather than columns."""
    steps = np.arange(len(array), dtype=np.int32).reshape(-1, *[1] * columns.ndim)
    return take(array.ravel(), steps * array.shape[1] + columns[None])


def next_round(
    algebra: Algebra, damping: float, problem: Problem, messages: Banked
) -> tuple[Banked, Float[Array, ""]]:
    """The next messages, and the largest change that was proposed."""
    cavities = problem.cavities(problem.beliefs(messages), messages)
    cavities = [own - top(own)[None] for own in cavities]
    if algebra is PRODUCTS:
        replies = list(map(log_of, problem.replies(algebra, list(map(jnp.exp, cavities)), 1.0)))
    else:
        replies = problem.replies(algebra, cavities)
    following, changes = [], []
    for old, new in zip(messages, replies, strict=True):
        new = jnp.where(new > -jnp.inf, jnp.maximum(new, _LEAST), new)
        following.append(damping * old + (1 - damping) * new if damping else new)
        changes.append(_change(*lax.stop_gradient((old, new))))
    return following, reduce(jnp.maximum, changes)


def next_odds(damping: float, problem: Problem, old: Banked) -> tuple[Banked, Float[Array, ""]]:
    """`next_round` in plain products, for bits. Fields and messages are log odds, half the size."""
    (odds,) = problem.cavities(problem.beliefs(old), old)
    lesser = jnp.exp(jnp.where(odds > 0, -odds, odds))
    given = jnp.where((odds > 0) == np.array([[False], [True]]), 1, lesser)
    (replies,) = problem.replies(PRODUCTS, [given], 1.0)
    change = jnp.log(replies[1:] / replies[:1]) - old[0]
    return [old[0] + (1 - damping) * change], abs(lax.stop_gradient(change)).max()


def _change(old: Array, new: Array) -> Array:
    """Relative for a large logarithm, whose last digits are coarse."""
    sizes = abs(finite(new) - finite(old)) / jnp.maximum(1, abs(finite(new)) / 8)
    return largest(jnp.where(new > -jnp.inf, sizes, old > -jnp.inf)).max()
