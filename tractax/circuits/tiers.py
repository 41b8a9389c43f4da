"""Running a tape in plain floats where that is provably enough, and with exponents elsewhere.

With inputs of at most one, an underflow loses less than the smallest normal float, and reaches a
result multiplied by a derivative, which the plan bounds. So a large enough result proves that
underflow did not change it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from tractax.circuits.leaves import Leaves
from tractax.circuits.plan import Plan
from tractax.circuits.tape.format import FIRST_INPUT, ZERO, Tape
from tractax.circuits.tape.run import on_device, run, with_constants
from tractax.circuits.tape.tuning import FULL_TILE
from tractax.core.arithmetic import PLAIN, SCALED, Arithmetic, Tier, floored
from tractax.core.arrays import Indices, rounded, take
from tractax.core.semirings import Element, select
from tractax.core.zeros import gated

WORTH_COMPILING = 50_000
"""With fewer terms in a tile than this, the time saved by plain floats is not worth compiling."""
_RARELY_FAILS = 20_000
"""With fewer terms than this, marginals seldom need doubles, which are then not compiled."""


class Filled(NamedTuple):
    """A buffer after a run.

    Attributes:
        weights: The weights, at their addresses.
        leaf_slopes: Each leaf's derivative with respect to its logarithm: its value, but for a
            marked zero.
        weight_slopes: Likewise.
        shift: What was taken out of the inputs, and must be added to the log of the root.
    """

    arithmetic: Arithmetic
    buffer: Element
    weights: Element
    leaf_slopes: Element
    weight_slopes: Element
    shift: Float[Array, " #rows"]


class _Attempt(NamedTuple):
    """Plain floats, which are right if the root is above `least`.

    Attributes:
        least_marginal: For `floored` arithmetic, whose zeros are true ones: the weight of each
            marginal must be above this too, or zero.
    """

    tier: Tier
    floats: jnp.dtype
    least: float
    least_marginal: float | None = None


def run_exactly(
    plan: Plan,
    tape: Tape,
    leaves: Leaves,
    log_weights: Float[Array, "#rows weights"],
    finish: Callable[[Filled], Any],
    exact_in: Literal["root", "marginals", "their derivatives"] = "root",
) -> Any:
    """`finish` of a run in which underflow changed nothing that the weights' type can show.

    Flows are right to the last digits of one. `exact_in` says what must keep its own digits too,
    however small it is.
    """
    steps, dtype = on_device(tape), log_weights.dtype

    def filled(tier: Tier, floats: jnp.dtype, worthwhile: Callable | None = None) -> Filled:
        start = _start(plan, tape, tier, leaves, log_weights.T.astype(floats))
        return start._replace(buffer=run(steps, tier, start.buffer, start.weights, worthwhile))

    def finished(result: Filled) -> Any:
        return rounded(finish(result), dtype)

    def first_right(attempts: Sequence[_Attempt]) -> Any:
        if not attempts:
            return finished(filled(SCALED, _widest()))
        tier, floats, least, least_marginal = attempts[0]

        def root_passes(buffer: Array) -> Bool[Array, ""]:
            root = buffer[tape.root]
            impossible = (root == 0) & (least_marginal is not None)
            return ((root > least * tier.sum.one) | impossible | ~leaves.valid).all()

        result = filled(tier, floats, root_passes)
        right = root_passes(result.buffer)
        if least_marginal is not None:
            right &= _marginals_pass(tape, result.buffer, least_marginal * tier.sum.one**2)
        return lax.cond(right, lambda: finished(result), lambda: first_right(attempts[1:]))

    rows = len(leaves.valid)  # a full tile is likely to be one of many
    worthwhile = rows >= FULL_TILE or plan.term_count * rows >= WORTH_COMPILING
    return first_right(_attempts(plan, dtype, exact_in) if worthwhile else [])


def _widest() -> jnp.dtype:
    """Doubles, on the platforms where `rowwise` allows them."""
    return jnp.result_type(float)


def _attempts(plan: Plan, dtype: jnp.dtype, exact_in: str) -> list[_Attempt]:
    def log_least(floats: jnp.dtype) -> float:
        """Above this, all underflows together are a hundredth of a result's rounding error."""
        lost = math.log(jnp.finfo(floats).tiny) + plan.log_bound + math.log(plan.term_count + 1)
        return lost - math.log(jnp.finfo(dtype).eps / 100)

    attempts, own, info = [], log_least(dtype), jnp.finfo(dtype)
    if exact_in == "root" and own < -10:
        attempts.append(_Attempt(PLAIN, dtype, math.exp(own)))
        if np.log(plan.domain.cardinalities).sum() < -2 * own:  # too few variables to fail often
            return attempts
    if exact_in == "marginals" and own + plan.log_bound < -10:
        arithmetic = floored(dtype, plan.log_bound)
        # A marginal is trusted if the floor is under a thousandth of its weight.
        least_marginal = 1000 * float(info.tiny) * math.exp(plan.log_bound)
        tier = Tier(arithmetic, arithmetic)
        attempts.append(_Attempt(tier, dtype, math.exp(own + plan.log_bound), least_marginal))
        if plan.term_count < _RARELY_FAILS:
            return attempts
    # Doubles have the range to prove every marginal that singles can hold.
    wide = log_least(_widest()) - (exact_in != "root") * math.log(info.tiny)
    if _widest() != dtype and wide < -10:
        attempts.append(_Attempt(PLAIN, _widest(), math.exp(wide)))
    return attempts


def _marginals_pass(tape: Tape, buffer: Array, least: float) -> Bool[Array, ""]:
    asked = np.flatnonzero(tape.leaf_derivatives != ZERO)
    weights = take(buffer, FIRST_INPUT + asked) * take(buffer, tape.leaf_derivatives[asked])
    return jnp.where(weights > 0, weights, jnp.inf).min(initial=jnp.inf) > least


def _start(
    plan: Plan, tape: Tape, tier: Tier, leaves: Leaves, log_weights: Float[Array, "weights #rows"]
) -> Filled:
    """The inputs in their places, in the type of `log_weights`."""
    arithmetic, floats = tier.sum, log_weights.dtype
    weight_logs, weight_gates = gated(log_weights)
    leaf_logs, shift = leaves.logs.astype(floats), jnp.zeros(1, floats)
    if tier is not SCALED and len(plan.weight_groups):
        weight_logs, shift = _at_most_one(weight_logs, plan.weight_groups)
    if tier is not SCALED and leaves.gates is not None:
        leaf_logs, more = _at_most_one(
            jnp.where(leaves.agrees, leaf_logs, -jnp.inf), plan.leaf_groups
        )
        shift += more
    weight_slopes = arithmetic.lift(weight_logs)
    values = leaf_slopes = select(leaves.agrees, arithmetic.lift(leaf_logs), arithmetic.zero)
    if leaves.gates is not None:
        values = arithmetic.gate(leaf_slopes, leaves.gates.astype(floats))
    buffer = with_constants(arithmetic, values, tape.size)
    weights = with_constants(arithmetic, arithmetic.gate(weight_slopes, weight_gates))
    return Filled(arithmetic, buffer, weights, leaf_slopes, weight_slopes, shift)


def _at_most_one(
    logs: Float[Array, "n #rows"], groups: Indices
) -> tuple[Float[Array, "n #rows"], Float[Array, " #rows"]]:
    """Scale down groups of which every joint state takes one member, and say by how much in all."""
    largest = jax.ops.segment_max(lax.stop_gradient(logs), groups, int(groups.max()) + 1)
    shifts = jnp.where(jnp.isfinite(largest), jnp.ceil(largest), 0)  # whole, so they add exactly
    return logs - take(shifts, groups), shifts.astype(_widest()).sum(axis=0)
