"""Mean field: the best product of independent parts, which bounds `log_partition` from below."""

import dataclasses
import math
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from tractax.circuits import queries
from tractax.core.arrays import small, take
from tractax.core.reductions import finite, log_of, log_total, shares_of, total
from tractax.core.results import Marginals
from tractax.graphs.colouring import colours_of
from tractax.graphs.model import GraphicalModel
from tractax.inference.approximation import Row, refuted
from tractax.inference.partition import Blocks, Part, Partition, checked_blocks, partition_of
from tractax.inference.passing.iteration import Iteration
from tractax.inference.passing.layout import Layout, layout_of
from tractax.inference.passing.messages import Banked, Problem, of_group
from tractax.inference.passing.propagation import first_guess
from tractax.inference.passing.rules import PRODUCTS

_FEW_COLOURS = 8
_PENALTIES = np.append(np.geomspace(1, 256, 25), np.inf)
"""The nats that a zero costs in each of the first sweeps, which look for a start that has none."""


class Plan(NamedTuple):
    """`turns` lists the colours, unless all variables move at once."""

    layout: Layout
    colours: Int[np.ndarray, " V"]
    turns: Int[np.ndarray, " colours"] | None
    partition: Partition | None


@dataclasses.dataclass(frozen=True)
class MeanField(Iteration):
    """Coordinate ascent on a lower bound of `log_partition`, which no iteration lowers.

    Variables of one colour move together, so an iteration costs a round of belief propagation for
    each colour. A dense graph without zeros costs one: all move, by a step that is halved until
    the bound rises. It starts from 20 rounds of belief propagation, and the bound is -inf if no
    start was found that avoids the zeros.

    Attributes:
        blocks: Sets of names that stay dependent, and run as circuits; or `"trees"`. Variables in
            no set go in forests. It starts from the answer without blocks, so its bound is higher.
        tolerance: It has converged when an iteration proposes no larger change in a probability.
    """

    iterations: int = 200
    tolerance: float = 1e-5
    blocks: Blocks = dataclasses.field(default=None, repr=False)
    _questions = ("marginals", "log_partition")
    _advice = "raise iterations=, or if the bound is -inf, put the zeros inside blocks="
    _bounds: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "blocks", checked_blocks(self.blocks))

    def _plan(self, graph: GraphicalModel) -> Plan:
        layout, colours = layout_of(graph.skeleton), small(colours_of(graph.skeleton.structure))
        is_dense = colours.max() >= _FEW_COLOURS and not layout.has_zeros
        turns = None if is_dense else np.unique(colours)
        return Plan(layout, colours, turns, partition_of(graph, self.blocks))

    def _marginals(self, plan: Plan, row: Row) -> Marginals:
        problem = Problem.of(plan.layout, row.entries, row.fields)
        start, is_impossible = first_guess(plan.layout, row)
        if plan.turns is None:
            first = (
                start,
                _best(problem, start),
                _bound(problem, start),
                jnp.ones((), start[0].dtype),
            )
            (shares, *_), converged = self._iterated(_all_at_once, problem, first)
        else:
            # Traced tables may have zeros that the structure does not know of.
            has_zeros = reduce(jnp.logical_or, (x.min() == -jnp.inf for x in problem.tables), False)
            count = jnp.where(has_zeros, len(_PENALTIES), 0)
            held, start = lax.stop_gradient((problem, start))
            penalties = jnp.asarray(_PENALTIES, row.fields.dtype)
            given = plan.colours, plan.turns, has_zeros

            def search(number: Array, shares: Banked) -> Banked:
                return _by_colour((held, *given), shares, penalties[number])[0]

            start = lax.fori_loop(0, count, search, start)
            shares, converged = self._iterated(_by_colour, (problem, *given), start)
        probs, bound = problem.flattened(shares), _bound(problem, shares)
        if plan.partition is not None:
            probs, bound, converged = self._in_blocks(plan.partition, row, probs)
        found = Marginals(row.domain, probs, bound, converged & (bound > -jnp.inf))
        return refuted(found, is_impossible)

    def _in_blocks(
        self, partition: Partition, row: Row, probs: Array
    ) -> tuple[Array, Array, Array]:
        logs = take(row.entries, partition.entries)
        first = probs, [x.shares(probs) for x in partition.parts], jnp.zeros((), probs.dtype)
        (probs, shares, entropy), converged = self._iterated(
            _by_block, (partition.parts, logs, row.fields), first
        )
        energy = _expected(reduce(jnp.multiply, shares), logs) + _expected(probs, row.fields)
        return probs, energy + entropy, converged


def _expected(shares: Array, logs: Array) -> Float[Array, ""]:
    is_ruled_out = ((shares > 0) & (logs == -jnp.inf)).any()
    return jnp.where(is_ruled_out, -jnp.inf, (shares * finite(logs)).sum())


def _averages(problem: Problem, shares: Banked, of_zeros: bool = False) -> Banked:
    """Each factor's mean log potential for each state of each variable, or its chance of a zero."""
    tables = [(x == -jnp.inf).astype(x.dtype) if of_zeros else finite(x) for x in problem.tables]
    return problem._replace(tables=tables).replies(PRODUCTS, problem.at_edges(shares))


def _best(problem: Problem, shares: Banked) -> Banked:
    """Each variable's best log probabilities, given the others."""
    return [own - finite(log_total(own)) for own in problem.beliefs(_averages(problem, shares))]


def _bound(problem: Problem, shares: Banked) -> Float[Array, ""]:
    def over_factors(of_zeros: bool) -> Array:
        means, given = _averages(problem, shares, of_zeros), problem.at_edges(shares)
        groups = problem.layout.groups
        return jnp.asarray(
            sum((of_group(x, means)[0] * of_group(x, given)[0]).sum() for x in groups)
        )

    own = sum(
        (x * (finite(field) - finite(log_of(x)))).sum()
        for x, field in zip(shares, problem.fields, strict=True)
    )
    return jnp.where(over_factors(True) > 0, -jnp.inf, own + over_factors(False))


def _avoiding_zeros(problem: Problem, shares: Banked, penalty: Any, logs: Banked) -> Banked:
    blind = problem._replace(fields=[jnp.where(x == -jnp.inf, jnp.inf, 0) for x in problem.fields])
    found = []
    for own, risk in zip(logs, blind.beliefs(_averages(problem, shares, True)), strict=True):
        excess = lax.stop_gradient(risk - risk.min(axis=0))
        found.append(own - jnp.where(excess > 0, penalty * excess, 0))
    return found


def _by_colour(given: tuple, start: Banked, penalty: Any = math.inf) -> tuple[Banked, Array]:
    problem, colours, turns, has_zeros = given

    def turn(shares: Banked, colour: Array) -> tuple[Banked, None]:
        logs = problem.beliefs(_averages(problem, shares))
        logs = lax.cond(has_zeros, partial(_avoiding_zeros, problem, shares, penalty), list, logs)
        moves = (take(colours, bank.variables) == colour for bank in problem.layout.banks)
        return list(map(jnp.where, moves, map(shares_of, logs), shares, strict=True)), None

    shares = lax.scan(turn, start, turns)[0]
    return shares, _distance(shares, start)


def _all_at_once(problem: Problem, state: tuple) -> tuple[tuple, Array]:
    shares, best, bound, step = state
    targets = list(map(jnp.exp, best))
    moved = [(1 - step) * old + step * new for old, new in zip(shares, targets, strict=True)]
    following = moved, _best(problem, moved), _bound(problem, moved)

    def slope(at: Banked, best: Banked) -> Any:
        parts = zip(targets, shares, best, map(log_of, at), strict=True)
        return sum(total((new - old) * (finite(a) - finite(b))).sum() for new, old, a, b in parts)

    # Near the top the bound's rounding hides a fall, but the slopes at the two ends show it.
    rounding = 4 * jnp.finfo(bound.dtype).eps * abs(bound)
    rises = following[2] >= bound - rounding
    rises &= slope(*following[:2]) >= -0.5 * slope(shares, best)
    kept = jax.tree.map(partial(jnp.where, rises), following, state[:3])
    step = jnp.where(rises, step, step / 2)  # one that grew again would blow derivatives up
    return (*kept, step), _distance(targets, shares)


def _by_block(given: tuple, state: tuple) -> tuple[tuple, Array]:
    (parts, logs, fields), (start, shares, _) = given, state
    probs, shares, entropy = start, list(shares), 0
    for number, part in enumerate(parts):
        others = math.prod(shares[:number] + shares[number + 1 :], start=jnp.ones_like(logs))
        natural = part.averaged(logs, others, fields), take(fields, part.states)
        log_z, means = jax.value_and_grad(partial(_log_partition, part))(natural)
        entropy += log_z - sum(map(_expected, means, natural, strict=True))
        shares[number] = take(jnp.append(means[0], 1), part.cells)
        probs = probs.at[part.states].set(means[1])
    return (probs, shares, entropy), _distance([probs], [start])


def _log_partition(part: Part, natural: tuple[Array, Array]) -> Array:
    return queries.log_partition(*part.circuit(*natural))


def _distance(first: list[Array], second: list[Array]) -> Array:
    changes = (abs(a - b).max() for a, b in zip(first, second, strict=True))
    return lax.stop_gradient(reduce(jnp.maximum, changes))
