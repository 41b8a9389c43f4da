"""What a circuit computes for one tile of rows."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tractax.circuits.leaves import Leaves, indicators_of, leaves_of, on_indicators
from tractax.circuits.plan import Plan
from tractax.circuits.tape.descend import descend
from tractax.circuits.tape.format import FIRST_INPUT, ZERO, Tape
from tractax.circuits.tape.run import on_device, read, run, with_constants
from tractax.circuits.tape.schedule import Goal, schedule
from tractax.circuits.tape.tuning import tile_rows
from tractax.circuits.tiers import Filled, run_exactly
from tractax.core.arrays import Indices
from tractax.core.evidence import UNOBSERVED
from tractax.core.rowwise import Pooled
from tractax.core.semirings import Element, Semiring, select

SCALE, WEIGHTS, PROBE, SOFT = range(4)
"""The components of the point at which `LogPartition` is taken."""

_WALKS = 512
"""How many samples are walked down side by side."""


@dataclasses.dataclass(frozen=True)
class LogPartition:
    """The gradient of `sum(scale * log Z)` over rows, where `Z` is the circuit's value.

    Its `SCALE` component is `log Z` itself. `PROBE` is soft evidence of zero on the queried
    variables, so that component is their marginals. `WEIGHTS` and `SOFT` are log values, so theirs
    are the flows through them. A row without a distribution adds zero to every derivative.
    """

    plan: Plan
    query: tuple[int, ...] = ()
    check_pattern: bool = True

    def tape(self, wanted: tuple[int, ...]) -> Tape:
        variables = range(len(self.plan.domain)) if SOFT in wanted else self.query
        asked = frozenset(variables if {PROBE, SOFT} & {*wanted} else ())
        return schedule(self.plan, Goal(asked, WEIGHTS in wanted))

    def tile_rows(self, wanted: tuple[int, ...]) -> int:
        return tile_rows(self.tape(wanted))

    def __call__(
        self,
        fixed: Sequence[Array],
        point: Sequence[Array],
        wanted: tuple[int, ...],
        differentiated: bool,
        pooled: Pooled | None = None,
    ) -> list[Array]:
        plan, tape, domain = self.plan, self.tape(wanted), self.plan.domain
        (states, offset), (scale, log_weights, probe, *soft) = fixed, point
        leaves = _leaves(plan, states, soft, log_weights, self.check_pattern)
        probed = domain.entries(self.query)
        leaves = leaves._replace(logs=leaves.logs + on_indicators(plan, probe, probed))

        def flows_of(component: int, filled: Filled) -> Array:
            if component == WEIGHTS:
                return _weight_flows(tape, filled)
            if component == PROBE:
                return _leaf_flows(tape, filled, filled.buffer, indicators_of(plan, probed))
            slopes = with_constants(filled.arithmetic, filled.leaf_slopes)
            indicators = indicators_of(plan, np.arange(domain.state_count))
            flows = _leaf_flows(tape, filled, slopes, indicators)
            return jnp.where(plan.open[domain.owners, None], flows, jnp.nan)

        def finish(filled: Filled) -> tuple[Array, dict[int, Array]]:
            flows = {c: flows_of(c, filled) for c in wanted if c != SCALE}
            return _log_root(tape, filled, offset), flows

        exact_in = (
            ("their derivatives" if differentiated else "marginals") if self.query else "root"
        )
        log_z, flows = run_exactly(plan, tape, leaves, log_weights, finish, exact_in)
        defined = (leaves.valid & (log_z > -jnp.inf))[:, None]
        return [
            reported(log_z, leaves.valid)
            if component == SCALE
            else jnp.where(
                defined, scale * flows[component].T, jnp.nan if component == PROBE else 0
            )
            for component in wanted
        ]


def _leaf_flows(
    tape: Tape, filled: Filled, values: Element, leaves: Indices
) -> Float[Array, "leaves rows"]:
    """Each leaf's share of the root: its value times its derivative. Leaf -1 has none."""
    arithmetic, buffer = filled.arithmetic, filled.buffer
    values = read(values, np.where(leaves < 0, ZERO, FIRST_INPUT + leaves).astype(np.int32))
    derivatives = read(buffer, np.append(tape.leaf_derivatives, np.int32(ZERO))[leaves])
    totals = read(buffer, np.append(tape.leaf_totals, np.int32(tape.root))[leaves])
    return arithmetic.ratio(arithmetic.multiply(values, derivatives), totals)


def _weight_flows(tape: Tape, filled: Filled) -> Float[Array, "weights rows"]:
    arithmetic, buffer = filled.arithmetic, filled.buffer
    products = arithmetic.multiply(filled.weight_slopes, read(buffer, tape.weight_derivatives))
    return arithmetic.ratio(products, read(buffer, np.array([tape.root], np.int32)))


@dataclasses.dataclass(frozen=True)
class Heaviest:
    """The heaviest state of the variables `over`, and its log weight."""

    plan: Plan
    over: tuple[int, ...]
    uses_doubles: ClassVar[bool] = True

    def tape(self) -> Tape:
        return schedule(self.plan, Goal(descent="largest"))

    def tile_rows(self) -> int:
        return tile_rows(self.tape())

    def __call__(self, states: Array, log_weights: Array, *soft: Array) -> list[Array]:
        plan, tape = self.plan, self.tape()
        leaves = _leaves(plan, states, soft, log_weights)

        def finish(filled: Filled) -> tuple[Array, Array]:
            return descend(plan, tape, *filled[:3], None), _log_root(tape, filled)

        chosen, log_weight = run_exactly(plan, tape, leaves, log_weights, finish)
        maximised = np.isin(np.arange(len(plan.domain)), self.over)[None]
        chosen = jnp.where(maximised, chosen[:, 0], leaves.states.T)
        log_weight = reported(log_weight, leaves.valid)
        return [jnp.where(log_weight > -jnp.inf, chosen, UNOBSERVED), log_weight]


@dataclasses.dataclass(frozen=True)
class Draws:
    """Samples given each row, from that row's seed, and the row's `log Z`."""

    plan: Plan
    count: int
    uses_doubles: ClassVar[bool] = True

    def tape(self) -> Tape:
        return schedule(self.plan, Goal(descent="random"))

    def tile_rows(self) -> int:
        return tile_rows(self.tape())

    def __call__(
        self, states: Array, seeds: Array, log_weights: Array, *soft: Array
    ) -> list[Array]:
        plan, tape, rows = self.plan, self.tape(), len(states)
        leaves = _leaves(plan, states, soft, log_weights)
        seeds = jnp.broadcast_to(seeds, (rows, 2))

        def finish(filled: Filled) -> tuple[Array, Array]:
            walk = partial(descend, plan, tape, filled.arithmetic, filled.buffer, filled.weights)
            samples = in_walks(walk, seeds, self.count, max(1, tape.visits), log_weights.dtype)
            return samples, _log_root(tape, filled)

        samples, log_z = run_exactly(plan, tape, leaves, log_weights, finish)
        log_z = reported(log_z, leaves.valid)
        return [jnp.where(log_z[..., None] > -jnp.inf, samples, UNOBSERVED), log_z]


def in_walks(
    walk: Callable[[Float[Array, "visits rows draws"]], Int[Array, "rows draws V"]],
    seeds: Int[Array, "rows 2"],
    count: int,
    visits: int,
    dtype: jnp.dtype,
) -> Int[Array, "rows count V"]:
    """So many samples for each row, from a function of uniform draws, a batch at a time."""
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    # The batches depend on nothing but the count, so a row's samples do not depend on its tile.
    batches = max(1, -(-count // _WALKS))
    draws = max(1, -(-count // batches))

    def batch(number: Array) -> Int[Array, "rows draws V"]:
        def uniforms(key: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(key, number), (visits, draws), dtype)

        return walk(jax.vmap(uniforms, out_axes=1)(keys))

    samples = jax.lax.map(batch, jnp.arange(batches)).swapaxes(0, 1)
    return samples.reshape(len(seeds), batches * draws, -1)[:, :count]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The root's value in a user's semiring. An invalid row gives NaN, or else `zero`."""

    plan: Plan
    semiring: Semiring
    uses_doubles: ClassVar[bool] = False  # the user's code must see the user's settings

    def tape(self) -> Tape:
        return schedule(self.plan, Goal())

    def tile_rows(self) -> int:
        return tile_rows(self.tape())

    def __str__(self) -> str:
        return "tx.evaluate"

    def __call__(self, *arguments: Array) -> list[Array]:
        return jax.tree.leaves(self.answer(*arguments))

    def answer(self, states: Array, log_weights: Array, *soft: Array) -> Any:
        tape, semiring = self.tape(), self.semiring
        leaves = _leaves(self.plan, states, soft, log_weights)
        # A leaf without soft evidence is no weight at all, whatever `from_log` makes of zero.
        weighted = select(leaves.logs != 0, semiring.lift(leaves.logs), semiring.one)
        buffer = with_constants(semiring, select(leaves.agrees, weighted, semiring.zero), tape.size)
        weights = with_constants(semiring, semiring.lift(log_weights.T))
        buffer = run(on_device(tape), (semiring, semiring), buffer, weights)
        root = select(leaves.valid, jax.tree.map(lambda x: x[tape.root], buffer), semiring.zero)

        def marked(array: Array) -> Array:
            if not jnp.issubdtype(array.dtype, jnp.inexact):
                return array
            return jnp.where(leaves.valid.reshape(-1, *(1,) * (array.ndim - 1)), array, jnp.nan)

        return jax.tree.map(marked, semiring.finish(root))


def _leaves(
    plan: Plan, states: Array, soft: Sequence[Array], weights: Array, check_pattern: bool = True
) -> Leaves:
    return leaves_of(plan, states, soft[0] if soft else None, weights.dtype, check_pattern)


def _log_root(tape: Tape, filled: Filled, offset: Array | None = None) -> Float[Array, " rows"]:
    root = jax.tree.map(lambda array: array[tape.root], filled.buffer)
    return filled.arithmetic.log(root, filled.shift + (0 if offset is None else offset[:, 0]))


def reported(log_z: Float[Array, " rows"], valid: Bool[Array, " rows"]) -> Float[Array, "rows 1"]:
    """NaN for an invalid row; and for that or an impossible one, a derivative of zero."""
    log_z = jnp.where(log_z == -jnp.inf, -jnp.inf, log_z)
    return jnp.where(valid, log_z, jnp.nan)[:, None]
