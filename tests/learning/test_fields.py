"""Markov networks from rows, against enumeration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tractax as tx
from tractax.learning import MaximumLikelihood, PseudoLikelihood, markov_structure

SIZES = (2, 3, 2, 3)
SCOPES = [(0, 1), (2, 1), (2, 3, 0)]
STATES = np.array(list(np.ndindex(SIZES)))
FEATURES = np.hstack(
    [
        np.eye(np.prod(shape))[np.ravel_multi_index(STATES[:, own].T, shape)]
        for own, shape in ((own, np.take(SIZES, own)) for own in SCOPES)
    ]
)
RNG = np.random.default_rng(0)
CELLS = RNG.choice(36, 3000, p=special.softmax(FEATURES @ RNG.normal(0, 0.7, FEATURES.shape[1])))
ROWS = STATES[CELLS]
START = tx.FactorGraph.from_tables(SIZES, [(own, np.zeros(np.take(SIZES, own))) for own in SCOPES])


def slope(graph, rows):
    """Of the mean log likelihood."""
    probs = special.softmax(FEATURES @ np.float64(graph.parameters))
    given = ((rows[:, None] == STATES[None]) | (rows[:, None] < 0)).all(axis=2) * probs
    return ((given / given.sum(axis=1, keepdims=True)).mean(axis=0) - probs) @ FEATURES


@pytest.mark.parametrize("share", [0, 0.3])
def test_at_the_maximum_the_moments_are_those_of_the_rows(share):
    rows = np.where(np.random.default_rng(1).random(ROWS.shape) < share, -1, ROWS)
    fit = tx.fit(START, rows)
    assert fit.converged
    assert_allclose(slope(fit.model, rows), 0, atol=1e-5)


def test_penalties_balance_the_slope_and_make_exact_zeros():
    graph = tx.fit(START, ROWS, method=MaximumLikelihood(l1=0.01, l2=0.05)).model
    logs, slopes = np.asarray(graph.parameters), slope(graph, ROWS)
    assert 0 < (logs == 0).sum() < len(logs) and (abs(slopes[logs == 0]) < 0.01 + 1e-5).all()
    assert_allclose(slopes[logs != 0], (0.01 * np.sign(logs) + 0.05 * logs)[logs != 0], atol=1e-5)


def test_the_pseudo_likelihood_is_at_its_maximum():
    def mean(logs):
        table = (FEATURES @ logs).reshape(SIZES)
        return sum(special.log_softmax(table, axis) for axis in range(4)).ravel()[CELLS].mean()

    fit = tx.fit(START, ROWS, method=PseudoLikelihood(), fixed=[0])
    logs = np.float64(fit.model.parameters)
    assert not logs[:6].any() and fit.history[-1] == pytest.approx(3000 * mean(logs))
    for step in 1e-4 * np.eye(len(logs))[6:]:
        assert abs(mean(logs + step) - mean(logs - step)) / 2e-4 < 1e-5


def test_the_graph_of_a_chain_of_mixed_columns():
    rng, n = np.random.default_rng(0), 3000
    kind = rng.integers(3, size=n)
    size = rng.normal(np.array([0.0, 1.5, -1])[kind])
    weight = rng.normal(size)
    owns = rng.random(n) < special.expit(weight)
    table = {"kind": np.array([*"abc"])[kind], "size": size, "weight": 1e3 * weight, "owns": owns}
    table = pd.DataFrame(
        {**table, "visits": rng.poisson(2 + 3 * owns), "noise": rng.normal(size=n)}
    )
    graph = markov_structure(table, variables={"visits": tx.expfam.Poisson})
    assert set(graph.edges) == set(zip(table.columns[:4], table.columns[1:5], strict=True))


@pytest.mark.parametrize(("rows", "correlation", "gaps"), [(3000, 0.9, 0.3), (50_000, 0.06, 0)])
def test_a_chain_through_gaps_and_a_faint_one(rows, correlation, gaps):
    rng, apart = np.random.default_rng(0), abs(np.arange(6) - np.arange(6)[:, None])
    table = rng.multivariate_normal(np.zeros(6), correlation**apart, rows)
    graph = markov_structure(np.where(rng.random(table.shape) < gaps, np.nan, table))
    assert list(graph.edges) == [(str(n), str(n + 1)) for n in range(5)]


def test_a_near_copy_of_a_column_hides_no_edge():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
    graph = markov_structure({"a": a, "b": a + b, "copy": a + 0.1 * noise})
    assert set(graph.edges) >= {("a", "b"), ("a", "copy")}


def test_a_hidden_variable():
    graph = tx.FactorGraph.from_tables([2] * 3, [((0, n), np.zeros((2, 2))) for n in (1, 2)])
    rows = np.array([[-1, 0, 0], [-1, 1, 1]])
    assert tx.fit(graph, rows).history[-1] == pytest.approx(2 * np.log(0.5), 1e-3)
    with pytest.raises(tx.EvidenceError, match="every row has a gap beside"):
        tx.fit(graph, rows, method=PseudoLikelihood())


@pytest.mark.parametrize(
    ("method", "gaps", "error"),
    [
        (
            tx.learning.MaximumLikelihood(inference=tx.inference.BeliefPropagation(damping=0)),
            0.2,
            1e-4,
        ),
        (tx.learning.MaximumLikelihood(inference=tx.inference.TreeReweighted(damping=0)), 0, 1e-4),
        (tx.learning.ContrastiveDivergence(persistent=True), 0, 0.03),
        (tx.learning.ContrastiveDivergence(), 0.6, 0.03),
    ],
    ids=["Bethe", "reweighted", "persistent", "from the data"],
)
def test_approximate_gradients_find_the_most_likely_chain(method, gaps, error):
    rng = np.random.default_rng(0)
    rows = np.cumsum(rng.random((1000, 4)) < [0.3, 0.1, 0.9, 0.1], axis=1) % 2
    rows = np.where(rng.random(rows.shape) < gaps, -1, rows)
    start, states = tx.models.ising((4,), np.zeros(3)), np.array(list(np.ndindex(2, 2, 2, 2)))
    found, best = (tx.fit(start, rows, method=own) for own in (method, None))
    assert found.converged
    assert_allclose(*(np.exp(tx.log_prob(own.model, states)) for own in (found, best)), atol=error)
