"""Writing a circuit that is given node by node."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tractax.circuits.plan import Wires
from tractax.circuits.tape.format import ONE, ZERO
from tractax.circuits.tape.waves import Scheduler
from tractax.core.arrays import Indices, starts_of


class Wired:
    """Runs `Wires` a layer at a time, with the address of every node and of its derivative."""

    def __init__(self, scheduler: Scheduler, wires: Wires) -> None:
        self.scheduler, self.wires, self.plan = scheduler, wires, scheduler.plan
        self.starts, self.inputs = starts_of(self.plan.sizes), len(self.plan.inputs)
        self.values = np.zeros(self.starts[-1], np.int32)
        self.is_weight = np.zeros(self.starts[-1], bool)
        for layer, (source, _) in enumerate(self.plan.inputs):
            self.values[self._nodes(layer)] = scheduler.addresses(layer)
            self.is_weight[self._nodes(layer)] = source == "weights"

    def _nodes(self, layer: int) -> slice:
        return slice(*self.starts[layer : layer + 2])

    def _summed(self, layer: int, terms: Sequence[Indices], kinds: Indices) -> list[Indices]:
        """For each kind of term, `2 * weighted + maximises`, the addresses of its sums."""
        (targets, left, right), size, parts = terms, self.scheduler.size(layer), []
        for kind in np.unique(kinds):
            own = kinds == kind
            listed = targets[own] - self.starts[layer], left[own], right[own]
            self.scheduler.queue(listed, size, bool(kind & 2), bool(kind & 1), parts.append)
        self.scheduler.run([])
        return parts or [np.zeros(size, np.int32)]

    def upward(self, maximises: bool) -> None:
        scheduler, first = self.scheduler, self.starts[self.inputs]
        visits, ends = (
            np.zeros(self.starts[-1], int),
            np.searchsorted(self.wires.positions[0], self.starts),
        )
        for layer in range(self.inputs, len(self.plan.sizes)):
            targets, left, right = self.wires.positions[:, ends[layer] : ends[layer + 1]]
            kinds = 2 * self.is_weight[right] + (self.wires.maximises[targets - first] & maximises)
            waves, terms = scheduler.waves, (targets, self.values[left], self.values[right])
            # A node has terms of one kind, and is at `ZERO` among the sums of the others.
            places = reduce(np.add, self._summed(layer, terms, kinds))
            scheduler.places[layer] = self.values[self._nodes(layer)] = places
            np.maximum.at(visits, targets, visits[left] + visits[right] + scheduler.waves - waves)
        scheduler.visits = int(visits[-1])

    def downward(self, wanted: Sequence[int]) -> None:
        """Each term is read twice more: for its left operand's derivative, and for its right's."""
        scheduler, (targets, left, right) = self.scheduler, self.wires.positions
        operands, others = np.concatenate([left, right]), np.concatenate([right, left])
        order = np.argsort(operands, kind="stable")
        operands, parents, others = operands[order], np.tile(targets, 2)[order], others[order]
        ends, derivatives = np.searchsorted(operands, self.starts), np.zeros_like(self.values)
        derivatives[-1] = ONE
        for layer in [*range(len(self.plan.sizes) - 2, self.inputs - 1, -1), *wanted]:
            own, places = slice(*ends[layer : layer + 2]), derivatives[self._nodes(layer)]
            terms = operands[own], derivatives[parents[own]], self.values[others[own]]
            parts = np.array(self._summed(layer, terms, 2 * self.is_weight[others[own]]))
            places[:] = parts.sum(axis=0)
            if len(both := np.flatnonzero((parts != ZERO).sum(axis=0) > 1)):
                terms = np.tile(np.arange(len(both)), 2), parts[:, both].ravel()
                scheduler.add(len(both), *terms, False, partial(places.__setitem__, both))
                scheduler.run([])
            scheduler.places[~layer] = places
