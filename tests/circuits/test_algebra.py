"""Operations on circuits and their advanced questions, against enumeration."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tests import circuitry
from tests import enumeration as oracle
from tests.circuitry import SIZES, asked, decisions, random_root, whole
from tractax.circuits import (
    Count,
    Indicator,
    Is,
    Product,
    Sum,
    build,
    compatible,
    mixture,
    of_formula,
    product,
    restrict,
)

X = np.indices(SIZES)
ROWS = oracle.random_rows(0, SIZES, 12, 0.2)
ONES = [Is(f"v{i}", 1) for i in range(7)]
FORMULAS = [
    (
        (ONES[0] | ~Is("v4", 0, 2)) & (ONES[2] ^ ONES[6]),
        ((X[0] == 1) | (X[4] == 1)) & (X[2] != X[6]),
    ),
    (
        (Count(ONES[:3]) > Count(ONES[3:])) | (ONES[5].implies(ONES[1]) & (Count(ONES) == 2)),
        ((X[:3] == 1).sum(0) > (X[3:] == 1).sum(0))
        | (((X[5] != 1) | (X[1] == 1)) & ((X == 1).sum(0) == 2)),
    ),
]


def structured(seed):
    return whole(random_root(seed, structured=True))


def network(seed):
    rng, scopes = np.random.default_rng(seed), [(0,), *((v // 2, v) for v in range(1, 7))]
    tables = [rng.dirichlet(np.ones(SIZES[s[-1]]), [SIZES[v] for v in s[:-1]]) for s in scopes]
    own = oracle.Tables(SIZES, list(zip(scopes, tables, strict=True)), directed=True)
    return circuitry.Whole(own.model(), own.weights())


KINDS = [circuitry.written, circuitry.hidden_tree, network]


@pytest.mark.parametrize("make", [structured, circuitry.deterministic, circuitry.hidden_tree])
def test_product(make):
    first, second = make(0), make(0 if make is circuitry.hidden_tree else 1)
    assert compatible(first.circuit, second.circuit)
    both = product(first.circuit, second.circuit)
    assert_allclose(asked(both), first.table * second.table, rtol=2e-5)


def test_a_product_matches_variables_by_name():
    first = structured(0)
    terms = [Product([Indicator("new", s), Indicator("v1", 2 * s)]) for s in (0, 1)]
    both = product(first.circuit, build(Sum(terms, [0.3, 0.7])))
    other = np.array([[0.3, 0], [0, 0], [0, 0.7]])
    assert_allclose(asked(both), np.einsum("abcdefg,bh->abcdefgh", first.table, other), rtol=1e-5)


def test_circuits_that_split_their_variables_differently_have_no_product():
    first, second = structured(0).circuit, circuitry.deterministic(0).circuit
    assert not compatible(first, circuitry.written(0).circuit)
    with pytest.raises(tx.MissingProperty, match="compatibility"):
        product(first, circuitry.written(0).circuit)
    with pytest.raises(tx.MissingProperty, match="determinism"):
        tx.kl(first, second)


@pytest.mark.parametrize("makers", [KINDS, [circuitry.hidden_tree] * 3], ids=["any", "layered"])
def test_mixture(makers):
    parts, weights = [make(n) for n, make in enumerate(makers)], [0.2, 0.5, 0.3]
    expected = sum(w * p.table / p.table.sum() for w, p in zip(weights, parts, strict=True))
    assert_allclose(asked(mixture([p.circuit for p in parts], weights)), expected, rtol=2e-5)


def test_entropy_and_kl():
    p, q, sparse = whole(decisions(0)), whole(decisions(1, zeros=0)), whole(decisions(2, zeros=0.4))
    rows = [row for row in ROWS if p.weights(row).any()]
    expected = [stats.entropy(p.weights(row).ravel()) for row in rows]
    assert_allclose(tx.entropy(p.circuit, np.array(rows)), expected, atol=1e-5)
    assert_allclose(tx.kl(p.circuit, q.circuit), special.rel_entr(p.table, q.table).sum(), 1e-5)
    assert tx.kl(q.circuit, sparse.circuit) == np.inf
    assert tx.kl(p.circuit, p.circuit) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("make", KINDS)
def test_moments(make):
    own, values = make(2), X.reshape(7, -1)[[4, 0, 1]]
    rows = np.array([row for row in ROWS if own.weights(row).any()])
    found = tx.moments(own.circuit, ["v4", "v0", "v1"], rows)
    for row, mean, covariance in zip(rows, *found, strict=True):
        weights = own.weights(row).ravel()
        assert_allclose(mean, np.average(values, 1, weights), atol=1e-5)
        assert_allclose(covariance, np.cov(values, aweights=weights, bias=True), atol=1e-5)


@pytest.mark.parametrize("make", KINDS)
def test_formulas_and_counts(make):
    own = make(3)
    rows = np.array([row for row in ROWS if own.weights(row).any()])
    tables = np.array([own.weights(row) / own.weights(row).sum() for row in rows])
    for formula, holds in FORMULAS:
        assert_allclose(tx.probability(own.circuit, formula, rows), tables[:, holds].sum(1), 1e-5)
    values, probs = tx.count_distribution(own.circuit, Count(ONES[:4]) - Count(ONES[3:]), rows)
    difference = (X[:4] == 1).sum(0) - (X[3:] == 1).sum(0)
    assert_allclose(probs.T, [tables[:, difference == n].sum(1) for n in values], atol=1e-6)


@pytest.mark.parametrize(("formula", "holds"), FORMULAS)
def test_the_most_probable_state_under_a_formula(formula, holds):
    own = circuitry.deterministic(3)
    as_circuit = of_formula(formula, own.circuit)
    assert as_circuit.deterministic
    assert_allclose(asked(as_circuit), holds, rtol=1e-6)
    for both in (restrict(own.circuit, formula), product(own.circuit, as_circuit)):
        best = tx.most_probable(both)
        assert best.exact
        assert (own.table * holds)[tuple(best.state)] == pytest.approx(own.table[holds].max())


def test_a_formula_that_never_holds():
    own, never = circuitry.deterministic(3).circuit, ONES[0] & ~ONES[0]
    assert tx.probability(own, never) == 0
    with pytest.raises(tx.ImpossibleEvidence):
        tx.most_probable(restrict(own, never))


def test_a_formula_is_not_a_python_truth_value():
    with pytest.raises(tx.QueryError, match="write &"):
        _ = ONES[0] and ONES[1]


def test_marginal_map_over_the_first_decisions():
    own = circuitry.deterministic(5)
    best = tx.most_probable(own.circuit, {"v5": 1}, over=["v0", "v1", "v2"])
    table = oracle.summed(own.weights([-1] * 5 + [1, -1]), [0, 1, 2])
    assert best.exact and best.state[3] == -1
    assert_allclose([np.exp(best.log_weight), table[tuple(best.state[:3])]], table.max(), 1e-5)


def test_the_gradient_of_a_formula_passes_through_the_new_circuit():
    own, (formula, holds) = structured(1).circuit, FORMULAS[0]
    states = circuitry.every_state(SIZES)[holds.ravel()]
    found = jax.jit(jax.grad(lambda c: tx.probability(c, formula)))(own)
    expected = jax.grad(lambda c: jax.numpy.exp(tx.log_prob(c, states)).sum())(own)
    assert_allclose(found.parameters, expected.parameters, atol=1e-6)


def test_a_formula_whose_parts_are_shared_forty_deep():
    net, smokes = tx.models.asia(), Is("smoke", "yes")
    formula = smokes
    for _ in range(40):
        formula = Count(formula, formula) == 2
    assert tx.probability(net, formula) == pytest.approx(0.5)
