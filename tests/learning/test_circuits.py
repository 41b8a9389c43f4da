"""Fitting circuits, and learning their structure."""

import itertools

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tests import circuitry
from tests import enumeration as oracle
from tests.circuitry import SIZES, asked
from tractax.circuits import Indicator, Leaf, Product, Sum, build
from tractax.expfam import Bernoulli, Normal
from tractax.learning import EM, StochasticEM
from tractax.learning.tables.dependence import mutual_informations

KEY = jax.random.key(0)
TRUTH = circuitry.table_of(circuitry.decisions(7), SIZES)
TRAIN, VALID = np.split(
    np.random.default_rng(0).choice(circuitry.every_state(SIZES), 3600, p=TRUTH.ravel()), [3000]
)
GAPS = np.where(np.random.default_rng(1).random(TRAIN.shape) < 0.3, -1, TRAIN)


def divergence(circuit):
    table = asked(circuit)
    assert table.sum() == pytest.approx(1, rel=1e-5)
    return special.rel_entr(TRUTH, table).sum()


def information(rows, first, second):
    rows = rows[(rows[:, [first, second]] >= 0).all(axis=1)]
    counts = stats.contingency.crosstab(rows[:, first], rows[:, second]).count
    return sum(stats.entropy(counts.sum(n)) for n in (0, 1)) - stats.entropy(counts.ravel())


def test_mutual_informations_with_gaps():
    expected = [[information(GAPS, a, b) for b in range(7)] for a in range(7)]
    assert_allclose(mutual_informations(GAPS), expected, atol=1e-9)


def test_the_chow_liu_tree_is_the_likeliest_of_all_trees():
    rows = TRAIN[:, :4]
    trees = [
        edges
        for edges in itertools.combinations(itertools.combinations(range(4), 2), 3)
        if len({v for edge in edges for v in edge}) == 4
    ]
    best = max(sum(information(rows, *edge) for edge in edges) for edges in trees)
    best -= sum(information(rows, v, v) for v in range(4))
    tree = tx.learning.chow_liu(rows, pseudocount=0)
    assert tree.deterministic and tree.structured_decomposable
    assert np.mean(tx.log_prob(tree, rows)) == pytest.approx(best, rel=1e-5)


def test_a_step_of_em_with_gaps_and_weights_is_the_textbook_one():
    rng, shares = np.random.default_rng(0), np.array([0.4, 0.6])
    rows = np.stack([rng.normal(1e3, 2, 60), rng.integers(2, size=60)], 1).astype(np.float32)
    rows[rng.random(rows.shape) < 0.2], weights = np.nan, rng.random(60)
    means, chances = np.array([999.0, 1002.0]), np.array([0.2, 0.7])

    def terms(means, scales, chances):
        own = stats.norm(means, scales).pdf(rows[:, :1]), stats.bernoulli(chances).pmf(rows[:, 1:])
        return np.nanprod(own, axis=0)

    flows = shares * terms(means, 1, chances)
    flows *= (weights / flows.sum(1))[:, None]
    x, y = (np.ma.masked_invalid(np.float64(rows[:, [n, n]])) for n in (0, 1))
    centre = np.ma.average(x, 0, flows).data
    scales = np.sqrt(np.ma.average((x - centre) ** 2, 0, flows).data)
    filled = np.average(np.where(y.mask, chances, y), 0, flows)
    expected = terms(centre, scales, filled) @ flows.sum(0) / weights.sum()

    parts = zip(means, chances, strict=True)
    kinds = [Product([Leaf("x", Normal(m, 1.0)), Leaf("y", Bernoulli(p))]) for m, p in parts]
    fit = tx.fit(
        build(Sum(kinds, shares)), rows, method=EM(pseudocount=0), weights=weights, passes=1
    )
    assert_allclose(tx.log_prob(fit.model, rows), np.log(expected), atol=2e-4)


def test_a_deterministic_circuit_has_a_closed_form():
    circuit = circuitry.whole(circuitry.decisions(7)).circuit
    fit = tx.fit(circuit.with_parameters(0 * circuit.parameters), TRAIN, method=EM(pseudocount=0))
    gradient = jax.grad(lambda c: tx.log_prob(c, TRAIN).mean())(fit.model)
    assert fit.converged and len(fit.history) == 2
    assert_allclose(gradient.parameters, 0, atol=1e-5)


@pytest.fixture(scope="module")
def untrained():
    return tx.learning.hidden_chow_liu(KEY, TRAIN, 6, variables=SIZES)


@pytest.fixture(scope="module")
def tree_divergence():
    return divergence(tx.learning.chow_liu(TRAIN, variables=SIZES))


def test_em_never_falls(untrained, tree_divergence):
    fit = tx.fit(untrained, GAPS, method=EM(), passes=150)
    assert (np.diff(fit.history) > -1e-6 * abs(fit.history[-1])).all()
    assert divergence(fit.model) < tree_divergence


@pytest.mark.parametrize("method", [None, optax.adam(0.1)], ids=["EM", "Adam"])
def test_batches_and_held_out_rows(untrained, tree_divergence, method):
    fit = tx.fit(untrained, TRAIN, method=method, valid=VALID)
    assert fit.converged and divergence(fit.model) < tree_divergence


def test_steps_under_scan(untrained, tree_divergence):
    method, batches = StochasticEM(len(TRAIN)), np.tile(TRAIN.reshape(-1, 300, 7), (15, 1, 1))
    state, info = jax.lax.scan(method.step, method.init(KEY, untrained, batches[0]), batches)
    assert divergence(state.model) < tree_divergence
    assert_allclose(info.objective[-10:].mean(), tx.log_prob(state.model, TRAIN).sum(), 0.02)


def test_a_row_that_the_circuit_rules_out_is_named():
    circuit = circuitry.whole(circuitry.decisions(7)).circuit
    rows = np.vstack([TRAIN[:5], circuitry.every_state(SIZES)[TRUTH.argmin()]])
    with pytest.raises(tx.ImpossibleEvidence, match="row 5"):
        tx.fit(circuit, rows)


def test_strudel(tree_divergence):
    circuit = tx.learning.strudel(KEY, TRAIN, valid=VALID, splits=40, variables=SIZES)
    assert circuit.deterministic and circuit.structured_decomposable
    assert divergence(circuit) < tree_divergence
    assert tx.entropy(circuit) == pytest.approx(stats.entropy(asked(circuit).ravel()), rel=1e-5)


def test_learn_spn(tree_divergence):
    assert divergence(tx.learning.learn_spn(KEY, TRAIN, variables=SIZES)) < tree_divergence


def test_pruning_and_growing(untrained):
    fitted = tx.fit(untrained, TRAIN, valid=VALID).model
    pruned = tx.learning.prune(fitted, TRAIN, 0.4)
    assert pruned.parameter_count < 0.75 * fitted.parameter_count
    assert divergence(pruned) < divergence(fitted) + 0.05
    grown = tx.learning.grow(KEY, pruned, noise=0)
    assert grown.parameter_count > 2 * pruned.parameter_count
    assert_allclose(asked(grown), asked(pruned), rtol=1e-4)


def survey(rows, seed):
    """A table of text, Booleans and numbers with gaps, and the true log density of its rows."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(2, size=rows)
    height, owns = rng.normal(160 + 20 * kind, 4), rng.random(rows) < 0.1 + 0.8 * kind
    logs = np.log(0.5 * np.where(owns == kind, 0.9, 0.1))
    seen = rng.random(rows) < 0.9
    logs += seen * stats.norm(160 + 20 * kind, 4).logpdf(height)
    columns = {"kind": np.array(["a", "b"])[kind], "height": np.where(seen, height, np.nan)}
    return pd.DataFrame({**columns, "owns": owns}), logs


@pytest.mark.parametrize(
    "learn",
    [
        lambda table: tx.learning.learn_spn(KEY, table),
        lambda table: tx.learn_circuit(table, key=KEY, effort=0.1).model,
    ],
    ids=["LearnSPN", "learn_circuit"],
)
def test_a_table_of_mixed_columns(learn):
    circuit, (test, logs) = learn(survey(1500, 0)[0]), survey(3000, 1)
    assert np.mean(tx.log_prob(circuit, test)) == pytest.approx(logs.mean(), abs=0.04)
    assert tx.marginals(circuit, {"kind": "b"})["height"].mean == pytest.approx(180, abs=0.6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.zeros(5), "rows, variables"),
        ({"cm": [*map(str, range(150, 190)), "#DIV/0!"]}, "numbers, but also .#DIV/0!"),
        ({"a": [None, None]}, "only gaps"),
        ({"cm": [f"{n}.5" for n in range(40)] * 9}, "numbers as text"),
        (np.array([[-1, 1], [1, -1], [1, 1]]), "only -1 and 1"),
        ({"id": [f"row {n}" for n in range(5000)]}, "identifier"),
        (pd.DataFrame({"day": pd.date_range("2020-01-01", periods=3)}), "day"),
    ],
)
def test_a_table_that_cannot_be_learned_is_refused(table, message):
    with pytest.raises(tx.TractaxError, match=message):
        tx.learning.hidden_chow_liu(KEY, table)


def test_a_categorical_column_keeps_its_levels():
    table = pd.DataFrame(
        {"a": pd.Categorical([500, 2], [10, 500, 2]), "b": pd.cut([1, 4], [0, 2, 5])}
    )
    states = [own.states for own in tx.learning.hidden_chow_liu(KEY, table, 2).variables]
    assert states == [("10", "500", "2"), ("(0, 2]", "(2, 5]")]


def test_weights_count_rows():
    cells, counts = np.unique(TRAIN, axis=0, return_counts=True)
    fit = tx.learn_circuit(cells, weights=counts, variables=SIZES, effort=0.1)
    copies = tx.learn_circuit(cells.repeat(counts, axis=0), variables=SIZES, effort=0.1)
    assert_allclose(fit.model.parameters, copies.model.parameters, atol=1e-3)
    with pytest.raises(tx.EvidenceError, match="add up to 1,"):
        tx.learn_circuit(cells, weights=counts / counts.sum())


def normals(means, scale):
    return build(Sum([Leaf("x", Normal(mean, scale)) for mean in means]))


def clusters(means, scale):
    """Rows, and their mean log density."""
    x = np.random.default_rng(0).normal(np.repeat(means, 200), scale)[:, None]
    return x, np.log(stats.norm(means, scale).pdf(x).mean(axis=1)).mean()


@pytest.mark.parametrize(
    ("start", "truth", "method"),
    [
        (([0.0, 1e4], 1.0), ([0, 1e4], 0.1), None),
        (([4e4, 7e4], 9e3), ([3e4, 8e4], 3e3), optax.adam(0.1)),
    ],
)
def test_normal_leaves_fit_clusters_at_any_scale(start, truth, method):
    x, best = clusters(*truth)
    fit = tx.fit(normals(*start), x, method=method)
    assert fit.converged and np.mean(tx.log_prob(fit.model, x)) == pytest.approx(best, abs=0.02)


def test_steps_that_lose_likelihood_are_no_convergence():
    x, start = clusters([3, 8], 0.3)[0], normals([4.0, 7.0], 0.9)
    assert not tx.fit(start, x, method=optax.scale(0.01), passes=20).converged
    with pytest.raises(tx.ModelError, match="too long"):
        tx.fit(start, x, method=optax.sgd(np.inf), valid=x, passes=1)


@pytest.mark.parametrize(
    "learn", [tx.learning.learn_spn, lambda _, x: tx.learn_circuit(x, effort=0.1).model]
)
def test_an_outlier_leaves_the_other_rows_their_density(learn):
    x = np.vstack([[[1e6]], clusters([0, 0], 1.0)[0]])
    inside = np.exp(tx.log_prob(learn(KEY, x), {"0": tx.Interval(-1, 1)}))
    assert inside == pytest.approx(np.mean(abs(x) < 1), abs=0.05)


def test_grown_numeric_leaves_come_apart():
    x, best = clusters([-8, -4, 4, 8], 0.5)
    grown = tx.learning.grow(KEY, tx.fit(normals([-6.0, 6.0], 2.0), x).model)
    assert np.mean(tx.log_prob(tx.fit(grown, x).model, x)) == pytest.approx(best, abs=0.02)


def test_pruning_keeps_every_state_possible():
    terms = [
        Product([Indicator("a", a), Leaf("b", Bernoulli(p))])
        for a, p in [(0, 0.2), (0, 0.7), (1, 0.5)]
    ]
    whole = build(Sum(terms))
    pruned = tx.learning.prune(whole, np.array([[0, 0], [0, 1]]), 0.9)
    assert pruned.parameter_count < whole.parameter_count and asked(pruned).all()


def test_rows_of_another_width_are_refused(untrained):
    with pytest.raises(tx.EvidenceError):
        tx.fit(untrained, oracle.random_rows(0, SIZES[:5], 9))


def test_stochastic_em_keeps_the_mean_and_the_variance_of_its_rows():
    x, method = clusters([3, 4], 1.0)[0], StochasticEM(400, pseudocount=0)
    state = method.init(KEY, normals([0.0, 2.0, 9.0], 3.0), x)
    batches = np.tile(np.random.default_rng(0).permutation(x).reshape(10, 40, 1), (100, 1, 1))
    found = tx.marginals(jax.lax.scan(method.step, state, batches)[0].model)["x"]
    assert_allclose(found, [x.mean(), x.var()], rtol=0.01)
