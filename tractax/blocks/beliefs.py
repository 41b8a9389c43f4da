"""What is believed of a block: a member of a family, or a point.

A family that is an `Image` is held as its source. One with a location is worked on about that
location, its *origin*, where natural parameters keep their digits.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from tractax.core.arrays import stored
from tractax.expfam.conjugate.peaks import peak
from tractax.expfam.distribution import Value
from tractax.expfam.families.coins import Bernoulli
from tractax.expfam.families.dice import Die
from tractax.expfam.families.dirichlet import Dirichlet
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import Normal
from tractax.expfam.family import Family, Statistics
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.stirling import plain_digamma, plain_log_gamma
from tractax.expfam.numerics.vectors import Vector


class Belief(eqx.Module):
    """Attributes:
    family: For a point, the distribution that it came from, moved to it.
    value: The point, if this is one.
    shift: Zeros that are added to the mean parameters about the origin. A factor's gradient in
        them is its message to the block, in natural parameters about the origin.
    """

    family: Any
    value: Value = None
    shift: Statistics = None

    @staticmethod
    def of(family: Family) -> Belief:
        if isinstance(family, Die):
            family = family._at(_normalised(family._natural()))
        return Belief(family)

    def natural(self, member: Any = None) -> Statistics:
        """Of this belief or of another member of its family, about this origin."""
        member = self.family if member is None else member
        if self.family._location:
            member = member._shifted(self.family.loc)
        return member._natural()

    def at(self, natural: Statistics) -> Belief:
        """The inverse of `natural`."""
        family = self.family._at(natural)
        return Belief.of(family._shifted(-self.family.loc) if family._location else family)

    def probed(self, shift: Statistics) -> Self:
        return type(self)(self.family, self.value, shift)

    def at_peak(self) -> Belief:
        return self.at_point(peak(self.family).value)

    def at_draw(self, key: PRNGKeyArray) -> Belief:
        return self.at_point(self.family._sample(key, self.family.batch_shape))

    def at_point(self, value: Value) -> Belief:
        value = jax.tree.map(lambda x: x.astype(float), value)
        location = {self.family._location: jax.tree.leaves(value)[0]}
        return Belief(self.family._mapped(location.get), value)

    def is_valid(self) -> Bool[Array, "*batch"]:
        return self.family._is_valid()

    def statistics(self) -> Statistics:
        """The mean of the sufficient statistics, about zero."""
        family = self.family
        if self.value is not None:
            mean = family._statistics(self.value)
        elif isinstance(family, Die):
            mean = jnp.moveaxis(family._trials() * jnp.exp(states_first(family._natural())), 0, -1)
        elif _is_long(family, 16):
            a = family.concentration
            mean = plain_digamma(a) - plain_digamma(a.sum(axis=-1, keepdims=True))
        else:
            mean = family._mean_parameters()
        if self.shift is None:
            return mean
        still = family._translated(jax.tree.map(jnp.zeros_like, self.shift))
        return jax.tree.map(
            lambda m, a, b: m + (a - b), mean, family._translated(self.shift), still
        )

    def divergence(self, member: Any) -> Floats:
        """The KL divergence from this belief to another member of its family."""
        if not _is_long(self.family, 256):
            return self.family._kl(member)
        a, b, logs = self.family.concentration, member.concentration, self.probed(None).statistics()
        terms = plain_log_gamma(b) - plain_log_gamma(a) + (a - b) * logs
        return (
            terms.sum(axis=-1) + plain_log_gamma(a.sum(axis=-1)) - plain_log_gamma(b.sum(axis=-1))
        )

    def central(self) -> Statistics:
        """The mean parameters about the origin, which for a point are those of its family."""
        return self._at_origin()._mean_parameters()

    def member(self) -> Family:
        """The family, as a differentiable function of the shift."""
        if self.shift is None:
            return self.family
        family = self._at_origin()._near(jax.tree.map(jnp.add, self.central(), self.shift))
        return family._shifted(-self.family.loc) if family._location else family

    def gaussian(self) -> tuple[Floats, Floats]:
        """For a normal: the mean, and the variance or covariance."""
        mean, variance = self.family._moments()
        moments = mean, variance if self.value is None else jnp.zeros_like(variance)
        return moments if self.shift is None else jax.tree.map(jnp.add, moments, self.shift)

    def choice(self) -> tuple[Vector, Vector | None]:
        """For a categorical or Bernoulli variable: the probability of each state, and its shift."""
        if not isinstance(self.family, Bernoulli):
            return self.probed(None).statistics(), self.shift
        success, failure = (side.value for side in self.family._sides())
        probs = [failure, success] if self.value is None else [1 - self.value, self.value]
        shift = None if self.shift is None else jnp.stack([-self.shift, self.shift], axis=-1)
        return jnp.stack(probs, axis=-1), shift

    def change_from(self, old: Self) -> Floats:
        """For each entry of a parameter, how far it has moved on the scale of its uncertainty."""
        family = self.family
        if isinstance(family, Normal | MultivariateNormal):
            return abs(family.loc - old.family.loc) / jnp.sqrt(family._variance())
        if isinstance(family, Die | Bernoulli):
            return abs(self.statistics() - old.statistics())
        new, before = (jax.tree.leaves(belief.natural())[-1] for belief in (self, old))
        return jnp.where(new == before, 0, abs(new - before) / (abs(new) + abs(before)))

    def _at_origin(self) -> Any:
        return self.family._shifted(self.family.loc) if self.family._location else self.family


def _is_long(family: Family, size: int) -> bool:
    """Whether to take the plain forms, whose rounding is small beside a sum of so many terms."""
    is_long = isinstance(family, Dirichlet) and family.concentration.shape[-1] > size
    return is_long and jnp.result_type(float) == jnp.float32


def states_first(x: Vector) -> Floats:
    """A CPU is slow along a short last axis. Where all steps move it, XLA cancels the moves."""
    return stored(jnp.moveaxis(x, -1, 0))


def _normalised(logits: Vector) -> Vector:
    """Where no state is possible, all are equal: the row's bound is then -inf, and not NaN."""
    logits = states_first(logits)
    top = logits.max(axis=0)
    logits = jnp.where(top == -jnp.inf, 0, logits - top)
    return jnp.moveaxis(stored(logits - jnp.log(jnp.exp(logits).sum(axis=0))), 0, -1)


def dot(natural: Statistics, statistics: Statistics) -> Floats:
    """Summed over the whole batch."""
    return sum(
        map(jnp.sum, jax.tree.leaves(jax.tree.map(jnp.multiply, natural, statistics))),
        jnp.zeros(()),
    )
