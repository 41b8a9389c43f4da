"""Rows that are answered in groups come back in their places."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.inference import grouping, lowering


@pytest.mark.parametrize("make", [oracle.random_network, oracle.random_graph])
def test_groups_change_no_answer(make, monkeypatch):
    tables, plans = make(2), []
    model, states = tables.model(), oracle.random_rows(0, tables.sizes, 150)
    named, logs = oracle.random_soft(0, tables.sizes, 150)
    evidence = tx.evidence(
        model,
        states.reshape(3, 50, -1),
        log_likelihood={name: soft.reshape(3, 50, -1) for name, soft in named.items()},
    )
    monkeypatch.setattr(lowering, "WORTH_A_PLAN", 10 * tx.compile(model).plan.term_count)
    grouping.answered(lambda circuit, e: plans.append(circuit.plan) or e.states, model, evidence)
    assert 1 < len(set(plans)) < 5

    weights = list(map(tables.weights, states, logs, strict=True))
    probs = tx.marginals(model, evidence).probs
    assert_allclose(probs.reshape(150, -1), list(map(oracle.marginals, weights)), atol=1e-5)
    shares = [row.sum() / tables.weights().sum() for row in weights]
    assert_allclose(tx.log_prob(model, evidence).ravel(), oracle.log(shares), 1e-5, 1e-5)
    heaviest = oracle.log(np.max(weights, axis=tuple(range(1, 8))))
    assert_allclose(tx.most_probable(model, evidence).log_weight.ravel(), heaviest, 1e-5, 1e-5)
