import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tests.loops import assert_rises
from tractax import expfam as ef
from tractax.models import DirichletProcess, GaussianMixture, Mixture

ROWS = 300


def blobs(seed=0, apart=8.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=ROWS)
    return apart * np.eye(3)[labels] + rng.normal(size=(ROWS, 3)), labels


def assert_clusters(model, x, labels):
    found = np.asarray(tx.marginals(model, x)["cluster"]).argmax(axis=1)
    assert len(set(zip(found, labels, strict=True))) == len(set(found)) == len(set(labels))


UNSCALED = {
    "centred at 1e4": lambda x: x + 1e4,
    "in units far apart": lambda x: x * [1e-6, 1, 1e6],
    "a constant column": lambda x: np.c_[x[:, :2], np.full(ROWS, 1e4)],
    "a repeated column": lambda x: x[:, [0, 1, 1]],
}


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_defaults_need_no_scaling(covariance):
    x, labels = blobs(apart=12)
    for change in UNSCALED.values():
        fit = tx.fit(GaussianMixture(3, covariance), change(x))
        assert fit.converged
        assert_clusters(fit.model, change(x), labels)
    for rows in np.ones((ROWS, 3)), np.tile(x[:2], (ROWS // 2, 1)):  # which leave components empty
        fit = tx.fit(GaussianMixture(3, covariance), rows)
        assert np.isfinite(fit.history).all()
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.model))
        assert fit.model.sizes.min() < 1e-3


def test_clusters_far_apart_keep_their_widths():
    x, labels = blobs(apart=1e4)
    model = tx.fit(GaussianMixture(3), x).model
    for mean, covariance in zip(model.means, model.covariances, strict=True):
        assert_allclose(covariance, np.cov(x[labels == mean.argmax()].T), atol=0.05)


def test_log_prob_is_the_posterior_predictive():
    x, _ = blobs(apart=2)
    fit = tx.fit(GaussianMixture(3), x)
    assert_rises(fit.history)
    q, weights = jax.tree.map(np.float64, fit.model.components), fit.model["weights"].mean
    df, scale = q.df - 2, q.scale * ((1 + 1 / q.count) / (q.df - 2))[:, None, None]

    def exact(x, kept):
        parts = [
            stats.multivariate_t(q.loc[k, kept], scale[k][np.ix_(kept, kept)], df[k]).logpdf(
                x[..., kept]
            )
            for k in range(3)
        ]
        return special.logsumexp(np.stack(parts, axis=-1), b=weights, axis=-1)

    new = 3 * x[:6].reshape(2, 3, 3)
    assert_allclose(tx.log_prob(fit.model, new), exact(new, [0, 1, 2]), rtol=1e-5)
    assert_allclose(
        jax.jit(tx.log_prob)(fit.model, x[0] * [1, np.nan, 1]), exact(x[0], [0, 2]), rtol=1e-5
    )
    draws = tx.sample(jax.random.key(0), fit.model, shape=4000)
    assert_allclose(np.cov(draws.T), np.cov(x.T), atol=0.2)


def test_em_is_the_textbook_algorithm():
    rng = np.random.default_rng(1)
    x = rng.poisson(rng.choice([2.0, 6.0], (ROWS, 1)), (ROWS, 2))
    em = tx.learning.EM()
    state = em.init(jax.random.key(0), Mixture(ef.Poisson, 2, prior=ef.Gamma(0.5, 0.1)), x)
    rates, weights = np.float64(state.model.components), np.float64(state.model["weights"])
    state, info = em.step(state, x)
    logs = np.log(weights) + stats.poisson(rates).logpmf(x[:, None]).sum(axis=-1)
    shares, priors = special.softmax(logs, axis=1), stats.gamma(0.5, scale=10).logpdf(rates)
    assert_allclose(
        state.model.components, (0.5 + shares.T @ x) / (0.1 + shares.sum(0)[:, None]), rtol=1e-5
    )
    assert_allclose(state.model.weights, (1 + shares.sum(0)) / (2 + ROWS), rtol=1e-5)
    objective = (
        special.logsumexp(logs, axis=1).sum()
        + (priors + np.log(rates)).sum()
        + np.log(weights).sum()
    )
    assert_allclose(info.objective, objective, rtol=1e-5)


def test_a_family_with_no_conjugate_prior_gets_its_most_likely_members():
    rng = np.random.default_rng(2)
    parts = rng.gamma(3, 1, 150), rng.gamma(200, 1, 150)
    found = tx.fit(Mixture(ef.Gamma, 2), np.concatenate(parts)).model.components
    assert_allclose(
        sorted(found.concentration), [stats.gamma.fit(x, floc=0)[0] for x in parts], rtol=0.05
    )
    with pytest.raises(tx.ModelError, match=r"'components'.*too narrow"):
        tx.fit(Mixture(ef.Gamma, 2), 1e4 + np.concatenate(parts) / 10)


def test_scales_far_apart_are_told_apart():
    x = np.random.default_rng(2).gamma(20, np.repeat([1, 10, 100], 100))
    assert_allclose(tx.fit(Mixture(ef.Gamma, 3), x).model.sizes, 100, atol=1)


def test_a_column_that_singles_would_lose_is_refused():
    with pytest.raises(tx.EvidenceError, match=r"at \[1\] varies too little"):
        tx.fit(GaussianMixture(3), blobs()[0] + [0, 1.7e9, 0])


def test_counts_have_a_compound_predictive():
    rng = np.random.default_rng(3)
    labels = rng.integers(2, size=ROWS)
    x = rng.multinomial(
        rng.integers(30, 60, ROWS), np.array([[0.8, 0.1, 0.1], [0.1, 0.2, 0.7]])[labels]
    )
    model = tx.fit(Mixture(ef.Multinomial, 2), x).model
    parts = [
        stats.dirichlet_multinomial.logpmf(x, np.float64(a), x.sum(axis=1))
        for a in model.components.concentration
    ]
    assert_allclose(
        tx.log_prob(model, x), special.logsumexp(parts, b=model.weights[:, None], axis=0), atol=1e-4
    )
    assert_allclose(sorted(model.sizes), sorted(np.bincount(labels)), atol=0.1)


def test_gaps_are_integrated_out_or_refused_by_row():
    x, _ = blobs()
    x[5, 1] = x[6] = np.nan
    with pytest.raises(tx.EvidenceError, match=r"row 5 of 'x'.*all NaN"):
        tx.fit(GaussianMixture(3), x)
    q = tx.fit(GaussianMixture(3, "diagonal"), x).model.components
    assert_allclose(
        (2 * q.concentration - 1).sum(axis=0), [ROWS - 1, ROWS - 2, ROWS - 1], rtol=1e-5
    )
    x[5] = np.inf
    with pytest.raises(tx.EvidenceError, match=r"row 5 of 'x'.*outside the support"):
        tx.fit(GaussianMixture(3), x)


def test_a_table_is_matched_by_its_names():
    table = pd.DataFrame(blobs()[0] * [1, 2, 3], columns=list("xbc"))
    model = tx.fit(GaussianMixture(3), table).model
    assert model.means.shape == (3, 3)  # although one column has the name of the whole
    assert_allclose(
        tx.log_prob(model, table[list("cxb")].assign(note="text")), tx.log_prob(model, table)
    )
    with pytest.raises(tx.EvidenceError, match="no column 'b'"):
        tx.log_prob(model, table[list("xc")])


def test_a_dirichlet_process_finds_how_many_clusters_there_are():
    found = []
    for seed in range(10):
        rng, count = np.random.default_rng(seed), 2 + seed % 6
        centres = 10.0 * np.stack(np.divmod(rng.permutation(9)[:count], 3), axis=1)
        x = centres[rng.integers(count, size=ROWS)] + rng.normal(size=(ROWS, 2))
        x = x.round() if seed % 2 else x
        fit = tx.fit(
            GaussianMixture(DirichletProcess(), truncation=12),
            x,
            key=jax.random.key(seed),
            progress=False,
        )
        assert fit.converged
        assert_rises(fit.history)
        found.append((fit.model.sizes > 0.5).sum() == count)
    assert sum(found) >= 9
