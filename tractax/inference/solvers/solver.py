"""What the methods that run on the host share."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tractax.core.arrays import Indices, is_traced
from tractax.core.errors import QueryError
from tractax.core.evidence import Evidence
from tractax.graphs.cells import lookups_of
from tractax.graphs.model import GraphicalModel
from tractax.graphs.skeleton import Skeleton
from tractax.inference.approximation import Approximation, Guess, lone_entries


class Problem(NamedTuple):
    """A `Row`, in NumPy and in doubles. `zero` is what stands for a zero in its tables."""

    skeleton: Skeleton
    entries: Float[np.ndarray, " entries"]
    fields: Float[np.ndarray, " states"]
    zero: float = -np.inf

    def log_weight(self, state: Indices) -> float:
        own = self.fields[self.skeleton.structure.domain.starts[:-1] + state].sum()
        cells = (x.cells(state[x.scopes, None]) for x in lookups_of(self.skeleton))
        return own + sum(self.entries[x].sum() for x in cells)

    def best_alone(self) -> Indices:
        """Each variable's best state by its own field."""
        domain = self.skeleton.structure.domain
        return domain.steps[np.lexsort((-self.fields, domain.owners))[domain.starts[:-1]]]


@dataclasses.dataclass(frozen=True)
class Solver(Approximation):
    _questions = ("most_probable",)

    def _solved(self, problem: Problem) -> tuple[Indices, float, bool]:
        """A state; a bound on every log weight, or NaN if this is the best; whether it finished."""
        raise NotImplementedError

    def _rows(self, maximises: bool, graph: GraphicalModel, evidence: Evidence, key: Any) -> Guess:
        if is_traced((graph, evidence, weights := graph.skeleton_weights())):
            raise QueryError(f"{self!r} runs on the host, so not under jit, vmap or grad")
        structure, domain = graph.skeleton.structure, graph.domain
        entries = np.append(np.asarray(weights, float), -np.inf)[structure.parameter_of]
        sources, targets = lone_entries(structure)
        own = np.bincount(targets, entries[sources], domain.state_count + 1)
        found = []
        for index in np.ndindex(evidence.shape):
            seen, soft = np.asarray(evidence.states[index])[domain.owners], evidence.log_likelihood
            fields = own[:-1] + (0 if soft is None else np.asarray(soft[index], float))
            fields = np.where((seen >= 0) & (seen != domain.steps), -np.inf, fields)
            problem = Problem(graph.skeleton, entries, fields)
            state, bound, is_over = np.zeros(len(domain), int), -np.inf, True
            if np.maximum.reduceat(fields, domain.starts[:-1]).min() + own[-1] > -np.inf:
                state, bound, is_over = self._solved(problem)
            weight = -np.inf if bound == -np.inf else problem.log_weight(state)
            is_best = not bound > weight
            state = np.full_like(state, -1) if is_best and weight == -np.inf else state
            found.append(
                (state, weight + own[-1], is_best, is_over, 0 if is_best else bound - weight)
            )
        kinds = np.int32, weights.dtype, bool, bool, weights.dtype
        parts = (np.array([row[n] for row in found], kind) for n, kind in enumerate(kinds))
        state, *rest = parts
        state = state.reshape(evidence.states.shape)
        return Guess(domain, *map(jnp.asarray, (state, *(x.reshape(evidence.shape) for x in rest))))
