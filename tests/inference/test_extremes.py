"""Weights of exactly zero, and logarithms far larger than float32 has digits for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx

pytestmark = pytest.mark.usefixtures("tier")
ASIA, PATIENT = tx.models.asia(), {"smoke": "yes", "xray": "yes"}
STEP = np.log([[0.6, 0.4], [0.9, 0.1]])


def risk(false_alarms):
    table = jnp.array([[0.98, 0.02], [false_alarms, 1 - false_alarms]])
    return tx.marginals(ASIA.with_table("xray", table), PATIENT)["lung"][0]


def risk_given_weight(weight):
    evidence = tx.evidence(ASIA, {"smoke": "yes"}, likelihood={"xray": [1, weight]})
    return tx.marginals(ASIA, tx.evidence(ASIA, evidence, likelihood={"xray": [2, 1]}))["lung"][0]


def expected_risk(abnormal_if_ill, abnormal_if_well):
    well = 0.9 * (1 - 0.0104)
    return 0.1 * abnormal_if_ill / ((1 - well) * abnormal_if_ill + well * abnormal_if_well)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (risk, lambda t: expected_risk(0.98, t)),
        (risk_given_weight, lambda t: expected_risk(1.96 + 0.02 * t, 0.1 + 0.95 * t)),
    ],
)
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_derivatives_at_a_weight_of_zero(found, expected, mode):
    def with_derivatives(function):
        return jax.jit(
            jax.vmap(lambda t: (function(t), mode(function)(t), mode(jax.grad(function))(t)))
        )

    points = jnp.array([0, 0.3, 1])
    assert_allclose(with_derivatives(found)(points), with_derivatives(expected)(points), rtol=2e-4)


def test_a_zero_that_is_differentiated_is_still_a_zero():
    def answers(chance):
        net = ASIA.with_table("smoke", jnp.array([chance, 1 - chance]))
        count = tx.evaluate(jax.lax.stop_gradient(net), PATIENT, semiring=tx.semirings.COUNTING)
        return tx.log_prob(net, PATIENT), net.table("smoke")[0], net.logits("smoke")[0], count

    values, slopes = jax.jvp(answers, (0.0,), (1.0,))
    assert_allclose(values, [-np.inf, 0, -np.inf, 0])
    assert_allclose(slopes, [0, 1, 0, 0])


@pytest.mark.parametrize("large", [1e4, 2e7, 1e9])
def test_large_logarithms_cost_no_digits(large):
    factors = [("a", [0, -large]), ("ab", STEP), ("bc", STEP)]
    chain = tx.FactorGraph.from_tables(dict.fromkeys("abc", 2), [(list(s), t) for s, t in factors])
    assert_allclose(tx.marginals(chain, {"a": 1})["c"], [0.63, 0.37], rtol=1e-5)
    assert tx.most_probable(chain, {"a": 1}).state.tolist() == [1, 0, 0]

    torn = chain.with_log_tables({1: STEP + np.array([[-np.inf], [0]])})
    assert_allclose(tx.log_prob(torn, {"b": 1}), np.log(0.1), rtol=1e-5)

    uneven = tx.FactorGraph.from_tables({"a": 2, "b": 2}, [(("a", "b"), [STEP[0], [large] * 2])])
    answer = tx.marginals(uneven, tx.evidence(uneven, {"a": 0}, log_likelihood={"a": [0, large]}))
    assert_allclose([*answer["b"], answer.log_partition], [0.6, 0.4, 0], atol=1e-6)


def test_a_logarithm_without_any_digits_gives_nan():
    graph = tx.FactorGraph.from_tables({"a": 2, "b": 2}, [("a", [0, -1e30]), (("a", "b"), STEP)])
    probs = tx.marginals(graph, {"a": np.arange(2)})["b"]
    assert_allclose(probs, [[0.6, 0.4], [np.nan, np.nan]], rtol=1e-5)
