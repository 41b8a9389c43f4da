"""Joint priors for the mean, or the regression weights, and the noise of a normal variable."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.families.gamma import Gamma
from tractax.expfam.families.wishart import InverseWishart, degrees_of_freedom, overflowed
from tractax.expfam.family import Family
from tractax.expfam.image import Image
from tractax.expfam.numerics import draws, matrices
from tractax.expfam.numerics.basics import Floats, Shape
from tractax.expfam.numerics.matrices import (
    Matrix,
    cholesky,
    diagonal,
    inverse,
    log_det,
    outer,
    product,
    scaled,
    squared_norm,
    symmetric,
    whitener,
)
from tractax.expfam.numerics.stirling import LOG_2PI
from tractax.expfam.numerics.vectors import Vector
from tractax.expfam.rows import Rows

Four = tuple[Floats, Array, Array, Array]
Joint = tuple[Array, Array]


class MatrixNormalInverseWishart(Family):
    """A pair `(A, Σ)` of weights `[D, P]` and a covariance, for the regression `y ~ N(A x, Σ)`.

    `Σ` is `InverseWishart(df, scale)`. Given it, `A` has mean `loc`, covariance `Σ` between its
    rows and `precision⁻¹` between its columns.

    Statistics, with `Λ = Σ⁻¹`: `log det Λ`, `Λ`, `Λ A`, `Aᵀ Λ A`.
    """

    loc: Float[Array, "*batch D P"] = parameter(constraints.real.over("D", "P"))
    precision: Float[Array, "*batch P P"] = parameter(constraints.positive_definite.over("P", "P"))
    df: Float[Array, "*batch"] = degrees_of_freedom()
    scale: Float[Array, "*batch D D"] = parameter(constraints.positive_definite)
    support: ClassVar[Any] = constraints.real.over("D", "P"), constraints.positive_definite
    _location: ClassVar[str | None] = "loc"

    def _noise(self) -> InverseWishart:
        return InverseWishart(self.df, self.scale)

    def _log_volume(self) -> Floats:
        """The normaliser of `A` given a unit `Σ`."""
        rows, columns = self.loc.shape[-2:]
        return rows / 2 * (columns * LOG_2PI - log_det(self.precision))

    def _distance(self, weights: Matrix, covariance: Matrix) -> Floats:
        return squared_norm(
            product(whitener(covariance), weights - self.loc, cholesky(self.precision))
        )

    def _statistics(self, x: Joint) -> Four:
        return _with_weights(self._noise()._statistics(x[1]), x[0])

    def _log_base_measure(self, x: Joint) -> Floats:
        return -(sum(self.loc.shape[-2:]) + 1) / 2 * log_det(x[1])

    def _log_partition(self) -> Floats:
        return self._noise()._log_partition() + self._log_volume()

    def _natural(self) -> Four:
        precision = symmetric(self.precision)
        pulled = product(self.loc, precision)
        square = symmetric(self.scale + product(pulled, self.loc.mT))
        return self.df / 2, -square / 2, pulled, -precision / 2

    @classmethod
    def _from_natural(cls, natural: Four) -> Self:
        half_df, square, pulled, precision = natural
        loc = matrices.solve(-2 * precision, pulled.mT).mT
        scale = symmetric(-2 * square - product(pulled, loc.mT))
        return cls(loc, symmetric(-2 * precision), 2 * half_df, scale)

    def _mean_parameters(self) -> Four:
        *rest, square = _with_weights(self._noise()._mean_parameters(), self.loc)
        return rest[0], rest[1], rest[2], square + self._moments()[2]

    def _translated(self, statistics: Four) -> Four:
        log_det_precision, precision, pulled, square = statistics
        moved = pulled + product(precision, self.loc)
        square += symmetric(product(self.loc.mT, pulled + moved))
        return log_det_precision, precision, moved, square

    def _moments(self) -> tuple:
        return self._noise()._moments(), self.loc, self.loc.shape[-2] * inverse(self.precision)

    @classmethod
    def _centred(cls, mean_parameters: Four) -> tuple:
        mean_log_det, mean, pulled, square = mean_parameters
        loc = matrices.solve(mean, pulled)
        # One step of refinement, so that the difference below is of second order in the error.
        loc += matrices.solve(mean, pulled - product(mean, loc))
        spread = symmetric(square - product(loc.mT, 2 * pulled - product(mean, loc)))
        spread = matrices.resolved(spread, diagonal(product(abs(loc.mT), abs(mean), abs(loc))))
        return InverseWishart._centred((mean_log_det, mean)), loc, spread

    def _moments_of(self, x: Joint, rows: Rows) -> tuple:
        (weights, covariance), noise = x, self._noise()._moments_of(x[1], rows)
        rough = rows.mean(weights, 2)
        pulled = rows.mean(product(inverse(covariance), weights - rough), 2)
        loc = rough + matrices.solve(noise[1], pulled)
        whitened = product(whitener(covariance), weights - loc)
        return noise, loc, rows.mean(product(whitened.mT, whitened), 2)

    @classmethod
    def _from_moments(cls, moments: tuple) -> Self:
        noise, loc = InverseWishart._from_moments(moments[0]), moments[1]
        return cls(loc, loc.shape[-2] * inverse(moments[2]), noise.df, noise.scale)

    def _log_prob(self, x: Joint) -> Floats:
        exponent = self._distance(*x) + self.loc.shape[-1] * log_det(x[1])
        return self._noise()._log_prob(x[1]) - exponent / 2 - self._log_volume()

    def _entropy(self) -> Floats:
        (rows, columns), noise = self.loc.shape[-2:], self._noise()
        mean_log_det = noise._spread() - noise._log_det_of_mean()
        return noise._entropy() + self._log_volume() + columns * (rows + mean_log_det) / 2

    def _kl(self, other: Self) -> Floats:
        shapes = self.loc.shape[-2] * matrices.compare(other.precision, self.precision).deviance
        shift = self.df * other._distance(self.loc, self.scale)
        return self._noise()._kl(other._noise()) + (shapes + shift) / 2

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Joint:
        first, second = jax.random.split(key)
        root = self._noise()._sample_root(first, shape)
        weights = self.loc + product(root, self._unit_noise(second, shape))
        return overflowed(weights), overflowed(product(root, root.mT))

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Four:
        # Whitened by a root of Λ, the weights are finite even where Σ overflows.
        first, second = jax.random.split(key)
        log_det_precision, root = self._noise()._sample_factor(first, shape)
        whitened = product(root.mT, self.loc) + self._unit_noise(second, shape)
        squares = product(root, root.mT), product(root, whitened), product(whitened.mT, whitened)
        return log_det_precision, *squares

    def _unit_noise(self, key: PRNGKeyArray, shape: Shape) -> Matrix:
        noise = draws.normal(key, shape + self.loc.shape[-2:], self.loc)
        return product(noise, whitener(self.precision))

    def _mode(self) -> Joint:
        return self.loc, scaled(1 / (self.df + sum(self.loc.shape[-2:]) + 1), self.scale)

    def _mean(self) -> Joint:
        has_mean = (self.df > self.loc.shape[-2])[..., None, None]
        return jnp.where(has_mean, self.loc, jnp.nan), self._noise()._mean()

    def _variance(self) -> Joint:
        noise = self._noise()
        return outer(diagonal(noise._mean()), diagonal(inverse(self.precision))), noise._variance()


def _with_weights(noise: tuple[Floats, Matrix], weights: Matrix) -> Four:
    pulled = product(noise[1], weights)
    return *noise, pulled, symmetric(product(weights.mT, pulled))


class NormalInverseWishart(Image):
    """A pair `(μ, Σ)`: `Σ` is `InverseWishart(df, scale)`, and `μ` is `N(loc, Σ / count)`.

    Statistics, with `Λ = Σ⁻¹`: `log det Λ`, `Λ`, `Λ μ`, `μᵀ Λ μ`.
    """

    loc: Float[Array, "*batch D"] = parameter(constraints.real.over("D"))
    count: Float[Array, "*batch"] = parameter(constraints.positive)
    df: Float[Array, "*batch"] = degrees_of_freedom()
    scale: Float[Array, "*batch D D"] = parameter(constraints.positive_definite)
    support: ClassVar[Any] = constraints.real.over("D"), constraints.positive_definite
    _source_type: ClassVar[type[Family]] = MatrixNormalInverseWishart
    _location: ClassVar[str | None] = "loc"

    def _source(self) -> MatrixNormalInverseWishart:
        return MatrixNormalInverseWishart(
            self.loc[..., None], _boxed(self.count), self.df, self.scale
        )

    @classmethod
    def _of(cls, source: MatrixNormalInverseWishart) -> Self:
        return cls(source.loc[..., 0], source.precision[..., 0, 0], source.df, source.scale)

    def _forward(self, y: Joint) -> tuple[Vector, Matrix]:
        return y[0][..., 0], y[1]

    def _backward(self, x: tuple[Vector, Matrix]) -> Joint:
        return x[0][..., None], x[1]

    @staticmethod
    def _outward(statistics: Four) -> Four:
        first, second, third, fourth = statistics
        return first, second, third[..., 0], fourth[..., 0, 0]

    @staticmethod
    def _inward(statistics: Four) -> Four:
        first, second, third, fourth = statistics
        return first, second, third[..., None], _boxed(fourth)


class NormalGamma(Image):
    """A pair `(μ, τ)`: `τ` is `Gamma(concentration, rate)`, and `μ` is `N(loc, 1 / (count τ))`.

    Statistics: `log τ`, `τ`, `τ μ`, `τ μ²`.
    """

    loc: Float[Array, "*batch"] = parameter(constraints.real)
    count: Float[Array, "*batch"] = parameter(constraints.positive)
    concentration: Float[Array, "*batch"] = parameter(constraints.positive)
    rate: Float[Array, "*batch"] = parameter(constraints.positive)
    support: ClassVar[Any] = constraints.real, constraints.positive
    _source_type: ClassVar[type[Family]] = MatrixNormalInverseWishart
    _location: ClassVar[str | None] = "loc"

    def _source(self) -> MatrixNormalInverseWishart:
        loc, count, scale = map(_boxed, (self.loc, self.count, 2 * self.rate))
        return MatrixNormalInverseWishart(loc, count, 2 * self.concentration, scale)

    @classmethod
    def _of(cls, source: MatrixNormalInverseWishart) -> Self:
        loc, count, scale = (x[..., 0, 0] for x in (source.loc, source.precision, source.scale))
        return cls(loc, count, source.df / 2, scale / 2)

    def _precision(self) -> Gamma:
        return Gamma(self.concentration, self.rate)

    def _forward(self, y: Joint) -> Joint:
        return y[0][..., 0, 0], 1 / y[1][..., 0, 0]

    def _backward(self, x: Joint) -> Joint:
        return _boxed(x[0]), _boxed(1 / x[1])

    def _log_jacobian(self, x: Joint) -> Floats:
        return -2 * jnp.log(x[1])

    @staticmethod
    def _outward(statistics: Four) -> Four:
        first, *rest = statistics
        return first, rest[0][..., 0, 0], rest[1][..., 0, 0], rest[2][..., 0, 0]

    @staticmethod
    def _inward(statistics: Four) -> Four:
        first, second, third, fourth = statistics
        return first, _boxed(second), _boxed(third), _boxed(fourth)

    def _entropy(self) -> Floats:
        mean_log = self._precision()._mean_parameters()[0]
        return self._precision()._entropy() + (1 + LOG_2PI - jnp.log(self.count) - mean_log) / 2

    def _mode(self) -> Joint:
        return self.loc, jnp.maximum(self.concentration - 0.5, 0) / self.rate

    def _log_prob_of_mode(self, log_prob: Floats) -> Floats:
        excess = self.concentration - 0.5
        return jnp.select([excess > 0, excess == 0], [log_prob, -self._log_partition()], jnp.inf)

    def _mean(self) -> Joint:
        return super()._mean()[0], self._precision()._mean()

    def _variance(self) -> Joint:
        return super()._variance()[0], self._precision()._variance()


def _boxed(x: Floats) -> Matrix:
    return x[..., None, None]
