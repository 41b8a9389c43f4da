"""A circuit node by node: any acyclic graph of leaves, products and sums."""

import itertools
from functools import cached_property

import numpy as np
from jaxtyping import Int

from tractax.circuits.structures.choices import Choices
from tractax.core.arrays import Indices, starts_of
from tractax.core.bitsets import Scope, variables_in
from tractax.core.errors import listing
from tractax.core.frozen import Frozen
from tractax.core.variables import Domain

LEAF, PRODUCT, SUM, OR = range(4)
"""An `OR` is a sum without weights. The empty product is one, and the empty `OR` is zero."""

MAX_EDGES = 2**23


class Nodes:
    """Nodes as lists, for algorithms that walk them. Children come before their parents.

    Attributes:
        leaves: For a leaf, its variable, and its state or the number of its density.
    """

    def __init__(self) -> None:
        self.kinds: list[int] = []
        self.children: list[tuple[int, ...]] = []
        self.leaves: dict[int, tuple[int, int]] = {}
        self.scopes: list[Scope] = []
        self._scopes: dict[Scope, Scope] = {}

    def __len__(self) -> int:
        return len(self.kinds)

    def append(self, kind: int, parts: tuple[int, ...]) -> int:
        """`parts` are the children, or for a leaf its variable and its value."""
        if kind == LEAF:
            self.leaves[len(self)], scope, parts = (parts[0], parts[1]), 1 << parts[0], ()
        else:
            scope = 0
            for own in set(map(self.scopes.__getitem__, parts)):
                scope |= own
        self.kinds.append(kind)
        self.children.append(parts)
        self.scopes.append(self._scopes.setdefault(scope, scope))  # equal scopes share their memory
        return len(self) - 1

    def below(self, root: int) -> list[int]:
        """The root and all that it reaches, in order."""
        reached = {root}
        for node in range(root, -1, -1):
            if node in reached:
                reached.update(self.children[node])
        return sorted(reached)


class Wiring(Frozen):
    """The last node is the root. The edges of the `SUM` nodes have a weight each, in order.

    Attributes:
        parts: For each node in turn, `arities` numbers: see `Nodes.append`.
        normalised: Whether every sum's weights add up to one, so that the circuit's do.
        known_deterministic: Whether that holds by construction, and needs no check.
    """

    choices: Choices
    kinds: Int[np.ndarray, " nodes"]
    arities: Int[np.ndarray, " nodes"]
    parts: Int[np.ndarray, " parts"]
    normalised: bool
    known_deterministic: bool = False

    @property
    def domain(self) -> Domain:
        return self.choices.original

    @cached_property
    def runs(self) -> tuple[Indices]:
        """The number of weights of each sum."""
        return (self.arities[self.kinds == SUM],)

    @cached_property
    def first_weights(self) -> Int[np.ndarray, " nodes+1"]:
        return starts_of(np.where(self.kinds == SUM, self.arities, 0))

    @cached_property
    def nodes(self) -> Nodes:
        nodes, parts = Nodes(), iter(self.parts.tolist())
        for kind, arity in zip(self.kinds.tolist(), self.arities.tolist(), strict=True):
            nodes.append(kind, tuple(itertools.islice(parts, arity)))
        return nodes

    @cached_property
    def sum_scopes(self) -> frozenset[Scope]:
        pairs = zip(self.nodes.kinds, self.nodes.scopes, strict=True)
        return frozenset(scope for kind, scope in pairs if kind in (SUM, OR))


def named(domain: Domain, scope: Scope) -> str:
    return listing(map(domain.name, variables_in(scope)), 6)
