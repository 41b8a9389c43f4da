"""Any circuit's structure, copied node by node into an assembly."""

import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tractax.circuits.plan import Dense, Plan
from tractax.circuits.structures.assembly import Assembly, Node, require_room
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.wiring import LEAF, PRODUCT, SUM, Wiring
from tractax.core.arrays import offsets

Structure = Wiring | Regions | Plan
Leaf = Callable[[int, int], int]


def unrolled(structure: Structure, into: Assembly, weights: int = 0, densities: int = 0) -> Node:
    """The root of the copy, whose weights and densities are numbered from those given."""
    variables = [into.domain.index(name) for name in structure.domain.index_of]

    def leaf(variable: int, value: int) -> int:
        shift = densities if structure.domain.numeric[variable] else 0
        return into.leaf(variables[variable], value + shift)

    if isinstance(structure, Wiring):
        return _of_wiring(structure, into, leaf, weights)
    if isinstance(structure, Regions):
        return _of_regions(structure, into, leaf, weights)
    return _of_plan(structure, into, leaf, weights)


def _of_wiring(wiring: Wiring, into: Assembly, leaf: Leaf, first: int) -> Node:
    nodes, starts, made = wiring.nodes, (wiring.first_weights + first).tolist(), []
    for node, (kind, own) in enumerate(zip(nodes.kinds, nodes.children, strict=True)):
        children = [made[child] for child in own]
        if kind == LEAF:
            made.append(leaf(*nodes.leaves[node]))
        elif kind == PRODUCT:
            made.append(into.product(children))
        else:
            made.append(
                into.sum(children, range(*starts[node : node + 2]) if kind == SUM else None)
            )
    return made[-1]


def _of_regions(regions: Regions, into: Assembly, leaf: Leaf, first: int) -> Node:
    width, (region_runs, table_runs) = regions.width, regions.runs
    require_room((region_runs.sum() + table_runs.sum()) * width)

    def sums(terms: list[Node], row: int) -> list[Node]:
        start, end = first + row * width, first + (row + len(terms)) * width
        return [into.sum(terms, range(start + unit, end, width)) for unit in range(width)]

    made: dict[int, list] = {}
    leaves = zip(regions.leaf_variables.tolist(), regions.leaf_starts.tolist(), strict=True)
    for number, (variable, start) in enumerate(leaves):
        if states := int(regions.domain.cardinalities[variable]):
            indicators: list[Node] = [leaf(variable, state) for state in range(states)]
            made[~number] = sums(indicators, int(region_runs.sum()) + start)
        else:
            made[~number] = [leaf(variable, start + unit) for unit in range(width)]
    terms, row = [], 0
    for region, partition in zip(regions.targets.tolist(), regions.partitions, strict=True):
        products = [[[made[x][unit] for x in own] for unit in range(width)] for own in partition]
        terms += [into.product(itertools.chain(*units)) for units in itertools.product(*products)]
        if len(terms) == region_runs[region]:
            made[region], row, terms = sums(terms, row), row + len(terms), []
    return made[len(region_runs) - 1][0]


def _of_plan(plan: Plan, into: Assembly, leaf: Leaf, first: int) -> Node:
    """For a compiled plan whose leaves are all indicators."""
    require_room(2 * plan.term_count)
    layers: dict[int, list] = {}
    for layer, (source, start) in enumerate(plan.inputs):
        own = slice(start, start + plan.sizes[layer])
        if source == "leaves":
            variables, states = plan.leaf_variables[own].tolist(), plan.leaf_states[own].tolist()
            layers[layer] = list(map(leaf, variables, states, strict=True))
        elif source == "one":
            layers[layer] = [into.one]
    for contraction in plan.contractions:
        terms, lefts = contraction.terms, layers[contraction.left]
        listed = (
            np.array([offsets(terms.shape, strides) for strides in terms.strides])
            if isinstance(terms, Dense)
            else terms.positions
        )
        children, sources = defaultdict(list), defaultdict(list)
        for target, left, right in listed.T.tolist():
            if contraction.right in layers:
                children[target].append(
                    into.product([lefts[left], layers[contraction.right][right]])
                )
            elif plan.weights[weight := plan.inputs[contraction.right].start + right] >= 0:
                children[target].append(lefts[left])
                sources[target].append(first + weight)
        layers[contraction.target] = [
            into.sum(children[node], sources.get(node))
            for node in range(plan.sizes[contraction.target])
        ]
    return layers[len(plan.sizes) - 1][0]
