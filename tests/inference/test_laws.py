"""Every verb against enumeration, for every kind of model and every way to call it."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tractax as tx
from tests import circuitry
from tests import enumeration as oracle
from tests.enumeration import assert_follows

ROWS = 40


class Case:
    def __init__(self, make, seed, soft=False, observed=None, compiled=False):
        self.tables = make(seed)
        sizes, self.model = self.tables.sizes, self.tables.model()
        self.states = oracle.random_rows(seed, sizes, ROWS)
        if observed:
            self.states = oracle.random_rows(seed, sizes, ROWS, share=1)
            self.states[:, np.setdiff1d(range(len(sizes)), observed)] = -1
        if compiled:
            self.model = tx.compile(self.model, observed=observed and [f"v{i}" for i in observed])
        named, logs = oracle.random_soft(seed, sizes, ROWS) if soft else (None, [None] * ROWS)
        self.evidence = tx.evidence(self.model, self.states, log_likelihood=named)
        self.weights = list(map(self.tables.weights, self.states, logs, strict=True))
        self.totals = np.array([weights.sum() for weights in self.weights])
        self.deterministic = getattr(self.model, "deterministic", True)
        assert (self.totals > 0).sum() >= 5


CASES = {
    "network": partial(Case, oracle.random_network, 0),
    "network, soft": partial(Case, oracle.random_network, 1, soft=True),
    "graph": partial(Case, oracle.random_graph, 2),
    "graph circuit, soft": partial(Case, oracle.random_graph, 3, soft=True, compiled=True),
    "network, observed": partial(Case, oracle.random_network, 4, observed=[1, 4], compiled=True),
    "graph, observed, soft": partial(Case, oracle.random_graph, 5, True, [0, 2, 5], True),
    "written circuit, soft": partial(Case, circuitry.written, 0, soft=True),
    "deterministic circuit": partial(Case, circuitry.deterministic, 1),
    "hidden tree": partial(Case, circuitry.hidden_tree, 2),
    "Tucker trees": partial(Case, circuitry.tucker_trees, 3),
}
CALLS = {"plain": lambda f: f, "jit": jax.jit, "vmap": partial(jax.vmap, in_axes=(None, 0))}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    with pytest.MonkeyPatch.context() as patch:
        if list(CASES).index(request.param) % 2:  # the others run with exponents
            patch.setattr("tractax.circuits.tiers.WORTH_COMPILING", 0)
        yield CASES[request.param]()


@pytest.fixture(params=CALLS)
def call(request, case):
    return lambda verb: CALLS[request.param](verb)(case.model, case.evidence)


def test_log_partition_and_log_prob(case, call):
    log_z, log_p = call(lambda model, e: (tx.log_partition(model, e), tx.log_prob(model, e)))
    assert_allclose(log_z, oracle.log(case.totals), rtol=1e-5, atol=1e-5)
    assert_allclose(log_p, oracle.log(case.totals / case.tables.weights().sum()), 1e-5, 1e-5)


def test_marginals(case, call):
    result = call(tx.marginals)
    assert_allclose(result.probs, list(map(oracle.marginals, case.weights)), atol=1e-5)
    assert_allclose(result["v3"], [oracle.conditional(w, [3]) for w in case.weights], atol=1e-5)
    assert_allclose(result.log_partition, oracle.log(case.totals), rtol=1e-5, atol=1e-5)
    assert np.all(result.converged)


def test_joint(case, call):
    table = call(lambda model, e: tx.joint(model, ["v5", "v1", "v3"], e))
    assert_allclose(table, [oracle.conditional(w, [5, 1, 3]) for w in case.weights], atol=1e-5)


@pytest.mark.parametrize("over", [None, [0, 3, 4]], ids=["all", "marginal"])
def test_most_probable(case, call, over):
    names, kept = over and [f"v{i}" for i in over], over or list(range(7))
    if over and isinstance(case.tables, circuitry.Whole):
        with pytest.raises(tx.MissingProperty, match="marginal determinism"):
            tx.most_probable(case.model, case.evidence, over=names)
        return
    best = call(lambda model, e: tx.most_probable(model, e, over=names))
    assert np.all(best.exact == case.deterministic)
    for state, log_weight, weights, row in zip(
        np.asarray(best.state), best.log_weight, case.weights, case.states, strict=True
    ):
        table = oracle.summed(weights, kept)
        if table.max() == 0:
            assert (state == -1).all() and log_weight == -np.inf
            continue
        assert (state[kept] >= 0).all()
        assert_allclose(log_weight, np.log(table[tuple(state[kept])]), rtol=1e-5, atol=1e-5)
        if case.deterministic:
            assert table[tuple(state[kept])] == pytest.approx(table.max(), rel=1e-5)
        assert_array_equal(np.delete(state, kept), np.delete(row, kept))


@pytest.mark.parametrize("mapped", [False, True], ids=["batch", "vmap"])
def test_samples_follow_the_joint_distribution(case, mapped):
    def draw(key, e):
        return tx.sample(key, case.model, e, shape=(2000,))

    if mapped:
        samples = jax.vmap(draw)(jax.random.split(jax.random.key(0), ROWS), case.evidence)
    else:
        samples = jax.jit(draw)(jax.random.key(0), case.evidence).swapaxes(0, 1)
    for drawn, weights in zip(np.asarray(samples), case.weights, strict=True):
        if weights.sum() == 0:
            assert (drawn == -1).all()
        else:
            assert_follows(drawn, weights)


@pytest.mark.parametrize("seed", range(3))
def test_ancestral_samples_follow_the_joint_distribution(seed):
    tables = oracle.random_network(seed)
    samples = tx.sample(jax.random.key(seed), tables.model(), shape=(7, 3001))
    assert samples.shape == (7, 3001, 7)
    assert_follows(np.asarray(samples).reshape(-1, 7), tables.weights())


def test_semirings(case):
    counts = np.array([np.count_nonzero(weights) for weights in case.weights])
    evaluate = partial(tx.evaluate, case.model, case.evidence)
    assert_array_equal(evaluate(semiring=tx.semirings.BOOLEAN), counts > 0)
    if not case.deterministic:
        with pytest.raises(tx.MissingProperty, match="determinism"):
            evaluate(semiring=tx.semirings.COUNTING)
        return
    assert_array_equal(evaluate(semiring=tx.semirings.COUNTING), counts)
    assert_allclose(evaluate(semiring=tx.semirings.LOG_COUNTING), oracle.log(counts), atol=1e-5)


@pytest.mark.parametrize("seed", range(10, 22))
def test_more_structures(seed, tier):
    tables = (oracle.random_network, oracle.random_graph)[seed % 2](seed, count=1 + seed % 9)
    states = oracle.random_rows(seed, tables.sizes, 60)
    expected = [oracle.marginals(tables.weights(row)) for row in states[-30:]]
    assert_allclose(tx.marginals(tables.model(), states).probs[-30:], expected, atol=1e-5)


def test_float64(x64, tier):
    case = CASES["graph circuit, soft"]()
    result = tx.marginals(case.model, case.evidence)
    assert_allclose(result.probs, list(map(oracle.marginals, case.weights)), atol=1e-13)
    assert_allclose(result.log_partition, oracle.log(case.totals), rtol=1e-13)
    best = tx.most_probable(case.model, case.evidence)
    assert_allclose(best.log_weight, oracle.log([w.max() for w in case.weights]), rtol=1e-13)
    samples = tx.sample(jax.random.key(0), case.model, case.evidence, shape=2000)
    row = case.totals.argmax()
    assert_follows(np.asarray(samples[:, row]), case.weights[row])
    tables = oracle.random_network(0)
    assert_follows(
        np.asarray(tx.sample(jax.random.key(0), tables.model(), shape=2000)), tables.weights()
    )


@pytest.mark.parametrize("batch", [(0,), (1,), (2, 3)])
def test_batch_shapes(batch):
    net, rows = tx.models.asia(), np.full((*batch, 8), -1)
    assert tx.log_prob(net, rows).shape == batch
    assert tx.marginals(net, rows)["lung"].shape == (*batch, 2)
    assert tx.joint(net, ["lung", "tub"], rows).shape == (*batch, 2, 2)
    assert tx.most_probable(net, rows).state.shape == (*batch, 8)
    assert tx.sample(jax.random.key(0), net, rows, shape=(4, 5)).shape == (4, 5, *batch, 8)
