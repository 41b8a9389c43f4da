"""Every conjugate pair, against Bayes' rule and against averages over draws of the prior."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tractax import expfam as ef
from tractax.expfam.conjugate.pairs import PAIRS

KEY = jax.random.key(0)
S, LOC, AXIS = np.array([[2.0, 0.6], [0.6, 1.0]]), np.array([0.5, -1.0]), np.array([0.6, 0.0, 0.8])
BETA, GAMMA, DIRICHLET = ef.Beta(12, 7), ef.Gamma(12, 7), ef.Dirichlet([3, 5, 4])
OF_NORMAL = [
    (ef.Normal(0.5, 0.7), {"scale": 1.5}, lambda loc, scale: (loc, scale)),
    (GAMMA, {"loc": 0.5}, lambda precision, loc: (loc, precision**-0.5)),
    (ef.InverseGamma(12, 7), {"loc": 0.5}, lambda variance, loc: (loc, variance**0.5)),
    (ef.NormalGamma(0.5, 3, 12, 7), {}, lambda theta: (theta[0], theta[1] ** -0.5)),
]
# The likelihood, the prior, what is known, and the likelihood's arguments from a draw of the prior.
EXAMPLES = [
    (ef.Bernoulli, BETA, {}, lambda p: [p]),
    (ef.Binomial, BETA, {"total_count": 9}, lambda p, total_count: (total_count, p)),
    (ef.Geometric, BETA, {}, lambda p: [p]),
    (ef.NegativeBinomial, BETA, {"successes": 2.5}, lambda p, successes: (successes, p)),
    (ef.Categorical, DIRICHLET, {}, lambda p: [p]),
    (ef.Multinomial, DIRICHLET, {"total_count": 6}, lambda p, total_count: (total_count, p)),
    (ef.Poisson, GAMMA, {"exposure": 2.0}, lambda rate, exposure: [rate * exposure]),
    (ef.Exponential, GAMMA, {}, lambda rate: [rate]),
    (ef.Gamma, GAMMA, {"concentration": 3}, lambda b, concentration: (concentration, b)),
    (ef.InverseGamma, GAMMA, {"concentration": 3}, lambda b, concentration: (concentration, b)),
    (ef.InverseGaussian, GAMMA, {"loc": 1.5}, lambda concentration, loc: (loc, concentration)),
    *[(kind, *rest) for kind in (ef.Normal, ef.LogNormal) for rest in OF_NORMAL],
    (ef.DiagonalNormal, ef.DiagonalNormal(LOC, 0.7), {"scale": [1.5, 1]}, OF_NORMAL[0][2]),
    (ef.DiagonalNormal, ef.Gamma([12, 9], 7), {"loc": LOC}, OF_NORMAL[1][2]),
    (ef.DiagonalNormal, ef.NormalGamma(LOC, 3, 12, 7), {}, OF_NORMAL[3][2]),
    (
        ef.MultivariateNormal,
        ef.MultivariateNormal(LOC, S / 3),
        {"covariance": S[::-1, ::-1]},
        lambda loc, covariance: (loc, covariance),
    ),
    (
        ef.MultivariateNormal,
        ef.Wishart(15, S / 15),
        {"loc": LOC},
        lambda w, loc: (loc, np.linalg.inv(w)),
    ),
    (ef.MultivariateNormal, ef.InverseWishart(15, S), {"loc": LOC}, lambda c, loc: (loc, c)),
    (ef.MultivariateNormal, ef.NormalInverseWishart(LOC, 3, 15, S), {}, lambda theta: theta),
    (
        ef.VonMises,
        ef.VonMises(3, 4),
        {"concentration": 2},
        lambda m, concentration: (m, concentration),
    ),
    (
        ef.VonMisesFisher,
        ef.VonMisesFisher(AXIS, 4),
        {"concentration": 2},
        lambda m, concentration: (m, concentration),
    ),
    (ef.Wishart, ef.InverseWishart(25, S), {"df": 4}, lambda scale, df: (df, scale)),
    (ef.InverseWishart, ef.Wishart(25, S), {"df": 4}, lambda scale, df: (df, scale)),
]


def test_the_examples_cover_every_pair():
    pairs = {(kind, prior) for kind in PAIRS.keys() - {ef.DiagonalNormal} for prior in PAIRS[kind]}
    assert pairs <= {(kind, type(prior)) for kind, prior, _, _ in EXAMPLES}


@pytest.mark.parametrize(
    "kind, prior, known, arguments",
    EXAMPLES,
    ids=[f"{k.__name__}-{type(p).__name__}" for k, p, _, _ in EXAMPLES],
)
def test_a_pair(kind, prior, known, arguments):
    count = 40_000
    prediction = ef.predictive(prior, kind, **known)
    draws = np.asarray(tx.sample(KEY, prediction, shape=count))
    x, theta = draws[:4], jax.tree.map(np.asarray, tx.sample(jax.random.key(1), prior, shape=count))
    each = np.asarray(tx.log_prob(kind(*arguments(theta, **known)), x[:, None]))
    posterior = ef.posterior(prior, kind, x, weights=np.ones(4), **known)
    evidence = ef.log_marginal_likelihood(prior, kind, x, **known)

    log_ratio = np.asarray(tx.log_prob(prior, theta) - tx.log_prob(posterior, theta))
    assert_allclose(
        each.sum(axis=0) + log_ratio.reshape(count, -1).sum(axis=1), float(evidence), atol=2e-3
    )
    averages = special.logsumexp(each, axis=1) - np.log(count)
    assert_allclose(tx.log_prob(prediction, x), averages, atol=0.03)

    first = ef.posterior(prior, kind, x, weights=np.array([1, 0.5, 0, 0]), **known)
    pieces = ef.posterior(first, kind, x, weights=np.array([0, 0.5, 1, 1]), **known)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), pieces, posterior)

    at_mode = kind(*arguments(jax.tree.map(np.asarray, tx.most_probable(posterior).state), **known))
    assert tx.kl(ef.map_estimate(posterior, kind, **known), at_mode) < 1e-6

    pair = PAIRS[kind][type(prior)]
    if pair.predictive or pair.moments:
        assert_allclose(draws.mean(axis=0), prediction.mean, atol=4 * draws.std() / np.sqrt(count))
        assert_allclose(draws.var(axis=0), prediction.variance, rtol=0.06)


def test_predictions_after_a_million_rows():
    beta = ef.posterior(ef.Beta(1, 1), ef.Binomial, [3e5], total_count=1e6)
    ours = tx.log_prob(ef.predictive(beta, ef.Binomial, total_count=1000), [0, 310, 1001])
    assert_allclose(ours, stats.betabinom.logpmf([0, 310, 1001], 1000, 3e5 + 1, 7e5 + 1), rtol=1e-5)
    x = (1e4 + np.random.default_rng(0).normal(size=1_000_000)).astype(np.float32)
    posterior = ef.posterior(ef.NormalGamma(1e4, 1, 1, 1), ef.Normal, x)
    right = stats.norm.logpdf(1e4 + 1, x.mean(dtype=float), x.std(dtype=float))
    assert_allclose(tx.log_prob(ef.predictive(posterior, ef.Normal), 1e4 + 1), right, atol=1e-3)


def test_marginal_likelihoods_that_would_cancel():
    concentration = np.random.default_rng(0).uniform(0.005, 0.02, 50_000).astype(np.float32)
    ours = ef.log_marginal_likelihood(ef.Dirichlet(concentration), ef.Categorical, [7])
    assert_allclose(ours, np.log(concentration[7] / concentration.sum(dtype=float)), rtol=1e-5)
    x = (1e4 + 0.01 * np.random.default_rng(0).normal(size=1000)).astype(np.float32)
    far, near = (
        ef.log_marginal_likelihood(ef.NormalGamma(1e4 - shift, 1, 1, 1e-4), ef.Normal, x - shift)
        for shift in (0, 1e4)
    )
    assert_allclose(far, near, atol=5e-3)


def test_predictions_are_indexed_and_take_gaps():
    counts = ef.predictive(ef.Beta([1, 20], 1), ef.Binomial, total_count=4)
    assert_allclose(tx.log_prob(counts[0], 3), np.log(1 / 5), rtol=1e-5)
    entries = ef.predictive(ef.NormalGamma([LOC, -LOC], 3, 12, 7), ef.DiagonalNormal)[1]
    assert tx.most_probable(entries, [3, np.nan]).state.tolist() == [3, 1]
    vector = ef.predictive(ef.NormalInverseWishart(LOC, 1, 9, S), ef.MultivariateNormal)
    whole, first = stats.multivariate_t(LOC, S / 4, 8), stats.t(8, LOC[0], np.sqrt(S[0, 0] / 4))
    assert_allclose(tx.log_prob(vector, [3, np.nan]), first.logpdf(3), rtol=1e-5)
    grid = np.linspace(-30, 30, 2001)
    density = whole.pdf(np.stack([np.full(2001, 3), grid], axis=1))
    draws = tx.sample(KEY, vector, [3, np.nan], shape=40_000)[:, 1]
    assert_allclose(np.var(draws), np.cov(grid, aweights=density, bias=True), rtol=0.03)


def test_gaps_batches_and_known_parameters_by_row():
    posterior = ef.posterior(
        ef.Beta([1, 2], 1), ef.Binomial, [[1, np.nan], [2, 5]], total_count=[[3], [9]]
    )
    assert (posterior.alpha.tolist(), posterior.beta.tolist()) == ([4, 7], [10, 5])
    assert ef.log_marginal_likelihood(GAMMA, ef.Poisson, [1, -1]) == -np.inf
    with pytest.raises(tx.EvidenceError, match="outside the support of Poisson"):
        ef.posterior(GAMMA, ef.Poisson, [1, -1])
    with pytest.raises(tx.ModelError, match="too narrow"):
        prior = ef.NormalInverseWishart([0, 0], 1, 5, np.eye(2))
        ef.posterior(prior, ef.MultivariateNormal, np.full((3, 2), 2.0**14))
    with pytest.raises(tx.QueryError, match="not conjugate to Poisson, which takes 'Gamma'"):
        ef.posterior(BETA, ef.Poisson, [1])
    with pytest.raises(tx.QueryError, match="needs 'total_count'"):
        ef.predictive(BETA, ef.Binomial)


def test_known_parameters_that_do_not_fit_the_rows():
    gappy = ef.posterior(BETA, ef.Binomial, [3, np.nan], total_count=[10, np.nan])
    assert (gappy.alpha, gappy.beta) == (15, 14)
    with pytest.raises(tx.ModelError, match="last batch axis"):
        ef.posterior(ef.Normal(0, 1), ef.DiagonalNormal, [[1, 2]], scale=[1, 2])
    with pytest.raises(tx.EvidenceError, match="several times"):
        ef.posterior(BETA, ef.Binomial, [[3], [7]], total_count=[10, 12])
    with pytest.raises(tx.EvidenceError, match=r"value at \[1\]"):
        ef.posterior(GAMMA, ef.Poisson, [3, 1], exposure=[2, 0])
    assert np.isnan(
        jax.jit(lambda s: ef.posterior(ef.Normal(0, 1), ef.Normal, 3, scale=s))(-1.0).loc
    )


def test_derivatives_at_a_weight_of_zero():
    def loc(weights):
        return ef.posterior(ef.NormalGamma(0, 1, 2, 3), ef.Normal, [2, 3], weights=weights).loc

    def slope(weights):
        model = ef.LinearRegression(ef.MultivariateNormal([0], [[1]]), 1)
        return model.update([[1], [1]], [1, 5], weights=weights).belief.loc[0]

    assert_allclose(jax.grad(loc)(np.zeros(2)), [2, 3])
    assert_allclose(jax.grad(slope)(np.array([1.0, 0])), [0.25, 2.25], rtol=1e-5)


def rows(count, targets):
    """An intercept beside years, on which the normal equations fail in float32."""
    rng = np.random.default_rng(0)
    x = np.stack([np.ones(count), rng.uniform(1995, 2005, count), rng.normal(size=count)], axis=1)
    y = x @ rng.normal(size=(3, targets)) + rng.normal(size=(count, targets))
    return x.astype(np.float32).astype(float), y.astype(np.float32).astype(float)


def test_regression_with_unknown_noise():
    (x, y), precision, loc = rows(2000, 2), np.diag([1e-6, 1e-2, 1]), np.ones((2, 3))
    model = ef.LinearRegression(ef.MatrixNormalInverseWishart(loc, precision, 5, S))
    after = precision + x.T @ x
    mean = np.linalg.solve(after, precision @ loc.T + x.T @ y).T
    scale = S + (y - x @ mean.T).T @ (y - x @ mean.T) + (mean - loc) @ precision @ (mean - loc).T
    new = np.array([1, 2020, 0.5])
    student = stats.multivariate_t(
        mean @ new, scale * (1 + new @ np.linalg.solve(after, new)) / 2004, 2004
    )
    for fitted in (model.update(x, y), model.update(x[:1000], y[:1000]).update(x[1000:], y[1000:])):
        assert_allclose(fitted.belief.loc[:, 1:], mean[:, 1:], rtol=1e-3)
        assert_allclose(fitted.belief.scale, scale, atol=1e-4 * scale.max())
        assert_allclose(
            tx.log_prob(fitted.predictive(new), mean @ new + 1),
            student.logpdf(mean @ new + 1),
            atol=3e-3,
        )
    before, last = model.update(x[:-1], y[:-1]), (x[-1], y[-1])
    chained = before.log_marginal_likelihood(x[-1:], y[-1:])
    assert_allclose(chained, tx.log_prob(before.predictive(last[0]), last[1]), atol=1e-3)

    def log_partition(df, scale, precision):
        log_dets = df * np.linalg.slogdet(scale)[1] + 2 * np.linalg.slogdet(precision)[1]
        return special.multigammaln(df / 2, 2) - log_dets / 2

    right = (
        log_partition(2005, scale, after) - log_partition(5, S, precision) - 2000 * np.log(np.pi)
    )
    assert_allclose(model.log_marginal_likelihood(x, y), right, rtol=1e-5)


def test_regression_with_known_noise():
    (x, y), covariance = rows(30, 1), np.array([[9, 0, 1], [0, 4, 1], [1, 1, 2.0]])
    model, y = ef.LinearRegression(ef.MultivariateNormal([1, 0, 0], covariance), 1.5), y[:, 0]
    marginal = stats.multivariate_normal(x[:, 0], x @ covariance @ x.T + 1.5**2 * np.eye(30))
    assert_allclose(model.log_marginal_likelihood(x, y), marginal.logpdf(y), rtol=1e-4)
    with_gap = model.update(np.vstack([x, np.full(3, np.nan)]), np.append(y, np.nan)).belief
    right = np.linalg.inv(np.linalg.inv(covariance) + x.T @ x / 1.5**2)
    assert_allclose(with_gap.covariance, right, rtol=1e-3)
    with pytest.raises(tx.EvidenceError, match=r"row \[0\] has an input"):
        model.update([[1, np.nan, 0]], [1])
