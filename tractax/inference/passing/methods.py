"""Belief propagation and its reweighted forms, as answers to the verbs."""

import dataclasses
import math
import warnings
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tractax.core.errors import NotConverged, QueryError, require_count
from tractax.core.evidence import Evidence, is_known
from tractax.core.results import Marginals, MostProbable
from tractax.core.zeros import unmarked
from tractax.expfam.distribution import compiled
from tractax.graphs.model import GraphicalModel
from tractax.inference.passing import messages as passing
from tractax.inference.passing.forests import Cover, cover_of
from tractax.inference.passing.layout import Layout, layout_of
from tractax.inference.passing.messages import Problem, Schedule, finite, log_total, of_group

_TILE_VALUES = 2**18
_TIE = 1e-3
"""Up to so many nats are added to each state, so that neighbours break a tie in the same way."""


@dataclasses.dataclass(frozen=True)
class BeliefPropagation:
    """Loopy belief propagation, with the Bethe estimate of `log_partition`.

    Once it has converged it is exact on a tree. A round costs each table's size times its arity.
    A gradient runs all the rounds, and keeps their messages.

    Attributes:
        iterations: The most rounds. Each carries news across one more factor.
        damping: The share of its old logarithm that a message keeps.
        tolerance: It has converged when a round proposes no larger change in a logarithm.
        weight: Each factor's share in the entropy, for fractional belief propagation. Below one it
            converges more readily, and is no longer exact on a tree.
    """

    iterations: int = 100
    damping: float = 0.5
    tolerance: float = 1e-5
    weight: float = 1.0
    _bounds: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations")
        if not (0 <= self.damping < 1 and self.tolerance >= 0 and 0 < self.weight < math.inf):
            raise QueryError(f"{self!r} needs 0 <= damping < 1, tolerance >= 0 and weight > 0")

    def _cover(self, graph: GraphicalModel) -> Cover | None:
        weights = np.full(len(graph.structure.scope_variables) * (self.weight != 1), self.weight)
        return Cover(weights, weights) if len(weights) else None

    def _answer(self, graph: GraphicalModel, evidence: Evidence, maximises: bool) -> Any:
        schedule = Schedule(self.iterations, self.damping, self.tolerance, maximises)
        layout, cover = layout_of(graph.structure), self._cover(graph)
        return _rows(graph, evidence, layout, cover, schedule, self._bounds)

    def _warn_unless(self, converged: Array) -> None:
        if is_known(converged) and not np.all(converged):
            message = f"{self!r} has not converged; raise iterations= or damping="
            warnings.warn(message, NotConverged, stacklevel=4)

    def _marginals(self, graph: GraphicalModel, evidence: Evidence) -> Marginals:
        probs, log_z, converged = self._answer(graph, evidence, False)
        self._warn_unless(converged)
        return Marginals(graph.domain, probs, log_z, converged)

    def _log_partition(self, graph: GraphicalModel, evidence: Evidence) -> Array:
        _, log_z, converged = self._answer(graph, evidence, False)
        self._warn_unless(converged | self._bounds)
        return log_z

    def _most_probable(self, graph: GraphicalModel, evidence: Evidence) -> MostProbable:
        state, log_weight, converged = self._answer(graph, evidence, True)
        self._warn_unless(converged)
        return MostProbable(graph.domain, state, log_weight, jnp.array(False))


@dataclasses.dataclass(frozen=True)
class TreeReweighted(BeliefPropagation):
    """Belief propagation with each factor weighted by how often it is in a set of forests.

    Its `log_partition` is an upper bound after any number of rounds, and is least once it has
    converged (Wainwright, Jaakkola and Willsky 2005).
    """

    weight: float = dataclasses.field(default=1.0, init=False, repr=False)
    _bounds: ClassVar[bool] = True

    def _cover(self, graph: GraphicalModel) -> Cover | None:
        return cover_of(graph.structure) if len(graph.structure.scope_variables) else None


@partial(compiled, static_argnums=(4, 5))
def _rows(
    graph: GraphicalModel,
    evidence: Evidence,
    layout: Layout,
    cover: Cover | None,
    schedule: Schedule,
    bounds: bool,
) -> Any:
    logs = jnp.append(unmarked(graph.log_weights()), -jnp.inf)
    tables = [logs[group.entries] for group in layout.groups]
    lone = (
        jnp.zeros(len(layout.places) + 1, logs.dtype).at[layout.lone[1]].add(logs[layout.lone[0]])
    )
    cover = jax.tree.map(lambda own: own.astype(logs.dtype), cover)
    weights: Any = cover and [cover.weights[bank.slots] for bank in layout.banks]
    pairs = zip(tables, layout.groups, strict=True)
    scaled = [own * (1 / cover.weights[x.slots[0]]) for own, x in pairs] if cover else tables

    def row(given: Any) -> tuple[Array, Array, Array]:
        states, soft = given
        sizes = graph.domain.cardinalities
        fields = lone[:-1] + (0 if soft is None else unmarked(soft).astype(logs.dtype))
        fields = _fields(layout, fields, states, graph)
        if schedule.maximises:
            ties = (jax.random.uniform(jax.random.key(0), own.shape, own.dtype) for own in fields)
            tilted = [own + _TIE * tie for own, tie in zip(fields, ties, strict=True)]
            problem = Problem(layout, scaled, tilted, weights)
        else:
            problem = Problem(layout, scaled, fields, weights)
        messages, converged = passing.settled(problem, schedule)
        beliefs = passing.beliefs_from(problem, messages)
        totals = list(map(log_total, beliefs))
        is_possible = jnp.stack([own.min() for own in totals]).min() + lone[-1] != -jnp.inf
        is_valid = ~((states < -1) | (states >= sizes)).any()
        if schedule.maximises:
            answer, value = _decoded(graph, problem._replace(tables=tables, fields=fields), beliefs)
            answer = jnp.where(is_possible & is_valid, answer, -1)
        else:
            shares = [
                jnp.exp(own - finite(x)).ravel() for own, x in zip(beliefs, totals, strict=True)
            ]
            answer = jnp.where(
                is_possible & is_valid, jnp.concatenate(shares)[layout.places], jnp.nan
            )
            value = _log_partition(problem, messages, cover if bounds else None)
        value = jnp.where(is_possible, value + lone[-1], -jnp.inf)
        return answer, jnp.where(is_valid, value, jnp.nan), converged | ~is_possible

    given = evidence.states, evidence.log_likelihood
    if not evidence.shape:
        return row(given)
    given = jax.tree.map(lambda x: x.reshape(math.prod(evidence.shape), x.shape[-1]), given)
    size = len(lone) + sum(len(bank.states) * len(bank.owners) for bank in layout.banks)
    found = lax.map(row, given, batch_size=min(len(given[0]), _TILE_VALUES // size) or None)
    return jax.tree.map(lambda own: own.reshape(*evidence.shape, *own.shape[1:]), found)


def _variables(graph: GraphicalModel, layout: Layout) -> list[Array]:
    """Those of each bank."""
    owners = jnp.asarray(graph.domain.owners, np.int32)
    return [owners[bank.states[0]] for bank in layout.banks]


def _fields(layout: Layout, logs: Array, states: Array, graph: GraphicalModel) -> list[Array]:
    """Each variable's own log potentials, and -inf for what the row rules out."""
    found = []
    for bank, variables in zip(layout.banks, _variables(graph, layout), strict=True):
        seen, steps = states[variables][None], np.arange(len(bank.states))[:, None]
        is_out = (bank.states < 0) | ((seen >= 0) & (seen != steps))
        found.append(jnp.where(is_out, -jnp.inf, logs[bank.states]))
    return found


def _decoded(graph: GraphicalModel, problem: Problem, beliefs: list[Array]) -> tuple[Array, Array]:
    """Each variable's likeliest state, and the true log weight of them all."""
    layout, state = problem.layout, jnp.zeros(len(graph.domain), np.int32)
    chosen, total = [own.argmax(axis=0).astype(np.int32) for own in beliefs], jnp.zeros(())
    for variables, field, own in zip(
        _variables(graph, layout), problem.fields, chosen, strict=True
    ):
        state = state.at[variables].set(own)
        total += jnp.take_along_axis(field, own[None], axis=0).sum()
    by_edge = [own[bank.owners] for bank, own in zip(layout.banks, chosen, strict=True)]
    for group, table in zip(layout.groups, problem.tables, strict=True):
        total += table[*of_group(group, by_edge), jnp.arange(table.shape[-1])].sum()
    return state, total


def _log_partition(problem: Problem, messages: list[Array], cover: Cover | None) -> Array:
    """The variables' log totals, plus for each factor the gain of its message over the last.

    The Bethe form averages that gain over the variable's belief. In a forest, no state can gain
    more than the largest, which gives the bound. At a fixed point all states gain alike.
    """
    layout, beliefs = problem.layout, passing.beliefs_from(problem, messages)
    totals = [finite(log_total(own)) for own in beliefs]
    beliefs = [own - total for own, total in zip(beliefs, totals, strict=True)]
    cavities = passing.cavities_from(layout, beliefs, messages)
    result = sum(own.sum() for own in totals)
    for group, table in zip(layout.groups, problem.tables, strict=True):
        given, old = of_group(group, cavities), of_group(group, messages)
        if cover is None:
            weight = 1 if problem.weights is None else of_group(group, problem.weights)[0]
            result += (weight * log_total(passing.summed(table, given, 0) + given[0])).sum()
            continue
        for axis, slots in enumerate(group.slots):
            gains = passing.summed(table, given, axis) - finite(old[axis])
            most = jnp.where(given[axis] == -jnp.inf, -jnp.inf, gains).max(axis=0)
            result += (cover.parents[slots] * finite(most)).sum()
    return jnp.asarray(result)
