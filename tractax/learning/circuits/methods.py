"""Fitting a circuit's parameters: EM from flows, on all rows or in batches, and gradient descent.

A weight's flow is the expected number of times that the rows use it. EM sets the weights of each
sum in proportion to their flows, and each numeric leaf to the values that flow into it.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.blocks.data import Batch
from tractax.circuits import numeric, queries
from tractax.circuits.algebra.rewriting import normalise
from tractax.circuits.circuit import Circuit
from tractax.circuits.model import SumProduct
from tractax.core.arrays import of_runs, over_runs
from tractax.core.errors import QueryError, listing
from tractax.core.evidence import is_known
from tractax.core.tiling import map_tiles
from tractax.expfam import queries as families
from tractax.expfam.distribution import compiled
from tractax.expfam.family import Family, Statistics
from tractax.expfam.optimisation.unconstrained import following
from tractax.inference.variational.method import Info, State
from tractax.inference.variational.svi import read_rows, read_step_size
from tractax.learning.circuits import leaves
from tractax.learning.subjects import Circuits, evidence_of

PSEUDOCOUNT = 0.1
_PARTS = ("weights", "densities")


class CircuitMethod(eqx.Module):
    """A pair of pure functions, which run under `jit`, `vmap` and `scan`."""

    _batched: ClassVar[bool] = True
    _stochastic: ClassVar[bool] = True
    _draws: ClassVar[bool] = False

    def init(
        self, key: PRNGKeyArray, model: Circuit, batch: Any, *, fixed: str | Iterable[str] = ()
    ) -> State:
        """The first state. `fixed` may name "weights", or the numeric leaves' "densities"."""
        return self._begun(key, model, Circuits(model).read(batch), fixed)

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        """One update from these rows, which are evidence in any form."""
        subject = Circuits(state.model)
        following, info = self._advanced(state, rows := subject.read(batch))
        if is_known(info.objective) and not np.isfinite(info.objective):
            subject.explain(state.model, rows)
        return following, info

    def _begun(
        self,
        key: PRNGKeyArray,
        model: Circuit,
        batch: Batch,
        fixed: str | Iterable[str],
        numbers: Any = None,
    ) -> State:
        fixed = {fixed} if isinstance(fixed, str) else set(fixed)
        if unknown := fixed - set(_PARTS):
            raise QueryError(f"a circuit has no {listing(unknown)} to fix, only {listing(_PARTS)}")
        free = tuple(part for part in _PARTS if part not in fixed)
        return self._init(State(model, jnp.zeros((), jnp.int32), key, None, free), batch)

    def _advanced(self, state: State, batch: Batch) -> tuple[State, Info]:
        return _advance(self, state, batch)

    def _told(self, rows: int) -> Any:
        return self

    @abc.abstractmethod
    def _init(self, state: State, batch: Batch) -> State: ...

    @abc.abstractmethod
    def _step(self, state: State, batch: Batch) -> tuple[Any, Any, Array]:
        """The next model and memory, and the objective."""


@compiled
def _advance(method: CircuitMethod, state: State, batch: Batch) -> tuple[State, Info]:
    model, memory, objective = method._step(state, batch)
    if "weights" not in state.free:
        model = model.with_logits(state.model.model.logits)
    if "densities" not in state.free:
        model = dataclasses.replace(model, banks=state.model.model.banks)
    return state.following(Circuit(model), memory), Info(objective, jnp.array(False))  # pyright: ignore


class Expected(NamedTuple):
    """Sums over rows: the log likelihood, the flows, and for each bank its statistics and flows."""

    log_likelihood: Float[Array, ""]
    flows: list[Array]
    sums: list[Statistics]
    counts: list[Array]


def expected(circuit: Circuit, batch: Batch) -> Expected:
    def tile(columns: dict[str, Array], weights: Array) -> Expected:
        evidence = evidence_of(circuit, columns)
        log_z, flows, soft = queries.flows(circuit, numeric.lowered(circuit, evidence), weights)
        sums, counts, start = [], [], 0
        for bank in numeric.banks_of(circuit, evidence):
            entries = circuit.structure.choices.entries[start : (start := start + len(bank.owners))]
            shares = bank.unless_observed(jnp.asarray(soft)[:, entries], jnp.zeros(()))
            own = leaves.statistics(bank.family, bank.values)
            sums.append(jax.tree.map(lambda x, w=shares: (x.T * w.T).T.sum(axis=0), own))
            counts.append(shares.sum(axis=0))
        return Expected(numeric.weighted(weights, log_z).sum(), flows, sums, counts)

    if batch.rows <= (most := numeric.tile_rows(circuit)):
        return tile(batch.columns, batch.weights)
    arrays, given = jax.tree.flatten((batch.columns, batch.weights))
    answer = jax.tree.structure(jax.eval_shape(tile, batch.columns, batch.weights))

    def pooled(*arrays: Array, counts: Array) -> list[Array]:
        columns, weights = given.unflatten(arrays)
        return [x[None] for x in jax.tree.leaves(tile(columns, weights * counts))]

    totals = map_tiles(pooled, arrays, most, [True] * answer.num_leaves, pools=True)
    return answer.unflatten([x[0] for x in totals])


class _Leaves(NamedTuple):
    """For each bank: each leaf's prior, and how many rows its present parameters stand for."""

    priors: list[Family]
    counts: list[Array]


class FlowEM(CircuitMethod):
    """What `EM` is for a circuit."""

    pseudocount: Any
    smooths: bool = eqx.field(static=True)
    _batched: ClassVar[bool] = False
    _stochastic: ClassVar[bool] = False

    def __init__(self, pseudocount: float = PSEUDOCOUNT) -> None:
        if is_known(pseudocount) and not 0 <= pseudocount < np.inf:
            raise QueryError(f"pseudocount must be finite and not negative, not {pseudocount!r}")
        self.pseudocount, self.smooths = (
            pseudocount * 1.0,
            is_known(pseudocount) and bool(pseudocount > 0),
        )

    def _init(self, state: State, batch: Batch) -> State:
        circuit = state.model if state.model.model.normalised else normalise(state.model)
        priors = []
        for bank in numeric.banks_of(circuit, evidence_of(circuit, batch.columns)[:0]):
            variables, firsts, places = np.unique(
                bank.owners, return_index=True, return_inverse=True
            )
            values = jnp.asarray(batch.columns["states"][:, variables], bank.values.dtype)
            priors.append(leaves.of_columns(bank.family[firsts], values, batch.weights)[places])
        memory = _Leaves(priors, [jnp.zeros(prior.batch_shape) for prior in priors])
        return State(circuit, state.step, state.key, memory, state.free)

    def _step(self, state: State, batch: Batch) -> tuple[SumProduct, _Leaves, Array]:
        model, found = state.model.model, expected(state.model, batch)
        priors = sum(numeric.weighted(self.pseudocount, logs).sum() for logs in model.log_arrays())
        for prior, family in zip(state.memory.priors, model.families, strict=True):
            priors -= (
                leaves.PRIOR_SHARE
                * numeric.weighted(self.pseudocount, families.kl(prior, family)).sum()
            )
        return *self._moved(model, state.memory, found, 1.0, None), found.log_likelihood + priors

    def _moved(
        self, model: SumProduct, memory: _Leaves, found: Expected, scale: Any, rate: Array | None
    ) -> tuple[SumProduct, _Leaves]:
        """The logits are the logs of a running average of the flows, so they are its memory."""
        new, logits, banks, counts = 1.0 if rate is None else rate, [], [], []
        for old, flows, runs in zip(model.logits, found.flows, model.structure.runs, strict=True):
            total = new * (scale * flows + self.pseudocount)
            total += 0 if rate is None else (1 - rate) * jnp.exp(old)
            # Without a pseudocount, a sum that no row reaches keeps its weights.
            is_reached = self.smooths or over_runs(of_runs(total, runs), runs) > 0
            logits.append(jnp.where(is_reached, jnp.log(total), old))
        for n, (bank, family) in enumerate(zip(model.banks, model.families, strict=True)):
            kept, prior = (1 - new) * memory.counts[n], new * leaves.PRIOR_SHARE * self.pseudocount
            sums, count = jax.tree.map(lambda x: new * scale * x, (found.sums[n], found.counts[n]))
            banks.append(
                following(
                    bank,
                    leaves.matched(family, sums, count, (kept, family), (prior, memory.priors[n])),
                )
            )
            counts.append(kept + prior + count)
        return SumProduct(model.structure, tuple(logits), tuple(banks)), _Leaves(
            memory.priors, counts
        )


def _decay(step: Array) -> Array:
    return 0.5 / jnp.sqrt(1 + step / 100)


class StochasticEM(FlowEM):
    """EM for a circuit, from a running average of the flows of batches (Cappé and Moulines 2009).

    `info.objective` is an unbiased estimate of the log likelihood of all the rows.

    Args:
        rows: How many there are in all. `tx.fit` finds this itself, unless the data is a stream.
        step_size: Between 0 and 1: a number, or an Optax schedule. The default falls from 0.5 as
            the inverse root of the step.
        pseudocount: As for `EM`.
    """

    rows: Any
    step_size: Any
    _batched: ClassVar[bool] = True
    _stochastic: ClassVar[bool] = True

    def __init__(
        self,
        rows: int | None = None,
        step_size: float | Callable[[Any], Any] = _decay,
        *,
        pseudocount: float = PSEUDOCOUNT,
    ) -> None:
        self.rows, self.step_size = read_rows(rows), read_step_size(step_size)
        super().__init__(pseudocount)

    def _told(self, rows: int) -> Any:
        return (
            self
            if self.rows is not None
            else StochasticEM(rows, self.step_size, pseudocount=self.pseudocount)
        )

    def _init(self, state: State, batch: Batch) -> State:
        if self.rows is None:
            raise QueryError("StochasticEM needs rows=, the number of rows in all the data")
        state = super()._init(state, batch)
        return (
            state
            if "weights" not in state.free and not state.memory.priors
            else _counted(self, state, batch)
        )

    def _step(self, state: State, batch: Batch) -> tuple[SumProduct, _Leaves, Array]:
        found, scale = expected(state.model, batch), self.rows / batch.size
        size: Any = self.step_size(state.step) if callable(self.step_size) else self.step_size
        moved = self._moved(
            state.model.model, state.memory, found, scale, size * batch.size / batch.rows
        )
        return *moved, scale * found.log_likelihood


@compiled
def _counted(method: StochasticEM, state: State, batch: Batch) -> State:
    """The same circuit, standing for as many rows as flow through each of its sums and leaves."""
    model, found, scale = state.model.model, expected(state.model, batch), method.rows / batch.size
    totals = [
        over_runs(of_runs(scale * x + method.pseudocount, runs), runs)
        for x, runs in zip(found.flows, model.structure.runs, strict=True)
    ]
    logits = [
        own + jnp.log(jnp.where(x > 0, x, 1))
        for own, x in zip(model.log_arrays(), totals, strict=True)
    ]
    memory = _Leaves(state.memory.priors, [scale * counts for counts in found.counts])
    circuit = Circuit(model.with_logits(logits)) if "weights" in state.free else state.model
    return State(circuit, state.step, state.key, memory, state.free)


class Descent(CircuitMethod):
    """Steps of an Optax optimiser on the mean negative log likelihood of each batch.

    `info.objective` is the batch's log likelihood, times `rows` over its size if `rows` is known.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    rows: Any = None

    def _told(self, rows: int) -> Any:
        return self if self.rows is not None else Descent(self.optimiser, float(rows))

    def _init(self, state: State, batch: Batch) -> State:
        memory = self.optimiser.init(state.model.model)
        return State(state.model, state.step, state.key, memory, state.free)

    def _step(self, state: State, batch: Batch) -> tuple[Any, Any, Array]:
        total = jnp.where((weight := batch.weights.sum()) > 0, weight, 1)

        def loss(model: SumProduct) -> Array:
            return -Circuits.scores(Circuit(model), batch).sum() / total

        value, gradient = jax.value_and_grad(loss)(model := state.model.model)
        optimiser = optax.with_extra_args_support(self.optimiser)
        updates, memory = optimiser.update(
            gradient, state.memory, model, value=value, grad=gradient, value_fn=loss
        )
        scale = 1 if self.rows is None else self.rows / batch.size
        return optax.apply_updates(model, updates), memory, -value * total * scale
