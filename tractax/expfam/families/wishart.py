"""Sums of outer products of normal vectors, and their inverses."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import parameter
from tractax.expfam.family import Family
from tractax.expfam.numerics import draws, matrices, stirling
from tractax.expfam.numerics.basics import Floats, Shape, over_excess, resolved
from tractax.expfam.numerics.deviance import cross, deviance
from tractax.expfam.numerics.matrices import (
    Matrix,
    cholesky,
    compare,
    diagonal,
    identity,
    inverse,
    log_det,
    outer,
    product,
    scaled,
    symmetric,
)
from tractax.expfam.numerics.roots import invert_decreasing
from tractax.expfam.numerics.vectors import Vector, summed, total
from tractax.expfam.rows import Rows

Two = tuple[Floats, Matrix]
"""Statistics of the Wishart matrix `W`: `log det W` and `W`. Or moments: the spread, and `E W`."""


def degrees_of_freedom() -> Any:
    return parameter(constraints.positive, narrowed=lambda size: constraints.greater_than(size - 1))


class _WishartOrInverse(Family):
    """What the two have in common, in terms of the Wishart matrix `W`.

    In Bartlett's factor of `W`, the squares on the diagonal are gamma variables whose
    concentrations fall by halves from `df / 2`.
    """

    df: Float[Array, "*batch"] = degrees_of_freedom()
    scale: Float[Array, "*batch D D"] = parameter(constraints.positive_definite)
    support: ClassVar[Any] = constraints.positive_definite
    _sign: ClassVar[int]
    """A value is `W` to this power."""

    @property
    def _size(self) -> int:
        return self.scale.shape[-1]

    @classmethod
    def _power(cls, matrix: Matrix, sign: int = 1) -> Matrix:
        return symmetric(matrix) if sign * cls._sign > 0 else inverse(matrix)

    def _concentrations(self) -> Vector:
        return (self.df[..., None] - jnp.arange(self._size)) / 2

    def _spread(self) -> Floats:
        """`log det E W - E log det W`."""
        return _spread(self._concentrations())

    def _log_det_of_mean(self) -> Floats:
        return self._size * jnp.log(self.df) + self._sign * log_det(self.scale)

    def _log_gamma_excess(self) -> Floats:
        """As for a scalar: the multivariate `log Γ(a)`, less `D (a log a - a)`, at `a = df / 2`."""

        def term(part: Floats, a: Floats, half: Floats) -> Floats:
            return stirling.log_gamma_excess(part) + deviance(part, a, half)

        parts, a, size = self._concentrations(), self.df / 2, self._size
        terms = summed(term, parts, a[..., None], _halves(parts))
        return terms + size * (size - 1) / 4 * jnp.log(math.pi / a)

    def _statistics(self, x: Matrix) -> Two:
        return self._sign * log_det(x), self._power(x)

    def _log_base_measure(self, x: Matrix) -> Floats:
        return -(self._size + 1) / 2 * log_det(x)

    def _log_partition(self) -> Floats:
        return self._log_gamma_excess() + self.df / 2 * (self._log_det_of_mean() - self._size)

    def _natural(self) -> Two:
        return self.df / 2, -self._power(self.scale, -1) / 2

    @classmethod
    def _from_natural(cls, natural: Two) -> Self:
        return cls(2 * natural[0], cls._power(-2 * natural[1], -1))

    def _mean_parameters(self) -> Two:
        # Taken of the rounded mean, the log determinant has the errors that the way back will make.
        spread, mean = self._moments()
        return log_det(jax.lax.optimization_barrier(mean)) - spread, mean

    def _moments(self) -> Two:
        return self._spread(), scaled(self.df, self._power(self.scale))

    @classmethod
    def _centred(cls, mean_parameters: Two) -> Two:
        mean_log_det, mean = mean_parameters
        magnitude = abs(mean_log_det) + total(diagonal(mean) * diagonal(inverse(mean)))
        return resolved(log_det(mean) - mean_log_det, magnitude), mean

    def _moments_of(self, x: Matrix, rows: Rows) -> Two:
        x = self._power(x)
        mean = rows.centre(x, 2)
        return rows.mean(compare(x, mean).deviance), mean

    @classmethod
    def _from_moments(cls, moments: Two) -> Self:
        spread, mean = moments
        size = mean.shape[-1]

        def spread_at(least: Floats) -> Floats:
            return _spread(least[..., None] + (size - 1 - jnp.arange(size)) / 2)

        df = 2 * invert_decreasing(spread_at, spread, size * (size + 1) / (4 * spread)) + (size - 1)
        return cls(df, cls._power(scaled(1 / df, mean)))

    def _deviance(self, df: Floats, scale: Matrix) -> Floats:
        """From the mean of `W`, to that of a Wishart with these parameters."""
        first, second = (scale, self.scale)[:: self._sign]
        own, other = self.df[..., None, None], df[..., None, None]
        return compare(other * first, own * second, cross(other, first, own, second)).deviance

    def _log_prob(self, x: Matrix) -> Floats:
        kernel = -self.df / 2 * self._deviance(jnp.ones_like(self.df), x)
        return kernel - self._log_gamma_excess() + self._log_base_measure(x)

    def _entropy(self) -> Floats:
        power = self._sign * (self._size + 1)
        varying = (self.df - power) * self._spread() + power * self._log_det_of_mean()
        return varying / 2 + self._log_gamma_excess()

    def _kl(self, other: Self) -> Floats:
        def term(a: Floats, b: Floats, half: Floats) -> Floats:
            # At equal means, the diagonal's gamma variables differ in their means too.
            own, theirs = a - half, b - half
            shift = deviance(theirs, own * (b / a), half * (a - b) / a) + half * deviance(a, b) / a
            return stirling.shape_divergence(own, theirs) + shift

        shapes = summed(term, self.df[..., None] / 2, other.df[..., None] / 2, _halves(self.scale))
        return shapes + other.df / 2 * other._deviance(self.df, self.scale)

    def _bartlett(self, key: PRNGKeyArray, shape: Shape) -> tuple[Floats, Matrix]:
        """The log determinant of a draw of unit scale, and its lower triangular factor."""
        (first, second), size = jax.random.split(key), self._size
        _, logs = squares = draws.gamma(first, self._concentrations(), (*shape, size))
        large = self._concentrations() >= 1
        roots = jnp.where(large, jnp.sqrt(jnp.where(large, squares[0], 1)), jnp.exp(logs / 2))
        noise = draws.normal(second, (*shape, size * (size - 1) // 2), self.df)
        places = np.zeros((size, size), int)
        places[np.tril_indices(size, -1)] = size + np.arange(noise.shape[-1])
        np.fill_diagonal(places, np.arange(size))
        entries = jnp.concatenate([math.sqrt(2) * roots, noise], axis=-1)
        return total(logs) + size * math.log(2), jnp.tril(entries[..., places])

    def _sample_factor(self, key: PRNGKeyArray, shape: Shape) -> tuple[Floats, Matrix]:
        """`log det W`, and a square root of `W`."""
        log_det_unit, factor = self._bartlett(key, shape)
        root = cholesky(self.scale) if self._sign > 0 else matrices.whitener(self.scale).mT
        return log_det_unit + self._sign * log_det(self.scale), product(root, factor)

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Two:
        log_det_w, root = self._sample_factor(key, shape)
        return log_det_w, product(root, root.mT)


def overflowed(draw: Matrix) -> Matrix:
    """Near the least `df` a draw may overflow, and NaN would then pass for a gap."""
    return jnp.where(jnp.isnan(draw), jnp.inf, draw)


def _halves(like: Vector) -> Vector:
    return jnp.arange(like.shape[-1], dtype=like.dtype) / 2


def _spread(concentrations: Vector) -> Floats:
    parts = concentrations
    return total(stirling.spread(parts) + jnp.log1p(_halves(parts) / parts))


class Wishart(_WishartOrInverse):
    """A positive definite matrix with mean `df scale`, where `df > D - 1`.

    Statistics: `log det x`, `x`.
    """

    _sign: ClassVar[int] = 1

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Matrix:
        return self._sample_statistics(key, shape)[1]

    def _mode(self) -> Matrix:
        return scaled(jnp.maximum(self.df - self._size - 1, 0), self.scale)

    def _log_prob_of_mode(self, log_prob: Floats) -> Floats:
        excess = self.df - self._size - 1
        return jnp.select([excess > 0, excess == 0], [log_prob, -self._log_partition()], jnp.inf)

    def _mean(self) -> Matrix:
        return scaled(self.df, self.scale)

    def _variance(self) -> Matrix:
        return scaled(self.df, self.scale**2 + outer(diagonal(self.scale), diagonal(self.scale)))


class InverseWishart(_WishartOrInverse):
    """The inverse of `Wishart(df, scale⁻¹)`, with mean `scale / (df - D - 1)`.

    Statistics: `-log det x`, `x⁻¹`.
    """

    _sign: ClassVar[int] = -1

    def _sample_root(self, key: PRNGKeyArray, shape: Shape) -> Matrix:
        return product(
            cholesky(self.scale), matrices.inverse_lower(self._bartlett(key, shape)[1]).mT
        )

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Matrix:
        root = self._sample_root(key, shape)
        return overflowed(product(root, root.mT))

    def _mode(self) -> Matrix:
        return scaled(1 / (self.df + self._size + 1), self.scale)

    def _mean(self) -> Matrix:
        excess = (self.df - self._size - 1)[..., None, None]
        return jnp.where(
            (excess > 0) | (identity(self.scale) > 0), over_excess(self.scale, excess), jnp.nan
        )

    def _variance(self) -> Matrix:
        excess, entries = (self.df - self._size)[..., None, None], diagonal(self.scale)
        spread = (excess + 1) * self.scale**2 + (excess - 1) * outer(entries, entries)
        return over_excess(
            spread, jnp.where(excess > 3, excess * (excess - 1) ** 2 * (excess - 3), 0)
        )
