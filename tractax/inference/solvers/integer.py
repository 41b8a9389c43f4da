"""The most probable state as an integer program."""

import dataclasses

import numpy as np
from scipy import sparse
lazy from scipy import optimize

from tractax.core.arrays import Indices, ranges, run_of, starts_of
from tractax.core.errors import QueryError
from tractax.inference.solvers.solver import Problem, Solver

_SOLVED, _INFEASIBLE = 0, 2


@dataclasses.dataclass(frozen=True)
class IntegerProgram(Solver):
    """The most probable state of any graph, by branch and bound in SciPy's solver, HiGHS.

    There is an unknown for each state and each nonzero entry of each factor. The cost follows how
    far the relaxation is from whole numbers, not the width. `exact` means to within 1e-6 nats.

    Attributes:
        seconds: The limit for each row. It then gives its best state, and the `gap` that is left.
    """

    seconds: float = 60
    _advice = "raise seconds="

    def __post_init__(self) -> None:
        if not self.seconds > 0:
            raise QueryError(f"seconds must be positive, not {self.seconds!r}")

    def _solved(self, problem: Problem) -> tuple[Indices, float, bool]:
        domain = problem.skeleton.structure.domain
        logs, matrix, sums = _program(problem)
        (kept,) = np.nonzero(logs > -np.inf)
        found = optimize.milp(
            -logs[kept],
            integrality=kept < domain.state_count,
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(matrix[:, kept], sums, sums),  # pyright: ignore
            options={"time_limit": self.seconds, "mip_rel_gap": 0},
        )
        if found.x is None:
            is_over = found.status == _INFEASIBLE
            return problem.best_alone(), -np.inf if is_over else np.inf, is_over
        state = kept[found.x > 0.5][: len(domain)] - domain.starts[:-1]
        is_over = found.status == _SOLVED
        return state, np.nan if is_over else -found.mip_dual_bound, is_over


def _program(problem: Problem) -> tuple[np.ndarray, sparse.csc_array, np.ndarray]:
    """A variable takes one state, and a factor's entries with that state add up to its unknown."""
    structure, domain = problem.skeleton.structure, problem.skeleton.structure.domain
    listing, entries = problem.skeleton.listed(np.flatnonzero(structure.arities > 1))
    members = structure.scope_variables
    sizes = domain.cardinalities[members] * (structure.arities > 1)[run_of(structure.arities)]
    starts, count = len(domain) + starts_of(sizes), domain.state_count
    rows = domain.owners, np.arange(starts[0], starts[-1]), starts[listing.slots] + listing.states
    columns = np.arange(count), ranges(domain.starts[members], sizes), count + listing.rows
    signs = np.repeat([1.0, -1.0, 1.0], list(map(len, rows)))
    matrix = sparse.csc_array((signs, (np.concatenate(rows), np.concatenate(columns))))
    logs = np.concatenate([problem.fields, problem.entries[entries]])
    return logs, matrix, 1.0 * (np.arange(starts[-1]) < len(domain))
