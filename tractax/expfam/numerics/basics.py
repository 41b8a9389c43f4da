"""Elementwise steps that keep derivatives finite where values are not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Floats = Float[Array, "..."]
Shape = tuple[int, ...]


def safe_log(x: Floats | float) -> Floats:
    """The logarithm, with a derivative of zero where it is -inf."""
    zero = jnp.equal(x, 0)
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


def times_log(x: Floats, logarithm: Floats) -> Floats:
    """`x * logarithm` for an `x` that is zero wherever the logarithm is -inf."""
    return x * jnp.where(logarithm == -jnp.inf, 0, logarithm)


def with_value(value: Floats, smooth: Floats) -> Floats:
    """`value`, with the derivatives of `smooth`, which must be finite."""
    return lax.stop_gradient(value) + (smooth - lax.stop_gradient(smooth))


def not_negative(divergence: Floats) -> Floats:
    """Zero where rounding went below it, with the derivatives unchanged."""
    return jnp.where(divergence < 0, divergence - lax.stop_gradient(divergence), divergence)


def resolved(spread: Floats, magnitude: Floats) -> Floats:
    """A positive `spread` that came from subtracting numbers of some `magnitude`.

    Where rounding has left nothing of it, any spread below that rounding has the same mean
    parameters, and one is chosen. Where it is negative beyond rounding, the result is NaN.
    """
    rounding = jnp.finfo(spread.dtype).eps * magnitude
    lost = jnp.where(spread >= -8 * rounding, rounding / 4, jnp.nan)
    return with_value(jnp.where(spread > 0, spread, lost), spread)


def over_excess(value: Floats, excess: Floats) -> Floats:
    """A moment of a heavy tail, `value / excess`, which diverges unless `excess` is positive."""
    return jnp.where(excess > 0, value / jnp.where(excess > 0, excess, 1), jnp.inf)


def select(flags: Bool[Array, "..."], chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` on pytrees whose arrays have further axes after those of `flags`."""

    def pick(x: Array, y: Array) -> Array:
        return jnp.where(flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim)), x, y)

    return jax.tree.map(pick, chosen, otherwise)
