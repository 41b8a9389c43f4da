"""Samplers that run a whole batch in step, and the derivatives of their draws.

In float32, `jax.random.poisson` has 4% too much variance at a rate of 1e6, and the derivative of
`jax.random.gamma` is 5% off at that concentration. Both are also slow on a CPU.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.core.arrays import take
from tractax.expfam.numerics.bessel import sphere
from tractax.expfam.numerics.deviance import Floats, deviance
from tractax.expfam.numerics.quadrature import tail_integral
from tractax.expfam.numerics.roots import iterate
from tractax.expfam.numerics.stirling import spread

Shape = tuple[int, ...]

_ROUNDS = 100
"""Every proposal here is accepted at least 65% of the time, so these all fail once in 1e45."""


def uniform(key: PRNGKeyArray, shape: Shape, like: Floats) -> Floats:
    """Strictly between zero and one. Every bit is used, so it is finest near zero."""
    info = jnp.finfo(like.dtype)
    bits = jax.random.bits(key, shape, f"uint{info.bits}")
    return jnp.minimum((bits.astype(like.dtype) + 0.5) * 2.0**-info.bits, 1 - info.epsneg)


def normal(key: PRNGKeyArray, shape: Shape, like: Floats) -> Floats:
    return jax.random.normal(key, shape, like.dtype)


def _first_accepted(
    key: PRNGKeyArray,
    propose: Callable[[PRNGKeyArray], tuple[Floats, Floats]],
    skipped: Bool[Array, "..."],
    like: Floats,
) -> Floats:
    """`propose` gives values, and the logs of the probabilities with which to accept them."""

    def attempt(carry: tuple) -> tuple:
        values, done, count = carry
        first, second = jax.random.split(jax.random.fold_in(key, count))
        proposed, log_chance = propose(first)
        refused = jnp.log(uniform(second, done.shape, like)) > log_chance  # not so for NaN
        return jnp.where(done, values, proposed), done | ~refused, count + 1

    start = jnp.zeros_like(skipped, like.dtype), skipped, 0
    return lax.while_loop(lambda c: ~c[1].all() & (c[2] < _ROUNDS), attempt, start)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def reparameterised(
    slope: Callable[[Floats, Floats], Floats], x: Floats, parameter: Floats
) -> Floats:
    """The draw `x`, which moves with a parameter by `slope(x, parameter)` and keeps its quantile."""
    return x


@reparameterised.defjvp
def _(slope: Callable, primals: tuple, tangents: tuple) -> tuple[Floats, Floats]:
    x = reparameterised(slope, *primals)
    return x, slope(x, primals[1]) * tangents[1]


def gamma(key: PRNGKeyArray, concentration: Floats, shape: Shape) -> tuple[Floats, Floats]:
    """Draws of unit rate, and their logarithms, which do not underflow (Marsaglia and Tsang)."""
    key, last = jax.random.split(key)
    small = concentration < 1
    raised = jnp.broadcast_to(concentration + small, shape)
    centre = lax.stop_gradient(raised) - 1 / 3

    def propose(key: PRNGKeyArray) -> tuple[Floats, Floats]:
        z = normal(key, shape, centre)
        step = z * lax.rsqrt(9 * centre)
        growth = step * (3 + step * (3 + step))  # (1 + step)³ - 1
        cube = jnp.maximum(1 + step, 0) ** 3
        value = jnp.where(step > -0.1, centre + centre * growth, centre * cube)
        return value, z * z / 2 - centre * deviance(1.0, cube, growth)

    draws = _first_accepted(key, propose, jnp.zeros_like(centre, bool), centre)
    draws = reparameterised(_gamma_slope, draws, raised)
    shrink = jnp.where(small, jnp.log(uniform(last, shape, centre)) / concentration, 0)
    return draws * jnp.exp(shrink), jnp.log(draws) + shrink


def _gamma_slope(x: Floats, a: Floats) -> Floats:
    """The score, integrated over the nearer tail of `log x`."""
    side = jnp.where(x < a, -1, 1).astype(x.dtype)
    score = jnp.where(2 * x < a, jnp.log(x / a), jnp.log1p(jnp.maximum((x - a) / a, -0.5)))
    score += spread(a)

    def log_weight(y: Floats) -> Floats:
        growth = jnp.expm1(side * y)
        return (a - x) * side * y - x * deviance(1.0, 1 + growth, growth, side * y)

    return x * tail_integral(lambda y: side * score + y, log_weight, jnp.full_like(x, 48))


def polar_angle(key: PRNGKeyArray, dimension: int, kappa: Floats, shape: Shape) -> Floats:
    """The angle between a von Mises-Fisher draw and its direction (Ulrich; Wood)."""
    kappa, free = jnp.broadcast_to(kappa, shape), dimension - 1
    fixed = lax.stop_gradient(kappa)
    shrink = free / (2 * fixed + jnp.hypot(2 * fixed, free))

    def propose(key: PRNGKeyArray) -> tuple[Floats, Floats]:
        # (1 ± t) / 2, where t is a coordinate of a uniform point on the sphere.
        first, second = jax.random.split(key)
        turn = jnp.pi / 2 * uniform(first, shape, fixed)
        low, high = jnp.sin(turn) ** 2, jnp.cos(turn) ** 2
        if dimension > 2:
            log_rest = jnp.log(uniform(second, shape, fixed)) * (2 / (dimension - 2))
            radius = jnp.sqrt(-jnp.expm1(log_rest))
            margin = jnp.exp(log_rest) / (2 + 2 * radius)
            low, high = margin + radius * low, margin + radius * high
        ratio = (1 + shrink) / (2 * (high + shrink * low))
        return shrink * low / high, -free * deviance(1.0, ratio)

    squares = _first_accepted(key, propose, jnp.zeros_like(fixed, bool), fixed)
    angles = 2 * jnp.arctan(jnp.sqrt(squares))
    return reparameterised(partial(_angle_slope, dimension), angles, kappa)


def _angle_slope(dimension: int, angle: Floats, kappa: Floats) -> Floats:
    """The score, integrated over the tail in which it keeps its sign."""
    complement = sphere(dimension, kappa).complement

    def score(angle: Floats) -> Floats:
        return complement - 2 * jnp.sin(angle / 2) ** 2

    side = jnp.where(score(angle) > 0, -1, 1).astype(angle.dtype)

    def log_weight(y: Floats) -> Floats:
        tilt = -2 * kappa * jnp.sin(angle + side * y / 2) * jnp.sin(side * y / 2)
        if dimension == 2:
            return tilt
        return tilt + (dimension - 2) * jnp.log(abs(jnp.sin(angle + side * y) / jnp.sin(angle)))

    limit = jnp.maximum(jnp.where(side > 0, jnp.pi - angle, angle), jnp.finfo(angle.dtype).tiny)
    return side * tail_integral(lambda y: score(angle + side * y), log_weight, limit)


def count(
    key: PRNGKeyArray,
    log_prob: Callable[[Floats], Floats],
    mean: Floats,
    chance: Floats,
    shape: Shape,
) -> Floats:
    """A binomial count whose `chance` is at most a half, or with a chance of zero a Poisson one.

    Small means go by inversion, and the others by Hörmann's transformed rejection. `log_prob` must
    not depend on anything that is being differentiated.
    """
    first, second = jax.random.split(key)
    large, deviation = mean >= 10, jnp.sqrt(mean * (1 - chance))
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * chance - 0.0873
    log_hat = jnp.log((2.83 + 5.1 / b) * deviation) + log_prob(jnp.floor(mean + chance))

    def propose(key: PRNGKeyArray) -> tuple[Floats, Floats]:
        u = uniform(key, shape, mean) - 0.5
        edge, whole = 0.5 - abs(u), jnp.floor(mean)
        k = whole + jnp.floor((2 * a / edge + b) * u + (mean - whole + 0.5))
        log_chance = log_prob(k) + jnp.log(a / edge**2 + b) - log_hat
        return k, jnp.where((k >= 0) & (edge > 0), log_chance, -jnp.inf)

    rejected = _first_accepted(first, propose, jnp.broadcast_to(~large, shape), mean)

    log_none = mean * jnp.where(chance > 0, jnp.log1p(-chance) / chance, -1)
    some = -jnp.expm1(log_none)

    def climb(state: tuple) -> tuple[tuple, Array]:
        # `left` is how far the uniform lies below the chance of a larger count.
        k, probability, left = state
        probability *= (mean - k * chance) / ((k + 1) * (1 - chance))
        spent = (k + 1 > mean) & (probability < 0.01 * jnp.finfo(mean.dtype).eps * some)
        full = (chance > 0) & ((k + 1.5) * chance > mean)
        return (k + 1, probability, left - probability), (left <= probability) | spent | full

    left = some - uniform(second, shape, mean)
    start = jnp.zeros_like(left), jnp.broadcast_to(jnp.exp(log_none), shape), left
    (inverted, _, _), _ = iterate(climb, start, large | ~(left > 0), _ROUNDS)
    return jnp.where(large, rejected, inverted)


def category(key: PRNGKeyArray, probs: Float[Array, "*batch K"], shape: Shape) -> Int[Array, "..."]:
    """A binary search of the cumulative probabilities, which never lands on a zero."""
    size, last = probs.shape[-1], probs.ndim - 1
    probs = lax.stop_gradient(probs)
    sums = lax.cummax(jnp.where(probs > 0, jnp.cumsum(probs, axis=last), 0), axis=last)
    target = uniform(key, shape, probs) * sums[..., -1]
    starts = jnp.arange(0, sums.size, size).reshape(sums.shape[:-1])
    found = jnp.zeros(shape, int)
    for bit in reversed(range((size - 1).bit_length())):
        tried = jnp.minimum(found + 2**bit, size - 1)
        found = jnp.where(take(sums.ravel(), starts + tried - 1) < target, tried, found)
    return found
