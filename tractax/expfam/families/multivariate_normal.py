"""The multivariate normal, and the algebra of linear maps on it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from tractax.core.errors import QueryError
from tractax.core.evidence import is_known
from tractax.expfam import constraints
from tractax.expfam.distribution import compiled, parameter, require
from tractax.expfam.family import Family
from tractax.expfam.numerics import draws, matrices
from tractax.expfam.numerics.deviance import Floats
from tractax.expfam.numerics.draws import Shape
from tractax.expfam.numerics.matrices import (
    Matrix,
    apply,
    diagonal,
    identity,
    outer,
    product,
    symmetric,
)
from tractax.expfam.numerics.roots import fixed_point
from tractax.expfam.numerics.stirling import LOG_2PI
from tractax.expfam.numerics.vectors import Vector, total
from tractax.expfam.queries import Marginalisable
from tractax.expfam.rows import Rows
from tractax.expfam.values import read_numbers

Pair = tuple[Vector, Matrix]

_ENTRIES_AT_ONCE = 2**20
"""Values with gaps each need a matrix of their own. So many entries of those are held at a time."""


class MultivariateNormal(Family, Marginalisable):
    """A real vector with mean `loc` and this covariance. Statistics: `x`, `x xᵀ`.

    Each verb factors the covariance once, in `D³ / 3` steps, and then takes `D²` for each value.
    A value that is partly NaN takes a factorisation of its own.
    """

    loc: Float[Array, "*batch D"] = parameter(constraints.real.over("D"))
    covariance: Float[Array, "*batch D D"] = parameter(constraints.positive_definite)
    support: ClassVar[Any] = constraints.real.over("D")

    def marginal(self, indices: Sequence[int]) -> Self:
        """The distribution of these entries, in this order."""
        kept = self._positions(indices)
        return type(self)(self.loc[..., kept], self.covariance[..., kept[:, None], kept])

    def condition(self, indices: Sequence[int], values: Float[ArrayLike, "*batch K"]) -> Self:
        """The distribution of the other entries, given the values of these. NaN is a gap."""
        seen = self._positions(indices)
        if not len(rest := np.setdiff1d(np.arange(self.loc.shape[-1]), seen)):
            raise QueryError("conditioning on every entry leaves no distribution")
        chosen = np.eye(self.loc.shape[-1])[seen]
        return self.observe(chosen, values, np.zeros((len(seen), len(seen)))).marginal(
            rest.tolist()
        )

    def affine(
        self,
        matrix: Float[ArrayLike, "*batch K D"],
        offset: Float[ArrayLike, "*batch K"] | None = None,
        noise_covariance: Float[ArrayLike, "*batch K K"] | None = None,
    ) -> Self:
        """The distribution of `matrix x + offset + noise`, which must have a density."""
        image = _affine(self, *self._read_map(matrix, offset, noise_covariance))
        require(
            constraints.positive_definite, image.covariance, "the image's covariance", QueryError
        )
        return image

    def observe(
        self,
        matrix: Float[ArrayLike, "*batch K D"],
        values: Float[ArrayLike, "*batch K"],
        noise_covariance: Float[ArrayLike, "*batch K K"],
    ) -> Self:
        """The distribution of `x`, given that `matrix x + noise` has these values. NaN is a gap."""
        arguments = self._read_map(matrix, values, noise_covariance)
        has_gaps = not isinstance(arguments[1], np.ndarray) or np.isnan(arguments[1]).any()
        return _observed(self, *arguments, bool(has_gaps))

    def _read_map(self, matrix: Any, vector: Any, noise: Any) -> tuple[Any, Any, Any]:
        size, dtype = self.loc.shape[-1], self.loc.dtype
        matrix = read_numbers(matrix, "the matrix", dtype)
        if matrix.ndim < 2 or matrix.shape[-1] != size:
            raise QueryError(f"the matrix needs the shape [..., K, {size}], not {matrix.shape}")

        def read(values: Any, label: str, item: Shape) -> Any:
            array = read_numbers(np.zeros(item) if values is None else values, label, dtype)
            if array.shape[array.ndim - len(item) :] != item:
                raise QueryError(f"{label} must end with the shape {item}, but is {array.shape}")
            return np.asarray(array) if is_known(array) else array

        rows = matrix.shape[-2]
        return matrix, read(vector, "the vector", (rows,)), read(noise, "the noise", (rows, rows))

    def _positions(self, indices: Sequence[int]) -> np.ndarray:
        size, given = self.loc.shape[-1], np.atleast_1d(indices)
        in_range = given.dtype.kind in "iu" and ((-size <= given) & (given < size)).all()
        if given.ndim != 1 or not in_range or len(set(given % size)) != len(given):
            raise QueryError(f"{indices} are not distinct positions among {size} entries")
        return given % size

    def _statistics(self, x: Vector) -> Pair:
        return x, outer(x, x)

    def _log_partition(self) -> Floats:
        squares = total(apply(matrices.whitener(self.covariance), self.loc) ** 2)
        return squares / 2 + self._log_volume()

    def _log_volume(self) -> Floats:
        return (matrices.log_det(self.covariance) + self.loc.shape[-1] * LOG_2PI) / 2

    def _natural(self) -> Pair:
        precision = matrices.inverse(self.covariance)
        return apply(precision, self.loc), -precision / 2

    @classmethod
    def _from_natural(cls, natural: Pair) -> Self:
        covariance = matrices.inverse(-2 * natural[1])
        return cls(apply(covariance, natural[0]), covariance)

    def _mean_parameters(self) -> Pair:
        return self.loc, symmetric(self.covariance) + outer(self.loc, self.loc)

    def _moments(self) -> Pair:
        return self.loc, self.covariance

    @classmethod
    def _centred(cls, mean_parameters: Pair) -> Pair:
        mean, square = mean_parameters
        return mean, matrices.resolved(symmetric(square) - outer(mean, mean), diagonal(square))

    def _moments_of(self, x: Vector, rows: Rows) -> Pair:
        mean = rows.centre(x, 1)
        return mean, matrices.unless_singular(rows.covariance(x - mean))

    @classmethod
    def _from_moments(cls, moments: Pair) -> Self:
        return cls(moments[0], symmetric(moments[1]))

    def _log_prob(self, x: Vector) -> Floats:
        squares = total(apply(matrices.whitener(self.covariance), x - self.loc) ** 2)
        return -squares / 2 - self._log_volume()

    def _entropy(self) -> Floats:
        return self._log_volume() + self.loc.shape[-1] / 2

    def _kl(self, other: Self) -> Floats:
        squares = total(apply(matrices.whitener(other.covariance), self.loc - other.loc) ** 2)
        return (squares + matrices.compare(self.covariance, other.covariance).deviance) / 2

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        noise = draws.normal(key, shape + self.loc.shape[-1:], self.loc)
        return self.loc + apply(matrices.cholesky(self.covariance), noise)

    def _mode(self) -> Vector:
        return self.loc

    _mean = _mode

    def _variance(self) -> Vector:
        return diagonal(self.covariance)

    def _log_marginal(self, x: Vector) -> Floats:
        def one(member: Self, x: Vector) -> Floats:
            seen = jnp.isfinite(x)
            padded = type(self)(jnp.where(seen, member.loc, 0), _padded(member.covariance, seen))
            value = padded._log_prob(jnp.where(seen, x, 0)) + (~seen).sum() * (LOG_2PI / 2)
            return jnp.where(jnp.isinf(x).any(), -jnp.inf, value)

        return self._one_by_one(one, x)

    def _given(self, x: Vector) -> Self:
        seen = x == x
        loc, covariance = _updated(self, identity(x), x, jnp.zeros_like(identity(x)), True)
        return type(self)(jnp.where(seen, x, loc), _padded(covariance, ~seen))

    def _fitted_to_gaps(self, x: Vector, rows: Rows) -> Self:
        """Expectation-maximisation, on standardised values so that one tolerance serves all."""
        seen, size = x == x, x.shape[-1]
        entries = Rows(lax.stop_gradient(rows.weights[..., None] * seen), (*rows.shape, size))
        known = lax.stop_gradient(jnp.where(seen, x, 0))
        centre = entries.centre(known)
        scale = jnp.sqrt(entries.mean((known - centre) ** 2))
        standard = jnp.where(seen, (jnp.where(seen, x, 0) - centre) / scale, jnp.nan)

        def step(moments: Pair) -> Pair:
            given = type(self)(*moments)._given(standard)
            mean = rows.mean(given.loc, 1)
            unseen = given.covariance * outer(~seen, ~seen)
            return mean, symmetric(rows.covariance(given.loc - mean) + rows.mean(unseen, 2))

        start = jnp.zeros_like(centre), identity(x) + jnp.zeros_like(outer(centre, centre))
        loc, covariance = fixed_point(step, start, rows.shape)
        covariance = matrices.unless_singular(covariance) * outer(scale, scale)
        return type(self)(centre + scale * loc, covariance)

    def _one_by_one(self, function: Callable[[Self, Vector], Floats], x: Vector) -> Floats:
        """A function of each member and its value, a few at a time."""
        batch, size = np.broadcast_shapes(self.batch_shape, x.shape[:-1]), x.shape[-1]
        members = jax.tree.map(
            lambda p: p.reshape(-1, *p.shape[len(self.batch_shape) :]), self._broadcast()
        )
        numbers = jnp.arange(math.prod(self.batch_shape)).reshape(self.batch_shape)
        rows = (
            jnp.broadcast_to(numbers, batch).ravel(),
            jnp.broadcast_to(x, (*batch, size)).reshape(-1, size),
        )

        @jax.checkpoint  # pyright: ignore
        def one(row: tuple[Array, Vector]) -> Floats:
            return function(jax.tree.map(lambda p: p[row[0]], members), row[1])

        return lax.map(one, rows, batch_size=max(1, _ENTRIES_AT_ONCE // size**2)).reshape(batch)


def _padded(covariance: Matrix, kept: Array) -> Matrix:
    """With independent unit normals in place of the entries that are not kept."""
    return jnp.where(outer(kept, kept), covariance, identity(covariance))


@compiled
def _affine(normal: Any, matrix: Matrix, offset: Vector, noise: Matrix) -> Any:
    factor = product(matrix, matrices.cholesky(normal.covariance))
    return type(normal)(apply(matrix, normal.loc) + offset, product(factor, factor.mT) + noise)


@partial(compiled, static_argnums=4)
def _observed(normal: Any, matrix: Matrix, y: Vector, noise: Matrix, has_gaps: bool) -> Any:
    return type(normal)(*_updated(normal, matrix, y, noise, has_gaps))


def _updated(
    normal: MultivariateNormal, matrix: Matrix, y: Vector, noise: Matrix, has_gaps: bool
) -> Pair:
    """Joseph's form, a sum of squares, which stays positive where a subtraction would not."""
    if has_gaps:
        seen = y == y
        matrix, y, noise = matrix * seen[..., None], jnp.where(seen, y, 0), _padded(noise, seen)
    projected = product(matrix, normal.covariance)
    gain = matrices.solve(product(projected, matrix.mT) + noise, projected).mT
    kept = product(
        identity(normal.loc) - product(gain, matrix), matrices.cholesky(normal.covariance)
    )
    covariance = product(kept, kept.mT) + product(gain, noise, gain.mT)
    return normal.loc + apply(gain, y - apply(matrix, normal.loc)), symmetric(covariance)
