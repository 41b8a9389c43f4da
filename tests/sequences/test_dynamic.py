"""Dynamic networks against the enumeration of their unrolled tables."""

import numpy as np
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.models import DynamicNetwork

RNG = np.random.default_rng(0)
A, B, C, NEXT_A, NEXT_B = (
    RNG.dirichlet(np.ones(s[-1]), s[:-1]) for s in [(2,), (2, 3), (3, 2), (2, 3, 2), (3, 2, 3)]
)
MODEL = DynamicNetwork.from_tables(
    {"a": 2, "b": 3, "c": 2},
    {"a": ((), A), "b": ("a", B), "c": ("b", C)},
    {"a": (("a[-1]", "b[-1]"), NEXT_A), "b": (("b[-1]", "a"), NEXT_B)},
)
ROWS = [np.array([[-1, -1, 1], [0, -1, -1], [-1, -1, 0]]), np.array([[-1, 2, -1], [-1, -1, 1]])]


def weights_of(row):
    factors = [((0,), A), ((0, 1), B), ((1, 2), C)]
    for v in range(3, row.size, 3):
        factors += [((v - 3, v - 2, v), NEXT_A), ((v - 2, v, v + 1), NEXT_B), ((v + 1, v + 2), C)]
    return oracle.Tables([2, 3, 2] * len(row), factors).weights(row.ravel())


def test_exact_answers():
    found, filtered = tx.marginals(MODEL, ROWS), tx.sequences.filtered(MODEL, ROWS)
    best = tx.most_probable(MODEL, ROWS)
    for n, weights in enumerate(map(weights_of, ROWS)):
        probs = np.hstack([found[name][n, : len(ROWS[n])] for name in "abc"])
        assert_allclose(probs.ravel(), oracle.marginals(weights), atol=1e-6)
        assert_allclose(found.log_partition[n], np.log(weights.sum()), 1e-5)
        assert_allclose(best.log_weight[n], np.log(weights.max()), 1e-5)
        assert_allclose(
            filtered["b"][n, 1], oracle.conditional(weights_of(ROWS[n][:2]), [4]), atol=1e-6
        )


def test_the_best_path_of_one_padded_sequence():
    best = tx.most_probable(MODEL, tx.evidence(MODEL, ROWS[0], lengths=2))
    assert_allclose(best.log_weight, np.log(weights_of(ROWS[0][:2]).max()), 1e-5)


def test_em_ties_the_later_tables():
    each = list(map(weights_of, ROWS))
    counts = sum(
        oracle.conditional(x, [v - 3, v - 2, v]) for x in each for v in range(3, x.ndim, 3)
    )
    found = tx.fit(MODEL, ROWS, passes=1, fixed="b").model.later
    assert_allclose(found.table("a"), counts / counts.sum(axis=2, keepdims=True), atol=1e-5)
    assert_allclose(found.table("b"), NEXT_B, 1e-5)


def test_boyen_koller_is_exact_for_chains_that_are_apart_and_tiny_is_not_zero():
    sensor, same = [[1 - 1e-20, 1e-20], [1e-20, 1 - 1e-20]], np.eye(2)
    first = {"a": ((), A), "b": ((), A), "c": ("a", sensor)}
    model = DynamicNetwork.from_tables(
        dict.fromkeys("abc", 2), first, {"a": ("a[-1]", same), "b": ("b[-1]", C[:2])}
    )
    found = tx.marginals(model, {"c": [0, 0, 0, 1, 1, 1, 1]})
    assert_allclose(found.log_partition, np.log(A[1]) + 3 * np.log(1e-20), 1e-6)
    assert_allclose(found["a"][:, 1], 1)
    rough = tx.marginals(model.boyen_koller(), {"b": [None, 1, None]})
    assert_allclose(rough["b"][0], A * C[:2, 1] / (A @ C[:2, 1]), 1e-5)
