"""Random directions: on a sphere, and as angles."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.family import Family
from tractax.expfam.image import Image, as_pair
from tractax.expfam.numerics import bessel, draws
from tractax.expfam.numerics.basics import Floats, Shape, resolved
from tractax.expfam.numerics.quadrature import bregman
from tractax.expfam.numerics.roots import invert_decreasing
from tractax.expfam.numerics.vectors import Vector, total
from tractax.expfam.rows import Rows

Moments = tuple[Vector, Floats]
"""`E x`, and one less its length."""


class VonMisesFisher(Family):
    """A unit vector whose density is proportional to `exp(concentration direction·x)`.

    A concentration of zero is uniform. Statistic: `x`.
    """

    direction: Float[Array, "*batch D"] = parameter(constraints.sphere)
    concentration: Float[Array, "*batch"] = parameter(constraints.nonnegative)
    support: ClassVar[Any] = constraints.sphere

    def __check_init__(self) -> None:
        self._require_two("direction")

    @property
    def _size(self) -> int:
        return self.direction.shape[-1]

    def _sphere(self) -> bessel.Sphere:
        return bessel.sphere(self._size, self.concentration)

    def _mode(self) -> Vector:
        return _polar(self.direction)[0]

    def _statistics(self, x: Vector) -> Vector:
        return x

    def _log_partition(self) -> Floats:
        return bessel.log_normaliser(self._size, self.concentration)

    def _natural(self) -> Vector:
        return self.concentration[..., None] * self._mode()

    @classmethod
    def _from_natural(cls, natural: Vector) -> Self:
        return cls(*_polar(natural))

    def _mean(self) -> Vector:
        return self._sphere().ratio[..., None] * self._natural()

    _mean_parameters = _mean

    def _moments(self) -> Moments:
        return self._mean(), self._sphere().complement

    @classmethod
    def _centred(cls, mean: Vector) -> Moments:
        length = _polar(mean)[1]
        return mean, resolved(1 - length, length)

    def _moments_of(self, x: Vector, rows: Rows) -> Moments:
        mean = rows.centre(_polar(x)[0], 1)
        return mean, rows.mean(_versine(x, _polar(mean)[0]))

    @classmethod
    def _from_moments(cls, moments: Moments) -> Self:
        (direction, length), complement = _polar(moments[0]), moments[1]
        size, inner = direction.shape[-1], jnp.where(length > 0, length, 1)

        def odds(kappa: Floats) -> Floats:
            _, ratio, complement = bessel.sphere(size, kappa)
            return complement / (kappa * ratio)

        start = inner * (size - inner**2) / (complement * (1 + inner))  # Banerjee and others
        kappa = invert_decreasing(odds, complement / inner, start)
        return cls(direction, jnp.where(length == 0, 0, kappa))

    def _log_prob(self, x: Vector) -> Floats:
        return self._log_prob_at(_versine(x, self.direction))

    def _log_prob_at(self, versine: Floats) -> Floats:
        return -self.concentration * versine - self._sphere().log_scaled

    def _entropy(self) -> Floats:
        return -self._log_prob_at(self._sphere().complement)

    def _kl(self, other: Self) -> Floats:
        return self._kl_at(other, _versine(self.direction, other.direction))

    def _kl_at(self, other: Self, versine: Floats) -> Floats:
        size, own, theirs = self._size, self.concentration, other.concentration
        log_scaled, ratio, complement = self._sphere()
        direct = other._sphere().log_scaled - log_scaled + complement * (theirs - own)
        radius = jnp.hypot(jax.lax.stop_gradient(own), size / 2 + 1.4)  # to the first Bessel zero
        radial = bregman(direct, lambda kappa: bessel.curvature(size, kappa), own, theirs, radius)
        return radial + theirs * (own * ratio) * versine

    def _variances(self) -> tuple[Floats, Floats]:
        """Along the direction, and across it."""
        return bessel.curvature(self._size, self.concentration), self._sphere().ratio

    def _stretched(self, vector: Vector, along: Floats, across: Floats) -> Vector:
        radial = total(vector * self._mode())[..., None] * self._mode()
        return along[..., None] * radial + across[..., None] * (vector - radial)

    # The parameters are polar coordinates, which are singular at zero, where these three are not.

    def _fisher_product(self, vector: Vector) -> Vector:
        return self._stretched(vector, *self._variances())

    def _fisher_solve(self, vector: Vector) -> Vector:
        along, across = self._variances()
        return self._stretched(vector, 1 / along, 1 / across)

    def _natural_gradient(self, gradient: Self) -> Self:
        (along, across), kappa = self._variances(), self.concentration
        inverse = jnp.where(kappa > 0, 1 / (kappa**2 * across), 0)
        turn = self._stretched(gradient.direction, jnp.zeros_like(kappa), inverse)
        return type(self)(turn, gradient.concentration / along)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        first, second = jax.random.split(key)
        angle = draws.polar_angle(first, self._size, self.concentration, shape)[..., None]
        sideways = _polar(draws.normal(second, (*shape, self._size - 1), angle))[0]
        # A reflection takes the first axis to the direction, or to its opposite if that is further.
        direction = self._mode()
        sign = jnp.where(direction[..., :1] > 0, -1, 1)
        x = jnp.concatenate([sign * jnp.cos(angle), jnp.sin(angle) * sideways], axis=-1)
        mirror = jnp.concatenate([direction[..., :1] - sign, direction[..., 1:]], axis=-1)
        return x - (2 * total(x * mirror) / total(mirror**2))[..., None] * mirror

    def _variance(self) -> Vector:
        along, across = (variance[..., None] for variance in self._variances())
        return along * self._mode() ** 2 + across * (1 - self._mode() ** 2)


def _polar(vector: Vector) -> tuple[Vector, Floats]:
    """The direction and the length. Zero points along the first axis."""
    square = total(vector**2)
    length = jnp.sqrt(jnp.where(square == 0, 1, square))
    first = jnp.arange(vector.shape[-1]) == 0
    direction = jnp.where(square[..., None] == 0, first, vector / length[..., None])
    return direction, jnp.where(square == 0, vector[..., 0], length)


def _versine(x: Vector, y: Vector) -> Floats:
    """One less the cosine of the angle. Normalising the two first would round a small angle."""
    first, second = jnp.sqrt(total(x**2)), jnp.sqrt(total(y**2))
    return (total((x - y) ** 2) - (first - second) ** 2) / (2 * first * second)


class VonMises(Image):
    """An angle whose density is proportional to `exp(concentration cos(x - loc))`.

    Any real number is an angle, and draws lie in [-π, π]. `mean` and `variance` are the circular
    ones. Statistic: `[cos x, sin x]`.
    """

    loc: Float[Array, "*batch"] = parameter(constraints.real)
    concentration: Float[Array, "*batch"] = parameter(constraints.nonnegative)
    _source_type: ClassVar[type[Family]] = VonMisesFisher
    _base_natural: ClassVar[Any] = 0

    def _source(self) -> VonMisesFisher:
        return VonMisesFisher(self._backward(self.loc), self.concentration)

    @classmethod
    def _of(cls, source: VonMisesFisher) -> Self:
        x, y = jnp.unstack(source.direction, axis=-1)
        return cls(jnp.arctan2(y, x), source.concentration)

    @staticmethod
    def _inward(statistics: Any) -> Vector:
        return as_pair(statistics, "VonMises")

    def _forward(self, y: Vector) -> Floats:
        return jnp.arctan2(y[..., 1], y[..., 0])

    def _backward(self, x: Floats) -> Vector:
        return jnp.stack([jnp.cos(x), jnp.sin(x)], axis=-1)

    def _log_prob(self, x: Floats) -> Floats:
        return self._source()._log_prob_at(2 * jnp.sin((x - self.loc) / 2) ** 2)

    def _kl(self, other: Self) -> Floats:
        return self._source()._kl_at(other._source(), 2 * jnp.sin((other.loc - self.loc) / 2) ** 2)

    def _natural_gradient(self, gradient: Self) -> Self:
        (along, across), kappa = self._source()._variances(), self.concentration
        turn = jnp.where(kappa > 0, gradient.loc / (kappa**2 * across), 0)
        return type(self)(turn, gradient.concentration / along)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        first, second = jax.random.split(key)
        angle = draws.polar_angle(first, 2, self.concentration, shape)
        return _wrapped(self.loc + angle * jax.random.rademacher(second, shape, angle.dtype))

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return self._backward(self._sample(key, shape))

    def _mode(self) -> Floats:
        return _wrapped(self.loc)

    _mean = _mode

    def _variance(self) -> Floats:
        return self._source()._sphere().complement


def _wrapped(angle: Floats) -> Floats:
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))
