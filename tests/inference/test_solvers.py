"""Graph cuts and integer programs against enumeration, and against each other."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import enumeration as oracle
from tractax.inference import GraphCut, IntegerProgram


def submodular(seed):
    rng, factors = np.random.default_rng(seed), []
    for pair in itertools.combinations(range(7), 2):
        logs = rng.normal(0, 1, (2, 2))
        logs[0, 0] += max(0, logs[0, 1] + logs[1, 0] - logs.trace())
        factors.append((pair, np.exp(logs) * [[1, rng.random() > 0.2], [1, 1]]))
    return oracle.Tables([2] * 7, factors + [((v,), np.exp([0, 2.5])) for v in range(7)])


@pytest.mark.parametrize(
    ("tables", "method"),
    [(submodular(n), GraphCut()) for n in range(3)]
    + [(oracle.random_graph(n), IntegerProgram()) for n in range(3)],
)
def test_the_state_is_the_heaviest(tables, method):
    rows = oracle.random_rows(0, tables.sizes, 20)
    found = tx.most_probable(tables.model(), rows, method=method)
    best = oracle.log([tables.weights(row).max() for row in rows])
    assert_allclose(found.log_weight, best, 1e-5, 1e-5)
    assert found.exact.all() and not found.gap.any()
    for state, weight in zip(np.asarray(found.state), best, strict=True):
        assert state.max() == -1 or np.log(tables.weights()[*state]) == pytest.approx(weight)
        assert (state.max() == -1) == (weight == -np.inf)


def test_a_cut_resolves_fields_far_below_its_largest():
    fields = np.random.default_rng(0).normal(0, 1e-6, (12, 12))
    fields[0, :2] = 1e20, -1e4
    found = tx.most_probable(tx.models.ising((12, 12), 0.0, fields), method=GraphCut())
    assert (found.state == (fields.ravel() > 0)).all()


def test_a_cut_takes_a_table_that_rules_a_state_out():
    for table in ([[0, 1], [-np.inf] * 2], [[-np.inf] * 2, [1, 0]], [[-np.inf, 1], [-np.inf, 0]]):
        graph = tx.FactorGraph.from_arrays([2, 2], [([[0, 1]], table)])
        assert tx.most_probable(graph, method=GraphCut()).log_weight == 1


def test_no_expansion_gains_after_alpha_expansion():
    rng, edges = np.random.default_rng(0), tx.models.grid_edges((3, 3))
    fields = rng.normal(size=(9, 4))
    found = tx.most_probable(tx.models.truncated(edges, fields, 0.6, 2), method=GraphCut())
    masks = np.array(list(np.ndindex(*[2] * 9)))
    moves = np.concatenate([np.where(masks, label, found.state) for label in range(4)])
    costs = np.minimum(abs(np.diff(moves[:, edges])), 2).sum(axis=(1, 2))
    assert found.log_weight == pytest.approx((fields[range(9), moves].sum(1) - 0.6 * costs).max())
    assert found.converged and not found.exact
    with pytest.raises(tx.QueryError, match="not a metric"):
        tx.most_probable(tx.models.potts(edges, fields, -0.6), method=GraphCut())


def test_a_program_that_runs_out_of_time_reports_its_gap():
    edges = np.array(list(itertools.combinations(range(60), 2)))
    glass = tx.models.ising(edges, np.random.default_rng(0).normal(size=len(edges)))
    with pytest.warns(tx.NotConverged, match="seconds="):
        found = tx.most_probable(glass, method=IntegerProgram(0.3))
    assert not found.exact and found.gap > 0 and found.state.min() >= 0
