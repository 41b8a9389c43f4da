"""Point estimates, for the families that have no conjugate prior in closed form.

`exp(η·s - n A(η))` is conjugate to any family. Its normaliser is unknown, but its peak is the
member whose mean parameters are `s / n`.
"""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import dot
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.expfam.conjugate.pairs import Pair
from tractax.expfam.conjugate.updates import Seen
from tractax.expfam.family import Family, Statistics
from tractax.expfam.numerics.basics import Floats

_UNRESOLVED = 0.05
"""Nats of rounding in a log density, past which an estimate is refused."""

Sums = tuple[Statistics, Floats]
"""Of the statistics, and of the rows."""


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The kind of such a block."""

    family: type[Family]

    @property
    def __name__(self) -> str:
        return f"point estimate of a {self.family.__name__}"


class Estimate(eqx.Module):
    """As a `Belief` that is always a point. Its statistics are `η` and `-A(η)`."""

    family: Any
    sums: Sums
    shift: Sums | None = None

    @property
    def value(self) -> Family:
        return self.family

    def natural(self) -> Sums:
        return self.sums

    def at(self, sums: Sums) -> Self:
        mean = jax.tree.map(lambda x: (x.T / sums[1].T).T, sums[0])
        return type(self)(self.family._from_mean(mean, **self.family._known())._broadcast(), sums)

    def probed(self, shift: Sums | None) -> Self:
        return type(self)(self.family, self.sums, shift)

    def statistics(self) -> Sums:
        return self.family._natural(), -self.family._log_partition()

    def is_valid(self) -> Bool[Array, "*batch"]:
        """And resolved: the sums are of plain statistics, which cancel in a narrow member."""
        family = self.family
        terms = family._dot(*jax.tree.map(abs, (family._natural(), family._mean_parameters())))
        return family._is_valid() & ~(terms * jnp.finfo(terms.dtype).eps > _UNRESOLVED)


class Estimation(Conditional):
    """The prior is `count` rows whose statistics are the means of those of `guess`."""

    guess: Family
    count: Floats
    inexact: ClassVar[str | None] = "it is a point estimate"

    def member(self, scope: Scope) -> Any:
        return self.guess._broadcast_to(self.child.plate)

    def first_belief(self, scope: Scope) -> Estimate:
        guess = self.member(scope)
        mean = jax.tree.map(lambda x: self.count * x, guess._mean_parameters())
        return Estimate(guess, (mean, jnp.full(self.child.plate, self.count)))

    def bound(self, scope: Scope) -> Bound:
        belief, prior = scope.values[self.name], self.first_belief(scope)
        probe = jnp.zeros(()) if belief.shift is None else dot(prior.sums, belief.shift)
        return Bound(-self.count * prior.family._kl(belief.family).sum()[None], probe)

    def draw(self, key: PRNGKeyArray, scope: Scope) -> Any:
        raise self.refuse("a point estimate has no prior to draw from; fit the model first")

    def shown(self, belief: Estimate) -> Family:
        return belief.family


def _sums(seen: Seen) -> Sums:
    return jax.tree.map(
        seen.rows.sum, seen.member._statistics(seen.x), seen.member._ranks()
    ), seen.rows.weight


ESTIMATED = Pair(None, (), lambda member: member, _sums)
