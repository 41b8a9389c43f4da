"""What a search sees: the score of any family, and the gain from each change of one parent.

All the gains of a family come from one pass over the rows, and are kept.
"""

import dataclasses
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tractax.core.bitsets import Scope, variables_in
from tractax.graphs.dag import Dag
from tractax.learning.networks.scores import Score
from tractax.learning.networks.tallies import Tallies
from tractax.learning.tables.table import Table

MAX_ENTRIES = 2**18
"""No search adds a parent to a table if that takes it past so many entries."""
LEAST_GAIN = 1e-6
"""In nats. What is less may be rounding, as when an arc is turned within its class."""


class Rules(NamedTuple):
    """Attributes:
    forbidden: By `[child, parent]`.
    """

    required: Dag
    forbidden: Bool[np.ndarray, "V V"]
    max_parents: int


@dataclasses.dataclass(frozen=True)
class Family:
    """Attributes:
    gains: From adding or removing each variable as a parent; -inf if that breaks a rule.
    """

    score: float
    gains: Float[np.ndarray, " V"]

    @cached_property
    def improving(self) -> list[int]:
        """The variables that gain, best first."""
        return np.argsort(-self.gains)[: (self.gains > LEAST_GAIN).sum()].tolist()


class Landscape:
    """For a table without gaps.

    Attributes:
        work: As for `Tallies`, but for all of a search.
    """

    def __init__(self, table: Table, score: Score, rules: Rules) -> None:
        self.table, self.score, self.rules, self.work = table, score, rules, 0
        self.tallies, self.sizes = Tallies(table), table.domain.cardinalities
        self.penalty = score._penalty(table.weights.sum())
        self._families: dict[tuple[int, Scope], Family] = {}

    def total(self, dag: Dag) -> float:
        return math.fsum(self.family(*own).score for own in enumerate(dag))

    def family(self, child: int, parents: Scope) -> Family:
        if (found := self._families.get((child, parents))) is None:
            found = self._families[child, parents] = self._scored(child, parents)
        return found

    def _scored(self, child: int, parents: Scope) -> Family:
        domain, scope = self.table.domain, (*variables_in(parents), child)
        shape = tuple(self.sizes[list(scope)].tolist())
        entries, states = math.prod(shape), shape[-1]
        is_open = ~self.rules.forbidden[child] & (entries * self.sizes <= MAX_ENTRIES)
        before = self.tallies.work
        counts, by_state = self.tallies.of(
            scope, len(scope) <= self.rules.max_parents and bool(is_open.any())
        )
        self.work += self.tallies.work - before + 20 * domain.state_count * entries + 100_000
        penalty = self.penalty * (entries - entries // states)

        def score_of(counts: np.ndarray) -> float:
            return self.score._of_counts(counts.reshape(1, -1, states), counts.size)[0]

        score, scores = score_of(counts) - penalty, np.full(len(domain), -np.inf)
        if by_state is not None:
            blocks = by_state.reshape(domain.state_count, -1, states)
            each = self.score._of_counts(blocks, entries * self.sizes[domain.owners])
            larger = np.add.reduceat(each, domain.starts[:-1]) - penalty * self.sizes
            scores[is_open] = larger[is_open]
        scores[list(scope)] = -np.inf
        for axis, parent in enumerate(scope[:-1]):
            if not self.rules.required[child] >> parent & 1:
                smaller = counts.reshape(shape).sum(axis)
                scores[parent] = score_of(smaller) - penalty / shape[axis]
        return Family(score, scores - score)


class Search:
    """A way to look for a graph."""

    def _run(self, landscape: Landscape, start: Dag, random: np.random.Generator) -> Dag:
        raise NotImplementedError
