"""Normal variables, their exponentials, and vectors of independent ones."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import as_numbers, parameter
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.family import Family
from tractax.expfam.gaps import Marginalisable
from tractax.expfam.image import Image
from tractax.expfam.numerics import draws, tails
from tractax.expfam.numerics.basics import Floats, Shape, resolved
from tractax.expfam.numerics.deviance import deviance
from tractax.expfam.numerics.matrices import identity
from tractax.expfam.numerics.stirling import LOG_2PI
from tractax.expfam.numerics.vectors import Vector, summed, total
from tractax.expfam.queries import log_marginal
from tractax.expfam.rows import Rows

Two = tuple[Floats, Floats]

_SHORT_LOG_2 = 0.693145751953125  # with few enough bits that its multiples are exact
_REST_OF_LOG_2 = math.log(2) - _SHORT_LOG_2


class Normal(Family):
    """A real number with mean `loc` and standard deviation `scale`. Statistics: `x`, `x²`."""

    loc: Float[Array, "*batch"] = parameter(constraints.real)
    scale: Float[Array, "*batch"] = parameter(constraints.positive)
    _location: ClassVar[str | None] = "loc"
    _base_natural: ClassVar[Any] = 0, 0

    def _statistics(self, x: Floats) -> Two:
        return x, x**2

    def _log_partition(self) -> Floats:
        return ((self.loc / self.scale) ** 2 + LOG_2PI) / 2 + jnp.log(self.scale)

    def _natural(self) -> Two:
        return self.loc / self.scale**2, -0.5 / self.scale**2

    @classmethod
    def _from_natural(cls, natural: Two) -> Self:
        variance = -0.5 / natural[1]
        return cls(natural[0] * variance, jnp.sqrt(variance))

    def _mean_parameters(self) -> Two:
        return self.loc, self.loc**2 + self.scale**2

    def _translated(self, statistics: Two) -> Two:
        first, second = statistics
        return first + self.loc, second + self.loc * (2 * first + self.loc)

    def _moments(self) -> Two:
        return self.loc, self.scale**2

    @classmethod
    def _centred(cls, mean_parameters: Two) -> Two:
        mean, square = mean_parameters
        return mean, resolved(square - mean**2, square)

    def _moments_of(self, x: Floats, rows: Rows) -> Two:
        mean = rows.centre(x)
        return mean, rows.mean((x - mean) ** 2)

    @classmethod
    def _from_moments(cls, moments: Two) -> Self:
        return cls(moments[0], jnp.sqrt(moments[1]))

    def _moments_holding(self, moments: Two, fixed: frozenset[str]) -> Two:
        loc = self.loc if "loc" in fixed else moments[0]
        return loc, self.scale**2 if "scale" in fixed else moments[1] + (moments[0] - loc) ** 2

    def _log_prob(self, x: Floats) -> Floats:
        return -(((x - self.loc) / self.scale) ** 2 + LOG_2PI) / 2 - jnp.log(self.scale)

    def _entropy(self) -> Floats:
        return (1 + LOG_2PI) / 2 + jnp.log(self.scale)

    def _kl(self, other: Self) -> Floats:
        inverse = 1 / other.scale
        shift, ratio = (self.loc - other.loc) * inverse, self.scale * inverse
        growth = (self.scale - other.scale) * inverse
        return (shift**2 + growth**2) / 2 + deviance(1.0, ratio, growth, jnp.log(ratio))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        return self.loc + self.scale * draws.normal(key, shape, self.loc)

    def _mode(self) -> Floats:
        return self.loc

    _mean = _mode

    def _variance(self) -> Floats:
        return self.scale**2

    def _log_tails(self, x: Floats) -> tails.Tails:
        return tails.of_normal((x - self.loc) / self.scale)


class LogNormal(Image):
    """A positive number whose logarithm is `Normal(loc, scale)`. Statistics: `log x`, `log² x`."""

    loc: Float[Array, "*batch"] = parameter(constraints.real)
    scale: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.positive
    _source_type: ClassVar[type[Family]] = Normal
    _location: ClassVar[str | None] = "loc"
    _base_natural: ClassVar[Any] = -1, 0

    def _moments_holding(self, moments: Two, fixed: frozenset[str]) -> Two:
        return self._source()._moments_holding(moments, fixed)

    def _forward(self, y: Floats) -> Floats:
        return jnp.exp(y)

    def _backward(self, x: Floats) -> Floats:
        return jnp.log(x)

    def _log_jacobian(self, x: Floats) -> Floats:
        return -jnp.log(x)

    def _log_prob(self, x: Floats) -> Floats:
        # The rounding of a large logarithm may be more than a small scale can bear.
        mantissa, exponent = jnp.frexp(x)
        exponent = exponent.astype(x.dtype)
        exact, rest = exponent * _SHORT_LOG_2, exponent * _REST_OF_LOG_2 + jnp.log(mantissa)
        return Normal(self.loc - exact, self.scale)._log_prob(rest) - (exact + rest)

    def _entropy(self) -> Floats:
        return self._source()._entropy() + self.loc

    def _mode(self) -> Floats:
        return jnp.exp(self.loc - self.scale**2)

    def _mean(self) -> Floats:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _variance(self) -> Floats:
        return jnp.expm1(self.scale**2) * self._mean() ** 2

    def _log_tails(self, x: Floats) -> tails.Tails:
        return self._source()._log_tails(jnp.log(x))


class DiagonalNormal(Image, Marginalisable):
    """A vector of independent normals; `scale` may be one number. Statistics: `x`, `x²`."""

    loc: Float[Array, "*batch D"] = parameter(constraints.real.over("D"))
    scale: Float[Array, "*batch D"] = parameter(constraints.positive.over("D"))
    support: ClassVar[Any] = constraints.real.over("D")
    _source_type: ClassVar[type[Family]] = Normal
    _location: ClassVar[str | None] = "loc"

    def __post_init__(self) -> None:
        loc, scale = (as_numbers(x, "DiagonalNormal: a parameter") for x in (self.loc, self.scale))
        if not scale.ndim:
            self.scale = scale.reshape(1).repeat(loc.shape[-1] if loc.ndim else 1)  # pyright: ignore

    def _forward(self, y: Vector) -> Vector:
        return y

    _backward = _forward

    def _log_partition(self) -> Floats:
        return total(super()._log_partition())

    def _moments_of(self, x: Vector, rows: Rows) -> Two:
        mean = rows.centre(x, 1)
        return mean, rows.mean((x - mean) ** 2, 1)

    def _moments_holding(self, moments: Two, fixed: frozenset[str]) -> Two:
        return self._source()._moments_holding(moments, fixed)

    def _log_prob(self, x: Vector) -> Floats:
        return summed(lambda m, s, x: Normal(m, s)._log_prob(x), self.loc, self.scale, x)

    def _entropy(self) -> Floats:
        return total(super()._entropy())

    def _kl(self, other: Self) -> Floats:
        parameters = self.loc, self.scale, other.loc, other.scale
        return summed(lambda m, s, n, t: Normal(m, s)._kl(Normal(n, t)), *parameters)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return super()._sample(key, shape + self.loc.shape[-1:])

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Two:
        return self._statistics(self._sample(key, shape))

    def _widened(self) -> Family:
        return MultivariateNormal(self.loc, self.scale[..., None] ** 2 * identity(self.loc))

    def _log_marginal(self, x: Vector) -> Floats:
        return total(log_marginal(self._source(), x))

    def _given(self, x: Vector) -> Self:
        return type(self)(jnp.where(x != x, self.loc, x), jnp.where(x != x, self.scale, 1))

    def _fitted_to_gaps(self, x: Vector, rows: Rows, fixed: frozenset[str]) -> Self:
        entries = Rows(rows.weights[..., None] * (x == x), rows.shape + x.shape[-1:])
        moments = self._source()._moments_of(jnp.where(x == x, x, 0), entries)
        mean, variance = self._moments_holding(moments, fixed)
        seen = entries.weight > 0
        scale = jnp.sqrt(jnp.where(seen, variance, self.scale**2))
        return type(self)(jnp.where(seen, mean, self.loc), scale)
