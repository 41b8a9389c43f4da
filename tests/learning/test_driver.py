"""How `tx.fit` feeds a method, and when it stops."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tractax import expfam as ef
from tractax.blocks import Global, Input, Model, Observed
from tractax.inference import SVI, Memoised

rate = Global("rate", ef.Gamma(2, 1))
MODEL = Model(rate, Observed("counts", ef.Poisson, rate))
COUNTS = np.sort(np.random.default_rng(0).poisson(4, 103))


def pieces():
    return (COUNTS[n : n + 26] for n in range(0, 103, 26))


def assert_exact(fit, rtol=1e-5):
    assert_allclose(jax.tree.leaves(fit.model["rate"]), [2 + COUNTS.sum(), 104], rtol=rtol)


def test_every_row_counts_once_whatever_the_source():
    assert_exact(tx.fit(MODEL, COUNTS, method=Memoised(), batch_size=26))
    assert_exact(tx.fit(MODEL, pieces, method=Memoised(4)))
    assert_exact(tx.fit(MODEL, [{"counts": x} for x in pieces()], method=Memoised(4)))
    once = tx.fit(MODEL, pieces(), method=SVI(103, lambda step: 1 / (step + 1)))
    assert len(once.history) == 4
    assert not once.converged
    assert_exact(once, rtol=0.01)
    assert_exact(tx.fit(MODEL, COUNTS, method=SVI(), batch_size=26), rtol=0.01)
    stack = tx.learning.batches(jax.random.key(0), MODEL, np.arange(103), 26)
    assert sorted(stack.columns["counts"][stack.weights > 0]) == list(range(103))


def test_a_short_last_batch_says_less():
    fit = tx.fit(MODEL, iter([np.full(26, 4), np.array([30])]), method=SVI(27, 1.0))
    assert_allclose(fit.model["rate"].mean, 5, rtol=0.05)


def test_a_bad_value_is_named_by_its_row_in_the_whole_data():
    counts = np.where(np.arange(103) == 60, -1, COUNTS)
    stream = (counts[n : n + 26] for n in range(0, 103, 26))
    for data, options in [
        (counts, {"method": SVI(), "batch_size": 26}),
        (stream, {"method": SVI(103)}),
    ]:
        with pytest.raises(tx.EvidenceError, match=r"row 60 of 'counts' holds -1"):
            tx.fit(MODEL, data, **options)
    state = SVI(103).init(jax.random.key(0), MODEL, COUNTS[:26])
    assert np.isnan(jax.jit(SVI(103).step)(state, counts[52:78])[1].objective)


def test_bad_inputs_are_named():
    rates = Global("rates", ef.Gamma(2, 1), plate=2)
    model = Model(rates, Observed("y", ef.Poisson, rates[Input("group")], exposure=Input("time")))
    good = {"y": np.ones(3), "group": np.array([0.0, 1.0, 1.0]), "time": np.ones(3)}
    for change, reason in [
        ({"group": np.array([0.0, 2.0, 1.0])}, "row 1 of 'group' holds 2.*0 to 1"),
        ({"group": np.array([0.0, 1.0, -1.0])}, "row 2 of 'group'"),
        ({"time": np.array([np.nan, 1, 1])}, "row 0 of 'time' holds nan"),
        ({"time": np.ones(2)}, "differ in their numbers of rows"),
        ({"y": np.ones((3, 2))}, r"needs the shape \[rows\]"),
    ]:
        with pytest.raises(tx.EvidenceError, match=reason):
            tx.fit(model, good | change)
    fit = tx.fit(model, good, fixed="rates")
    assert_allclose(fit.model["rates"].concentration, 2)


def test_held_out_rows_choose_the_model():
    first = tx.fit(MODEL, np.full(103, 9))
    options = {"method": SVI(step_size=0.02), "batch_size": 26, "tolerance": 0}
    fit = tx.fit(first.model, COUNTS, valid=np.full(26, 7), **options)
    assert fit.converged
    assert_allclose(fit.model["rate"].mean, 7, atol=0.2)


def test_a_regression_far_from_zero_is_right_or_not_converged():
    spread, noise = Global("spread", ef.Gamma(1, 1)), Global("noise", ef.Gamma(1, 1))
    level, slope = (
        Global("level", ef.Normal, loc=0, precision=spread),
        Global("slope", ef.Normal(0, 10)),
    )
    model = Model(
        spread,
        noise,
        level,
        slope,
        Observed("y", ef.Normal, loc=Input("x") * slope + level, precision=noise),
    )
    x, e = np.random.default_rng(1).normal(size=(2, 500))
    fit = tx.fit(model, {"x": x, "y": 1e4 + 2 * x + e / 2})
    assert fit.converged
    assert_allclose(fit.model["slope"].loc, 2, atol=0.1)
    assert not tx.fit(model, {"x": x + 500, "y": 2 * x + e / 2}, passes=100).converged


def test_misuse():
    for data, options, reason in [
        (pieces(), {}, "a stream of batches needs"),
        (pieces(), {"method": SVI()}, "SVI needs rows="),
        (pieces, {"method": Memoised(5)}, "told of 5 batches, but the stream has 4"),
        (COUNTS, {"batch_size": 10}, "takes all the rows at once"),
        (COUNTS, {"fixed": "rat"}, "no global block 'rat'"),
        (COUNTS, {"method": SVI}, "method must be"),
    ]:
        with pytest.raises(tx.QueryError, match=reason):
            tx.fit(MODEL, data, **options)


def test_a_long_run_shows_progress(monkeypatch, capsys):
    tx.fit(MODEL, COUNTS)
    assert not capsys.readouterr().err
    monkeypatch.setattr("tractax.learning.driver._QUIET_SECONDS", 0)
    tx.fit(MODEL, COUNTS)
    assert "CoordinateAscent" in capsys.readouterr().err


def test_doubles(x64):
    fit = tx.fit(Model(rate, Observed("counts", ef.Poisson, rate)), COUNTS)
    exact = ef.log_marginal_likelihood(ef.Gamma(2, 1), ef.Poisson, COUNTS)
    assert_allclose(fit.history[-1], exact, rtol=1e-12)
