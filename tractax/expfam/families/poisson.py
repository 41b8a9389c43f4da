"""Counts of events that come at a constant rate."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.family import Family
from tractax.expfam.numerics import draws, tails
from tractax.expfam.numerics.basics import Floats, Shape, safe_log
from tractax.expfam.numerics.deviance import deviance
from tractax.expfam.numerics.quadrature import expectation_of_count
from tractax.expfam.numerics.stirling import log_factorial_excess, log_poisson


class Poisson(Family):
    """A count with mean `rate`, which may be zero. Statistic: `x`."""

    rate: Float[Array, "*batch"] = parameter(constraints.nonnegative)
    support: ClassVar[Any] = constraints.count

    def _statistics(self, x: Floats) -> Floats:
        return x

    def _log_base_measure(self, x: Floats) -> Floats:
        return -gammaln(x + 1)

    def _log_partition(self) -> Floats:
        return self.rate

    def _natural(self) -> Floats:
        return safe_log(self.rate)

    @classmethod
    def _from_natural(cls, natural: Floats) -> Self:
        return cls(jnp.exp(natural))

    @classmethod
    def _from_moments(cls, mean: Floats) -> Self:
        return cls(mean)

    def _log_prob(self, x: Floats) -> Floats:
        return log_poisson(x, self.rate)

    def _entropy(self) -> Floats:
        return surprise(self._log_prob, self.rate, self.rate)

    def _kl(self, other: Self) -> Floats:
        return deviance(self.rate, other.rate)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        rate = stop_gradient(self.rate)
        return draws.count(key, lambda rate, k: log_poisson(k, rate), (rate,), rate, None, shape)

    def _mode(self) -> Floats:
        return jnp.floor(self.rate)

    def _mean(self) -> Floats:
        return self.rate

    _variance = _mean_parameters = _mean

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_gamma(x + 1, self.rate)[::-1]  # pyright: ignore


def surprise(log_prob: Callable[[Floats], Floats], mean: Floats, variance: Floats) -> Floats:
    """The cross entropy from a count to the Poisson of the same mean."""
    guess = log_factorial_excess(jnp.maximum(mean, 1)) + variance / (2 * jnp.maximum(mean, 1))
    guess = jnp.where(mean > 1, guess, 0)
    return expectation_of_count(lambda k: -log_poisson(k, mean), log_prob, mean, variance, guess)
