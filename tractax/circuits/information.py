"""The geometry of a deterministic circuit, as an exponential family in its log weights.

The statistics count the uses of each weight, so their means are the flows. Entropy and divergence
are differences of terms as large as `log Z`, so their values are taken within a kernel, in doubles.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tractax.circuits.circuit import Circuit
from tractax.circuits.kernels import SCALE, SOFT, WEIGHTS, LogPartition
from tractax.circuits.plan import Plan
from tractax.circuits.queries import field_of, in_plan_order, rows_of, weights_of
from tractax.core.evidence import UNOBSERVED, Evidence
from tractax.core.rowwise import map_rows
from tractax.core.zeros import unmarked
from tractax.expfam.numerics.basics import not_negative

Weights = Float[Array, "1 weights"]


@jax.jit
def entropy(circuit: Circuit, evidence: Evidence) -> Float[Array, "*batch"]:
    """`A(η) - η·∇A(η)`; NaN for an impossible row."""
    (states, soft), weights = rows_of(evidence), unmarked(weights_of(circuit))
    point = _Point(states, weights, -weights, None, [unmarked(x) for x in soft])
    return not_negative(_tangent(_Tangent(circuit.plan), point)).reshape(evidence.shape)


@jax.jit
def kl(both: Circuit, log_ratios: Float[Array, " P"], other: Circuit) -> Float[Array, ""]:
    """`A(η + δ) - A(η) - δ·∇A(η)`.

    Args:
        both: The first distribution, with tables for the second's factors too.
        log_ratios: `δ`, laid out like its weights.
        other: The second, whose own plan gives `A(η + δ)`.
    """
    states = jnp.full((1, len(both.plan.domain)), UNOBSERVED)
    weights, others = unmarked(weights_of(both)), unmarked(weights_of(other))
    point = _Point(states, weights, in_plan_order(both.plan, log_ratios), others, [])
    return not_negative(-_tangent(_Tangent(both.plan, other.plan), point)).reshape(())


@jax.jit
def fisher_product(circuit: Circuit, vector: Circuit) -> Circuit:
    """The Hessian of `A`, between the derivatives of the map from the leaves to the weights."""
    states = jnp.full((1, len(circuit.domain)), UNOBSERVED)
    weights, change = jax.jvp(weights_of, (circuit,), (vector,))
    flows = jax.grad(lambda weights: _log_z(circuit.plan, states, weights, []).sum())
    return jax.vjp(weights_of, circuit)[1](jax.jvp(flows, (weights,), (change,))[1])[0]


class _Point(NamedTuple):
    states: Array
    weights: Weights
    step: Weights
    others: Weights | None
    soft: list[Array]


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """`A(η) + δ·∇A(η)` for each row, less the other plan's `A` if there is one.

    Soft evidence is part of `η`, and its step is to zero.
    """

    plan: Plan
    other: Plan | None = None
    uses_doubles: ClassVar[bool] = True

    def tile_rows(self) -> int:
        return LogPartition(self.plan).tile_rows((SCALE, WEIGHTS))

    def __call__(self, states: Array, *floats: Array) -> list[Array]:
        weights, step, *rest = (array.astype(float) for array in floats)
        others, soft = (rest, []) if self.other else ([], rest)

        def field(plan: Plan, weights: Array, wanted: tuple[int, ...]) -> list[Array]:
            point = [jnp.ones((1, 1)), weights, jnp.zeros((1, 0)), *soft]
            return LogPartition(plan)([states, jnp.zeros((1, 1))], point, wanted, False)

        log_z, *flows = field(self.plan, weights, (SCALE, WEIGHTS, SOFT)[: 2 + len(soft)])
        value = jnp.where(log_z > -jnp.inf, log_z, jnp.nan)
        for flow, along in zip(flows, [step, *(-x for x in soft)], strict=True):
            value += jnp.where(flow == 0, 0, flow * along).sum(axis=1, keepdims=True)
        if self.other:
            value -= field(self.other, others[0], (SCALE,))[0]
        return [value.astype(floats[0].dtype)]


def _log_z(plan: Plan, states: Array, weights: Weights, soft: list[Array]) -> Array:
    return field_of(LogPartition(plan), states, weights, soft, (SCALE,))[0]


def _exact(kernel: _Tangent, point: _Point) -> Float[Array, "rows 1"]:
    output = jax.ShapeDtypeStruct((len(point.states), 1), point.weights.dtype)
    return map_rows(kernel, jax.tree.leaves(point), [output])[0]


_tangent = jax.custom_jvp(_exact, nondiff_argnums=(0,))


@_tangent.defjvp
def _(kernel: _Tangent, primals: tuple[_Point], tangents: tuple[_Point]) -> tuple[Array, Array]:
    states = primals[0].states

    def smooth(weights: Weights, step: Weights, others: Weights | None, soft: list) -> Array:
        along = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), (step, [-x for x in soft]))
        log_z, rise = jax.jvp(lambda *at: _log_z(kernel.plan, states, *at), (weights, soft), along)
        if kernel.other is None or others is None:
            return log_z + rise
        return log_z + rise - _log_z(kernel.other, states, others, [])

    value = _tangent(kernel, *primals)
    change = jax.jvp(smooth, primals[0][1:], tangents[0][1:])[1]
    return value, jnp.where(jnp.isfinite(value), change, 0)
