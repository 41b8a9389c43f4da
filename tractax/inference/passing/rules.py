"""What a group of factors sends on each axis, given what it gets on the others."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tractax.core.reductions import finite, largest, log_sum, log_total, total


class Algebra(NamedTuple):
    """`over` adds up the first axis, and `without` takes from a sum at most half of it."""

    times: Callable
    plus: Callable
    over: Callable
    without: Callable
    zero: float


def _log_without(whole: Array, part: Array) -> Array:
    return whole + jnp.log1p(-jnp.exp(part - finite(whole)))


PRODUCTS = Algebra(operator.mul, operator.add, total, operator.sub, 0.0)
LOGS = Algebra(operator.add, log_sum, log_total, _log_without, -jnp.inf)
MAXIMA = Algebra(operator.add, jnp.maximum, largest, lambda whole, _: whole, -jnp.inf)

Columns = list[Float[Array, "width factors"]]


class Nested(NamedTuple):
    """The rule of an outer region, whose neighbours are the joint states of some of its axes."""

    shape: tuple[int, ...]
    inner: tuple[tuple[int, ...], ...]


def sent(algebra: Algebra, rule: Any, table: Array, given: Columns) -> Columns:
    if isinstance(rule, Nested):
        return _by_region(algebra, rule, table, given)
    return {None: _by_table, "equal": _by_equality, "odd": _by_parity}[rule](algebra, table, given)


def _by_table(algebra: Algebra, table: Array, given: Columns) -> Columns:
    """The other axes go one at a time, so each message costs about one look at the table."""

    def eliminated(table: Array, own: Array) -> Array:
        return algebra.over(algebra.times(table, jnp.expand_dims(own, range(1, table.ndim - 1))))

    return [
        reduce(eliminated, given[:kept] + given[kept + 1 :], jnp.moveaxis(table, kept, -2))
        for kept in range(len(given))
    ]


def _by_equality(algebra: Algebra, table: Array, given: Columns) -> Columns:
    def across(own: Array) -> Array:
        # Taking a state from the total cancels only if it is most of it, so that one is left out.
        is_top = own == largest(own)[None]
        is_top &= total(is_top.astype(jnp.int32))[None] == 1
        rest = jnp.where(is_top, algebra.zero, own)
        others = algebra.without(algebra.over(own)[None], rest)
        others = jnp.where(is_top, algebra.over(rest)[None], others)
        return algebra.plus(algebra.times(table[:1], others), algebra.times(table[1:], own))

    return list(map(across, given[::-1]))


def _by_parity(algebra: Algebra, table: Array, given: Columns) -> Columns:
    def added(first: Array, second: Array) -> Array:
        """The weights of the parity of two independent bits."""
        even = algebra.times(first[..., :1, :], second)
        return algebra.plus(even, algebra.times(first[..., 1:, :], second[..., ::-1, :]))

    def running(start: Array, bits: Array, reverse: bool) -> Array:
        """The sum of what comes before each. A scan keeps a long check quick to compile."""
        start = jnp.broadcast_to(start, bits.shape[1:])
        last, sums = lax.scan(lambda own, bit: (added(own, bit), own), start, bits, reverse=reverse)
        return jnp.concatenate([last[None], sums] if reverse else [sums, last[None]])

    bits = jnp.stack(given)
    before, after = running(table, bits[:-1], False), running(bits[-1], bits[1:-1], True)
    return [*added(before[:-1], after), before[-1]]


def _by_region(algebra: Algebra, rule: Nested, table: Array, given: Columns) -> Columns:
    spread = [
        own.reshape(*(size if n in axes else 1 for n, size in enumerate(rule.shape)), -1)
        for own, axes in zip(given, rule.inner, strict=True)
    ]
    joints = _all_but_each(algebra.times, table.reshape(*rule.shape, -1), spread)
    return [
        algebra.over(jnp.moveaxis(joint, axes, range(-len(axes) - 1, -1)).reshape(-1, *own.shape))
        for joint, axes, own in zip(joints, rule.inner, given, strict=True)
    ]


def _all_but_each(join: Callable, first: Array, items: list[Array]) -> list[Array]:
    """`first` joined with all the items but one, for each one, and with no subtraction."""
    before = list(itertools.accumulate(items[:-1], join, initial=first))
    after = list(itertools.accumulate(items[:0:-1], join))[::-1]
    return [*map(join, before[:-1], after, strict=True), before[-1]]
