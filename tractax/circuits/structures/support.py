"""Which states the nodes of a wiring allow, whatever their weights."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

from tractax.circuits.structures.pairing import Factors
from tractax.circuits.structures.wiring import LEAF, PRODUCT, Wiring
from tractax.core.bitsets import Scope, variables_in


class Supports:
    """The states that each node allows, variable by variable, which mostly tells terms apart.

    A variable has a bit for each state and a spare one. Adding ones to the former carries into the
    latter unless all are zero. A variable that a node lacks is allowed every state.
    """

    def __init__(self, wiring: Wiring, within: Scope = -1) -> None:
        nodes, domain = wiring.nodes, wiring.domain
        used = [v for v in variables_in(nodes.scopes[-1] & within) if not domain.numeric[v]]
        sizes = domain.cardinalities[used].tolist()
        starts = list(itertools.accumulate((size + 1 for size in sizes), initial=0))
        first = dict(zip(used, starts, strict=False))
        fields = {v: (1 << size) - 1 << first[v] for v, size in zip(used, sizes, strict=True)}
        self.nodes, self.ones = nodes, sum(fields.values())
        self.spare = self.ones ^ (1 << starts[-1]) - 1
        self.allowed: list[int] = []
        for node, (kind, own) in enumerate(zip(nodes.kinds, nodes.children, strict=True)):
            allowed = self.ones if kind in (LEAF, PRODUCT) else 0
            if kind == LEAF and (leaf := nodes.leaves[node])[0] in fields:
                allowed ^= fields[leaf[0]] ^ 1 << first[leaf[0]] + leaf[1]
            for child in map(self.allowed.__getitem__, own):
                allowed = allowed & child if kind == PRODUCT else allowed | child
            self.allowed.append(self.ones if allowed == self.ones else allowed)

    def are_apart(self, first: Factors, second: Factors) -> bool:
        common = self.ones
        for node in first + second:
            common &= self.allowed[node]
        return self._occupied(common) != self.spare

    def are_told_apart(self, terms: Factors) -> bool:
        """Whether some one variable has other states in each of them."""
        seen = twice = 0
        for allowed in map(self.allowed.__getitem__, terms):
            seen, twice = seen | allowed, twice | seen & allowed
        return self._occupied(twice) != self.spare

    def spare_terms(self, terms: Sequence[int]) -> Iterator[bool]:
        """For each in turn, whether one before it is known to allow all that it does."""
        boxes, shapes, seen = [], set(), 0
        for term in terms:
            allowed, shape = self.allowed[term], self._shapes[term]
            is_spare = shape in shapes or (
                not allowed & ~seen and any(not allowed & ~box for box in boxes)
            )
            if not is_spare:
                shapes.add(shape)
                boxes, seen = boxes + [allowed] * (shape >= 0), seen | allowed
            yield is_spare

    @cached_property
    def _shapes(self) -> list[int]:
        """`allowed` if a node takes every combination of those states; else a negative number
        that nodes share if they differ only in their weights.
        """
        shapes, known = [], {}
        for allowed, kind, own, scope in zip(
            self.allowed, self.nodes.kinds, self.nodes.children, self.nodes.scopes, strict=True
        ):
            parts, differing = frozenset(shapes[child] for child in own), 0
            for part in parts:
                differing |= part ^ allowed
            are_boxes = min(parts, default=0) >= 0
            if kind in (LEAF, PRODUCT):
                is_box = are_boxes
            else:
                is_box = allowed in parts or (
                    are_boxes and self._occupied(differing).bit_count() == 1
                )
            key = kind, frozenset((shapes[child], self.nodes.scopes[child]) for child in own), scope
            shapes.append(allowed if is_box else ~known.setdefault(key, len(known)))
        return shapes

    def _occupied(self, states: int) -> int:
        """The spare bits of the variables that have any of these states."""
        return (states + self.ones) & self.spare
