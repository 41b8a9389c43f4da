"""Random probabilities: independent gamma variables, over their sum."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.families.chances import faces
from tractax.expfam.families.gamma import Gamma
from tractax.expfam.family import Family
from tractax.expfam.image import Image, as_pair
from tractax.expfam.numerics import draws, stirling, tails
from tractax.expfam.numerics.basics import Floats, Shape, resolved
from tractax.expfam.numerics.deviance import cross, deviance
from tractax.expfam.numerics.roots import invert_decreasing
from tractax.expfam.numerics.stirling import log_gamma_excess
from tractax.expfam.numerics.vectors import Vector, is_largest, others, summed, total
from tractax.expfam.rows import Rows

Moments = tuple[Vector, Floats]
"""`E log x`, and the spread `-log Σ exp(E log x)`, which is near zero at a high concentration."""


class Dirichlet(Family):
    """Probabilities whose means are proportional to `concentration`. Statistic: `log x`.

    As for `Gamma`, the base measure is `1 / Π x`, and the natural parameter is the concentration.
    """

    concentration: Float[Array, "*batch K"] = parameter(constraints.positive.over("D"))
    support: ClassVar[Any] = constraints.simplex

    def __check_init__(self) -> None:
        self._require_two("concentration")

    def _statistics(self, x: Vector) -> Vector:
        return jnp.log(x)

    def _log_base_measure(self, x: Vector) -> Floats:
        return -total(jnp.log(x))

    def _log_partition(self) -> Floats:
        return _log_beta(self.concentration)

    def _log_means(self) -> Vector:
        return -jnp.log1p(others(self.concentration) / self.concentration)

    def _spreads(self) -> Vector:
        """`log E x - E log x`."""
        return stirling.spread_lost(self.concentration, others(self.concentration))

    def _mean_parameters(self) -> Vector:
        return self._log_means() - self._spreads()

    def _moments(self) -> Moments:
        return _moments(self._log_means(), self._spreads())

    @classmethod
    def _centred(cls, mean_logs: Vector) -> Moments:
        magnitude = -total(jnp.exp(mean_logs) * mean_logs)
        return mean_logs, resolved(-_log_sum_exp(mean_logs), magnitude)

    def _moments_of(self, x: Vector, rows: Rows) -> Moments:
        x = x / total(x)[..., None]
        mean = rows.centre(x, 1)
        log_means = -jnp.log1p(others(mean) / mean)
        return _moments(log_means, rows.mean(deviance(mean, x), 1) / mean)

    @classmethod
    def _from_moments(cls, moments: Moments) -> Self:
        """The largest concentration gives all the others, so one equation remains."""
        mean_logs, spread = moments
        top = is_largest(mean_logs)
        lags = mean_logs - total(jnp.where(top, mean_logs, 0))[..., None]

        def member(largest: Floats) -> Self:
            rest = stirling.inverse_digamma(lags + stirling.digamma(largest)[..., None])
            return cls(jnp.where(top, largest[..., None], rest))

        start = (mean_logs.shape[-1] - 1) / (2 * spread * total(jnp.exp(lags)))
        return member(invert_decreasing(lambda a: member(a)._moments()[1], spread, start))

    def _log_prob(self, x: Vector) -> Floats:
        whole, length = total(self.concentration), total(x)
        rate = (whole / length)[..., None]
        terms = summed(lambda a, b, x: Gamma(a, b)._log_prob(x), self.concentration, rate, x)
        value = terms + log_gamma_excess(whole) + x.shape[-1] * jnp.log(length)
        return jnp.where(value == value, value, -jnp.inf)  # a zero that cannot be outweighs a pole

    def _log_ratio_at_mean(self, other: Self) -> Floats:
        """Of this density to the other's, at the other's mean. Equal entries cancel exactly."""

        def term(a: Floats, b: Floats, a_sum: Floats, b_sum: Floats) -> Floats:
            shift = deviance(a, a_sum * b / b_sum, cross(a_sum, b, a, b_sum) / b_sum)
            return (log_gamma_excess(b) - log_gamma_excess(a)) - shift

        a, b = self.concentration, other.concentration
        terms = summed(term, a, b, total(a)[..., None], total(b)[..., None])
        return terms + log_gamma_excess(total(a)) - log_gamma_excess(total(b))

    def _entropy(self) -> Floats:
        a = self.concentration
        terms = (a - 1) * self._spreads() + log_gamma_excess(a) + self._log_means()
        return total(terms) - log_gamma_excess(total(a))

    def _kl(self, other: Self) -> Floats:
        a, b = self.concentration, other.concentration
        # The divergences of gamma variables with these means, less that of their sums.
        a_sum, b_sum = total(a), total(b)
        terms = summed(_gamma_kl, a, a_sum[..., None], b, b_sum[..., None])
        return terms - stirling.shape_divergence(a_sum, b_sum)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return draws.above_zero(faces(self._log_gammas(key, shape)).value)

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return faces(self._log_gammas(key, shape)).log

    def _log_gammas(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        """Relative to the largest concentration, as large logarithms would lose digits."""
        a = self.concentration
        x, log_x = draws.gamma(key, a, shape + a.shape[-1:])
        unit = jax.lax.stop_gradient(a.max(axis=-1, keepdims=True))
        return jnp.where(a < 1, log_x - jnp.log(unit), jnp.log(jnp.where(a < 1, 1, x) / unit))

    def _mode(self) -> Vector:
        a = self.concentration
        flat, peaked = (a == 1).all(axis=-1, keepdims=True), (a > 1).any(axis=-1, keepdims=True)
        weights = jnp.where(peaked, jnp.maximum(a - 1, 0), flat | is_largest(a))
        return weights / total(weights)[..., None]

    def _mean(self) -> Vector:
        return self.concentration / total(self.concentration)[..., None]

    def _variance(self) -> Vector:
        return self._mean() * others(self._mean()) / (total(self.concentration)[..., None] + 1)


def _gamma_kl(a: Floats, b: Floats, c: Floats, d: Floats) -> Floats:
    return Gamma(a, b)._kl(Gamma(c, d))


@jax.custom_jvp
def _log_beta(a: Vector) -> Floats:
    log_means = Dirichlet(a)._log_means()
    return total(a * log_means + log_gamma_excess(a)) - log_gamma_excess(total(a))


# Differentiating that sum would cancel.
_log_beta.defjvps(lambda tangent, _, a: total(tangent * Dirichlet(a).mean_parameters))


def _log_sum_exp(logs: Vector) -> Floats:
    """Right to its last digits when it is near zero."""
    top = is_largest(logs)
    largest = total(jnp.where(top, logs, 0))
    return largest + jnp.log1p(total(jnp.where(top, 0, jnp.exp(logs - largest[..., None]))))


def _moments(log_means: Vector, spreads: Vector) -> Moments:
    lost = total(jnp.exp(log_means) * jnp.expm1(-spreads))
    near = lost > -0.5
    small = -jnp.log1p(jnp.where(near, lost, 0))
    return log_means - spreads, jnp.where(near, small, -_log_sum_exp(log_means - spreads))


class Beta(Image):
    """A probability with mean `alpha / (alpha + beta)`. Statistic: `[log x, log(1 - x)]`."""

    alpha: Float[Array, "*batch"] = parameter(constraints.positive)
    beta: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.unit_interval
    _source_type: ClassVar[type[Family]] = Dirichlet
    _base_natural: ClassVar[Any] = -1

    def _source(self) -> Dirichlet:
        return Dirichlet(jnp.stack([self.alpha, self.beta], axis=-1))

    @classmethod
    def _of(cls, source: Dirichlet) -> Self:
        return cls(*jnp.unstack(source.concentration, axis=-1))

    @staticmethod
    def _inward(statistics: Any) -> Vector:
        return as_pair(statistics, "Beta")

    def _forward(self, y: Vector) -> Floats:
        return y[..., 0]

    def _backward(self, x: Floats) -> Vector:
        return jnp.stack([x, 1 - x], axis=-1)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        x = super()._sample(key, shape)
        return jnp.where(x == 1, 1 - jnp.finfo(x.dtype).epsneg, x)

    def _statistics(self, x: Floats) -> Vector:
        return jnp.stack([jnp.log(x), jnp.log1p(-x)], axis=-1)

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_beta(self.alpha, self.beta, x, 1 - x)
