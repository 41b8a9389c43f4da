"""Layered circuits: the matrix products against the formula, in easy and extreme cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tractax as tx
from tests import circuitry
from tests import enumeration as oracle
from tests.circuitry import SIZES, asked, frame, layered

KEY = jax.random.key(0)
PIXELS = [2] * 9
STRUCTURES = {
    "quad": lambda: tx.learning.quad_tree(KEY, frame(0, PIXELS), (3, 3), 3),
    "quad, Tucker": lambda: tx.learning.quad_tree(KEY, frame(0, PIXELS), (3, 3), 2, layer="tucker"),
    "Poon-Domingos": lambda: tx.learning.poon_domingos(KEY, frame(0, PIXELS), (3, 3), 2, step=1),
    "shallow trees": lambda: tx.learning.random_trees(KEY, frame(0, [2] * 11), 3, depth=1),
    "many states": lambda: tx.learning.hidden_chow_liu(KEY, frame(0, [12, 2, 9], 200), 3),
    "one column": lambda: tx.learning.hidden_chow_liu(KEY, frame(0, [3]), 2),
}


def slope(circuit, direction, function, step=1e-4):
    """Of a function of the joint table, by a central difference in float64."""
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: jnp.asarray(x, float), circuit)
        ends = [wide.with_parameters(wide.parameters + s * direction) for s in (step, -step)]
        return (function(layered(ends[0])) - function(layered(ends[1]))) / (2 * step)


@pytest.mark.parametrize("name", STRUCTURES)
def test_marginals_and_gradients(name):
    own = layered(circuit := STRUCTURES[name]())
    rows = oracle.random_rows(1, own.sizes, 9, 0.6)
    assert own.table.sum() == pytest.approx(1)
    found = tx.marginals(circuit, rows)
    assert_allclose(found.probs, [oracle.marginals(own.weights(x)) for x in rows], atol=1e-5)
    direction = np.random.default_rng(0).normal(size=circuit.parameter_count)
    expected = slope(circuit, direction, lambda c: sum(np.log(c.weights(x).sum()) for x in rows))
    gradient = jax.grad(lambda c: tx.log_prob(c, rows).sum())(circuit)
    assert gradient.parameters @ direction == pytest.approx(expected, abs=1e-4)


def test_weights_hundreds_of_nats_apart():
    circuit = circuitry.hidden_tree(0).circuit
    own = layered(circuit := circuit.with_parameters(60 * circuit.parameters))
    states = circuitry.every_state(SIZES)
    assert 0 < own.table.min() < 1e-60
    assert_allclose(tx.log_prob(circuit, states), np.log(own.table).ravel(), 1e-5, 1e-5)
    row = np.where(np.arange(7) < 5, states[own.table.argmin()], -1)
    assert_allclose(tx.marginals(circuit, row).probs, oracle.marginals(own.weights(row)), atol=1e-4)


def test_a_log_likelihood_below_minus_five_thousand():
    rows = np.random.default_rng(0).integers(0, 256, (4, 1000))
    circuit = tx.learning.random_trees(KEY, 0 * rows, 4, repetitions=1, variables=[256] * 1000)
    regions, (matrices, tables) = circuit.structure, map(np.float64, circuit.model.logits)
    tables = special.log_softmax(tables.reshape(1000, 256, 4), axis=1)
    logs = {~n: tables[n, rows[:, v]] for n, v in enumerate(regions.leaf_variables)}
    for n, matrix in enumerate(special.softmax(matrices.reshape(-1, 4, 4), axis=1)):
        total = sum(logs[x] for x in regions.partitions[n][0])
        logs[n] = special.logsumexp(total[:, :, None], axis=1, b=matrix)
    assert logs[n].max() < -5000
    assert_allclose(tx.log_prob(circuit, rows), logs[n][:, 0], rtol=1e-6)


def test_parameters_for_each_row():
    circuit, rows = circuitry.hidden_tree(0).circuit, oracle.random_rows(0, SIZES, 3, 0.7)
    outputs = jax.random.normal(KEY, (3, circuit.parameter_count))

    def score(parameters, row):
        return tx.log_prob(circuit.with_parameters(parameters), row)

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(score)))(outputs, rows)
    direction = np.random.default_rng(0).normal(size=circuit.parameter_count)
    for output, row, value, gradient in zip(outputs, rows, values, gradients, strict=True):

        def expected(own, row=row):
            return np.log(own.weights(row).sum())

        own = circuit.with_parameters(output)
        assert value == pytest.approx(expected(layered(own)), rel=1e-5)
        assert gradient @ direction == pytest.approx(slope(own, direction, expected), abs=1e-4)


def test_soft_evidence_and_many_tiles():
    own = circuitry.tucker_trees(0)
    named, logs = oracle.random_soft(0, SIZES, 5)
    found = tx.marginals(own.circuit, tx.evidence(own.circuit, log_likelihood=named))
    tables = [own.weights(None, x) for x in logs]
    assert_allclose(found.log_partition, oracle.log([x.sum() for x in tables]), 1e-5, 1e-5)
    assert_allclose(found.probs, list(map(oracle.marginals, tables)), atol=1e-5)
    states = np.tile(circuitry.every_state(SIZES), (41, 1))
    assert_allclose(np.exp(tx.log_prob(own.circuit, states)), np.tile(own.table.ravel(), 41), 1e-5)
    assert_allclose(asked(own.circuit), own.table, rtol=1e-5)
