"""Small random circuits, and their whole joint tables in float64."""

import functools
import math

import jax
import numpy as np
from scipy import special

import tractax as tx
from tests import enumeration as oracle
from tractax.circuits import Indicator, Product, Sum, build

SIZES = [2, 3, 2, 2, 3, 2, 2]


class Whole:
    """A circuit and its joint table, with the methods of `enumeration.Tables`."""

    def __init__(self, circuit, table):
        self.circuit, self.table, self.sizes = circuit, table, list(table.shape)
        self.weights = oracle.Tables(self.sizes, [(range(table.ndim), table)]).weights

    def model(self):
        return self.circuit


def variables(sizes):
    return {f"v{i}": size for i, size in enumerate(sizes)}


def every_state(sizes):
    return np.indices(sizes).reshape(len(sizes), -1).T


def asked(circuit):
    """The weight that the library gives each joint state."""
    sizes = [len(variable.states) for variable in circuit.variables]
    return np.exp(np.float64(tx.log_partition(circuit, every_state(sizes)))).reshape(sizes)


def table_of(root, sizes, join=np.add):
    """Of a hand-written circuit; with `np.maximum`, each state's heaviest term."""
    grid = np.indices(sizes)

    @functools.cache
    def value(part):
        if isinstance(part, Indicator):
            return 1.0 * (grid[int(part.variable[1:])] == part.state)
        if isinstance(part, Product):
            return math.prod(map(value, part.children))
        return join.reduce([w * value(c) for w, c in zip(part.weights, part.children, strict=True)])

    return value(root)


def whole(root, sizes=SIZES, normalised=True):
    return Whole(build(root, variables(sizes), normalised=normalised), table_of(root, sizes))


def random_root(seed, sizes=SIZES, structured=False, normalised=True):
    """Sums of products with shared parts and some weights of zero."""
    rng = np.random.default_rng(seed)

    def mixed(terms):
        weights = rng.random(len(terms))
        weights *= (rng.random(len(terms)) > 0.15) | (weights == weights.max())
        return Sum(terms, weights / weights.sum() if normalised else 3 * weights)

    @functools.cache
    def node(scope, copy):
        if len(scope) == 1:
            return mixed([Indicator(f"v{scope[0]}", s) for s in range(sizes[scope[0]])])
        terms = []
        for _ in range(3):
            order = scope if structured else rng.permutation(scope).tolist()
            cut = len(scope) // 2 if structured else rng.integers(1, len(scope))
            halves = (tuple(sorted(half)) for half in (order[:cut], order[cut:]))
            terms.append(Product([node(half, rng.integers(2)) for half in halves]))
        return mixed(terms)

    return node(tuple(range(len(sizes))), 0)


def decisions(seed, sizes=SIZES, zeros=0.15):
    """A decision diagram in the order of the variables: deterministic and structured."""
    rng, below = np.random.default_rng(seed), [[]]
    for v in reversed(range(len(sizes))):
        layer = []
        for _ in range(3):
            weights = rng.random(sizes[v])
            weights *= (rng.random(sizes[v]) >= zeros) | (weights == weights.max())
            terms = [
                Product([Indicator(f"v{v}", s), *below[rng.integers(len(below))]])
                for s in range(sizes[v])
            ]
            layer.append([Sum(terms, weights / weights.sum())])
        below = layer
    return below[0][0]


def written(seed):
    return whole(random_root(seed, normalised=False), normalised=False)


def deterministic(seed):
    return whole(decisions(seed))


def frame(seed, sizes=SIZES, rows=50):
    return dict(zip(variables(sizes), oracle.random_rows(seed, sizes, rows, 1).T, strict=True))


def layered(circuit):
    """A layered circuit of categorical variables, from the formula in `Regions`."""
    regions, (matrices, tables) = circuit.structure, map(np.float64, circuit.model.logits)
    sizes = [len(variable.states) for variable in circuit.variables]
    states, values = every_state(sizes), {}
    for leaf, (v, start) in enumerate(
        zip(regions.leaf_variables, regions.leaf_starts, strict=True)
    ):
        values[~leaf] = special.softmax(tables[start : start + sizes[v]], axis=0)[states[:, v]]
    matrices = matrices.reshape(len(regions.targets), -1, regions.width)
    for region in np.unique(regions.targets):
        inputs, own = [], np.flatnonzero(regions.targets == region)
        for n in own:
            ones = np.ones((len(states), regions.width))
            first, *rest = (
                math.prod(map(values.get, x), start=ones) for x in regions.partitions[n]
            )
            pairs = first[:, :, None] * rest[0][:, None] if rest else first
            inputs.append(pairs.reshape(len(states), -1))
        values[region] = np.hstack(inputs) @ special.softmax(np.vstack(matrices[own]), axis=0)
    return Whole(circuit, values[region][:, 0].reshape(sizes))


def hidden_tree(seed):
    key = jax.random.key(seed)
    return layered(tx.learning.hidden_chow_liu(key, frame(seed), 3, variables=SIZES))


def tucker_trees(seed):
    options = {"repetitions": 2, "layer": "tucker", "variables": SIZES}
    return layered(tx.learning.random_trees(jax.random.key(seed), frame(seed), 2, **options))
