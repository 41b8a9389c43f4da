"""Ways to add and multiply weights: plain floats, and floats with a separate exponent.

Plain floats are quickest but underflow. Logarithms do not, but lose digits as they grow. A mantissa
with an exponent of its own keeps every digit of every entry, at a few times the cost of plain.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tractax.core.arrays import quotient
from tractax.core.semirings import Element, Semiring

# ln 2 in two parts. The first has nine bits, so its product with a moderate exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_LIMIT = 2.0**100
_EXPONENT_OF_ZERO = -(2.0**120)  # so that a zero never sets the scale of a sum


class Scaled(NamedTuple):
    """`mantissa * 2**exponent`. The exponent is a whole number and carries no derivative."""

    mantissa: Float[Array, "*shape"]
    exponent: Float[Array, "*shape"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic(Semiring):
    """A semiring of non-negative reals that can also divide and take logarithms.

    Attributes:
        ratio: A quotient of moderate size, as a plain float.
        log: `log(element, shift)` adds `shift` before rounding, so that large parts cancel exactly.
        gate: Multiplies by the gates of `zeros.Gated`, and keeps their derivatives.
    """

    ratio: Callable[[Element, Element], Array]
    log: Callable[[Element, Array], Array]
    gate: Callable[[Element, Array], Element]


def _larger(first: Array, second: Array) -> Array:
    # One instruction, where jnp.maximum spends three on NaNs that the mantissas carry anyway.
    return jnp.where(first > second, first, second)


def _plain_log(value: Array, shift: Array, unit: int = 0) -> Array:
    """The logarithm of a plain float that is stored times `2**unit`."""
    return _log(_normalised(Scaled(value, jnp.full_like(value, -unit))), shift)


def _plain(add: Callable[[Array, Array], Array]) -> Arithmetic:
    return Arithmetic(
        0.0, 1.0, add, jnp.multiply, jnp.exp, ratio=quotient, log=_plain_log, gate=jnp.multiply
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FlooredArithmetic(Arithmetic):
    floor: float

    def dot(self, pairs: Sequence[tuple[Array, Array]], survey: None) -> Array:
        return reduce(jnp.add, [left * right for left, right in pairs])

    def settle(self, sums: Array, survey: None) -> Array:
        scaled = _larger(sums * (1 / self.one), jnp.full_like(sums, self.floor))
        return jnp.where(sums > 0, scaled, sums)


def floored(dtype: jnp.dtype, log_bound: float) -> Arithmetic:
    """Plain floats, up to `exp(log_bound)`, in which nothing but a true zero becomes zero.

    Numbers are stored times `one`, in the half of the range whose products neither overflow nor
    underflow. A sum below that range is raised to its floor. No range is left for derivatives.
    """
    half = -jnp.finfo(dtype).minexp // 2
    unit = half - math.ceil(log_bound / math.log(2))
    one, floor = 2.0**unit, 2.0**-half
    return _FlooredArithmetic(
        0.0,
        one,
        jnp.add,
        lambda left, right: left * right * (1 / one),
        lambda logs: jnp.maximum(jnp.exp(logs) * one, floor),
        ratio=jnp.divide,
        log=partial(_plain_log, unit=unit),
        gate=jnp.multiply,
        floor=floor,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ScaledArithmetic(Arithmetic):
    add_mantissas: Callable[[Array, Array], Array]
    surveys: ClassVar[bool] = True

    def survey(self, pairs: Sequence[tuple[Scaled, Scaled]]) -> Array:
        """The largest exponent, to which every term is aligned."""
        return reduce(_larger, [left.exponent + right.exponent for left, right in pairs])

    def dot(self, pairs: Sequence[tuple[Scaled, Scaled]], survey: Array) -> Array:
        return reduce(self.add_mantissas, [_aligned(_multiply(*pair), survey) for pair in pairs])

    def settle(self, sums: Array, survey: Array) -> Scaled:
        return _normalised(Scaled(sums, survey))


def _scaled(add: Callable[[Array, Array], Array]) -> Arithmetic:
    def add_scaled(first: Scaled, second: Scaled) -> Scaled:
        top = _larger(first.exponent, second.exponent)
        return _normalised(Scaled(add(_aligned(first, top), _aligned(second, top)), top))

    return _ScaledArithmetic(
        Scaled(0.0, _EXPONENT_OF_ZERO),  # pyright: ignore[reportArgumentType]
        Scaled(1.0, 0.0),  # pyright: ignore[reportArgumentType]
        add_scaled,
        _multiply,
        _from_log,
        lambda root: _log(root, jnp.zeros_like(root.mantissa)),
        ratio=_ratio,
        log=_log,
        gate=_gate,
        add_mantissas=add,
    )


def _multiply(left: Scaled, right: Scaled) -> Scaled:
    return Scaled(left.mantissa * right.mantissa, left.exponent + right.exponent)


def _gate(value: Scaled, gates: Array) -> Scaled:
    exponent = jnp.where(gates == 0, value.exponent - _depth(gates), value.exponent)
    return Scaled(value.mantissa * gates, exponent)


def _depth(values: Array) -> float:
    """How far a shut gate lowers an exponent.

    That is too far to set the scale of a sum that has a nonzero term. The remainder modulo the
    depth still gives the scale of the gate's derivative.
    """
    return 2.0 ** (_layout(values)[0] - 6)


def _aligned(value: Scaled, exponent: Array) -> Array:
    return _shifted(value.mantissa, value.exponent - exponent)


@jax.custom_jvp
def _shifted(mantissa: Array, gap: Array) -> Array:
    return mantissa * _power_of_two(gap)


@_shifted.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    mantissa, gap = primals
    depth, (_, bias, _) = _depth(gap), _layout(gap)
    remainder = jnp.minimum(gap - depth * jnp.round(gap / depth), bias)
    scale = lax.stop_gradient(_power_of_two(jnp.where(mantissa == 0, remainder, gap)))
    return _shifted(mantissa, gap), tangents[0] * scale


def _ratio(part: Scaled, whole: Scaled) -> Array:
    gap = jnp.minimum(part.exponent - whole.exponent, _layout(part.exponent)[1])
    return _shifted(part.mantissa / whole.mantissa, gap)


def _from_log(logs: Array) -> Scaled:
    known = lax.stop_gradient(logs)
    exponent = jnp.clip(jnp.round(known / math.log(2)), -_EXPONENT_LIMIT, _EXPONENT_LIMIT)
    rest = (logs - exponent * _LN2_HIGH) - exponent * _LN2_LOW
    # A logarithm so large that it has no digits after the point leaves only noise here.
    return Scaled(jnp.exp(jnp.where(abs(rest) > 2, logs - known, rest)), exponent)


def _log(value: Scaled, shift: Array) -> Array:
    # A mantissa on either side of one keeps the digits of a logarithm near zero.
    high = value.mantissa > math.sqrt(2)
    mantissa = jnp.where(high, value.mantissa / 2, value.mantissa)
    exponent = jnp.where(high, value.exponent + 1, value.exponent)
    log = (exponent * _LN2_HIGH + shift) + (exponent * _LN2_LOW + jnp.log(mantissa))
    # Past this, exponents no longer added exactly, so no quotient of the run can be trusted.
    return jnp.where((abs(exponent) < 2.0 ** _layout(exponent)[0]) | (mantissa == 0), log, jnp.nan)


def _layout(values: Array) -> tuple[int, int, jnp.dtype]:
    """The number of mantissa bits, the exponent's bias, and the integer type of the same width."""
    info = jnp.finfo(values.dtype)
    return info.nmant, info.maxexp - 1, jnp.dtype(f"int{info.bits}")


def _power_of_two(exponent: Array) -> Array:
    """`2**exponent` for whole numbers that do not overflow; zero below the normal range."""
    bits, bias, integer = _layout(exponent)
    # Adding 2**bits leaves the biased exponent in the low bits, with no conversion to integer.
    biased = _larger(exponent, jnp.full_like(exponent, -bias)) + float(bias + 2**bits)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(biased, integer) << bits, biased.dtype)


def _normalised(value: Scaled) -> Scaled:
    """The same number with its mantissa in [1, 2). Multiplying, not masking, keeps derivatives."""
    mantissa, exponent = value
    bits, bias, integer = _layout(mantissa)
    biased = lax.bitcast_convert_type(lax.stop_gradient(mantissa), integer) >> bits
    biased = jnp.where(mantissa == 0, bias, biased)
    inverse = lax.bitcast_convert_type((2 * bias - biased) << bits, mantissa.dtype)
    exponent = exponent + (biased - bias).astype(exponent.dtype)
    return Scaled(mantissa * inverse, _larger(exponent, jnp.full_like(exponent, _EXPONENT_OF_ZERO)))


class Tier(NamedTuple):
    """One representation of weights, with both ways to join alternatives."""

    sum: Arithmetic
    max: Arithmetic


PLAIN = Tier(_plain(jnp.add), _plain(jnp.maximum))
SCALED = Tier(_scaled(jnp.add), _scaled(jnp.maximum))

LOG_COUNTING: Semiring = dataclasses.replace(
    SCALED.sum, from_log=lambda weights: Scaled(jnp.ones_like(weights), jnp.zeros_like(weights))
)
"""The natural logarithm of `COUNTING`, for counts of any size."""
