"""Questions put to a circuit, for a batch of rows. The verbs check that the arguments fit."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tractax.circuits.circuit import Circuit
from tractax.circuits.kernels import PROBE, SCALE, Draws, Evaluation, Heaviest, LogPartition
from tractax.circuits.plan import Plan
from tractax.core.arrays import ranges, run_of, starts_of, take
from tractax.core.errors import QueryError
from tractax.core.evidence import Evidence
from tractax.core.results import Marginals, MostProbable
from tractax.core.rowwise import gradient_of_rows, map_rows
from tractax.core.semirings import Semiring
from tractax.core.zeros import unmarked


@jax.jit
def log_partition(
    circuit: Circuit, evidence: Evidence, offset: Float[Array, ""] | None = None
) -> Float[Array, "*batch"]:
    """`offset` is added before anything is rounded."""
    (log_z,) = _field(LogPartition(circuit.plan), circuit, evidence, (SCALE,), offset)
    return log_z.reshape(evidence.shape)


@jax.jit
def log_share(circuit: Circuit, evidence: Evidence, whole: Circuit) -> Float[Array, "*batch"]:
    """`log_partition` less that of `whole` without evidence. Both circuits have the same model."""
    nothing = Evidence.of_nothing(whole.domain)
    # Both logarithms may be large, so their common part goes before either is rounded.
    common = jnp.round(stop_gradient(log_partition(whole, nothing)))
    offset = jnp.where(jnp.isfinite(common), -common, 0)
    part = log_partition(circuit, evidence, offset)
    return jnp.where(part == -jnp.inf, -jnp.inf, part - log_partition(whole, nothing, offset))


@jax.jit
def marginals(
    circuit: Circuit, evidence: Evidence, clamp: Float[Array, " entries"] | None = None
) -> Marginals:
    """`clamp` is soft evidence on the queried variables, at most zero, that all rows share."""
    query = tuple(range(len(circuit.domain))) if circuit.query is None else circuit.query
    kernel = LogPartition(circuit.plan, query)
    log_z, probs = _field(kernel, circuit, evidence, (SCALE, PROBE), probe=clamp)
    log_z, probs = log_z.reshape(evidence.shape), probs.reshape(*evidence.shape, probs.shape[1])
    return Marginals(circuit.domain.subset(query), probs, log_z, jnp.array(True))


@jax.jit
def joint(circuit: Circuit, evidence: Evidence) -> tuple[Array, Float[Array, "*batch"]]:
    """The joint distribution of the queried variables, and the log partition function.

    By the chain rule, from the marginals given each setting of the variables before. Quotients of
    partition functions would lose digits as those grow.
    """
    sizes = circuit.domain.cardinalities[list(circuit.query or ())].tolist()
    settings = [np.indices(sizes[:n]).reshape(n, math.prod(sizes[:n])).T for n in range(len(sizes))]
    states = np.concatenate(
        [
            np.pad(part, ((0, 0), (0, len(sizes) - n)), constant_values=-1)
            for n, part in enumerate(settings)
        ]
    )
    fixed, own = take(states.T, run_of(sizes)).T, ranges(np.zeros(len(sizes), int), sizes)
    clamps = jnp.where((fixed < 0) | (fixed == own[None]), 0.0, -jnp.inf)
    given = jax.vmap(partial(marginals, circuit, evidence), out_axes=-1)(clamps.astype(float))
    log_z = given.log_partition
    conditionals = jnp.where(log_z[..., None, :] == -jnp.inf, 0, given.probs)
    table, entries, starts = 1.0, starts_of(sizes), starts_of(list(map(len, settings)))
    for n in range(len(sizes)):
        block = conditionals[..., entries[n] : entries[n + 1], starts[n] : starts[n + 1]]
        table = (table * block).swapaxes(-1, -2)
        table = table.reshape(*evidence.shape, math.prod(sizes[: n + 1]))[..., None, :]
    table = jnp.where(log_z[..., :1, None] > -jnp.inf, table, jnp.nan)[..., 0, :]
    return table.reshape(*evidence.shape, *sizes), log_z[..., 0]


@partial(jax.jit, static_argnames="over")
def most_probable(circuit: Circuit, evidence: Evidence, over: tuple[int, ...]) -> MostProbable:
    states, soft = rows_of(evidence)
    weights = weights_of(circuit)
    outputs = [_output(states.shape, np.int32), _output((len(states), 1), weights.dtype)]
    state, log_weight = map_rows(
        Heaviest(circuit.plan, over), stop_gradient([states, weights, *soft]), outputs
    )
    state = state.reshape(evidence.states.shape)
    at_state = Evidence(evidence.domain, state, evidence.log_likelihood)
    log_weight = _weight_of_state(log_weight.reshape(evidence.shape), circuit, at_state)
    return MostProbable(circuit.domain, state, log_weight, jnp.array(True))


@jax.custom_jvp
def _weight_of_state(known: Array, circuit: Circuit, state: Evidence) -> Array:
    """`known`, with the derivative of the log partition function at a fixed state."""
    return known


@_weight_of_state.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    known, circuit, state = primals

    def log_weight(circuit: Circuit, soft: Array | None) -> Array:
        kernel = LogPartition(circuit.plan, check_pattern=False)
        evidence = Evidence(state.domain, state.states, soft)
        return _field(kernel, circuit, evidence, (SCALE,))[0].reshape(known.shape)

    moved = tangents[1], tangents[2].log_likelihood
    change = jax.jvp(log_weight, (circuit, state.log_likelihood), moved)[1]
    return _weight_of_state(*primals), jnp.where(known > -jnp.inf, change, 0)


@partial(jax.jit, static_argnames="shape")
def sample(
    key: PRNGKeyArray, circuit: Circuit, evidence: Evidence, shape: tuple[int, ...]
) -> tuple[Int[Array, "... V"], Float[Array, "*batch"]]:
    """Samples, and each row's log weight."""
    (states, soft), weights = rows_of(evidence), weights_of(circuit)
    (rows, width), count = states.shape, math.prod(shape)
    seeds = jax.random.bits(key, (rows, 2), np.uint32)
    outputs = [_output((rows, count, width), np.int32), _output((rows, 1), weights.dtype)]
    samples, log_z = map_rows(
        Draws(circuit.plan, count), stop_gradient([states, seeds, weights, *soft]), outputs
    )
    return samples.swapaxes(0, 1).reshape(*shape, *evidence.states.shape), log_z.reshape(
        evidence.shape
    )


@partial(jax.jit, static_argnames="semiring")
def evaluate(circuit: Circuit, evidence: Evidence, semiring: Semiring) -> Any:
    states, soft = rows_of(evidence)
    kernel, rows = Evaluation(circuit.plan, semiring), len(states)
    arguments = [states, *map(unmarked, (weights_of(circuit), *soft))]
    one_row = [_output((1, *array.shape[1:]), array.dtype) for array in arguments]
    shapes, tree = jax.tree.flatten(jax.eval_shape(kernel.answer, *one_row))
    results = map_rows(kernel, arguments, [_output((rows, *x.shape[1:]), x.dtype) for x in shapes])
    return tree.unflatten([array.reshape(evidence.shape + array.shape[1:]) for array in results])


_output = jax.ShapeDtypeStruct


def _field(
    kernel: LogPartition,
    circuit: Circuit,
    evidence: Evidence,
    wanted: tuple[int, ...],
    offset: Array | None = None,
    probe: Array | None = None,
) -> list[Array]:
    states, soft = rows_of(evidence)
    return field_of(kernel, states, weights_of(circuit), soft, wanted, offset, probe)


def field_of(
    kernel: LogPartition,
    states: Array,
    weights: Float[Array, "1 weights"],
    soft: list[Array],
    wanted: tuple[int, ...],
    offset: Array | None = None,
    probe: Array | None = None,
) -> list[Array]:
    offset = jnp.zeros((1, 1)) if offset is None else offset.reshape(1, 1)
    probe = jnp.zeros(len(kernel.plan.domain.entries(kernel.query))) if probe is None else probe
    point = [x.astype(weights.dtype) for x in (jnp.ones((1, 1)), weights, probe[None], *soft)]
    return gradient_of_rows(kernel, [states, offset.astype(weights.dtype)], point, wanted)


def rows_of(evidence: Evidence) -> tuple[Array, list[Array]]:
    """The states with one batch axis, and the soft evidence likewise if there is any."""
    arrays = jax.tree.leaves(evidence)
    states, *soft = (jnp.reshape(x, (math.prod(evidence.shape), x.shape[-1])) for x in arrays)
    return states, soft


def weights_of(circuit: Circuit) -> Float[Array, "1 weights"]:
    """The model's log weights, in the plan's order."""
    plan, log_weights = circuit.plan, circuit.model.log_weights()
    if circuit.model.layout != plan.layout:
        raise QueryError(
            "this circuit was compiled for a model with other variables, scopes or zeros; "
            "compile the new model"
        )
    return in_plan_order(plan, log_weights)


def in_plan_order(plan: Plan, log_weights: Float[Array, " P"]) -> Float[Array, "1 weights"]:
    positions = np.where(plan.weights < 0, len(log_weights), plan.weights).astype(np.int32)
    return take(jnp.append(log_weights, -jnp.inf), positions)[None]
