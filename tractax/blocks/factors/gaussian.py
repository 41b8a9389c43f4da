"""A linear-Gaussian chain as a block, and the values that are read from it.

Both are regressions whose weights and noise are a `MatrixNormalInverseWishart` block. The last
column of the weights is an offset.
"""

from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import Belief
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.blocks.factors.markov import lengths_in
from tractax.expfam import MultivariateNormal, Normal
from tractax.expfam.distribution import unchecked
from tractax.expfam.numerics.matrices import (
    apply,
    cholesky,
    diagonal,
    inverse,
    log_det,
    product,
    symmetric,
    whitener,
)
from tractax.expfam.numerics.stirling import LOG_2PI
from tractax.sequences.gaussian.kalman import Filter, Laws, System

Two = tuple[Float[Array, "rows steps D"], Float[Array, "rows steps 2D 2D"]]
"""For each state, and for each state beside the one before."""


class GaussianPath(eqx.Module):
    """As a `Belief`, whose origin is its mean. `spread` is the covariance of a state with the last.

    Attributes:
        quadratic: Its natural parameters for those pairs. About the mean, the others are zero.
    """

    mean: Float[Array, "rows steps D"]
    spread: Float[Array, "rows steps 2D 2D"]
    quadratic: Float[Array, "rows steps 2D 2D"]
    entropy: Float[Array, " rows"]
    value: Float[Array, "rows steps D"] | None = None
    shift: Two | None = None

    def natural(self) -> Two:
        return jnp.zeros_like(self.mean), self.quadratic

    def probed(self, shift: Two | None) -> Self:
        return type(self)(self.mean, self.spread, self.quadratic, self.entropy, self.value, shift)

    def moments(self) -> Two:
        own = self.mean, self.spread
        return own if self.shift is None else jax.tree.map(jnp.add, own, self.shift)

    def gaussian(self) -> tuple[Array, Array]:
        (mean, spread), size = self.moments(), self.mean.shape[-1]
        return mean, spread[..., :size, :size]

    def is_valid(self) -> Bool[Array, " rows"]:
        return self.entropy == self.entropy

    def change_from(self, old: Self) -> Array:
        return abs(self.mean - old.mean) / jnp.sqrt(diagonal(self.gaussian()[1]))

    def at_point(self, value: Array) -> Self:
        zeros = jnp.zeros_like(self.spread), jnp.zeros_like(self.entropy)
        return type(self)(value, zeros[0], self.quadratic, zeros[1], value)


class LinearChain(Conditional):
    """Its arguments are the dynamics, perhaps a switch among them, and perhaps lengths.

    The first state is a unit normal, and so is each one of the padding.
    """

    is_switched: bool = eqx.field(static=True)

    def ranks(self) -> tuple[int, ...]:
        return (0,) * len(self.arguments)

    def width(self) -> int:
        regimes = self.arguments[1].states if self.is_switched else 1
        return self.child.plate[0] * (2 * self.child.event[0]) ** 2 * max(4, regimes or 1)

    def member(self, scope: Scope) -> Any:
        raise self.refuse("a chain is not one member of a family")

    def bound(self, scope: Scope) -> Bound:
        belief, (steps,), (size,) = scope.values[self.name], self.child.plate, self.child.event
        (mean, spread), times = belief.moments(), jnp.arange(steps)
        lengths = lengths_in(scope, self, self.arguments[1 + self.is_switched :])
        follows = (times > 0) & (times < lengths[:, None])
        dynamics = jax.tree.map(
            lambda x: x[0] if self.is_switched else x, self.arguments[0].read(scope)
        )
        pairs = jnp.concatenate([mean, jnp.roll(mean, 1, axis=1)], axis=2)
        logs = regression(dynamics, pairs[:, :, None], spread[:, :, None])
        if self.is_switched:
            probs, shift = self.arguments[1].choice(scope)
            logs *= probs if shift is None else probs + shift
        alone = -(mean**2 + diagonal(spread[..., :size, :size]) + LOG_2PI).sum(axis=2) / 2
        terms = jnp.where(follows, logs.sum(axis=2), alone)
        return Bound(terms.sum(axis=1) + belief.entropy, jnp.zeros(()))

    def first_belief(self, scope: Scope) -> GaussianPath:
        """Independent unit normals, which cost nothing to find."""
        shape, size = (len(scope.weights), *self.child.shape), self.child.event[0]
        units = jnp.broadcast_to(jnp.eye(2 * size), (*shape[:2], 2 * size, 2 * size))
        entropy = jnp.full(shape[:1], shape[1] * size * (1 + LOG_2PI) / 2, float)
        return GaussianPath(jnp.zeros(shape), units, -units.at[..., size:, :].set(0) / 2, entropy)

    def draw(self, key: PRNGKeyArray, scope: Scope) -> Any:
        scope, belief = self.within(scope), self.first_belief(scope)

        def total(shift: Two) -> Array:
            return self.bound(scope.believing({self.name: belief.probed(shift)})).rows.sum()

        natural = jax.grad(total)(jax.tree.map(jnp.zeros_like, belief.natural()))
        return self.at_draw(self.at(belief, natural), key).value

    def at(self, belief: GaussianPath, natural: Two) -> GaussianPath:
        def one(linear: Array, quadratic: Array) -> tuple[Array, Array, Array]:
            found, log_volume = _filter(linear, quadratic)
            spreads = found.spreads()
            cross = spreads.factor @ jnp.roll(spreads.onward, 1, axis=0).mT
            earlier = jnp.roll(spreads.covariance, 1, axis=0)
            return (
                found.path(),
                jnp.block([[spreads.covariance, cross], [cross.mT, earlier]]),
                log_volume,
            )

        move, spread, log_volume = jax.vmap(one)(*natural)
        return GaussianPath(
            belief.mean + move, spread, natural[1], log_volume + move[0].size * (1 + LOG_2PI) / 2
        )

    def at_peak(self, belief: GaussianPath) -> GaussianPath:
        return belief.at_point(belief.mean)

    def at_draw(self, belief: GaussianPath, key: PRNGKeyArray) -> GaussianPath:
        def one(key: PRNGKeyArray, linear: Array, quadratic: Array) -> Array:
            return _filter(linear, quadratic)[0].path(key)

        keys = jax.random.split(key, len(belief.mean))
        return belief.at_point(belief.mean + jax.vmap(one)(keys, *belief.natural()))

    def shown(self, belief: GaussianPath) -> Any:
        mean, covariance = belief.gaussian()
        return unchecked(MultivariateNormal, mean, covariance) if belief.value is None else mean


def _filter(linear: Array, quadratic: Array) -> tuple[Filter, Array]:
    """A system with this posterior, and half the log determinant of its covariance.

    A pair's potential is a law of the later state given the earlier, and a rest on the earlier.
    That rest, with the linear terms, is what some values would say of it.
    """
    size, precision = linear.shape[1], -2 * symmetric(quadratic)
    later, cross, earlier = (
        precision[:, :size, :size],
        precision[:, :size, size:],
        precision[:, size:, size:],
    )
    noise = inverse(later)
    dynamics = -product(noise, cross)
    rest = jnp.roll(earlier + product(cross.mT, dynamics), -1, axis=0)
    # The subtraction may leave it just short of positive, so it is raised by its own rounding.
    magnitude = diagonal(later) + jnp.roll(diagonal(earlier), -1, axis=0)
    units = jnp.eye(size, dtype=linear.dtype)
    rest += 8 * size * jnp.finfo(linear.dtype).eps * magnitude[:, None] * units
    ahead = partial(jnp.roll, shift=-1, axis=0)
    laws, seen = (
        Laws(ahead(dynamics), ahead(noise), cholesky(rest).mT, units[None]),
        jnp.ones(linear.shape, bool),
    )
    zeros = jnp.zeros_like(linear[:1])
    found = Filter(System(zeros[0], noise[0], laws, zeros, apply(whitener(rest), linear), seen))
    scales = found.gains.whole().log_scale - size * LOG_2PI / 2
    return found, (-log_det(later) / 2 - scales).sum()


def regression(block: Belief, mean: Array, covariance: Array) -> Array:
    """The expected log density of the first entries of a normal vector, given the others.

    It is affine in the block's statistics about its origin, where the residuals keep their digits.
    """
    family, size = block.family, block.family.loc.shape[-2]
    at_point = block.value and family._statistics((jnp.zeros_like(family.loc), block.value[1]))
    statistics = at_point or block.central()
    if block.shift is not None:
        statistics = jax.tree.map(jnp.add, statistics, block.shift)
    mean = jnp.concatenate([mean, jnp.ones_like(mean[..., :1])], axis=-1)
    covariance = jnp.pad(covariance, [(0, 0)] * (covariance.ndim - 2) + [(0, 1), (0, 1)])
    units = jnp.broadcast_to(jnp.eye(size), (*family.loc.shape[:-1], size))
    contrast = jnp.concatenate([units, -family.loc], axis=-1)
    residual, spread = apply(contrast, mean), product(contrast, covariance)
    squares = residual[..., None] * residual[..., None, :] + product(spread, contrast.mT)
    products = residual[..., None] * mean[..., None, size:] + spread[..., size:]
    inputs = mean[..., size:, None] * mean[..., None, size:] + covariance[..., size:, size:]
    log_det_precision, *matrices = statistics
    terms = zip(matrices, (-squares / 2, products, -inputs / 2), strict=True)
    return (log_det_precision - size * LOG_2PI) / 2 + sum(
        (a * b).sum(axis=(-2, -1)) for a, b in terms
    )


class Readout(Conditional):
    """Its arguments are a plate of regressions, one for each column, and a `LinearChain`."""

    def ranks(self) -> tuple[int, ...]:
        return 0, 0

    def width(self) -> int:
        return super().width() * (2 + self.arguments[1].event[0])

    def member(self, scope: Scope) -> Normal:
        block, (mean, _) = self.arguments[0].read(scope), self.arguments[1].read(scope).gaussian()
        weights = block.family.loc[0, :, 0]
        noise = (
            block.value[1] if block.value else block.family.scale / block.family.df[..., None, None]
        )
        loc = mean @ weights[:, :-1].T + weights[:, -1]
        return Normal(jnp.moveaxis(loc, 0, -1), jnp.sqrt(noise[0, None, :, 0]))

    def bound(self, scope: Scope) -> Bound:
        block = jax.tree.map(lambda x: x[0], self.arguments[0].read(scope))
        (mean, covariance), values = (
            self.arguments[1].read(scope).gaussian(),
            scope.values[self.name],
        )
        seen, mean = (
            ~jnp.isnan(values),
            jnp.broadcast_to(mean[:, :, None], (*values.shape, mean.shape[2])),
        )
        mean = jnp.concatenate([jnp.where(seen, values, 0)[..., None].astype(float), mean], axis=3)
        covariance = jnp.pad(covariance[:, :, None], [(0, 0)] * 3 + [(1, 0), (1, 0)])
        return Bound(
            jnp.where(seen, regression(block, mean, covariance), 0).sum(axis=(1, 2)), jnp.zeros(())
        )
