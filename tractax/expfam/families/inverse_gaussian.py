"""The time that a drifting Brownian motion takes to reach a level."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import erfcx
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.family import Family
from tractax.expfam.numerics import draws, tails
from tractax.expfam.numerics.basics import Floats, Shape, resolved
from tractax.expfam.numerics.deviance import deviance
from tractax.expfam.numerics.quadrature import integral
from tractax.expfam.numerics.stirling import LOG_2PI
from tractax.expfam.rows import Rows

Two = tuple[Floats, Floats]


class InverseGaussian(Family):
    """A positive number with mean `loc` and variance `loc³ / concentration`.

    Statistics: `x`, `1 / x`.
    """

    loc: Float[Array, "*batch"] = parameter(constraints.positive)
    concentration: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.positive

    def _statistics(self, x: Floats) -> Two:
        return x, 1 / x

    def _log_base_measure(self, x: Floats) -> Floats:
        return -1.5 * jnp.log(x)

    def _log_partition(self) -> Floats:
        return (LOG_2PI - jnp.log(self.concentration)) / 2 - self.concentration / self.loc

    def _natural(self) -> Two:
        return -self.concentration / (2 * self.loc**2), -self.concentration / 2

    @classmethod
    def _from_natural(cls, natural: Two) -> Self:
        return cls(jnp.sqrt(natural[1] / natural[0]), -2 * natural[1])

    def _mean_parameters(self) -> Two:
        return self.loc, 1 / self.loc + 1 / self.concentration

    def _moments(self) -> Two:
        return self.loc, 1 / self.concentration

    @classmethod
    def _centred(cls, mean_parameters: Two) -> Two:
        mean, reciprocal = mean_parameters
        return mean, resolved(reciprocal - 1 / mean, reciprocal)

    def _moments_of(self, x: Floats, rows: Rows) -> Two:
        mean = rows.centre(x)
        return mean, rows.mean(misfit(x, mean))

    @classmethod
    def _from_moments(cls, moments: Two) -> Self:
        return cls(moments[0], 1 / moments[1])

    def _log_prob(self, x: Floats) -> Floats:
        exponent = jnp.log(self.concentration) - self.concentration * misfit(x, self.loc)
        return (exponent - LOG_2PI) / 2 - 1.5 * jnp.log(x)

    def _entropy(self) -> Floats:
        # E log x = log loc - exp(z) E₁(z), where z = 2 concentration / loc.
        z = 2 * self.concentration / self.loc
        end = jax.lax.stop_gradient(jnp.log1p(-math.log(jnp.finfo(z.dtype).eps) / z))
        mean_log = jnp.log(self.loc) - integral(lambda y: jnp.exp(-z * jnp.expm1(y)), end, 48)
        return (1 + LOG_2PI - jnp.log(self.concentration)) / 2 + 1.5 * mean_log

    def _kl(self, other: Self) -> Floats:
        shapes = deviance(self.concentration, other.concentration) / self.concentration
        return (shapes + other.concentration * misfit(self.loc, other.loc)) / 2

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        # A chi-square has two roots, whose product is one (Michael, Schucany and Haas).
        first, second = jax.random.split(key)
        ratio = jnp.broadcast_to(self.concentration / self.loc, shape)
        half = draws.normal(first, shape, ratio) ** 2 / (2 * jax.lax.stop_gradient(ratio))
        larger = 1 + half + jnp.sqrt(half) * jnp.sqrt(half + 2)
        root = jnp.where(draws.uniform(second, shape, ratio) * (1 + larger) < 1, larger, 1 / larger)
        return self.loc * draws.reparameterised(_slope, root, ratio)

    def _mode(self) -> Floats:
        skew = 1.5 * self.loc / self.concentration
        return self.loc / (jnp.hypot(1, skew) + skew)

    def _mean(self) -> Floats:
        return self.loc

    def _variance(self) -> Floats:
        return self.loc**3 / self.concentration

    def _log_tails(self, x: Floats) -> tails.Tails:
        root = jnp.sqrt(self.concentration / x)
        below, above = tails.of_normal(root * (x / self.loc - 1))
        mirrored = 2 * self.concentration / self.loc + tails.of_normal(root * (x / self.loc + 1))[1]
        return jnp.logaddexp(below, mirrored), above + tails.log_complement(mirrored - above)


def misfit(x: Floats, loc: Floats) -> Floats:
    return ((x - loc) / loc) ** 2 / x


def _slope(x: Floats, concentration: Floats) -> Floats:
    """From the distribution function at unit mean. The choice of root has no derivative."""
    mills = math.sqrt(math.pi / 2) * erfcx(jnp.sqrt(concentration / (2 * x)) * (x + 1))
    return x / concentration * (1 - 2 * jnp.sqrt(concentration * x) * mills)
