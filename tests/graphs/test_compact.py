"""Rules and features stand for the tables that they describe."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.graphs import CompactGraph, LogLinear
from tractax.inference import BeliefPropagation, Gibbs, MeanField

RNG = np.random.default_rng(0)
FIELDS, PAIRS, BITS = (
    RNG.normal(size=(3, 3)),
    np.array([[0, -30], [0.5, 1.5]]),
    RNG.normal(size=(4, 2)),
)
GROUPS = [
    ([[0], [1], [2]], FIELDS),
    ([[3], [4], [5], [6]], BITS),
    ([[0, 1], [1, 2]], PAIRS, "equal"),
    ([[3, 4, 5, 6]], [0.3, -1], "odd"),
    ([[2, 3]], FIELDS[:, :2]),
]
TREE = CompactGraph.from_arrays([3, 3, 3, 2, 2, 2, 2], GROUPS)
TABLES = oracle.Tables(
    [3, 3, 3, 2, 2, 2, 2],
    [((v,), np.exp(own)) for v, own in enumerate([*FIELDS, *BITS])]
    + [((v, v + 1), np.exp(PAIRS[v])[np.eye(3, dtype=int)]) for v in range(2)]
    + [
        ((3, 4, 5, 6), np.exp([0.3, -1])[np.indices([2] * 4).sum(0) % 2]),
        ((2, 3), np.exp(FIELDS[:, :2])),
    ],
)


@pytest.mark.parametrize(
    ("method", "error"), [(None, 1e-5), (BeliefPropagation(damping=0), 1e-5), (Gibbs(5000), 0.02)]
)
def test_marginals_are_those_of_the_tables(method, error):
    rows = oracle.random_rows(0, TABLES.sizes, 4, 0.2)
    found = tx.marginals(TREE, rows, method=method, key=jax.random.key(0))
    assert_allclose(found.probs, [oracle.marginals(TABLES.weights(x)) for x in rows], atol=error)


def test_maxima_and_mean_field_are_those_of_the_tables():
    best = tx.most_probable(TREE, method=BeliefPropagation(damping=0))
    assert_allclose(best.log_weight, np.log(TABLES.weights().max()), 1e-6)
    ours, theirs = (tx.log_partition(own, method=MeanField()) for own in (TREE, TABLES.model()))
    assert_allclose(ours, theirs, 1e-5)


def test_a_check_on_forty_bits_needs_no_table():
    odds = np.linspace(-5, -3, 40)
    code = tx.models.parity_code(np.ones((1, 40)), odds)
    found = tx.log_partition(code, method=BeliefPropagation(damping=0))
    assert_allclose(
        found, np.log((np.prod(1 + np.exp(odds)) + np.prod(1 - np.exp(odds))) / 2), 1e-4
    )
    with pytest.raises(tx.TooLarge, match="whole tables"):
        tx.marginals(code)


def test_a_log_linear_fit_matches_its_features():
    features = {
        "agree": ([["a", "b"], ["b", "c"]], np.eye(2)),
        "rise": ([["a", "b"], ["b", "c"]], [[[0, 1], [0, 0]], [[0, 2], [0, 0]]]),
        "on": ([["a"], ["c"]], [0, 1]),
    }
    model = LogLinear.from_features(dict.fromkeys("abc", 2), features, [0, 0, 0.5])
    a, b, c = np.indices((2, 2, 2)).reshape(3, -1)
    values = np.stack([1 * (a == b) + (b == c), (b > a) + 2 * (c > b), a + c], axis=1)
    counts = RNG.integers(1, 9, 8)
    fit = tx.fit(model, np.stack([a, b, c], axis=1), weights=counts, fixed="on")
    chances = np.exp(values @ np.float64(fit.model.parameters))
    assert fit.converged and fit.model.weights["on"] == 0.5
    assert_allclose((chances / chances.sum() - counts / counts.sum()) @ values[:, :2], 0, atol=1e-5)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (([[0, 1]], [0, 1], "equal"), "as many states"),
        (([[0, 1]], [0, 1], "odd"), "two states"),
        (([[0]], [0, 1, 2], "odd"), "two log values"),
        (([[0]], [0, 1], "even"), "'equal' or 'odd'"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(group, message):
    with pytest.raises(tx.ModelError, match=message):
        CompactGraph.from_arrays([2, 3], [group])
