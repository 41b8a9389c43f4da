"""A wiring or regions as a plan for the tape, over the choices of their leaves."""

import collections
import heapq
import itertools
import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tractax.circuits.plan import Contraction, Dense, Input, Plan, Sparse, Wires
from tractax.circuits.structures.properties import require_tractable
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.wiring import LEAF, OR, PRODUCT, SUM, Wiring
from tractax.core.arrays import run_of
from tractax.core.bitsets import Scope


@lru_cache(maxsize=16)
def plan_of(structure: Wiring | Regions, maximised: Scope = -1) -> Plan:
    """For a most probable state, sums that have no `maximised` variable are summed."""
    if isinstance(structure, Regions):
        return _of_regions(structure)
    require_tractable(structure, "a question to a circuit")
    return _of_wiring(structure, maximised)


def _plan(structure: Wiring | Regions, weights: int, log_bound: float, **layers: Any) -> Plan:
    domain = structure.choices.domain
    nothing = np.zeros(len(domain), bool)
    return Plan(
        domain,
        leaves=np.arange(domain.state_count),
        indicator_count=domain.state_count,
        weights=np.arange(weights, dtype=np.int32),
        weight_groups=np.zeros(0, int),
        required=nothing,
        forbidden=nothing,
        open=~nothing,
        log_bound=log_bound,
        layout=structure,
        **layers,
    )


def _of_wiring(wiring: Wiring, maximised: Scope) -> Plan:
    """Each node that is needed becomes a sum of products of two, at the lowest level it can."""
    nodes, choices = wiring.nodes, wiring.choices
    one, weights = choices.domain.state_count, int(wiring.first_weights[-1])
    inputs = one + 1 + weights
    levels: list[int] = [0] * inputs
    counts, lefts, rights, maximises = [], [], [], []

    def made(left: list[int], right: Any, is_maximum: bool = True) -> int:
        levels.append(1 + max(map(levels.__getitem__, [0, *left, *right])))
        counts.append(len(left))
        lefts.extend(left)
        rights.extend(right)
        maximises.append(is_maximum)
        return len(levels) - 1

    place: dict[int, int] = {}
    halves: dict[int, list[int]] = {}

    def placed(node: int) -> int:
        """A product is made only when it is first needed whole: an `OR` takes its two halves."""
        if node not in place:
            place[node] = made(halves[node][:1], halves[node][1:])
        return place[node]

    for node, (kind, children) in enumerate(zip(nodes.kinds, nodes.children, strict=True)):
        is_maximum = maximised == -1 or bool(nodes.scopes[node] & maximised)
        if kind == LEAF:
            variable, value = nodes.leaves[node]
            is_density = wiring.domain.numeric[variable]
            place[node] = int(
                choices.entries[value] if is_density else choices.domain.starts[variable] + value
            )
        elif kind == PRODUCT:
            waiting = [(levels[factor], factor) for factor in map(placed, children)]
            heapq.heapify(waiting)
            while len(waiting) > 2:  # the two that are ready first
                product = made([heapq.heappop(waiting)[1]], [heapq.heappop(waiting)[1]])
                heapq.heappush(waiting, (levels[product], product))
            halves[node] = [*(factor for _, factor in waiting), one, one][:2]
        elif kind == SUM:
            first = one + 1 + int(wiring.first_weights[node])
            own = range(first, first + len(children))
            place[node] = made(list(map(placed, children)), own, is_maximum)
        else:
            terms = [halves.get(child) or [place[child], one] for child in children]
            place[node] = made([a for a, _ in terms], [b for _, b in terms], is_maximum)
    made([placed(len(nodes) - 1)], [one])

    order = np.argsort(levels, kind="stable")
    number = np.argsort(order).astype(np.int32)
    terms = number[np.array([inputs + run_of(counts), lefts, rights])]
    return _plan(
        wiring,
        weights,
        0.0 if wiring.normalised else math.inf if weights else math.log(term_count(wiring) or 1),
        sizes=np.array([one, 1, weights, *np.bincount(levels)[1:]]),
        inputs=(Input("leaves", 0), Input("one", 0), Input("weights", 0)),
        contractions=(),
        wires=Wires(
            terms[:, np.argsort(terms[0], kind="stable")],
            np.array(maximises)[order[inputs:] - inputs],
        ),
    )


def term_count(wiring: Wiring, is_live: np.ndarray | None = None) -> int:
    """How many products of leaves it adds up, if only these weights are not zero."""
    nodes, counts, live = (
        wiring.nodes,
        [],
        itertools.repeat(True) if is_live is None else iter(is_live),
    )
    for kind, children in zip(nodes.kinds, nodes.children, strict=True):
        terms = [counts[child] for child in children if kind != SUM or next(live)]
        counts.append(sum(terms) if kind in (SUM, OR) else math.prod(terms))
    return counts[-1]


def _of_regions(regions: Regions) -> Plan:
    width, fan_in, choices = regions.width, regions.fan_in, regions.choices
    matrix_count = len(regions.targets) * fan_in * width
    inputs, sizes, contractions = [Input("one", 0)], [1], []

    @cache  # the leaves of one variable must share a layer, which has their one derivative
    def source(kind: Any, start: int, size: int) -> int:
        inputs.append(Input(kind, start))
        sizes.append(size)
        return len(sizes) - 1

    def layer(size: int, left: int, right: int, terms: Sparse | Dense, target: int = 0) -> int:
        if not target:
            sizes.append(size)
        contractions.append(Contraction(target or len(sizes) - 1, left, right, terms))
        return contractions[-1].target

    def through(nodes: int, weights: int, target: int = 0) -> int:
        strides = np.array([[1, 0], [0, 1], [1, width]])
        return layer(width, nodes, weights, Dense(np.array([width, sizes[nodes]]), strides), target)

    layers, tables = {}, {}
    for leaf, (variable, start) in enumerate(
        zip(regions.leaf_variables.tolist(), regions.leaf_starts.tolist(), strict=True)
    ):
        if states := int(regions.domain.cardinalities[variable]):
            layers[~leaf] = source("leaves", int(choices.domain.starts[variable]), states)
            tables[~leaf] = source("weights", matrix_count + start * width, states * width)
        else:
            layers[~leaf] = source("leaves", int(choices.entries[start]), width)
    matrices = [
        source("weights", n, fan_in * width) for n in range(0, matrix_count, fan_in * width)
    ]
    layers |= {leaf: through(layers[leaf], table) for leaf, table in tables.items()}

    units, pairs = np.arange(width, dtype=np.int32), np.arange(fan_in, dtype=np.int32)
    elementwise = Sparse(np.stack([units] * 3))
    for region, partition, matrix in zip(
        regions.targets.tolist(), regions.partitions, matrices, strict=True
    ):
        products = []
        for operands in partition:
            waiting = collections.deque(layers[operand] for operand in operands)
            while len(waiting) > 1:
                waiting.append(layer(width, waiting.popleft(), waiting.popleft(), elementwise))
            ones = Sparse(np.stack([units, 0 * units, 0 * units]))
            products.append(waiting[0] if waiting else layer(width, 0, 0, ones))
        if len(products) == 2:
            outer = Sparse(np.stack([pairs, pairs // width, pairs % width]))
            products = [layer(fan_in, products[0], products[1], outer)]
        layers[region] = through(products[0], matrix, layers.get(region, 0))
    layer(1, layers[int(regions.targets[-1])], 0, Sparse(np.zeros((3, 1), np.int32)))
    weights = matrix_count + int(regions.runs[1].sum()) * width
    parts = {"sizes": np.array(sizes), "inputs": tuple(inputs), "contractions": tuple(contractions)}
    return _plan(regions, weights, 0.0, **parts)
