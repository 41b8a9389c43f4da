"""The static part of a circuit: layers of nodes, and the contractions between them.

A layer is a vector of nodes. It is an input, or the target of one or more contractions, whose
results add. A contraction sums products of a node of one layer and a node of another:

    target[t] += left[l] * right[r]    for each term (t, l, r)

With weights on the right it is a sum layer, and with one term for each target it is a product
layer. Its derivative with respect to either operand is the same terms with two roles exchanged.
"""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tractax.core.frozen import Frozen
from tractax.core.variables import Domain


class Sparse(Frozen):
    """Terms listed one by one: rows of positions in the target, the left and the right."""

    positions: Int[np.ndarray, "3 terms"]

    def __len__(self) -> int:
        return self.positions.shape[1]


class Dense(Frozen):
    """A term for every index into `shape`, as in an einsum: its positions are `strides @ index`."""

    shape: Int[np.ndarray, " axes"]
    strides: Int[np.ndarray, "3 axes"]

    def __len__(self) -> int:
        return math.prod(self.shape.tolist())


class Contraction(Frozen):
    """Terms between three layers. Only the right one may hold weights.

    Attributes:
        maximises: Whether a most probable state takes the largest term; if not, it sums them.
    """

    target: int
    left: int
    right: int
    terms: Sparse | Dense
    maximises: bool = True


class Wires(Frozen):
    """Terms between any nodes, which are numbered through all the layers, in order of target.

    A target's operands are in earlier layers, and its right ones are all weights or all nodes.

    Attributes:
        maximises: As for a contraction, for each node that is not an input.
    """

    positions: Int[np.ndarray, "3 terms"]
    maximises: Bool[np.ndarray, " nodes"]


class Input(NamedTuple):
    """A layer that is a run of the circuit's leaves or weights, or the constant one."""

    source: Literal["leaves", "weights", "one"]
    start: int


class Plan(Frozen):
    """A circuit without its weights.

    Attributes:
        domain: The variables.
        sizes: The number of nodes in each layer. The last layer is the root, with one node.
        inputs: What the first layers are.
        contractions: How the others are made; operands come before their targets.
        leaves: For each leaf, the entry of `domain` that it indicates.
        indicator_count: How many leaves, at the front, are indicators: one for each state at most,
            carrying its soft evidence. The rest select table entries by an observed state.
        weights: For each weight, its position among the model's weights, or -1 for a zero.
        weight_groups: For each weight, a group of which every joint state takes one. Empty if no
            weight exceeds one.
        required: The variables that every row must observe.
        forbidden: The variables that no row may observe.
        open: The variables whose possible states all have indicators.
        log_bound: With inputs of at most one, no node's value or derivative exceeds this.
        layout: That of the models whose weights it reads.
        wires: How the layers are made, in place of contractions, if the circuit is irregular.
    """

    domain: Domain
    sizes: Int[np.ndarray, " layers"]
    inputs: tuple[Input, ...]
    contractions: tuple[Contraction, ...]
    leaves: Int[np.ndarray, " leaves"]
    indicator_count: int
    weights: Int[np.ndarray, " weights"]
    weight_groups: Int[np.ndarray, " #weights"]
    required: Bool[np.ndarray, " V"]
    forbidden: Bool[np.ndarray, " V"]
    open: Bool[np.ndarray, " V"]
    log_bound: float
    layout: Hashable
    wires: Wires | None = None

    @cached_property
    def term_count(self) -> int:
        listed = 0 if self.wires is None else self.wires.positions.shape[1]
        return listed + sum(len(contraction.terms) for contraction in self.contractions)

    @cached_property
    def node_count(self) -> int:
        return int(self.sizes[len(self.inputs) :].sum())

    @cached_property
    def leaf_variables(self) -> Int[np.ndarray, " leaves"]:
        return self.domain.owners[self.leaves]

    @cached_property
    def leaf_groups(self) -> Int[np.ndarray, " leaves"]:
        """The variable of each indicator. The other leaves, never weighted, go together."""
        is_indicator = np.arange(len(self.leaves)) < self.indicator_count
        return np.where(is_indicator, self.leaf_variables, len(self.domain))

    @cached_property
    def leaf_states(self) -> Int[np.ndarray, " leaves"]:
        return self.leaves - self.domain.starts[self.leaf_variables]
