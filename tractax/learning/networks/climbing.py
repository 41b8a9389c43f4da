"""Searches that add, remove or reverse one arc at a time."""

import collections
import dataclasses
import math

import numpy as np
from jaxtyping import Float

from tractax.core.bitsets import as_matrix, variables_in
from tractax.core.errors import QueryError, require_count
from tractax.graphs.dag import Dag, parents_first
from tractax.learning.networks.landscape import LEAST_GAIN, Landscape, Search

_SHAKEN_ARCS = 8


class _Walk:
    """A graph that changes, and the best that it has been."""

    def __init__(self, landscape: Landscape, start: Dag) -> None:
        self.landscape, self.dag = landscape, list(start)
        self.gains = np.array([landscape.family(*own).gains for own in enumerate(start)])
        self.best, self.deficit = list(start), 0.0

    def moves(self) -> Float[np.ndarray, "2 child parent"]:
        """The gain from adding or removing each arc, and from reversing it; -inf for a cycle."""
        ancestors, beyond_parents = list(self.dag), [0] * len(self.dag)
        for child in parents_first(self.dag):
            for parent in variables_in(self.dag[child]):
                beyond_parents[child] |= ancestors[parent]
            ancestors[child] |= beyond_parents[child]
        can_turn = as_matrix([a & ~b for a, b in zip(self.dag, beyond_parents, strict=True)])
        toggles = np.where(as_matrix(ancestors).T, -np.inf, self.gains)
        return np.stack([toggles, np.where(can_turn, self.gains + self.gains.T, -np.inf)])

    def take(self, preferences: Float[np.ndarray, "2 child parent"]) -> tuple[int, int] | None:
        """Make the most preferred move, if any is possible, and give its two variables."""
        turns, child, parent = map(int, np.unravel_index(preferences.argmax(), preferences.shape))
        if preferences[turns, child, parent] == -np.inf:
            return None
        for head, tail in [(child, parent), (parent, child)][: 1 + turns]:
            self.deficit -= self.gains[head, tail]
            self.dag[head] ^= 1 << tail
            self.gains[head] = self.landscape.family(head, self.dag[head]).gains
        if self.deficit < -LEAST_GAIN:
            self.best, self.deficit = list(self.dag), 0.0
        return child, parent


def climbed(landscape: Landscape, start: Dag, tabu: int = 0) -> Dag:
    walk, recent, behind = _Walk(landscape, start), collections.deque(maxlen=tabu), 0
    while behind <= 2 * tabu:
        moves = walk.moves()
        for first, second in recent:
            for arc in (moves[:, first, second], moves[:, second, first]):
                arc[arc <= walk.deficit + LEAST_GAIN] = -np.inf  # unless it leads to a new best
        best = walk.best
        if not (tabu or moves.max() > LEAST_GAIN) or (pair := walk.take(moves)) is None:
            break
        recent.append(pair)
        behind = behind + 1 if walk.best is best else 0
    return walk.best


@dataclasses.dataclass(frozen=True)
class HillClimbing(Search):
    """Takes the move that gains most, for as long as that finds better graphs.

    A move costs a pass over the rows.

    Attributes:
        tabu: From a top it goes on for twice so many moves, and leaves the last so many pairs of
            variables alone. That crosses the flat ground of equivalent graphs. Zero stops at once.
        restarts: How many times it removes or reverses a few arcs of the best graph at random, and
            climbs again.
    """

    tabu: int = 10
    restarts: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_count(value or 1, name)

    def _run(self, landscape: Landscape, start: Dag, random: np.random.Generator) -> Dag:
        best = climbed(landscape, start, self.tabu)
        for _ in range(self.restarts):
            walk = _Walk(landscape, best)
            for _ in range(_SHAKEN_ARCS):
                is_open = as_matrix(walk.dag) & (walk.moves() > -np.inf)
                walk.take(np.where(is_open, random.random(is_open.shape), -np.inf))
            best = max(best, climbed(landscape, walk.dag, self.tabu), key=landscape.total)
        return best


@dataclasses.dataclass(frozen=True)
class Annealing(Search):
    """Draws each move with the weight `exp(gain / temperature)`, as the temperature falls to 0.3.

    It starts from a hill's top, and ends with a climb from the best graph that it has met.

    Attributes:
        temperature: The first, in nats.
    """

    steps: int = 2000
    temperature: float = 4.0

    def __post_init__(self) -> None:
        require_count(self.steps, "steps")
        if not 0 < self.temperature < math.inf:
            raise QueryError(f"the temperature must be above zero, not {self.temperature!r}")

    def _run(self, landscape: Landscape, start: Dag, random: np.random.Generator) -> Dag:
        walk = _Walk(landscape, climbed(landscape, start))
        for temperature in np.geomspace(self.temperature, min(0.3, self.temperature), self.steps):
            moves = walk.moves()
            walk.take(moves + temperature * random.gumbel(size=moves.shape))
        return climbed(landscape, walk.best)
