"""The deviance `x log(x / y) - x + y`, into which densities and divergences are regrouped.

Textbook formulas subtract terms that grow with the concentration. Written with deviances, they add
terms that are each small and not negative.
"""

import math

import jax.numpy as jnp
from jax import lax

from tractax.core.arrays import quotient
from tractax.expfam.numerics.basics import Floats, safe_log


def artanh_tail(square: Floats, most: float = 1 / 9) -> Floats:
    """`artanh(s) / s - 1`, given the square of `s`, which is at most `most`."""
    eps, terms = jnp.finfo(square.dtype).eps, 1
    while most**terms > 4 * eps:
        terms += 1
    result = jnp.zeros_like(square)
    for n in range(terms, 0, -1):
        result = square * (1 / (2 * n + 1) + result)
    return result


def deviance(
    x: Floats | float,
    y: Floats,
    difference: Floats | None = None,
    log_ratio: Floats | None = None,
) -> Floats:
    """`x log(x / y) - x + y`, to nearly all its digits, for arguments that are not negative.

    Args:
        x: May be zero.
        y: May be zero, which gives infinity unless `x` is too.
        difference: `y - x`, if it is known better than by subtracting.
        log_ratio: `log(y / x)`, if it is known already, or `y` may have underflowed.
    """
    difference = y - x if difference is None else difference
    log_ratio = safe_log(y) - safe_log(x) if log_ratio is None else log_ratio
    near = 3 * abs(difference) < x + y
    series = near_deviance(x, jnp.where(near, difference, 0), jnp.where(near, x + y, 1))
    direct = difference - x * jnp.where(jnp.isfinite(log_ratio), log_ratio, 0)
    return jnp.where(near, series, jnp.where(log_ratio == -jnp.inf, jnp.inf, direct))


def near_deviance(x: Floats | float, difference: Floats, both: Floats) -> Floats:
    """For a `y` within a factor of two of `x`, given `y - x` and `y + x`."""
    s = quotient(difference, both)
    return s * (difference - 2 * x * artanh_tail(s * s))  # as log(y / x) = 2 artanh(s)


def exp_excess(x: Floats) -> Floats:
    """`exp(x) - 1 - x`, for an `x` within a half of zero."""
    result = jnp.zeros_like(x)
    for n in range(8 if x.dtype.itemsize == 4 else 15, 1, -1):
        result = result * x + 1 / math.factorial(n)
    return result * x * x


def cross(a: Floats, b: Floats, c: Floats, d: Floats) -> Floats:
    """`a b - c d`, right even where the products nearly cancel."""

    def halves(x: Floats) -> tuple[Floats, Floats]:
        info = jnp.finfo(x.dtype)
        high = lax.reduce_precision(lax.stop_gradient(x), info.nexp, (info.nmant - 1) // 2)
        return high, x - high

    # Products of halves are exact, with or without fused multiply-adds.
    (a, a_low), (b, b_low), (c, c_low), (d, d_low) = map(halves, (a, b, c, d))
    middle = (a * b_low + a_low * b) - (c * d_low + c_low * d)
    return (a * b - c * d) + middle + (a_low * b_low - c_low * d_low)
