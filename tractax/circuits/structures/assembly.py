"""Putting a wiring together, with equal nodes shared and zeros left out."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tractax.circuits.structures.choices import Choices
from tractax.circuits.structures.wiring import LEAF, MAX_EDGES, OR, PRODUCT, SUM, Nodes, Wiring
from tractax.core.arrays import Indices
from tractax.core.bitsets import Scope
from tractax.core.errors import MissingProperty, TooLarge
from tractax.core.variables import Domain

Node = int | None
"""`None` is zero."""


class Derived(NamedTuple):
    """A wiring, and where its numbers come from.

    Attributes:
        sources: For each weight, its position among those that the wiring was made from.
        densities: Likewise for each density.
        origins: For each node, its number in the assembly.
    """

    wiring: Wiring
    sources: Indices
    densities: Indices
    origins: list[int]


class Assembly(Nodes):
    """Attributes:
    sources: For each `SUM`, the positions of its weights in some vector.
    """

    def __init__(self, domain: Domain) -> None:
        super().__init__()
        self.domain, self._edges = domain, 0
        self.sources: dict[int, tuple[int, ...]] = {}
        self._known: dict[tuple, int] = {}
        self._free: dict[Scope, Node] = {}
        self.one = self._node(PRODUCT, ())

    def _node(self, kind: int, parts: tuple[int, ...], sources: tuple[int, ...] = ()) -> int:
        node = self._known.setdefault((kind, parts, sources), len(self))
        if node == len(self):
            self.append(kind, parts)
            if sources:
                self.sources[node] = sources
            self._edges += len(parts)
            require_room(self._edges)
        return node

    def leaf(self, variable: int, value: int) -> int:
        return self._node(LEAF, (variable, value))

    def product(self, factors: Iterable[Node]) -> Node:
        kept: tuple = tuple(factor for factor in factors if factor != self.one)
        if None in kept:
            return None
        return kept[0] if len(kept) == 1 else self._node(PRODUCT, kept)

    def sum(self, terms: Sequence[Node], sources: Iterable[int] | None = None) -> Node:
        """Without `sources`, every weight is one."""
        kept: tuple = tuple(terms)
        if None in kept:
            live = [term is not None for term in kept]
            kept = tuple(itertools.compress(kept, live))
            sources = None if sources is None else itertools.compress(sources, live)
        if not kept:
            return None
        if sources is None:
            return kept[0] if len(kept) == 1 else self._node(OR, kept)
        return self._node(SUM, kept, tuple(sources))

    def like(self, node: int, children: Sequence[Node]) -> Node:
        """The same product or sum, of other children."""
        if self.kinds[node] == PRODUCT:
            return self.product(children)
        return self.sum(children, self.sources.get(node))

    def padded(self, node: Node, scope: Scope) -> Node:
        """The same function, written so that it mentions every variable of `scope`."""
        return None if node is None else self.product([node, self.free(scope & ~self.scopes[node])])

    def free(self, scope: Scope) -> Node:
        """One, in every state of these variables. Halving by their numbers lets scopes share."""
        if scope and scope not in self._free:
            low, high = (scope & -scope).bit_length() - 1, scope.bit_length() - 1
            if low < high:
                below = (low ^ high).bit_length() - 1
                upper = scope >> (middle := high >> below << below) << middle
                self._free[scope] = self.product([self.free(scope ^ upper), self.free(upper)])
            elif states := int(self.domain.cardinalities[low]):
                self._free[scope] = self.sum([self.leaf(low, state) for state in range(states)])
            else:
                raise MissingProperty(
                    f"smoothness cannot be restored: a term lacks {self.domain.name(low)!r}, and a "
                    "numeric variable has no uniform leaf"
                )
        return self._free.get(scope, self.one)

    def finished(
        self,
        root: Node,
        *,
        normalised: bool = False,
        deterministic: bool = False,
        banks: Indices | None = None,
    ) -> Derived:
        """What the root reaches. Its densities are put in the order of their `banks`."""
        kept = self.below(self._node(OR, ()) if root is None else root)
        number = dict(zip(kept, itertools.count())).__getitem__
        leaves = (self.leaves[node] for node in kept if self.kinds[node] == LEAF)
        owners = {value: variable for variable, value in leaves if self.domain.numeric[variable]}
        densities = sorted(
            owners, key=lambda density: (banks is not None and banks[density], density)
        )
        place = dict(zip(densities, itertools.count()))

        def parts_of(node: int) -> Sequence[int]:
            if self.kinds[node] != LEAF:
                return list(map(number, self.children[node]))
            variable, value = self.leaves[node]
            return variable, place[value] if self.domain.numeric[variable] else value

        parts = list(map(parts_of, kept))
        wiring = Wiring(
            Choices(self.domain, _joined([map(owners.__getitem__, densities)])),
            _joined([map(self.kinds.__getitem__, kept)]),
            _joined([map(len, parts)]),
            _joined(parts),
            normalised,
            deterministic,
        )
        sources = _joined(self.sources.get(node, ()) for node in kept)
        return Derived(wiring, sources, _joined([densities]), kept)


def require_room(edges: float) -> None:
    if edges > MAX_EDGES:
        raise TooLarge(f"this needs a circuit of more than {MAX_EDGES:,} edges, node by node")


def _joined(runs: Iterable[Iterable[int]]) -> Indices:
    return np.fromiter(itertools.chain.from_iterable(runs), np.int32)
