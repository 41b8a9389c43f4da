"""Rounds of messages from factors to variables, all at once, as logarithms.

With a weight `w` for each factor, which is one for belief propagation:

    belief[v] = θ[v] + Σ w[f] message[f → v]
    message[f → v] = log Σ exp(θ[f] / w[f] + Σ belief[u] - message[f → u])    over the others, u

A message of -inf proves its state impossible. Taking it from that state's belief leaves -inf, which
changes only the messages of other impossible states.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from tractax.core.arrays import take
from tractax.inference.passing.layout import Group, Layout

_MILD = 30
"""If no table spans more nats than this, sums of plain products cannot underflow."""
_LEAST = -1e30
"""Round a loop with zeros, a logarithm may double until it overflows into a false zero."""
_UNROLLED, _WORTH_UNROLLING = 16, 256

Banked = list[Float[Array, "width columns"]]
Send = Callable[[Array, list[Array], int], Array]
"""From a group's tables and the logarithms that its variables send, to the message on one axis."""


class Problem(NamedTuple):
    """One row. Each bank has `fields`, and `weights` unless all are one; tables are over theirs."""

    layout: Layout
    tables: list[Float[Array, "*widths #factors"]]
    fields: Banked
    weights: list[Float[Array, " messages"]] | None


class Schedule(NamedTuple):
    iterations: int
    damping: float
    tolerance: float
    maximises: bool


def finite(logs: Array) -> Array:
    return jnp.where(logs == -jnp.inf, 0, logs)


def _along(operation: Callable, whole: Callable, values: Array) -> Array:
    """Over the first axis. XLA fuses a short one with its neighbours only if it is written out."""
    if len(values) <= _UNROLLED and values.shape[-1] >= _WORTH_UNROLLING:
        return reduce(operation, list(values))
    return whole(values, axis=0)


_total = partial(_along, operator.add, jnp.sum)
_largest = partial(_along, jnp.maximum, jnp.max)


def _top(logs: Array) -> Array:
    return finite(_largest(lax.stop_gradient(logs)))


def _log(values: Array) -> Array:
    return jnp.where(values == 0, -jnp.inf, jnp.log(jnp.where(values == 0, 1, values)))


def log_total(logs: Array) -> Array:
    """Over the first axis, with a gradient of zero where all are -inf."""
    return _log(_total(jnp.exp(logs - (top := _top(logs))[None]))) + top


def _eliminated(
    join: Callable, over: Callable, table: Array, given: list[Array], kept: int
) -> Array:
    """The other axes go one at a time, so the cost is about that of one look at the table."""
    table = jnp.moveaxis(table, kept, -2)
    for own in (own for axis, own in enumerate(given) if axis != kept):
        table = over(join(table, jnp.expand_dims(own, range(1, table.ndim - 1))))
    return table


summed: Send = partial(_eliminated, operator.add, log_total)
_maximised: Send = partial(_eliminated, operator.add, _largest)


def _multiplied(table: Array, given: list[Array], kept: int) -> Array:
    return _log(_eliminated(operator.mul, _total, table, list(map(jnp.exp, given)), kept))


def of_group(group: Group, banked: Sequence[Array]) -> list[Array]:
    count = group.slots.shape[1]
    return [banked[bank][..., start : start + count] for bank, start in group.spans]


def beliefs_from(problem: Problem, messages: Banked) -> Banked:
    """Each variable's largest is not normalised."""
    if problem.weights is not None:
        messages = [
            own * weights[None] for own, weights in zip(messages, problem.weights, strict=True)
        ]
    return [
        field + jnp.concatenate([_total(_taken(own, x).swapaxes(0, 1)) for x in bank.inboxes], 1)
        for bank, field, own in zip(problem.layout.banks, problem.fields, messages, strict=True)
    ]


def cavities_from(layout: Layout, beliefs: Banked, messages: Banked) -> Banked:
    parts = zip(layout.banks, beliefs, messages, strict=True)
    return [_taken(belief, bank.owners) - finite(own) for bank, belief, own in parts]


def _taken(array: Array, columns: Any) -> Array:
    """Single entries are quicker to gather than columns."""
    steps = np.arange(len(array), dtype=np.int32).reshape(-1, *[1] * columns.ndim)
    return take(array.ravel(), steps * array.shape[1] + columns[None])


def _round(
    problem: Problem, send: Send, damping: float, messages: Banked
) -> tuple[Banked, Float[Array, ""]]:
    """The next messages, and the largest change that was proposed."""
    layout = problem.layout
    cavities = cavities_from(layout, beliefs_from(problem, messages), messages)
    cavities = [own - _top(own)[None] for own in cavities]
    parts: list[list[Array]] = [[] for _ in messages]
    for group, table in zip(layout.groups, problem.tables, strict=True):
        for axis, (bank, _) in enumerate(group.spans):
            parts[bank].append(send(table, of_group(group, cavities), axis))
    following, changes = [], []
    for old, own in zip(messages, parts, strict=True):
        new = jnp.concatenate([*own, jnp.zeros_like(old[:, :1])], axis=1)
        new = jnp.where(new > -jnp.inf, jnp.maximum(new, _LEAST), new)
        following.append(damping * old + (1 - damping) * new if damping else new)
        changes.append(_change(*lax.stop_gradient((old, new))))
    return following, reduce(jnp.maximum, changes)


def _change(old: Array, new: Array) -> Array:
    """Relative for a large logarithm, whose last digits are coarse."""
    sizes = abs(finite(new) - finite(old)) / jnp.maximum(1, abs(finite(new)) / 8)
    return _largest(jnp.where(new > -jnp.inf, sizes, old > -jnp.inf)).max()


def _iterated(send: Send, schedule: Schedule, problem: Problem) -> tuple[Banked, Array]:
    """It stops early, unless it is differentiated: derivatives may settle long after the values."""

    def start(problem: Problem) -> tuple[Banked, Array]:
        pairs = zip(problem.layout.banks, problem.fields, strict=True)
        messages = [jnp.zeros((len(own), len(bank.owners)), own.dtype) for bank, own in pairs]
        return messages, jnp.array(jnp.inf, messages[0].dtype)

    @jax.custom_jvp
    def run(problem: Problem) -> tuple[Banked, Array]:
        return lax.while_loop(
            lambda own: (own[0] < schedule.iterations) & (own[1][1] > schedule.tolerance),
            lambda own: (own[0] + 1, _round(problem, send, schedule.damping, own[1][0])),
            (0, start(problem)),
        )[1]

    def in_turn(problem: Problem) -> tuple[Banked, Array]:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def turn(state: Any, _: None) -> tuple[Any, None]:
            return _round(problem, send, schedule.damping, state[0]), None

        return lax.scan(turn, start(problem), length=schedule.iterations)[0]

    run.defjvp(lambda given, tangents: jax.jvp(in_turn, given, tangents))
    return run(problem)


def settled(problem: Problem, schedule: Schedule) -> tuple[Banked, Array]:
    """The last messages, and whether they had stopped changing."""
    flat = (lax.stop_gradient(own).reshape(-1, own.shape[-1]) for own in problem.tables)
    tables = [own - finite(x.max(axis=0)) for own, x in zip(problem.tables, flat, strict=True)]

    def in_logs() -> tuple[Banked, Array]:
        send = _maximised if schedule.maximises else summed
        return _iterated(send, schedule, problem._replace(tables=tables))

    def in_products() -> tuple[Banked, Array]:
        plain = [jnp.exp(jnp.maximum(own, -2 * _MILD)) for own in tables]
        return _iterated(_multiplied, schedule, problem._replace(tables=plain))

    if schedule.maximises or problem.layout.has_zeros or not tables:
        messages, change = in_logs()
    else:
        is_mild = reduce(operator.and_, (own.min() > -_MILD for own in tables))
        messages, change = lax.cond(is_mild, in_products, in_logs)
    return messages, change <= schedule.tolerance
