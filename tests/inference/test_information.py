"""Entropy, divergence, mutual information and Fisher products of graphs, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tests import enumeration as oracle

NETWORK = oracle.random_network(1)


def probabilities(tables, *evidence):
    weights = tables.weights(*evidence)
    return weights / weights.sum()


def divergence(p, q):
    return special.rel_entr(probabilities(p), probabilities(q)).sum()


def dense_graph(sizes, seed):
    rng = np.random.default_rng(seed)
    scopes = [tuple(rng.permutation(len(sizes))[:2].tolist()) for _ in range(8)]
    return oracle.Tables(sizes, [(s, np.exp(rng.normal(size=np.take(sizes, s)))) for s in scopes])


@pytest.mark.parametrize("tables", [NETWORK, oracle.random_graph(3)], ids=["network", "graph"])
def test_entropy_given_each_row(tables):
    model, states = tables.model(), oracle.random_rows(0, tables.sizes, 20)
    named, logs = oracle.random_soft(0, tables.sizes, 20)
    with np.errstate(invalid="ignore"):
        right = [
            special.entr(probabilities(tables, *row)).sum()
            for row in zip(states, logs, strict=True)
        ]
    evidence = tx.evidence(model, states, log_likelihood=named)
    assert_allclose(jax.jit(tx.entropy)(tx.compile(model), evidence), right, 1e-5, 1e-6)


def test_entropy_keeps_its_digits_beside_large_potentials():
    graph = tx.FactorGraph.from_arrays([2] * 300, [(np.arange(300)[:, None], [1000.0, 1010.0])])
    assert_allclose(tx.entropy(graph), 300 * stats.entropy([1, np.exp(10)]), rtol=1e-5)
    with pytest.raises(tx.ImpossibleEvidence):
        tx.entropy(tx.models.asia(), {"tub": "yes", "either": "no"})


def test_divergence_between_structures():
    graph = dense_graph(NETWORK.sizes, 0)
    assert_allclose(tx.kl(NETWORK.model(), graph.model()), divergence(NETWORK, graph), rtol=1e-5)
    assert tx.kl(graph.model(), NETWORK.model()) == np.inf


def test_divergence_between_close_models():
    net = tx.models.asia()
    near = net.with_table("smoke", [0.5005, 0.4995])
    assert_allclose(tx.kl(net, near), stats.entropy([0.5, 0.5], [0.5005, 0.4995]), rtol=1e-3)
    assert 0 <= tx.kl(net, net) < 1e-12


def test_variables_and_states_are_matched_by_name():
    table = np.array([[1.0, 2, 3], [4, 5, 9]])
    p = tx.FactorGraph.from_tables({"a": ["x", "y"], "b": 3}, [(["a", "b"], table)])
    q = tx.FactorGraph.from_tables({"b": 3, "a": ["y", "x"]}, [(["b", "a"], table[::-1].T)])
    assert tx.kl(p, q) < 1e-12
    with pytest.raises(tx.QueryError, match="one lacks 'b'"):
        tx.kl(p, tx.FactorGraph.from_tables({"a": ["x", "y"]}, []))


def test_mutual_information():
    graph = dense_graph([2, 3, 2, 4, 2], 0)

    def entropy(*kept):
        return special.entr(oracle.conditional(graph.weights(), kept)).sum()

    right = entropy(0, 1, 4) + entropy(3, 4) - entropy(4) - entropy(0, 1, 3, 4)
    ours = tx.mutual_information(graph.model(), ["v0", "v1"], "v3", given="v4")
    assert right > 1e-3
    assert_allclose(ours, right, rtol=1e-4)
    with pytest.raises(tx.QueryError, match="as the evidence"):
        tx.mutual_information(graph.model(), "v0", "v1", given={"v4": 0})
    assert 0 <= tx.mutual_information(tx.models.asia(), "asia", "smoke") < 1e-12


def test_derivatives_and_fisher_products():
    """Against the same functions of the whole joint table."""
    tables = {"a": ((), [0.3, 0.7]), "b": ("a", [[0.2, 0.8, 0], [0.5, 0.1, 0.4]])}
    net = tx.BayesNet.from_tables({"a": 2, "b": 3}, tables)
    q = net.with_table("b", np.full((2, 3), 1 / 3))
    vector = jax.tree.map(lambda x: jnp.cos(jnp.arange(len(x), dtype=x.dtype)), net)

    def logs(net):
        return jnp.log(jnp.delete((net.table("a")[:, None] * net.table("b")).ravel(), 2))

    def enumerated(net):
        return jnp.exp(logs(net)) @ (logs(net) - logs(q) - 2 * logs(net))

    ours = jax.jit(jax.grad(lambda net: tx.kl(net, q) + 2 * tx.entropy(net)))(net)
    assert_allclose(ours.parameters, jax.jit(jax.grad(enumerated))(net).parameters, atol=1e-5)
    scores = np.asarray(jax.jit(jax.jacobian(logs))(net).parameters)
    right = scores.T @ (np.exp(logs(net)) * (scores @ vector.parameters))
    assert_allclose(tx.fisher_product(net, vector).parameters, right, atol=1e-6)
