"""Message passing: exact on trees, a bound where it says so, and the textbook's fixed point."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.inference import BeliefPropagation, TreeReweighted

PLAIN = BeliefPropagation(damping=0)


def random_tree(seed, zeros, spread=1):
    rng, sizes = np.random.default_rng(seed), [3, 2, 2, 3, 1, 2, 3]
    scopes = [(), (0,), (0,), (1, 0), (2, 3, 1), (3, 4), (5, 3), (5,)]
    tables = [
        np.exp(rng.normal(0, spread, np.take(sizes, list(own) or np.zeros(0, int))))
        for own in scopes
    ]
    return oracle.Tables(
        sizes,
        [
            (s, t * (rng.random(t.shape) >= zeros * bool(s)))
            for s, t in zip(scopes, tables, strict=True)
        ],
    )


@pytest.mark.parametrize(
    ("tree", "method"),
    [
        (random_tree(0, 0), PLAIN),
        (random_tree(1, 0, 40), PLAIN),
        (random_tree(2, 0.2), TreeReweighted()),
    ],
    ids=["mild", "steep", "zeros"],
)
def test_a_tree_is_exact(tree, method):
    states, (named, logs) = (
        oracle.random_rows(0, tree.sizes, 30),
        oracle.random_soft(0, tree.sizes, 30),
    )
    weights = list(map(tree.weights, states, logs, strict=True))
    evidence = tx.evidence(model := tree.model(), states, log_likelihood=named)
    found = tx.marginals(model, evidence, method=method)
    assert found.converged.all() and 10 < np.isfinite(found.log_partition).sum() < 30
    assert_allclose(found.probs, list(map(oracle.marginals, weights)), atol=1e-4)
    assert_allclose(found.log_partition, oracle.log([own.sum() for own in weights]), 1e-5, 1e-4)


def test_the_most_probable_state_of_a_tree_with_ties():
    best = tx.most_probable(tx.models.ising((6,), -1.0), method=PLAIN)
    assert best.log_weight == 5 and not best.exact
    tree = random_tree(2, 0.2)
    rows = oracle.random_rows(0, tree.sizes, 20)
    found = tx.most_probable(tree.model(), rows, method=PLAIN)
    assert_allclose(found.log_weight, oracle.log([tree.weights(x).max() for x in rows]), 1e-5, 1e-5)


def test_gradients_at_zeros_are_those_of_the_exact_answer():
    model, row = random_tree(2, 0.2).model(), np.array([-1, -1, -1, -1, -1, 0, -1])

    def gradient(**method):
        def value(own):
            found = tx.marginals(own, row, **method)
            return found.log_partition + (found.probs**2).sum()

        return jax.jit(jax.grad(value))(model).parameters

    found = gradient(method=PLAIN)
    assert np.isfinite(found).all()
    assert_allclose(found, gradient(), atol=1e-4)


def test_a_derivative_crosses_a_chain_whose_messages_settle_at_once():
    def last(field):
        chain = tx.models.ising((8,), 1.0, jnp.zeros(8).at[0].set(field))
        return tx.marginals(chain, method=PLAIN).probs[-1]

    assert_allclose(jax.jit(jax.grad(last))(0.0), np.tanh(1) ** 7 / 2, 1e-5)


def test_loops_reach_the_fixed_point_of_the_cavity_equations():
    edges, fields = tx.models.grid_edges((3, 4), periodic=True), np.linspace(-0.5, 0.3, 12)
    arcs = [*map(tuple, edges), *map(tuple, edges[:, ::-1])]
    sent = dict.fromkeys(arcs, 0.0)

    def felt(site, but=None):
        return fields[site] + sum(x for (a, b), x in sent.items() if b == site and a != but)

    for _, (a, b) in itertools.product(range(100), arcs):
        sent[a, b] = np.arctanh(np.tanh(0.2) * np.tanh(felt(a, b)))
    found = tx.marginals(tx.models.ising(edges, 0.2, fields), method=BeliefPropagation())
    assert_allclose(
        found.probs[1::2] - found.probs[::2], np.tanh(list(map(felt, range(12)))), atol=1e-4
    )


@pytest.mark.parametrize("seed", [2, 3])
def test_the_bound_holds_before_convergence_and_then_falls(seed):
    tables = oracle.random_graph(seed)
    rows = oracle.random_rows(seed, tables.sizes, 30, 0.15)
    exact = oracle.log([tables.weights(row).sum() for row in rows])
    early, late = (
        tx.log_partition(tables.model(), rows, method=TreeReweighted(n)) for n in (1, 300)
    )
    assert (
        (late >= exact - 1e-4).all()
        and (early >= late - 1e-4).all()
        and (early > late + 0.01).any()
    )


def test_a_run_that_has_not_converged_says_so():
    with pytest.warns(tx.NotConverged, match="iterations"):
        found = tx.marginals(tx.models.ising((5,), 1.0, 0.1), method=BeliefPropagation(2))
    assert not found.converged


def test_builders_give_their_formulas():
    rng = np.random.default_rng(0)
    edges, x, fields = (
        tx.models.grid_edges((2, 3)),
        rng.integers(4, size=6),
        rng.normal(size=(2, 3, 4)),
    )
    assert edges.tolist() == [[0, 3], [1, 4], [2, 5], [0, 1], [1, 2], [3, 4], [4, 5]]
    own, gaps, couplings = (
        fields.reshape(6, 4)[range(6), x].sum(),
        np.diff(x[edges]).ravel(),
        rng.normal(size=7),
    )
    expected = {
        tx.models.potts: ((couplings,), own + couplings @ (gaps == 0)),
        tx.models.truncated: ((jnp.array(0.5), 3, 2), own - 0.5 * np.minimum(gaps**2, 3).sum()),
    }
    for build, (arguments, value) in expected.items():
        graph = tx.FactorGraph.of(build((2, 3), fields, *arguments))
        scopes = map(graph.structure.scope, range(13))
        total = sum(
            np.asarray(graph.log_table(n))[*x[list(scope)]] for n, scope in enumerate(scopes)
        )
        assert total == pytest.approx(value, 1e-5)


def test_regions_that_form_a_tree_are_exact():
    """A ladder's squares, with zeros and evidence."""
    rng, sizes = np.random.default_rng(0), [2, 3] * 4
    edges = tx.models.grid_edges((4, 2)).tolist()
    tables = oracle.Tables(sizes, [(e, rng.random(np.take(sizes, e)).round(1) ** 2) for e in edges])
    rows = oracle.random_rows(0, sizes, 6, 0.15)
    found = tx.marginals(tables.model(), rows, method=tx.inference.GeneralisedBeliefPropagation())
    weights = list(map(tables.weights, rows))
    assert_allclose(found.probs, list(map(oracle.marginals, weights)), atol=1e-4)
    assert_allclose(found.log_partition, oracle.log([own.sum() for own in weights]), atol=1e-4)


def test_on_a_grid_the_bounds_hold_and_regions_beat_edges():
    rng = np.random.default_rng(0)
    grid = tx.models.ising((8, 8), rng.normal(0, 0.5, 112), rng.normal(0, 0.3, (8, 8)))
    methods = tx.inference.MeanField(), tx.inference.GeneralisedBeliefPropagation()
    low, kikuchi, bethe, high = (
        tx.log_partition(grid, method=own) - tx.log_partition(grid)
        for own in (*methods, BeliefPropagation(1000), TreeReweighted())
    )
    assert low < 0 < high and abs(kikuchi) < abs(bethe) / 5
