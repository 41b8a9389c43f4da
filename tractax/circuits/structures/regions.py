"""A circuit in vectors of nodes, all of one width.

A leaf is a vector of distributions of one variable. A region is a vector of sums over one scope,
and has one or more partitions of that scope. A partition multiplies its operands, which are leaves
and earlier regions, and then applies a matrix:

    region[o] = sum over partitions and i of matrix[i, o] * product of operand[i]

In a Tucker circuit a partition has two such products, and `i` runs over pairs of their entries.
The root is entry zero of the last region.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from tractax.circuits.structures.choices import Choices
from tractax.core.arrays import Indices
from tractax.core.bitsets import Scope
from tractax.core.frozen import Frozen
from tractax.core.variables import Domain

Partition = Sequence[Sequence[int]]
"""The operands of each of its products. Leaf `n` is `~n`, and region `n` is `n`."""


class Regions(Frozen):
    """Its weights are the matrices, `[partitions * fan_in, width]`, and `[states, width]` tables.

    Attributes:
        leaf_variables: The variable of each leaf.
        leaf_starts: A categorical leaf's first row in the tables, or a numeric one's first density.
        targets: The region of each partition, in increasing order.
        arities: The number of `operands` in each product.
    """

    choices: Choices
    width: int
    leaf_variables: Int[np.ndarray, " leaves"]
    leaf_starts: Int[np.ndarray, " leaves"]
    targets: Int[np.ndarray, " partitions"]
    arities: Int[np.ndarray, "partitions products"]
    operands: Int[np.ndarray, " operands"]

    @staticmethod
    def of(
        choices: Choices,
        width: int,
        variables: Indices,
        starts: Indices,
        partitions: Sequence[tuple[int, Partition]],
    ) -> Regions:
        """From the leaves, and each partition with its region."""
        targets = np.array([target for target, _ in partitions])
        arities = np.array([list(map(len, own)) for _, own in partitions])
        operands = np.array([x for _, own in partitions for product in own for x in product])
        return Regions(choices, width, variables, starts, targets, arities, operands)

    @property
    def normalised(self) -> bool:
        return True

    @property
    def deterministic(self) -> bool:
        return bool((self.runs[0] == 1).all())

    @property
    def domain(self) -> Domain:
        return self.choices.original

    @property
    def fan_in(self) -> int:
        return self.width ** self.arities.shape[1]

    @cached_property
    def is_table(self) -> Bool[np.ndarray, " leaves"]:
        return ~self.domain.numeric[self.leaf_variables]

    @cached_property
    def runs(self) -> tuple[Indices, Indices]:
        """The rows of each region's matrices, and of each table. A run's columns add to one."""
        states = self.domain.cardinalities[self.leaf_variables[self.is_table]]
        return np.bincount(self.targets) * self.fan_in, states

    @cached_property
    def partitions(self) -> list[Partition]:
        operands = iter(self.operands.tolist())
        return [[list(itertools.islice(operands, n)) for n in own] for own in self.arities.tolist()]

    @cached_property
    def sum_scopes(self) -> frozenset[Scope]:
        scopes = {
            ~leaf: 1 << variable for leaf, variable in enumerate(self.leaf_variables.tolist())
        }
        for region, partition in zip(self.targets.tolist(), self.partitions, strict=True):
            scopes[region] = sum(scopes[operand] for product in partition for operand in product)
        return frozenset(scopes.values())
