"""Draws from an easier distribution, weighted to stand for the model's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tractax.circuits import queries
from tractax.circuits.circuit import Circuit
from tractax.circuits.compile import compile
from tractax.core.arrays import of_runs, over_runs, take
from tractax.core.errors import QueryError, require_count
from tractax.core.evidence import Evidence
from tractax.core.reductions import finite, log_sum, log_total, shares_of
from tractax.core.results import Marginals
from tractax.graphs.cells import lookups_of
from tractax.graphs.model import GraphicalModel
from tractax.graphs.network import BayesNet
from tractax.inference.approximation import Approximation, Row, indicators
from tractax.inference.sampling import ancestral
from tractax.inference.sampling.chains import Plan, uniform_states
from tractax.inference.sampling.gibbs import gain, tempered
from tractax.inference.sampling.sweeps import PENALTY, quick, shelves_of, sweeper

_TILE_VALUES = 2**19
_ENOUGH = 100

Draws = tuple[Int[Array, "V draws"], Float[Array, " draws"]]


class WeightedMarginals(Marginals):
    """Weighted frequencies. The exponential of their `log_partition` is unbiased.

    They have `converged` if `ess` is at least 100, or half the draws. If no draw has any weight,
    `log_partition` is -inf and `probs` are zeros, though the evidence may be possible.

    Attributes:
        ess: The effective sample size, `(Σ w)² / Σ w²`.
        draws: States that are picked by weight, for `tx.sample`.
    """

    ess: Float[Array, "*batch"] = dataclasses.field(kw_only=True)
    draws: Int[Array, "*batch 1 keep V"] = dataclasses.field(kw_only=True)


@dataclasses.dataclass(frozen=True)
class _Weighting(Approximation):
    _kept: int = dataclasses.field(default=0, kw_only=True, repr=False)
    _questions = ("marginals", "log_partition", "sample")
    _is_random = True

    def _summed(
        self, row: Row, draw: Callable[[PRNGKeyArray], Draws], count: int, size: int
    ) -> WeightedMarginals:
        """Over `count` draws, of which `draw` gives `size` at a time."""

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def tile(sums: tuple, number: Array) -> tuple[tuple, None]:
            (whole, squares, probs, kept), key = sums, jax.random.fold_in(quick(row.key), number)
            keys = jax.random.split(key, 3)
            states, logs = draw(keys[0])
            logs = jnp.where(number * size + jnp.arange(size) < count, logs, -jnp.inf)
            own, shares = log_total(logs), shares_of(logs)
            share = jnp.exp(own - finite(whole := log_sum(whole, own)))
            probs += share * (indicators(row.domain, states).astype(logs.dtype) @ shares - probs)
            squares = (1 - share) ** 2 * squares + share**2 * (shares @ shares)
            if self._kept:
                picks = jax.random.choice(keys[1], size, (self._kept,), p=shares)
                is_new = jax.random.uniform(keys[2], (self._kept, 1)) < share
                kept = jnp.where(is_new, take(states.T, picks), kept)
            return (whole, squares, probs, kept), None

        zero, none = jnp.zeros((), row.fields.dtype), jnp.full((self._kept, len(row.domain)), -1)
        start = zero - jnp.inf, zero, jnp.zeros_like(row.fields), none.astype(np.int32)
        whole, squares, probs, kept = lax.scan(tile, start, jnp.arange(-(-count // size)))[0]
        totals = over_runs(of_runs(probs, sizes := row.domain.cardinalities), sizes)
        probs /= jnp.where(totals == 0, 1, totals)  # which cancels the rounding of long sums
        ess = lax.stop_gradient(jnp.where(squares > 0, 1 / squares, 0))
        log_z, converged = whole - np.log(count).item(), ess >= min(_ENOUGH, count / 2)
        return WeightedMarginals(row.domain, probs, log_z, converged, ess=ess, draws=kept[None])


@dataclasses.dataclass(frozen=True)
class ImportanceSampling(_Weighting):
    """Draws from another model of the same variables, given each row's observed states.

    A draw costs the proposal's, and one look at each factor. Gradients pass through the weights.

    Attributes:
        proposal: A network, which is drawn parents first, or any graph or circuit that can be
            sampled exactly. It must give some weight to every state that the model does.
    """

    proposal: Any = dataclasses.field(compare=False, repr=False)
    samples: int = 10_000
    _advice = "too few draws carry the weight; raise samples=, or use AnnealedImportance"

    def __post_init__(self) -> None:
        require_count(self.samples, "samples")

    def _plan(self, graph: GraphicalModel) -> Any:
        own = self.proposal
        if not isinstance(own, GraphicalModel | Circuit) or own.variables != graph.variables:
            raise QueryError("the proposal must be a graph or a circuit with the model's variables")
        return lookups_of(graph.skeleton), own if isinstance(own, BayesNet | Circuit) else compile(
            own
        )

    def _copies(self) -> int:
        return self.samples

    def _keeping(self, draws: int) -> ImportanceSampling:
        return dataclasses.replace(self, samples=max(self.samples, 10 * draws), _kept=draws)

    def _marginals(self, plan: Any, row: Row) -> WeightedMarginals:
        lookups, proposal = plan[0], lax.stop_gradient(plan[1])
        size = min(self.samples, max(32, min(2048, _TILE_VALUES // len(row.fields))))

        forward = isinstance(proposal, BayesNet) and ancestral.drawer(proposal)

        def draw(key: PRNGKeyArray) -> Draws:
            if forward:
                states, chances = forward(key, size, row.observed)
            else:
                states, whole = queries.sample(
                    key, proposal, Evidence(row.domain, row.observed), (size,)
                )
                chances = queries.log_partition(proposal, Evidence(row.domain, states)) - whole
                states, chances = states.T, jnp.where(whole == -jnp.inf, jnp.inf, chances)
            return states, row.terms(lookups, states).sum(axis=0) - chances.astype(row.fields.dtype)

        return self._summed(row, draw, self.samples, size)


@dataclasses.dataclass(frozen=True)
class LikelihoodWeighting(ImportanceSampling):
    """Draws from a network, parents first, with the observed variables held.

    A draw costs a step for each arc and each state. It suits evidence that is not very unlikely.
    """

    proposal: Any = dataclasses.field(default=None, init=False, compare=False, repr=False)

    def _plan(self, graph: GraphicalModel) -> Any:
        if not isinstance(graph, BayesNet):
            raise QueryError("LikelihoodWeighting needs a BayesNet; try AnnealedImportance")
        return lookups_of(graph.skeleton), graph


@dataclasses.dataclass(frozen=True)
class AnnealedImportance(_Weighting):
    """Chains start uniformly, and take a Gibbs sweep each time the log potentials grow.

    It estimates `log_partition` (Neal 2001), and its gradient is the weighted mean of the entries'
    indicators. A step costs about two sweeps.
    """

    steps: int = 1000
    chains: int = 64
    _advice = "too few chains carry the weight; raise steps="

    def __post_init__(self) -> None:
        require_count(self.steps, "steps")
        require_count(self.chains, "chains")

    def _plan(self, graph: GraphicalModel) -> Plan:
        return Plan(shelves_of(graph.skeleton), lookups_of(graph.skeleton))

    def _copies(self) -> int:
        return self.chains

    def _keeping(self, draws: int) -> AnnealedImportance:
        return dataclasses.replace(self, chains=max(self.chains, draws), _kept=draws)

    def _marginals(self, plan: Plan, row: Row) -> WeightedMarginals:
        held = row._replace(
            entries=lax.stop_gradient(row.entries), fields=lax.stop_gradient(row.fields)
        )
        shelves, dtype = plan.shelves, row.fields.dtype
        ladder = jnp.asarray(np.linspace(0, 1, self.steps + 1), dtype)

        def step(carried: tuple, given: tuple) -> tuple[tuple, Array]:
            (states, logs), (key, last, coldness) = carried, given
            logs += gain(plan, held, tempered(held, last), own := tempered(held, coldness), states)
            # The common part is summed apart, so that the weights keep their digits.
            return (sweeper(shelves, *own)(key, states), logs - logs.max()), logs.max()

        def draw(key: PRNGKeyArray) -> Draws:
            keys = jax.random.split(key, self.steps + 1)
            start = shelves.placed(uniform_states(keys[0], row.domain, held.fields, self.chains))
            given = keys[1:], ladder[:-1], ladder[1:]
            (states, logs), common = lax.scan(step, (start, jnp.zeros(self.chains, dtype)), given)
            choices = of_runs((row.fields > -jnp.inf).astype(dtype), row.domain.cardinalities)
            logs += common.sum() + jnp.log(choices).sum()
            own = finite(row.terms(plan.lookups, states := shelves.in_order(states)).sum(axis=0))
            logs = jnp.where(logs < -PENALTY / 2, -jnp.inf, logs)
            return states, logs + (own - lax.stop_gradient(own))

        return self._summed(row, draw, self.chains, self.chains)
