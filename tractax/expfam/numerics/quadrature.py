"""Sums and integrals on fixed numbers of nodes, for a whole batch at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from tractax.expfam.numerics.basics import Floats

Function = Callable[[Floats], Floats]

_COUNTS = 160
"""How many values of a count are visited."""


def is_near(step: Floats, radius: Floats) -> Bool[Array, "..."]:
    """Whether two nodes integrate over `step` better than a difference of antiderivatives does.

    `radius` is the distance to the integrand's nearest singularity.
    """
    return abs(step) < 1.5 * float(jnp.finfo(step.dtype).eps) ** (1 / 8) * radius


def increment(function: Function, slope: Function, x: Floats, step: Floats) -> Floats:
    """`function(x + step) - function(x)`, for a function whose singularities are not positive."""
    near = is_near(step, x)
    short, offset = jnp.where(near, step, 0), math.sqrt(3) / 6
    average = (slope(x + (0.5 - offset) * short) + slope(x + (0.5 + offset) * short)) / 2
    return jnp.where(near, short * average, function(x + step) - function(x))


def bregman(direct: Floats, curvature: Function, x: Floats, y: Floats, radius: Floats) -> Floats:
    """`f(y) - f(x) - f'(x) (y - x)`: `direct`, or where that cancels, an integral of `f''`."""
    near = is_near(y - x, radius)
    step, root = jnp.where(near, y - x, 0), math.sqrt(6)
    # Gauss's rule for the weight 1 - t.
    first = (9 + root) / 36 * curvature(x + (4 - root) / 10 * step)
    second = (9 - root) / 36 * curvature(x + (4 + root) / 10 * step)
    return jnp.where(near, step * (step * (first + second)), direct)


def integral(function: Function, end: Floats, nodes: int) -> Floats:
    """From zero to `end`, by Gauss-Legendre. Doubles get twice the nodes."""
    points, weights = np.polynomial.legendre.leggauss(nodes * end.dtype.itemsize // 4)
    rule = np.stack([(points + 1) / 2, weights / 2], axis=1).astype(end.dtype)
    return end * _sum(lambda node: node[1] * function(node[0] * end), rule, end)


def tail_integral(function: Function, log_weight: Function, limit: Floats) -> Floats:
    """The integral of `function * exp(log_weight)` up to `limit`, for a weight that falls from one.

    The nodes go where the weight matters, which may be as little as 2^-32 of the range.
    """
    negligible = math.log(jnp.finfo(limit.dtype).eps) - 2

    def halve(n: Array, end: Floats) -> Floats:
        shorter = end * jnp.exp2(-16 * jnp.exp2(-n.astype(end.dtype)))
        return jnp.where(log_weight(shorter) < negligible, shorter, end)

    end = limit * lax.stop_gradient(lax.fori_loop(0, 7, halve, limit) / limit)
    return integral(lambda y: function(y) * jnp.exp(log_weight(y)), end, 20)


def expectation_of_count(
    function: Function, log_prob: Function, mean: Floats, variance: Floats, guess: Floats
) -> Floats:
    """The mean of a smooth function of a count, with `guess` as its limit for narrow counts.

    A smooth summand has the same sum as its integral, and so as any finer or coarser grid that
    resolves it. The grid is every few counts about the mean or, for a heavy tail, every count near
    zero and geometric beyond.
    """
    mean, deviation = lax.stop_gradient((mean, jnp.sqrt(lax.stop_gradient(variance))))
    heavy = (3 * deviation > mean) & (deviation > 4)
    narrow = deviation < math.sqrt(jnp.finfo(mean.dtype).eps) * mean
    stride = jnp.where(heavy, 1, jnp.maximum(1, jnp.floor(deviation / 3)))
    start = jnp.maximum(0, jnp.floor(mean - 8 * deviation - 20))

    def term(n: Array) -> Floats:
        growth = jnp.where(heavy, jnp.exp(n / 3 - 20), 0)
        count = start + stride * n + growth * (n > 0)
        probability = jnp.exp(log_prob(count))
        change = jnp.where(probability > 0, function(count) - guess, 0)
        return (stride + growth / 3) * probability * change

    return guess + jnp.where(narrow, 0, _sum(term, np.arange(_COUNTS, dtype=mean.dtype), mean))


def _sum(term: Callable[[Array], Floats], nodes: np.ndarray, like: Floats) -> Floats:
    """One node at a time, so that memory does not grow with their number."""
    add = jax.checkpoint(lambda total, node: (total + term(node), None))  # pyright: ignore
    return lax.scan(add, jnp.zeros_like(like), nodes)[0]
