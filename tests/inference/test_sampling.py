"""Every sampler against enumeration, and the diagnostics against chains that are known to fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax import inference as methods

KEY = jax.random.key(0)
GRAPH, NETWORK = oracle.random_graph(5, zeros=0.05), oracle.random_network(3, zeros=0.1)


def pairwise(labels, couplings):
    rng, edges = np.random.default_rng(0), tx.models.grid_edges((2, 3))
    own = [((v,), rng.random(labels) + 0.2) for v in range(6)]
    pairs = [(tuple(e), np.exp(c * np.eye(labels))) for e, c in zip(edges, couplings, strict=True)]
    return oracle.Tables([labels] * 6, own + pairs)


GLASS, POTTS = pairwise(2, np.linspace(-1.5, 1.5, 7)), pairwise(3, np.linspace(0, 1.5, 7))


def lopsided(key, state):
    """One variable goes to state k with a chance in proportion to k + 1."""
    first, second = jax.random.split(key)
    v, logs = jax.random.randint(first, (), 0, len(state)), jnp.log(jnp.arange(1.0, 4))
    new = jax.random.categorical(second, logs)
    return state.at[v].set(new), logs[state[v]] - logs[new]


SAMPLERS = {
    "bits": (GLASS, methods.Gibbs(2000, 50)),
    "tables": (GRAPH, methods.Gibbs(4000, 50)),
    "blocks": (POTTS, methods.Gibbs(400, 50, blocks=[["v0", "v1", "v3", "v4"]])),
    "tempering": (NETWORK, methods.ParallelTempering(3000, 50, temperatures=4)),
    "glass clusters": (GLASS, methods.SwendsenWang(2000, 50)),
    "Potts clusters": (POTTS, methods.SwendsenWang(2000, 50)),
    "proposals": (POTTS, methods.MetropolisHastings(20_000, 50, proposal=lopsided)),
    "weighting": (NETWORK, methods.LikelihoodWeighting(100_000)),
    "importance": (GLASS, methods.ImportanceSampling(pairwise(2, np.zeros(7)).model(), 100_000)),
    "annealing": (GRAPH, methods.AnnealedImportance(10, 50_000)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_draws_and_frequencies_follow_the_posterior(name):
    tables, method = SAMPLERS[name]
    row, logs = np.full(len(tables.sizes), -1), np.zeros(sum(tables.sizes))
    row[3], logs[0] = 0, 0.7
    soft = {"v0": logs[: tables.sizes[0]]}
    weights = tables.weights(row, logs)
    evidence = tx.evidence(model := tables.model(), row, log_likelihood=soft)
    # With the draws that `tx.sample` will keep, so that one program serves both.
    found = tx.marginals(model, evidence, method=method._keeping(4000), key=KEY)
    assert found.converged
    draws = tx.sample(KEY, model, evidence, shape=4000, method=method)
    oracle.assert_follows(np.asarray(draws), weights)
    exact = oracle.marginals(weights).clip(0, 1)
    assert (abs(found.probs - exact) <= 5 * np.sqrt(exact * (1 - exact) / found.ess) + 2e-6).all()
    if isinstance(found, methods.WeightedMarginals):
        assert abs(found.log_partition - np.log(weights.sum())) < 5 / np.sqrt(found.ess)


def test_the_effective_size_is_that_of_a_chain_of_known_correlation():
    """Two spins, drawn in turn: each is correlated tanh(J)² with its last value."""
    found = tx.marginals(tx.models.ising((2,), 1.0), method=methods.Gibbs(10_000, 64), key=KEY)
    rho = np.tanh(1) ** 2
    assert_allclose(found.ess, 8000 * 64 * (1 - rho) / (1 + rho), 0.25)
    assert_allclose(found.rhat, 1, atol=0.002)
    assert np.isnan(found.log_partition)


@pytest.mark.optimised
def test_clusters_give_the_energy_of_the_critical_torus():
    edges = tx.models.grid_edges((32, 32), periodic=True)

    def energy(state):
        return -((2 * state - 1)[edges].prod(axis=1)).sum() / 1024

    method = methods.SwendsenWang(5000, 4, statistic=energy)
    found = tx.marginals(tx.models.ising(edges, np.log1p(2**0.5) / 2), method=method, key=KEY)
    mean, error = found.statistic
    assert found.converged and error < 0.003 and abs(mean + 1.43366) < 3 * error


def test_chains_that_zeros_hold_fast_say_so_even_if_they_agree():
    """One chain cannot be apart from another, and never changes `either`."""
    with pytest.warns(tx.NotConverged, match="ParallelTempering"):
        found = tx.marginals(tx.models.asia(), method=methods.Gibbs(chains=1, keep=50), key=KEY)
    assert not found.converged and found.rhat.max() < 1.05 and found["either"].max() == 1
    assert found.to_arviz(["lung"]).posterior["lung"].shape == (1, 50)


def test_blocks_that_a_zero_holds_fast_say_so():
    graph = tx.FactorGraph.from_arrays([2, 2], [([[0, 1]], oracle.log(np.eye(2)))])
    with pytest.warns(tx.NotConverged):
        tx.marginals(graph, method=methods.Gibbs(20, 1, blocks=[["0"], ["1"]]), key=KEY)


def test_annealing_finds_the_mode_that_the_fields_alone_would_hide():
    graph = tx.models.ising(np.transpose(np.tril_indices(10, -1)), 1.0, np.r_[-9, [0.8] * 9])
    found = tx.log_partition(graph, method=methods.AnnealedImportance(), key=KEY)
    assert abs(found - np.logaddexp(46.8, 43.2)) < 0.3


def test_chains_that_are_stuck_apart_say_so():
    with pytest.warns(tx.NotConverged):
        found = tx.marginals(tx.models.ising((3, 3), 5.0), method=methods.Gibbs(100), key=KEY)
    assert not found.converged and found.rhat.max() > 2


def test_the_weights_give_the_gradient_and_chains_refuse_one():
    model, method = GLASS.model(), methods.AnnealedImportance(10, 20_000)
    found = jax.jit(jax.grad(lambda own: tx.log_partition(own, method=method, key=KEY)))(model)
    exact = [oracle.conditional(GLASS.weights(), scope).ravel() for scope, _ in GLASS.factors]
    assert_allclose(found.parameters, np.concatenate(exact), atol=0.02)
    with pytest.raises(tx.QueryError, match="no derivative"):
        jax.grad(lambda own: tx.marginals(own, method=methods.Gibbs(), key=KEY).probs[0])(model)


def test_evidence_that_no_draw_meets_is_not_called_impossible():
    net = tx.BayesNet.from_tables({"a": 2, "b": 2}, {"a": ((), [1, 1e-9]), "b": ("a", np.eye(2))})
    with pytest.warns(tx.NotConverged, match="samples="):
        found = tx.marginals(net, {"b": 1}, method=methods.LikelihoodWeighting(100), key=KEY)
    assert found.ess == 0 and not np.isnan(found.probs).any()


@pytest.mark.parametrize(
    ("method", "key", "message"),
    [
        (methods.Gibbs(), None, "key="),
        (methods.SwendsenWang(), KEY, "another form"),
        (methods.LikelihoodWeighting(), KEY, "needs a BayesNet"),
        (methods.GraphCut(), KEY, "answers most_probable"),
        (methods.Gibbs(blocks=[["v0"], ["v0"]]), KEY, "two blocks"),
    ],
)
def test_a_method_that_does_not_suit_is_refused(method, key, message):
    with pytest.raises(tx.QueryError, match=message):
        tx.marginals(pairwise(3, -np.ones(7)).model(), method=method, key=key)
