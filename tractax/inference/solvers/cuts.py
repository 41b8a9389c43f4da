"""Graph cuts: a choice for each variable between two states, made for all at once."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse import csgraph

from tractax.core.arrays import Indices
from tractax.core.errors import QueryError, listing, require_count
from tractax.graphs.cells import lookups_of
from tractax.inference.solvers.solver import Problem, Solver

_CAPACITY = 2**29
_ROUNDING = 1e-6
"""Tables came through float32, so a pair may miss being submodular by this much of its size."""


@dataclasses.dataclass(frozen=True)
class GraphCut(Solver):
    """The most probable state of a pairwise model that favours agreement, by maximum flows.

    On bits it is exact, and each table `t` needs `t[0,0] + t[1,1] >= t[0,1] + t[1,0]`. With more
    states, minus each table must be a metric, as in Potts and truncated linear models. It then
    offers each state to all variables in turn (alpha-expansion: Boykov, Veksler and Zabih 2001),
    and ends where no such move gains.

    Attributes:
        passes: The most passes over the states. A pass costs a few maximum flows for each.
    """

    passes: int = 20
    _advice = "raise passes="

    def __post_init__(self) -> None:
        require_count(self.passes, "passes")

    def _solved(self, problem: Problem) -> tuple[Indices, float, bool]:
        sizes = problem.skeleton.structure.domain.cardinalities
        if problem.skeleton.structure.arities.max(initial=0) > 2:
            raise QueryError("GraphCut needs factors on at most two variables; try IntegerProgram")
        soft = _without_zeros(problem)
        if sizes.max() <= 2:
            return _moved(soft, np.zeros_like(sizes), sizes - 1), np.nan, True
        state, unmoved = problem.best_alone(), 0
        for turn in range(self.passes * (width := int(sizes.max()))):
            new = _moved(soft, state, np.where(turn % width < sizes, turn % width, state))
            gains = soft.log_weight(new) > soft.log_weight(state)
            state, unmoved = (new, 1) if gains else (state, unmoved + 1)
            if unmoved == width:
                break
        return state, np.inf, unmoved == width


def _without_zeros(problem: Problem) -> Problem:
    """A zero costs more than all else can gain."""
    structure = problem.skeleton.structure
    sizes = [np.abs(x[x > -np.inf]).max(initial=0) for x in (problem.entries, problem.fields)]
    cost = 1 + 2 * (sizes[0] * structure.factor_count + sizes[1] * len(structure.domain))
    return Problem(problem.skeleton, problem.entries.clip(-cost), problem.fields, -cost)


def _moved(problem: Problem, old: Indices, new: Indices) -> Indices:
    """The heaviest state that takes each variable from one of these two."""
    domain, options = problem.skeleton.structure.domain, np.stack([old, new], axis=1)
    gains = np.diff(problem.fields[domain.starts[:-1, None] + options].clip(problem.zero))[:, 0]
    edges, bonds = [np.zeros((2, 0), int)], [np.zeros(0)]
    for own in lookups_of(problem.skeleton):
        first, second = options[own.scopes]
        tables = problem.entries[own.cells([first[:, [0, 0, 1, 1]], second[:, [0, 1, 0, 1]]])]
        neither, right, left, both = tables.T
        # A zero may be made as costly as it takes.
        excess, zero = (right + left - neither - both).clip(0), problem.zero
        right, left = (
            right - excess * (right <= zero),
            left - excess * ((left <= zero) & (right > zero)),
        )
        bond = (neither - right + both - left) / 2
        for edge in np.flatnonzero(bond < -_ROUNDING * abs(tables).max(axis=1))[:1]:
            raise QueryError(
                f"the factor on {listing(map(domain.name, own.scopes[:, edge]))} is not "
                "submodular, or not a metric, as GraphCut needs; try IntegerProgram"
            )
        # A table is `bond` lost where the two choose differently, and a gain for each.
        alone = np.concatenate([left - neither + bond, right - neither + bond])
        gains += np.bincount(own.scopes.ravel(), alone, len(domain))
        edges, bonds = [*edges, own.scopes], [*bonds, bond.clip(0)]
    return np.where(_least_cut(gains, np.hstack(edges), np.hstack(bonds)), new, old)


def _least_cut(
    gains: Float[np.ndarray, " V"], edges: Indices, bonds: Float[np.ndarray, " E"]
) -> Bool[np.ndarray, " V"]:
    """The set with the most gains, less the bonds that leave it.

    SciPy's flows are whole numbers. What one leaves across its cut bounds the flow that is still to
    come, so the next can be in finer units, until the rest is lost in a double's rounding.
    """
    source, sink, sites = len(gains), len(gains) + 1, np.arange(len(gains))
    # A gain past all its variable's bonds decides that variable, however large it is.
    most = 1 + np.bincount(edges.ravel(), np.tile(bonds, 2), len(gains))
    gains = gains.clip(-most, most)
    tails = np.concatenate([*edges, np.where(gains > 0, source, sites)])
    heads = np.concatenate([*edges[::-1], np.where(gains > 0, sites, sink)])
    room = sparse.csr_array(
        (np.concatenate([bonds, bonds, abs(gains)]), (tails, heads)), (sink + 1,) * 2
    )
    is_in, negligible = np.arange(sink + 1) == source, 1e-14 * gains.clip(0).sum()
    while (left := is_in @ room @ ~is_in) > negligible:
        units = room.minimum(2 * left) * (_CAPACITY / left / 2)
        units = units.astype(np.int32)
        flow = csgraph.maximum_flow(units, source, sink).flow
        room = room - flow * (2 * left / _CAPACITY)
        reached = csgraph.breadth_first_order(units > flow, source, return_predecessors=False)
        is_in = np.isin(np.arange(sink + 1), reached)
    return is_in[:source]
