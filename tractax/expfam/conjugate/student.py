"""Student's distributions, which predict a normal variable of unknown variance."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam import constraints
from tractax.expfam.distribution import Distribution, parameter
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.gaps import Marginalisable, marginal_densities, padded
from tractax.expfam.numerics import draws, matrices
from tractax.expfam.numerics.basics import Floats, Shape, over_excess
from tractax.expfam.numerics.matrices import Matrix, apply
from tractax.expfam.numerics.stirling import log_rising
from tractax.expfam.numerics.vectors import Vector


def _log_kernel(df: Floats, size: Floats | int, squares: Floats) -> Floats:
    log_gammas = log_rising(df / 2, jnp.zeros_like(df) + size / 2)
    return log_gammas - size / 2 * jnp.log(math.pi * df) - (df + size) / 2 * jnp.log1p(squares / df)


def _stretch(key: PRNGKeyArray, df: Floats, shape: Shape) -> Floats:
    return jnp.exp((jnp.log(df / 2) - draws.gamma(key, df / 2, shape)[1]) / 2)


class StudentT(Distribution):
    """`loc + scale t`, where `t` has `df` degrees of freedom."""

    df: Float[Array, "*batch"] = parameter(constraints.positive)
    loc: Float[Array, "*batch"] = parameter(constraints.real)
    scale: Float[Array, "*batch"] = parameter(constraints.positive)

    def _log_prob(self, x: Floats) -> Floats:
        return _log_kernel(self.df, 1, ((x - self.loc) / self.scale) ** 2) - jnp.log(self.scale)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Floats:
        first, second = jax.random.split(key)
        noise = draws.normal(first, shape, self.loc) * _stretch(second, self.df, shape)
        return self.loc + self.scale * noise

    def _mode(self) -> Floats:
        return self.loc

    def _mean(self) -> Floats:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def _variance(self) -> Floats:
        return over_excess(self.df * self.scale**2, self.df - 2)


class MultivariateStudentT(Marginalisable):
    """A vector whose covariance is `scale df / (df - 2)`."""

    df: Float[Array, "*batch"] = parameter(constraints.positive)
    loc: Float[Array, "*batch D"] = parameter(constraints.real.over("D"))
    scale: Float[Array, "*batch D D"] = parameter(constraints.positive_definite)
    support: ClassVar[Any] = constraints.real.over("D")

    def _log_prob(self, x: Vector) -> Floats:
        squares = matrices.mahalanobis(self.scale, x - self.loc)
        return _log_kernel(self.df, x.shape[-1], squares) - matrices.log_det(self.scale) / 2

    def _log_marginal(self, x: Vector) -> Floats:
        def log_density(member: Self, centred: Vector, seen: Array) -> Floats:
            scale = padded(member.scale, seen)
            kernel = _log_kernel(member.df, seen.sum(), matrices.mahalanobis(scale, centred))
            return kernel - matrices.log_det(scale) / 2

        return marginal_densities(log_density, self, x)

    def _given(self, x: Vector) -> Self:
        """The conditional of a normal, widened by how far out the rest lies."""
        seen, normal = x == x, MultivariateNormal(self.loc, self.scale)._given(x)
        squares = matrices.mahalanobis(padded(self.scale, seen), jnp.where(seen, x - self.loc, 0))
        df = self.df + seen.sum(axis=-1)
        return type(self)(
            df, normal.loc, matrices.scaled((self.df + squares) / df, normal.covariance)
        )

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        first, second = jax.random.split(key)
        noise = draws.normal(first, shape + self.loc.shape[-1:], self.loc)
        noise *= _stretch(second, self.df, shape)[..., None]
        return self.loc + apply(matrices.cholesky(self.scale), noise)

    def _mode(self) -> Vector:
        return self.loc

    def _mean(self) -> Vector:
        return jnp.where(self.df[..., None] > 1, self.loc, jnp.nan)

    def _variance(self) -> Vector:
        df = self.df[..., None]
        return over_excess(df * matrices.diagonal(self.scale), df - 2)


def student(
    df: Floats, scale: Matrix, loc: Vector, inflation: Floats | float = 1.0
) -> MultivariateStudentT:
    """A normal whose covariance is `inflation` times an `InverseWishart(df, scale)`."""
    df = df - (loc.shape[-1] - 1)
    return MultivariateStudentT(df, loc, matrices.scaled(inflation / df, scale))


def as_scalar(vector: MultivariateStudentT) -> StudentT:
    return StudentT(vector.df, vector.loc[..., 0], jnp.sqrt(vector.scale[..., 0, 0]))
