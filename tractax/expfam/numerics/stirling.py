"""The gamma function and its derivatives, less the parts that grow.

All follow from `remainder`, which is `log Γ(a)` less Stirling's `(a - ½) log a - a + ½ log 2π`.
"""

import math

import jax
import jax.numpy as jnp
from scipy.special import bernoulli

from tractax.core.arrays import quotient
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.deviance import artanh_tail, deviance
from tractax.expfam.numerics.quadrature import bregman, increment
from tractax.expfam.numerics.roots import invert_decreasing

LOG_2PI = math.log(2 * math.pi)


def _shift(a: Floats) -> int:
    """How far the argument is raised before the series applies."""
    return 4 if a.dtype.itemsize == 4 else 10


def _series(a: Floats, derivative: int) -> Floats:
    """A derivative of Stirling's series at the raised argument."""
    terms, inverse = 4 if a.dtype.itemsize == 4 else 8, 1 / (a + _shift(a))
    numbers, result = bernoulli(2 * terms).tolist(), jnp.zeros_like(a)
    for n in range(2 * terms, 0, -2):
        factor = (-1) ** derivative * math.prod(range(n - 1, n - 1 + derivative))
        result = result * inverse**2 + factor * numbers[n] / (n * (n - 1))
    return result * inverse ** (1 + derivative)


def _steps(a: Floats) -> list[tuple[Floats, Floats]]:
    """For `x = a, a + 1, ...`: `s = 1 / (2 x + 1)`, and `remainder(x) - remainder(x + 1)`."""
    steps = []
    for k in range(_shift(a)):
        s = 1 / (2 * a + (2 * k + 1))
        step = artanh_tail(s * s, 1 / (2 * max(k, 1) + 1) ** 2)
        steps.append((s, step if k else jnp.where(a < 1, (a + 0.5) * jnp.log(1 + 1 / a) - 1, step)))
    return steps


@jax.custom_jvp
def _remainder(a: Floats) -> Floats:
    return sum((step for _, step in _steps(a)), _series(a, 0))


@jax.custom_jvp
def _slope(a: Floats) -> Floats:
    steps = enumerate(_steps(a))
    return sum((s * (2 * d - 0.5 / ((a + k) * (a + k + 1))) for k, (s, d) in steps), _series(a, 1))


def _curvature(a: Floats) -> Floats:
    inverses = [1 / (a + k) for k in range(_shift(a) + 1)]
    return sum(
        (0.5 * (inverses[k] * inverses[k + 1]) ** 2 for k in range(_shift(a))), _series(a, 2)
    )


_remainder.defjvps(lambda tangent, _, a: tangent * _slope(a))
_slope.defjvps(lambda tangent, _, a: tangent * _curvature(a))


def log_gamma_excess(a: Floats) -> Floats:
    """`log Γ(a) - a log a + a`, for a positive `a`."""
    return _remainder(a) + (LOG_2PI - jnp.log(a)) / 2


def log_factorial_excess(k: Floats) -> Floats:
    """`log k! - k log k + k`, for a `k` that may be zero."""
    positive = jnp.where(k > 0, k, 1)
    return jnp.where(k > 0, _remainder(positive) + (LOG_2PI + jnp.log(positive)) / 2, 0)


def log_poisson(k: Floats, mean: Floats, log_ratio: Floats | None = None) -> Floats:
    """`k log(mean) - mean - log k!`. `log_ratio` is as for `deviance`."""
    return -deviance(k, mean, log_ratio=log_ratio) - log_factorial_excess(k)


def log_rising(a: Floats, n: Floats) -> Floats:
    """`log Γ(a + n) - log Γ(a)`."""
    leading = (a - 0.5) * jnp.log1p(n / a) + n * (jnp.log(a + n) - 1)
    return leading + _remainder(a + n) - _remainder(a)


def spread(a: Floats) -> Floats:
    """`log a - ψ(a)`, which is `log E x - E log x` for a gamma variable of concentration `a`."""
    return quotient(jnp.full_like(a, 0.5), a) - _slope(a)


def spread_lost(a: Floats, more: Floats) -> Floats:
    """`spread(a) - spread(a + more)`."""
    return 0.5 * (more / (a + more)) / a + increment(_slope, _curvature, a, more)


def concentration_of(target: Floats) -> Floats:
    """The inverse of `spread`."""
    start = (3 + 2 * target) / (6 + 2 * target) / target  # right at both ends
    return invert_decreasing(spread, target, start)


def digamma(a: Floats) -> Floats:
    return jnp.log(a) - spread(a)


def plain_digamma(a: Floats) -> Floats:
    """For singles. No quotient is used twice, so XLA makes one loop of it, and not ten."""
    z = a + 4
    series = (0.5 + (1 / 12 - (1 / 120 - 1 / 252 / (z * z)) / (z * z)) / z) / z
    return jnp.log(z) - series - (1 / a + 1 / (a + 1) + 1 / (a + 2) + 1 / (a + 3))


def plain_log_gamma(a: Floats) -> Floats:
    """Likewise."""
    z = a + 4
    series = (1 / 12 - (1 / 360 - 1 / 1260 / (z * z)) / (z * z)) / z
    shift = jnp.log(a * (a + 3)) + jnp.log((a + 1) * (a + 2))
    return (z - 0.5) * jnp.log(z) - z + LOG_2PI / 2 + series - shift


def inverse_digamma(y: Floats) -> Floats:
    # softplus(-ψ(a)) is within 5% of 1 / a.
    target = jnp.logaddexp(0, -y)
    return invert_decreasing(lambda a: jnp.logaddexp(0, -digamma(a)), target, 1 / target)


def shape_divergence(a: Floats, b: Floats) -> Floats:
    """The KL divergence between gamma variables with these concentrations and equal means."""
    direct = _remainder(b) - _remainder(a) - _slope(a) * (b - a)
    return deviance(a, b) / (2 * a) + bregman(direct, _curvature, a, b, radius=a)
