"""A wide graph's parameters by gradients that Gibbs chains estimate."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray
lazy import optax

from tractax.blocks.data import Batch
from tractax.core.arrays import take
from tractax.core.errors import QueryError, require_count
from tractax.core.evidence import is_known
from tractax.core.reductions import finite
from tractax.core.zeros import log_normalised
from tractax.graphs.cells import lookups_of
from tractax.graphs.model import GraphicalModel
from tractax.inference.approximation import Row, indicators, unobserved
from tractax.inference.sampling.chains import uniform_states
from tractax.inference.sampling.sweeps import conditionals, quick, shelves_of, sweeper
from tractax.inference.variational.method import State
from tractax.learning.method import EvidenceMethod
from tractax.learning.symmetry import told_apart

_FILLING = 30
"""Sweeps that fill gaps which share a factor. One is exact for those that do not."""


class ContrastiveDivergence(EvidenceMethod):
    """Steps towards the entries that a batch uses, and away from those that Gibbs chains use.

    Gaps, such as a Boltzmann machine's hidden units, are filled by a sweep with the rest held; or
    by 30, if two share a factor, which is too few only for strong couplings among many gaps. A step
    costs those, and `sweeps + 3` more. `info.objective` is the log pseudo-likelihood of the filled
    batch, times `rows` over its size if `rows` is known.

    Attributes:
        optimiser: From Optax. By default Adam, with a rate of `0.05 / (1 + step / 200)`, with 0.02
            if the chains persist.
        sweeps: Of the chains in each step.
        persistent: Whether the chains go on from the last step (Tieleman 2008), or start from the
            batch (Hinton 2002). Persistent chains remove the bias of few sweeps if they mix, but
            spoil the fit if they stick in some of several modes.
        chains: How many persist.
    """

    optimiser: Any = eqx.field(static=True, default=None)
    sweeps: int = eqx.field(static=True, default=10)
    persistent: bool = eqx.field(static=True, default=False)
    chains: int = eqx.field(static=True, default=128)
    rows: Any = None
    _swings: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_count(self.sweeps, "sweeps")
        require_count(self.chains, "chains")

    @property
    def _optimiser(self) -> optax.GradientTransformation:
        rate = 0.02 if self.persistent else 0.05
        return self.optimiser or optax.adam(lambda step: rate / (1 + step / 200))

    def _told(self, rows: int) -> Any:
        return self if self.rows is not None else dataclasses.replace(self, rows=float(rows))

    def _batch_size(self, model: Any) -> int:
        return 128

    def _free(self, model: Any, fixed: list[Any]) -> tuple[Any, ...]:
        """For this method, the parts that are held."""
        if not isinstance(model, GraphicalModel) or model.normalised:
            raise QueryError(f"contrastive divergence is for a factor graph, not {model!r}")
        model._held(fixed)
        return tuple(fixed)

    def _init(self, state: State, batch: Batch) -> State:
        if "soft" in batch.columns:
            raise QueryError("contrastive divergence takes values and gaps, not soft evidence")
        if is_known(batch.columns["states"]) and is_known(state.model.parameters):
            is_free = ~state.model._held(list(state.free))
            model = told_apart(state.key, state.model, is_free, batch, scale=0.1)
            state = dataclasses.replace(state, model=model)
        given = jnp.asarray(batch.columns["states"])[np.arange(self.chains) % batch.rows]
        chains = _filled(state.key, unobserved(state.model), given.T)
        return dataclasses.replace(
            state, memory=(self._optimiser.init(state.model.parameters), chains)
        )

    def _next(self, state: State, batch: Batch) -> tuple[Any, Any, Array]:
        graph, (memory, chains), given = state.model, state.memory, batch.columns["states"].T
        plan, lookups, row = (
            shelves_of(graph.skeleton),
            lookups_of(graph.skeleton),
            unobserved(graph),
        )
        keys = jax.random.split(jax.random.fold_in(quick(state.key), state.step), 3)
        sweep = sweeper(plan, row.entries, row.fields)

        def swept(key: PRNGKeyArray, states: Array, count: Any, is_held: Any = None) -> Array:
            def turn(number: Array, states: Array) -> Array:
                return sweep(jax.random.fold_in(key, number), states, is_held)

            return plan.in_order(lax.fori_loop(0, count, turn, plan.placed(states)))

        are_joined = sum((take(~(given >= 0), own.scopes).sum(axis=0) > 1).sum() for own in lookups)
        filling = jnp.where(are_joined, max(_FILLING, self.sweeps), 1)
        seen = swept(keys[0], _filled(keys[1], row, given), filling, plan.placed(given >= 0) > 0)
        dreamt = swept(keys[2], chains if self.persistent else seen, self.sweeps)
        shares = batch.weights / jnp.where((total := batch.weights.sum()) > 0, total, 1)

        def loss(parameters: Array) -> Array:
            own = unobserved(dataclasses.replace(graph, parameters=parameters))
            data, model = (finite(own.terms(lookups, x)).sum(axis=0) for x in (seen, dreamt))
            return (model.mean() if self.persistent else shares @ model) - shares @ data

        optimiser, old = self._optimiser, graph.parameters
        updates, memory = optimiser.update(jax.grad(loss)(old), memory, old)
        new = jnp.where(graph._held(list(state.free)), old, old + updates)
        logs = conditionals(plan, row.entries, row.fields, plan.placed(seen))
        logs = log_normalised(logs, graph.domain.cardinalities)
        objective = jnp.where(indicators(graph.domain, seen), logs, 0).sum(axis=0) @ batch.weights
        scale = 1 if self.rows is None else self.rows / batch.size
        memory = memory, dreamt if self.persistent else chains
        return dataclasses.replace(graph, parameters=new), memory, objective * scale


def _filled(key: PRNGKeyArray, row: Row, given: Array) -> Array:
    noise = uniform_states(key, row.domain, row.fields, given.shape[1])
    return jnp.where(given >= 0, given.astype(np.int32), noise)
