"""A tile of evidence as the values of a circuit's leaves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from tractax.circuits.plan import Plan
from tractax.core.arrays import Indices, take
from tractax.core.evidence import UNOBSERVED, is_no_state
from tractax.core.variables import Domain
from tractax.core.zeros import gated


class Leaves(NamedTuple):
    """Rows are last, as on the tape.

    Attributes:
        states: The evidence, as integers.
        valid: Which rows are well formed and fit the plan.
        agrees: Which leaves the observed states allow.
        logs: The log values of those leaves.
        gates: As in `zeros.Gated`, or `None` if there is no soft evidence.
    """

    states: Int[Array, "V rows"]
    valid: Bool[Array, " rows"]
    agrees: Bool[Array, "leaves rows"]
    logs: Float[Array, "leaves #rows"]
    gates: Float[Array, "leaves #rows"] | None


def leaves_of(
    plan: Plan,
    states: Real[Array, "rows V"],
    soft: Float[Array, "#rows states"] | None,
    dtype: jnp.dtype,
    check_pattern: bool = True,
) -> Leaves:
    """`check_pattern` marks rows as invalid unless they observe what the plan was made for."""
    domain = plan.domain
    columns, valid = states_of(domain, states)
    if check_pattern and (plan.required | plan.forbidden).any():
        valid &= ~jnp.where(columns < 0, plan.required[:, None], plan.forbidden[:, None]).any(
            axis=0
        )
    observed = take(columns, plan.leaf_variables.astype(np.int32))
    agrees = (observed < 0) | (observed == plan.leaf_states.astype(np.int32)[:, None])
    if soft is None:
        return Leaves(columns, valid, agrees, jnp.zeros((len(plan.leaves), 1), dtype), None)
    summed_away = ~plan.open[domain.owners]
    valid &= ((soft < jnp.inf) & ((soft == 0) | ~summed_away[None])).all(axis=1)
    logs, gates = gated(on_indicators(plan, soft.astype(dtype), np.arange(domain.state_count)))
    if summed_away.any():
        logs += _without_derivative(soft[:, summed_away].astype(dtype)).sum(axis=1)[None]
    return Leaves(columns, valid, agrees, logs, gates)


def states_of(
    domain: Domain, states: Real[Array, "rows V"]
) -> tuple[Int[Array, "V rows"], Bool[Array, " rows"]]:
    """The states as integers, and which rows hold nothing but states and gaps."""
    columns = states.T
    bad = is_no_state(columns, domain.cardinalities.astype(np.int32)[:, None])
    if jnp.issubdtype(columns.dtype, jnp.floating):
        columns = jnp.where(jnp.isnan(columns), UNOBSERVED, columns)
    return columns.astype(np.int32), ~jnp.any(bad, axis=0)


@jax.custom_jvp
def _without_derivative(values: Array) -> Array:
    """Zeros, whose derivative is NaN in any direction that moves the values."""
    return jnp.zeros_like(values)


_without_derivative.defjvps(lambda tangent, _, __: jnp.where(tangent == 0, tangent, jnp.nan))


def on_indicators(
    plan: Plan, values: Float[Array, "#rows entries"], entries: Indices
) -> Float[Array, "leaves #rows"]:
    """Values for some entries of the domain, each on its indicator; other leaves get zero."""
    column = np.full(plan.domain.state_count, len(entries), np.int32)
    column[entries] = np.arange(len(entries))
    columns = column[plan.leaves]
    columns[plan.indicator_count :] = len(entries)
    return take(jnp.pad(values.T, ((0, 1), (0, 0))), columns)


def indicators_of(plan: Plan, entries: Indices) -> Indices:
    """The indicator of each entry, or -1 for a state that has none."""
    leaf = np.full(plan.domain.state_count, -1)
    leaf[plan.leaves[: plan.indicator_count]] = np.arange(plan.indicator_count)
    return leaf[entries]
