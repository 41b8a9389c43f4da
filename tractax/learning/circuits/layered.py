"""Untrained circuits in vectors of sums, which run as matrix products. `tx.fit` trains them.

Each takes a table for its variables, and starts its leaves near that table's columns.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from tractax.circuits.circuit import Circuit
from tractax.circuits.model import SumProduct
from tractax.circuits.structures.choices import Choices
from tractax.circuits.structures.regions import Partition, Regions
from tractax.core.arrays import starts_of
from tractax.core.errors import ModelError, TooLarge, require_count
from tractax.core.recursion import Recursion, memoised
from tractax.learning.circuits import leaves
from tractax.learning.randomness import generator_of
from tractax.learning.tables.dependence import heaviest_tree, mutual_informations
from tractax.learning.tables.reading import read_table
from tractax.learning.tables.table import Table

Layer = Literal["cp", "tucker"]

MAX_PARAMETERS = 2**29
ROWS_FOR_A_TREE = 2**15


def hidden_chow_liu(
    key: PRNGKeyArray, table: Any, hidden: int = 32, *, variables: Any = None
) -> Circuit:
    """The Chow-Liu tree with a hidden variable in the place of each column (Liu and Van den Broeck
    2021). A column at the tip of a branch hangs from its neighbour's, which loses nothing.

    A row costs about `V * hidden²` operations.

    Args:
        table: A DataFrame, a dict of columns, or an array `[rows, V]`. It may have gaps.
        hidden: The number of states of each hidden variable.
        variables: For some columns by name, or as a list for all: their states, the number of
            those, or a family such as `tx.expfam.Gamma`. The others are inferred.
    """
    table = read_table(table, variables)
    return hidden_tree(generator_of(key), table, strengths_of(table), hidden)


def strengths_of(table: Table) -> Float[np.ndarray, "V V"]:
    """Mutual informations of coarse columns: with many classes they would mostly measure noise."""
    rows = table.spread(ROWS_FOR_A_TREE)
    classes = int(np.clip(math.sqrt(len(rows) / 20), 3, 8))
    return mutual_informations(table.taken(rows).codes(classes))


def hidden_tree(
    random: np.random.Generator, table: Table, strengths: np.ndarray, hidden: int
) -> Circuit:
    graph, (order, parents) = _Graph(table, hidden, "cp", "hidden"), heaviest_tree(strengths)
    below: list[list[int]] = [[] for _ in order]
    for variable in order:
        own = [graph.leaf(variable), *below[variable]]
        is_tip = len(own) == 1 and parents[variable] >= 0
        below[parents[variable]].append(own[0] if is_tip else graph.region([[own]]))
    return graph.circuit(random)


def random_trees(
    key: PRNGKeyArray,
    table: Any,
    units: int = 16,
    *,
    repetitions: int = 4,
    depth: int | None = None,
    layer: Layer = "cp",
    variables: Any = None,
) -> Circuit:
    """A mixture of trees that halve the variables at random: a RAT-SPN (Peharz et al. 2019).

    Args:
        units: The number of sums in each region.
        depth: How many times the variables are halved; by default, until they are single. Those
            that then remain together are independent in each unit.
        layer: With "cp", a sum takes `units` products of matching units of its two halves. With
            "tucker" it takes all `units²` pairs.
    """
    graph, random = _Graph(read_table(table, variables), units, layer), generator_of(key)
    require_count(repetitions, "repetitions")
    require_count(1 if depth is None else depth, "depth")

    def halves(own: list[int], levels: float) -> Partition:
        return [whole(half, levels - 1) for half in (own[: len(own) // 2], own[len(own) // 2 :])]

    def whole(own: list[int], levels: float) -> list[int]:
        return (
            list(map(graph.leaf, own))
            if len(own) < 2 or not levels
            else [graph.region([halves(own, levels)])]
        )

    orders = (random.permutation(len(graph.table.domain)).tolist() for _ in range(repetitions))
    graph.region([halves(order, depth or math.inf) for order in orders])
    return graph.circuit(random)


def quad_tree(
    key: PRNGKeyArray,
    table: Any,
    shape: Sequence[int],
    units: int = 32,
    *,
    layer: Layer = "cp",
    variables: Any = None,
) -> Circuit:
    """For images: each patch is the product of its quarters; with "tucker", of its two halves.

    Args:
        table: The images, flattened to `[rows, V]`.
        shape: `(height, width)`, or `(height, width, channels)`.
    """
    graph = _Graph(read_table(table, variables), units, layer)
    return _of_image(graph, shape, max(shape, default=1)).circuit(generator_of(key))


def poon_domingos(
    key: PRNGKeyArray,
    table: Any,
    shape: Sequence[int],
    units: int = 16,
    *,
    step: int = 7,
    layer: Layer = "cp",
    variables: Any = None,
) -> Circuit:
    """For images: each rectangle mixes all its cuts along a grid (Poon and Domingos 2011).

    The cells of the grid are `step` pixels wide, and are split as in `quad_tree`. With `n` cells on
    a side there are about `n⁵ / 6` cuts.
    """
    require_count(step, "step")
    graph = _Graph(read_table(table, variables), units, layer)
    return _of_image(graph, shape, step).circuit(generator_of(key))


_Box = tuple[range, range]


def _cut(box: _Box, axis: int, at: int) -> list[_Box]:
    return [
        (box[0], part) if axis else (part, box[1])
        for part in (box[axis][:at], box[axis][at:])
        if part
    ]


def _halves(box: _Box, axis: int) -> list[_Box]:
    return _cut(box, axis, len(box[axis]) // 2)


def _of_image(graph: _Graph, shape: Sequence[int], step: int) -> _Graph:
    if len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) != len(graph.table.domain):
        raise ModelError(
            f"{len(graph.table.domain):,} columns are no image of the shape {tuple(shape)}"
        )
    pixels = np.arange(math.prod(shape)).reshape(*shape[:2], -1)

    def splits(box: _Box) -> list[list[_Box]]:
        if on_grid := [
            _cut(box, axis, at) for axis in (0, 1) for at in range(step, len(box[axis]), step)
        ]:
            return on_grid
        if graph.is_tucker:
            return [_halves(box, int(len(box[1]) > len(box[0])))]
        return [[quarter for half in _halves(box, 0) for quarter in _halves(half, 1)]]

    def operands(rows: range, columns: range) -> Recursion[list[int]]:
        if len(rows) == len(columns) == 1:
            return list(map(graph.leaf, pixels[rows[0], columns[0]]))
        partitions = []
        for parts in splits((rows, columns)):
            partitions.append([])
            for part in parts:
                partitions[-1].append((yield part))
        return [graph.region(partitions)]

    if (whole := memoised(operands)(range(shape[0]), range(shape[1])))[0] < 0:
        graph.region([[whole, []]])
    return graph


class _Graph:
    """Regions in the making. The last is the root."""

    def __init__(self, table: Table, width: int, layer: str, name: str = "units") -> None:
        require_count(width, name)
        if layer not in ("cp", "tucker"):
            raise ModelError(f"layer must be 'cp' or 'tucker', not {layer!r}")
        self.table, self.width, self.is_tucker = table, int(width), layer == "tucker"
        self.variables: list[int] = []
        self.partitions: list[tuple[int, Partition]] = []
        self.size = 0

    def _take(self, rows: int) -> None:
        self.size += rows * self.width
        if self.size > MAX_PARAMETERS or len(self.partitions) > 2**20:
            raise TooLarge(
                f"the circuit would have over {MAX_PARAMETERS:,} weights, or a million matrices"
            )

    def leaf(self, variable: int) -> int:
        self._take(int(self.table.domain.cardinalities[variable]))
        self.variables.append(variable)
        return -len(self.variables)

    def region(self, partitions: Sequence[Partition]) -> int:
        self._take(len(partitions) * self.width ** (1 + self.is_tucker))
        region = self.partitions[-1][0] + 1 if self.partitions else 0
        self.partitions += [
            (region, own if self.is_tucker else [list(itertools.chain(*own))]) for own in partitions
        ]
        return region

    def circuit(self, random: np.random.Generator) -> Circuit:
        domain, width, variables = self.table.domain, self.width, np.array(self.variables)
        sizes, is_density = domain.cardinalities[variables], domain.numeric[variables]
        owners = variables[is_density].repeat(width)
        anchors = random.choice(self.table.spread(ROWS_FOR_A_TREE), len(owners))
        families, _, order = leaves.near(self.table, owners, self.table.states[anchors, owners])
        starts = starts_of(sizes)[:-1]
        starts[is_density] = np.argsort(order)[::width]
        regions = Regions.of(
            Choices(domain, owners[order]), width, variables, starts, self.partitions
        )

        tables = np.log(self.table.frequencies(variables))[:, None]
        tables = tables + 0.3 * random.standard_normal((len(tables), width), np.float32)
        shape = len(self.partitions), regions.fan_in, width
        matrices = 0.5 * random.standard_normal(shape, np.float32)
        # Near the identity the circuit is a mixture of clusters, which EM tells apart quickly.
        units = np.arange(width)
        matrices[:, units * (width + 1 if self.is_tucker else 1), units] += 7
        matrices[regions.targets == regions.targets[-1]] = 0
        return Circuit(SumProduct.of(regions, (matrices.reshape(-1, width), tables), families))
