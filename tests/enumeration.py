"""Small random models, and their answers from the whole joint table in float64."""

from typing import NamedTuple

import numpy as np
from scipy import stats

import tractax as tx

SIZES = [1, 2, 2, 2, 3, 3, 3, 4]


class Tables(NamedTuple):
    """A model as plain arrays: variable `i` is `v{i}`, and a directed scope ends in its child."""

    sizes: list[int]
    factors: list[tuple[tuple[int, ...], np.ndarray]]
    directed: bool = False

    def model(self):
        variables = {f"v{i}": size for i, size in enumerate(self.sizes)}
        named = [([f"v{i}" for i in scope], table) for scope, table in self.factors]
        if self.directed:
            return tx.BayesNet.from_tables(variables, {s[-1]: (s[:-1], t) for s, t in named})
        with np.errstate(divide="ignore"):
            return tx.FactorGraph.from_tables(variables, [(s, np.log(t)) for s, t in named])

    def weights(self, states=None, log_likelihood=None):
        """The weight of every joint state, times one row of evidence."""
        axes = list(range(len(self.sizes)))
        operands = [x for scope, table in self.factors for x in (table, list(scope))]
        soft = np.zeros(sum(self.sizes)) if log_likelihood is None else log_likelihood
        for axis, logs in enumerate(np.split(np.float64(soft), np.cumsum(self.sizes)[:-1])):
            state = -1 if states is None else states[axis]
            operands += [np.exp(logs) * ((np.arange(len(logs)) == state) | (state < 0)), [axis]]
        return np.einsum(*operands, axes)


def summed(weights, kept):
    return np.einsum(weights, list(range(weights.ndim)), list(kept))


def conditional(weights, kept):
    with np.errstate(invalid="ignore"):
        return summed(weights, kept) / weights.sum()


def marginals(weights):
    return np.concatenate([conditional(weights, [axis]) for axis in range(weights.ndim)])


def log(weights):
    with np.errstate(divide="ignore"):
        return np.log(weights)


def assert_follows(drawn, weights):
    counts = np.bincount(np.ravel_multi_index(drawn.T, weights.shape), minlength=weights.size)
    expected = weights.ravel() / weights.sum() * len(drawn)
    assert not counts[expected == 0].any()
    # Neighbouring states are pooled until each pool expects about 20 draws.
    pool = (np.cumsum(expected) / 20.001).astype(int)
    counts, expected = np.bincount(pool, counts), np.bincount(pool, expected)
    if (large := expected > 5).sum() > 1:
        statistic = ((counts - expected)[large] ** 2 / expected[large]).sum()
        assert stats.chi2.sf(statistic, large.sum()) > 1e-6


def random_network(seed, count=7, zeros=0.25):
    rng = np.random.default_rng(seed)
    sizes, order, factors = rng.choice(SIZES, count).tolist(), rng.permutation(count), []
    for position, child in enumerate(order):
        parents = rng.permutation(order[:position])[: rng.integers(0, 4)]
        scope = (*parents.tolist(), int(child))
        table = rng.random([sizes[v] for v in scope])
        table *= (rng.random(table.shape) > zeros) | (table == table.max(-1, keepdims=True))
        factors.append((scope, table / table.sum(-1, keepdims=True)))
    return Tables(sizes, factors, directed=True)


def random_graph(seed, count=7, zeros=0.15):
    rng = np.random.default_rng(seed)
    sizes, factors = rng.choice(SIZES, count).tolist(), []
    kept = [rng.integers(size) for size in sizes]  # one joint state survives every zero
    for _ in range(count + 1):
        scope = tuple(rng.permutation(count)[: rng.choice([0, 1, 2, 2, 2, 3, 3])].tolist())
        shape = [sizes[v] for v in scope]
        table = np.array(np.exp(rng.normal(1, 2, shape)) * (rng.random(shape) > zeros))
        table[tuple(kept[v] for v in scope)] += 0.5
        factors.append((scope, table))
    return Tables(sizes, factors)


def random_rows(seed, sizes, rows, share=0.3):
    rng = np.random.default_rng(seed)
    states = rng.integers(0, sizes, (rows, len(sizes)))
    return np.where(rng.random(states.shape) < share, states, -1).astype(np.int32)


def random_soft(seed, sizes, rows):
    """Log likelihoods for `tx.evidence`, a few of them -inf, and the same side by side."""
    rng = np.random.default_rng(seed)
    logs = [
        np.where(rng.random((rows, size)) < 0.04, -np.inf, rng.normal(0, 2, (rows, size)))
        for size in sizes
    ]
    return {f"v{i}": part for i, part in enumerate(logs)}, np.concatenate(logs, axis=1)


def grid(side, table):
    """A square grid of variables, with one log table that every edge shares."""
    at = np.arange(side * side).reshape(side, side)
    pairs = [(at[:, :-1], at[:, 1:]), (at[:-1], at[1:])]
    edges = np.concatenate([np.stack([a.ravel(), b.ravel()], axis=1) for a, b in pairs])
    return tx.FactorGraph.from_arrays(np.full(side * side, len(table)), [(edges, table)])
