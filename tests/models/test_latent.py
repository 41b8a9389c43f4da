"""Topics, factors and communities recover what made their data."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy import stats

import tractax as tx
from tests.loops import assert_rises
from tractax.models import HDP, LDA, MMSB, PPCA, FactorAnalysis


def corpus():
    rng, topics = np.random.default_rng(0), np.kron(np.eye(3), np.full(10, 0.1))
    counts = rng.multinomial(40, rng.dirichlet(np.full(3, 0.2), 120) @ topics)
    counts[7] = 0
    return scipy.sparse.csr_matrix(counts), topics


def test_lda_finds_its_topics_under_scan_and_vmap():
    (counts, topics), svi, model = corpus(), tx.inference.SVI(120, 0.5), LDA(3)
    batches = tx.learning.batches(jax.random.key(0), model, counts, 50)[np.arange(45) % 3]

    def restart(key):
        return jax.lax.scan(svi.step, svi.init(key, model, batches[0]), batches)

    states, infos = jax.vmap(restart)(jax.random.split(jax.random.key(0), 3))
    found = states.model.topics[infos.objective[:, -3:].sum(axis=1).argmax()]
    assert abs(np.asarray(found.mean)[:, None] - topics).sum(axis=-1).min(axis=0).max() < 0.15
    assert_allclose(found.concentration.sum(), 30 + counts.sum(), rtol=0.02)


def test_the_hdp_drops_the_topics_that_it_does_not_need():
    counts, _ = corpus()
    fit = tx.fit(HDP(8), counts, method=tx.inference.CoordinateAscent(), passes=150, progress=False)
    assert_rises(fit.history)
    assert (fit.model.weights > 0.03).sum() == 3
    with pytest.raises(tx.QueryError, match="lower bound"):
        tx.log_prob(fit.model, counts)
    counts = counts.toarray() * 1.0
    counts[3, 4] = np.nan
    with pytest.raises(tx.EvidenceError, match="row 3 of 'words' holds nan in column 4"):
        tx.inference.CoordinateAscent().init(jax.random.key(0), HDP(8), counts)


def subspace(noise):
    rng = np.random.default_rng(1)
    return (
        1e4
        + rng.normal(size=(1000, 2)) @ rng.normal(size=(2, 6))
        + noise * rng.normal(size=(1000, 6))
    )


def test_ppca_is_near_the_closed_form():
    x = subspace(0.5)
    model, (values, vectors) = tx.fit(PPCA(2), x).model, np.linalg.eigh(np.cov(x.T))
    values[:4] = values[:4].mean()
    assert_allclose(
        model.distribution.covariance, vectors * values @ vectors.T, rtol=0.02, atol=0.01
    )


def test_factor_analysis_integrates_out_gaps():
    x = subspace(noise := np.linspace(0.5, 1, 6))
    x[np.random.default_rng(2).random(x.shape) < 0.1] = np.nan
    model = tx.fit(FactorAnalysis(2), x, progress=False).model
    assert_allclose(model.noise_variance**0.5, noise, rtol=0.2)
    normal = jax.tree.map(np.float64, model.distribution)
    for row, log_prob in zip(x[:20], tx.log_prob(model, x[:20]), strict=True):
        seen = ~np.isnan(row)
        exact = stats.multivariate_normal(normal.loc[seen], normal.covariance[np.ix_(seen, seen)])
        assert_allclose(log_prob, exact.logpdf(np.float32(row[seen])), atol=5e-3)


def test_communities_of_an_undirected_network():
    rng, sides = np.random.default_rng(3), np.arange(40) % 2
    links = np.triu(rng.random((40, 40)) < np.where(sides[:, None] == sides, 0.7, 0.05), 1)
    fit = tx.fit(MMSB(2), scipy.sparse.csr_array(links | links.T), progress=False)
    assert_rises(fit.history)
    assert len(set(np.asarray(fit.model.memberships.mean).argmax(axis=1) ^ sides)) == 1
    assert_allclose(fit.model.affinities, [[0.7, 0.05], [0.05, 0.7]], atol=0.08)
    assert_allclose(fit.model["links"].alpha.sum(), 3 + links.sum(), rtol=1e-5)  # each link once
