"""The normaliser of `exp(κ μ·x)` on the unit sphere, for any dimension and any `κ >= 0`.

It is a Bessel function `I` of order `dimension / 2 - 1`. Debye's expansion gives that uniformly in
`κ` at a high enough order, and the recurrence, which is stable downwards, brings the order down.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpy.polynomial import Polynomial

from tractax.expfam.numerics.basics import Floats


class Sphere(NamedTuple):
    """Attributes:
    log_scaled: The log of the normaliser, less `κ`.
    ratio: The mean of `μ·x`, over `κ`.
    complement: One less the mean of `μ·x`.
    """

    log_scaled: Floats
    ratio: Floats
    complement: Floats


def sphere(dimension: int, kappa: Floats) -> Sphere:
    least_order, terms = (8, 4) if kappa.dtype.itemsize == 4 else (24, 10)
    order = dimension / 2 - 1
    steps = max(0, math.ceil(least_order - order))
    top = order + steps

    root = jnp.sqrt(top**2 + kappa**2)
    inverse, beyond = 1 / root, top**2 / (root + kappa)  # the second is root - kappa
    series = _debye(top, terms)
    value = _evaluated(series, top * inverse)
    slope = _evaluated(series.deriv(), top * inverse)
    correction = (0.5 + top * inverse * slope / value) * inverse**2
    ratio = 1 / (top + root) - correction
    complement = (top + beyond) / (top + root) + kappa * correction

    for step in range(steps):
        twice = 2 * (top - step)
        ratio = 1 / (twice + kappa * (kappa * ratio))
        complement = (twice - kappa * complement) * ratio
        value /= ratio * (top + root)
    log_scaled = beyond + jnp.log(value * jnp.sqrt(2 * math.pi * inverse))
    return Sphere(log_scaled - order * jnp.log((top + root) / (2 * math.pi)), ratio, complement)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_normaliser(dimension: int, kappa: Floats) -> Floats:
    return sphere(dimension, kappa).log_scaled + kappa


@log_normaliser.defjvp
def _(dimension: int, primals: tuple[Floats], tangents: tuple[Floats]) -> tuple[Floats, Floats]:
    # Differentiating the sum would cancel where κ is small.
    (kappa,), (tangent,) = primals, tangents
    return log_normaliser(dimension, kappa), tangent * (kappa * sphere(dimension, kappa).ratio)


def curvature(dimension: int, kappa: Floats) -> Floats:
    """The variance of `μ·x`."""
    along = jnp.ones_like(kappa)
    return -jax.jvp(lambda kappa: sphere(dimension, kappa).complement, (kappa,), (along,))[1]


@cache
def _debye(order: float, terms: int) -> Polynomial:
    """The sum of Debye's polynomials over powers of the order (DLMF 10.41.3 and 10.41.9)."""
    p = Polynomial([0, 1])
    total = term = Polynomial([1])
    for _ in range(terms):
        term = (p**2 * (1 - p**2) * term.deriv() / 2 + ((1 - 5 * p**2) * term).integ() / 8) / order
        total = total + term
    return total


def _evaluated(polynomial: Polynomial, x: Floats) -> Floats:
    result = jnp.zeros_like(x)
    for coefficient in reversed(polynomial.coef.tolist()):
        result = result * x + coefficient
    return result
