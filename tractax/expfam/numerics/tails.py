"""The two tails of the common distributions, as `(log P(X <= x), log P(X > x))`."""

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, betaln, gammainc, gammaincc, log_ndtr

from tractax.expfam.numerics.basics import Floats, safe_log

Tails = tuple[Floats, Floats]


def log_complement(log_probability: Floats) -> Floats:
    return safe_log(-jnp.expm1(jnp.minimum(log_probability, 0)))


def of_normal(z: Floats) -> Tails:
    return log_ndtr(z), log_ndtr(-z)


def of_upper(log_upper: Floats) -> Tails:
    return log_complement(log_upper), log_upper


def of_gamma(concentration: Floats, x: Floats) -> Tails:
    return safe_log(gammainc(concentration, x)), safe_log(gammaincc(concentration, x))


def of_beta(alpha: Floats, beta: Floats, x: Floats, rest: Floats) -> Tails:
    """`rest` is `1 - x`, with its own digits."""
    return safe_log(_betainc(alpha, beta, x)), safe_log(_betainc(beta, alpha, rest))


@jax.custom_jvp
def _betainc(a: Floats, b: Floats, x: Floats) -> Floats:
    return betainc(a, b, x)


@_betainc.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Floats, Floats]:
    """JAX has no derivative in `a` or `b`. A central difference in doubles keeps eight digits."""
    (a, b, x), step = primals, float(jnp.finfo(primals[2].dtype).eps) ** (1 / 3) / 10
    in_a = (_betainc(a * (1 + step), b, x) - _betainc(a * (1 - step), b, x)) / (2 * step * a)
    in_b = (_betainc(a, b * (1 + step), x) - _betainc(a, b * (1 - step), x)) / (2 * step * b)
    in_x = jnp.exp((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - betaln(a, b))
    in_x = jnp.where(jnp.isfinite(in_x), in_x, 0)
    return _betainc(a, b, x), in_a * tangents[0] + in_b * tangents[1] + in_x * tangents[2]
