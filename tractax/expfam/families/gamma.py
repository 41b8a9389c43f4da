"""Gamma variables, their reciprocals, and waiting times."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.family import Family
from tractax.expfam.image import Image
from tractax.expfam.numerics import draws, stirling, tails
from tractax.expfam.numerics.basics import Floats, Shape, over_excess, resolved
from tractax.expfam.numerics.deviance import cross, deviance
from tractax.expfam.rows import Rows

Two = tuple[Floats, Floats]


class Gamma(Family):
    """A positive number with mean `concentration / rate`. Statistics: `log x`, `x`.

    The base measure is `1 / x`, so the natural parameter is the concentration itself: subtracting
    one from a small concentration would round it away.
    """

    concentration: Float[Array, "*batch"] = parameter(constraints.positive)
    rate: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.nonnegative
    _base_natural: ClassVar[Any] = -1, 0

    def _statistics(self, x: Floats) -> Two:
        return jnp.log(x), x

    def _log_base_measure(self, x: Floats) -> Floats:
        return -jnp.log(x)

    def _log_partition(self) -> Floats:
        return gammaln(self.concentration) - self.concentration * jnp.log(self.rate)

    def _natural(self) -> Two:
        return self.concentration, -self.rate

    @classmethod
    def _from_natural(cls, natural: Two) -> Self:
        return cls(natural[0], -natural[1])

    def _mean_parameters(self) -> Two:
        mean, spread = self._moments()
        return jnp.log(mean) - spread, mean

    def _moments(self) -> Two:
        return self._mean(), stirling.spread(self.concentration)

    @classmethod
    def _centred(cls, mean_parameters: Two) -> Two:
        mean_log, mean = mean_parameters
        return mean, resolved(jnp.log(mean) - mean_log, 1 + abs(mean_log))

    def _moments_of(self, x: Floats, rows: Rows) -> Two:
        mean = rows.centre(x)
        return mean, rows.mean(deviance(mean, x)) / mean

    @classmethod
    def _from_moments(cls, moments: Two) -> Self:
        concentration = stirling.concentration_of(moments[1])
        return cls(concentration, concentration / moments[0])

    def _log_prob(self, x: Floats) -> Floats:
        a, rate, inner = self.concentration, self.rate, jnp.where(x > 0, x, 1)
        log_ratio = jnp.log(inner) + jnp.log(rate / a)
        kernel = -deviance(a, rate * inner, log_ratio=log_ratio) - jnp.log(inner)
        at_zero = jnp.where(a == 1, jnp.log(rate) - rate * x, jnp.where(a < 1, jnp.inf, -jnp.inf))
        return jnp.where(x > 0, kernel - stirling.log_gamma_excess(a), at_zero)

    def _entropy(self) -> Floats:
        mean, spread = self._moments()
        a = self.concentration
        return (a - 1) * spread + stirling.log_gamma_excess(a) + jnp.log(mean)

    def _kl(self, other: Self) -> Floats:
        a, b, c, d = self.concentration, self.rate, other.concentration, other.rate
        inverse = 1 / (b * c)
        ratio, growth = a * d * inverse, cross(a, d, b, c) * inverse  # of the means
        return c * deviance(1.0, ratio, growth, jnp.log(ratio)) + stirling.shape_divergence(a, c)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        return draws.above_zero(self._sample_statistics(key, shape)[1])

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Two:
        x, log_x = draws.gamma(key, self.concentration, shape)
        return log_x - jnp.log(self.rate), x / self.rate

    def _mode(self) -> Floats:
        return jnp.maximum(self.concentration - 1, 0) / self.rate

    def _mean(self) -> Floats:
        return self.concentration / self.rate

    def _variance(self) -> Floats:
        return self._mean() / self.rate

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_gamma(self.concentration, self.rate * x)


class InverseGamma(Image):
    """The reciprocal of `Gamma(concentration, rate=scale)`. Statistics: `-log x`, `1 / x`."""

    concentration: Float[Array, "*batch"] = parameter(constraints.positive)
    scale: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.positive
    _source_type: ClassVar[type[Family]] = Gamma
    _base_natural: ClassVar[Any] = 1, 0

    def _forward(self, y: Floats) -> Floats:
        return 1 / y

    _backward = _forward

    def _log_jacobian(self, x: Floats) -> Floats:
        return -2 * jnp.log(x)

    def _entropy(self) -> Floats:
        return self._source()._entropy() - 2 * self._mean_parameters()[0]

    def _mode(self) -> Floats:
        return self.scale / (self.concentration + 1)

    def _mean(self) -> Floats:
        return over_excess(self.scale, self.concentration - 1)

    def _variance(self) -> Floats:
        return over_excess(self._mean() ** 2, self.concentration - 2)

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_gamma(self.concentration, self.scale / x)[::-1]  # pyright: ignore


class Exponential(Family):
    """A waiting time with mean `1 / rate`. Statistic: `x`."""

    rate: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.nonnegative
    _base_natural: ClassVar[Any] = 0

    def _statistics(self, x: Floats) -> Floats:
        return x

    def _log_partition(self) -> Floats:
        return -jnp.log(self.rate)

    def _natural(self) -> Floats:
        return -self.rate

    @classmethod
    def _from_natural(cls, natural: Floats) -> Self:
        return cls(-natural)

    @classmethod
    def _from_moments(cls, mean: Floats) -> Self:
        return cls(1 / mean)

    def _kl(self, other: Self) -> Floats:
        return deviance(self.rate, other.rate) / self.rate

    def _widened(self) -> Family:
        return Gamma(jnp.ones_like(self.rate), self.rate)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        return -jnp.log(draws.uniform(key, shape, self.rate)) / self.rate

    def _mode(self) -> Floats:
        return jnp.zeros_like(self.rate)

    def _mean(self) -> Floats:
        return 1 / self.rate

    def _variance(self) -> Floats:
        return 1 / self.rate**2

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_upper(-self.rate * x)
