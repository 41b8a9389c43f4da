"""Mean field: a lower bound at every iteration, at the textbook's fixed point."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.inference import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::tractax.NotConverged")


def product_bound(weights, probs, sizes):
    parts = np.split(np.float64(probs), np.cumsum(sizes)[:-1])
    joint = np.einsum(*[x for v, own in enumerate(parts) for x in (own, [v])], range(len(sizes)))
    kept = joint > 0
    return joint[kept] @ (oracle.log(weights[kept]) - np.log(joint[kept]))


def test_the_bounds_rise_with_iterations_and_blocks_and_stay_below():
    tables = oracle.random_graph(2)
    rows = oracle.random_rows(2, tables.sizes, 30, 0.15)
    weights = list(map(tables.weights, rows))
    exact = oracle.log([own.sum() for own in weights])
    early, late, blocks = (
        tx.marginals(tables.model(), rows, method=own)
        for own in (MeanField(1), MeanField(), MeanField(blocks="trees"))
    )
    ladder = np.stack([early.log_partition, late.log_partition, blocks.log_partition, exact])
    assert (ladder[:, exact == -np.inf] == -np.inf).all()
    ladder = ladder[:, exact > -np.inf]
    assert (np.diff(ladder, axis=0) > -1e-4).all() and (ladder[2] > ladder[1] + 0.01).any()
    for row in np.flatnonzero(exact > -np.inf):
        own = product_bound(weights[row], late.probs[row], tables.sizes)
        assert late.log_partition[row] == pytest.approx(own, abs=1e-4)


def test_one_block_is_exact():
    tables = oracle.random_graph(2)
    found = tx.marginals(tables.model(), method=MeanField(blocks=[[f"v{v}" for v in range(7)]]))
    assert_allclose(found.probs, oracle.marginals(tables.weights()), atol=1e-5)
    assert_allclose(found.log_partition, np.log(tables.weights().sum()), 1e-5)


def test_a_zero_in_a_block_is_worse_than_any_potential():
    graph = tx.FactorGraph.from_arrays([2, 2], [([[0, 1]], [[-2e4, -np.inf], [-2e4, -2e4]])])
    assert_allclose(
        tx.log_partition(graph, method=MeanField(blocks="trees")), np.log(3) - 2e4, 1e-6
    )


def test_a_dense_model_that_would_oscillate_settles_and_has_its_gradient():
    rng, edges = np.random.default_rng(0), np.array(list(itertools.combinations(range(30), 2)))
    couplings, fields = rng.normal(-0.3, 0.1, len(edges)), rng.normal(size=30)

    def bound(fields):
        found = tx.marginals(tx.models.ising(edges, couplings, fields), method=MeanField(300))
        return found.log_partition, found

    gradient, found = jax.jit(jax.grad(bound, has_aux=True))(fields)
    spins, matrix = np.diff(found.probs.reshape(30, 2))[:, 0], np.zeros((30, 30))
    matrix[*edges.T] = couplings
    assert found.converged
    assert_allclose(spins, np.tanh(fields + (matrix + matrix.T) @ spins), atol=1e-4)
    assert_allclose(gradient, spins, atol=1e-3)
