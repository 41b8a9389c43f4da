"""Chains that move whole clusters of agreeing variables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.core.arrays import drawn, small, take
from tractax.core.errors import QueryError
from tractax.core.evidence import is_known
from tractax.core.reductions import finite, top
from tractax.graphs.cells import Lookup
from tractax.graphs.model import GraphicalModel
from tractax.inference.approximation import Row, unobserved
from tractax.inference.sampling.chains import Chains, Kernel, Plan
from tractax.inference.sampling.sweeps import Placed

_NEEDS = "SwendsenWang needs an Ising model, or a Potts model whose couplings are not negative"


@dataclasses.dataclass(frozen=True)
class SwendsenWang(Chains):
    """Bonds join neighbours at random, and each cluster then moves as one (Swendsen and Wang 1987).

    It mixes near a phase transition, where Gibbs does not. The model is pairwise with no zero in a
    pair: any on bits, or a Potts model with couplings of at least zero. Fields are free. A sweep
    costs a few passes over the edges for each doubling of the largest cluster.
    """

    _advice = f"raise sweeps=. {_NEEDS}"

    def _plan(self, graph: GraphicalModel) -> Plan:
        plan, sizes = super()._plan(graph), graph.domain.cardinalities
        if (sizes != sizes[0]).any() or any(len(own.scopes) > 2 for own in plan.lookups):
            raise QueryError(f"{_NEEDS}: variables of one size, with factors on pairs")
        is_concrete = is_known(graph.parameters) and is_known(jnp.zeros(()))  # not inside a jit
        if is_concrete and not _decomposed(plan.lookups, unobserved(graph))[-1]:
            raise QueryError(f"{_NEEDS}, but a table of this graph has another form")
        return plan

    def _is_sound(self, plan: Plan, row: Row, probs: Array, last: Placed) -> Bool[Array, ""]:
        return _decomposed(plan.lookups, row)[-1]

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        edges, coupling, fields, _ = _decomposed(plan.lookups, row)
        count, width = fields.shape

        def sweep(key: PRNGKeyArray, state: Int[Array, " V"]) -> Array:
            uniform = jax.random.uniform(key, (count + len(coupling),), fields.dtype)
            is_content = (take(state, edges[0]) == take(state, edges[1])) == (coupling > 0)
            is_bond = is_content & (uniform[count:] < -jnp.expm1(-abs(coupling)))
            roots = _components(count, jnp.where(is_bond, edges, 0))
            shifted = jnp.take_along_axis(fields, (state[:, None] + np.arange(width)) % width, 1)
            logs = jax.ops.segment_sum(shifted, roots, count).T
            shifts = drawn(jnp.exp(logs - top(logs)).T, uniform[:count])
            return (state + take(shifts, roots)) % width

        def sweeps(key: PRNGKeyArray, states: Placed) -> Placed:
            given = jax.random.split(key, self.chains), plan.shelves.in_order(states).T
            return plan.shelves.placed(jax.vmap(sweep)(*given).T)

        return sweeps


def _decomposed(
    lookups: tuple[Lookup, ...], row: Row
) -> tuple[Int[Array, "2 E"], Float[Array, " E"], Float[Array, "V K"], Bool[Array, ""]]:
    """Each table as a gain for agreeing plus two fields, and whether that is all of it."""
    width = int(row.domain.cardinalities[0])
    pairs, same = (
        small(np.indices((width, width)).reshape(2, 1, -1)),
        np.eye(width, dtype=bool)[None],
    )
    tables = jnp.concatenate(
        [
            jnp.zeros((0, width**2), row.entries.dtype),
            *(take(row.entries, own.cells(pairs)) for own in lookups),
        ]
    )
    is_finite, tables = (tables > -jnp.inf).all(), finite(tables).reshape(-1, width, width)
    edges = jnp.hstack([np.zeros((2, 0), np.int32), *(own.scopes for own in lookups)])
    coupling = tables.mean((1, 2), where=same) - (tables * ~same).sum((1, 2)) / max(
        1, width**2 - width
    )
    rest = tables - coupling[:, None, None] * same
    first, second = rest.mean(axis=2), rest.mean(axis=1) - rest.mean((1, 2))[:, None]
    error = abs(rest - first[:, :, None] - second[:, None]).max((1, 2))
    rounding = 64 * jnp.finfo(error.dtype).eps * abs(tables).max((1, 2))
    fits = (error <= rounding) & ((coupling >= -rounding) | (width <= 2))
    fields = row.fields.reshape(-1, width).at[edges].add(jnp.stack([first, second]))
    return edges, coupling, fields, is_finite & fits.all()


def _components(count: int, edges: Int[Array, "2 E"]) -> Int[Array, " count"]:
    """The least variable of each one's cluster: roots hook under lower ones, and paths halve."""

    def joined(carried: tuple[Array, Array]) -> tuple[Array, Array]:
        ends = take(old := carried[0], edges)
        new = old.at[ends.max(axis=0)].min(ends.min(axis=0), mode="promise_in_bounds")
        new = take(new := take(new, new), new)
        return new, (new != old).any()

    start = jnp.arange(count, dtype=np.int32), jnp.array(True)
    return lax.while_loop(lambda carried: carried[1], joined, start)[0]
