"""The algebra of normals, and values with gaps, against dense solves in doubles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import tractax as tx
from tractax import expfam as ef

RNG = np.random.default_rng(0)
ROOT, LOC = RNG.normal(size=(5, 7)), RNG.normal(size=5)
COVARIANCE = ROOT @ ROOT.T
NORMAL = ef.MultivariateNormal(LOC, COVARIANCE)


def conditioned(loc, covariance, seen, values):
    rest = [i for i in range(len(loc)) if i not in seen]
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, rest)]).T
    left = covariance[np.ix_(rest, rest)] - gain @ covariance[np.ix_(seen, rest)]
    return loc[rest] + gain @ (values - loc[seen]), left


def assert_is(normal, loc, covariance):
    assert_allclose(normal.loc, loc, rtol=1e-4, atol=1e-5)
    assert_allclose(normal.covariance, covariance, rtol=1e-4, atol=1e-5)


def test_marginals_conditionals_and_maps():
    assert_is(NORMAL.marginal([3, 0]), LOC[[3, 0]], COVARIANCE[np.ix_([3, 0], [3, 0])])
    assert_is(NORMAL.condition([4, 1], [1, 2]), *conditioned(LOC, COVARIANCE, [4, 1], [1, 2]))
    matrix, noise = RNG.normal(size=(2, 5)), np.diag([0.5, 2])
    image = matrix @ COVARIANCE @ matrix.T + noise
    assert_is(NORMAL.affine(matrix, [1, 2], noise), matrix @ LOC + [1, 2], image)
    joint = np.block([[COVARIANCE, COVARIANCE @ matrix.T], [matrix @ COVARIANCE, image]])
    right = conditioned(np.append(LOC, matrix @ LOC), joint, [5, 6], [3, 4])
    assert_is(NORMAL.observe(matrix, [3, 4], noise), *right)
    one = NORMAL.observe(matrix[:1], [3], noise[:1, :1])
    assert_is(NORMAL.observe(matrix, [3, np.nan], noise), one.loc, one.covariance)
    with pytest.raises(tx.QueryError, match="distinct positions"):
        NORMAL.marginal([5])
    with pytest.raises(tx.QueryError, match="positive definite"):
        NORMAL.affine(np.zeros((2, 5)))


def test_a_precise_observation_of_a_vague_prior():
    posterior = ef.MultivariateNormal([0, 0], 1e12 * np.eye(2)).observe([[1, 0]], [3], [[1e-2]])
    assert_is(posterior, [3, 0], np.diag([1e-2, 1e12]))
    twice = ef.MultivariateNormal([0], [[1e7]]).observe([[1], [1]], [1, 3], 0.5 * np.eye(2))
    assert_is(twice, [2], [[0.25]])


@pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_gaps_are_integrated_out(call):
    x = np.array([[1, np.nan, 2, np.nan, 0.5], [np.nan] * 5, [1] * 5])
    seen = [0, 2, 4]
    part = stats.multivariate_normal(LOC[seen], COVARIANCE[np.ix_(seen, seen)]).logpdf(x[0, seen])
    whole = stats.multivariate_normal(LOC, COVARIANCE)
    assert_allclose(call(tx.log_prob)(NORMAL, x), [part, 0, whole.logpdf(x[2])], 1e-5, 1e-5)
    loc, covariance = conditioned(LOC, COVARIANCE, seen, x[0, seen])
    mode = np.asarray(call(tx.most_probable)(NORMAL, x).state)
    assert_allclose(mode, [[1, loc[0], 2, loc[1], 0.5], LOC, x[2]], rtol=1e-4)
    left = stats.multivariate_normal(loc, covariance).entropy()
    assert_allclose(call(tx.entropy)(NORMAL, x), [left, whole.entropy(), 0], rtol=1e-5)
    draws = np.asarray(call(lambda x: tx.sample(jax.random.key(0), NORMAL, x, shape=50_000))(x[0]))
    assert (draws[:, seen] == x[0, seen]).all()
    assert_allclose(np.cov(draws[:, [1, 3]].T), covariance, atol=0.02 * covariance.max())


def test_a_fit_with_gaps_has_the_greatest_likelihood():
    x = np.random.default_rng(1).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 300)
    x[x[:, 0] > 0.3, 1] = np.nan  # dropping these rows would bias both means
    x[:20, 0] = np.nan
    seen = ~np.isnan(x)

    def unpacked(p):
        root = np.array([[p[2], 0], [p[3], p[4]]])
        return p[:2], root @ root.T

    def cost(p):
        loc, covariance = unpacked(p)
        both = stats.multivariate_normal(loc, covariance).logpdf(x[seen.all(axis=1)]).sum()
        singles = stats.norm(loc, np.sqrt(np.diag(covariance))).logpdf(x[seen.sum(axis=1) == 1])
        return -both - np.nansum(singles)

    def fitted(x):
        return tx.fit(ef.MultivariateNormal([0, 0], np.eye(2)), x).model

    assert_is(fitted(x), *unpacked(optimize.minimize(cost, [0, 0, 1, 0, 1]).x))
    # Moving every value of an entry moves its mean alike.
    assert_allclose(jax.grad(lambda x: fitted(x).loc[1])(x).sum(axis=0), [0, 1], atol=1e-3)


def test_a_jitted_fit_holds_no_matrix_for_each_row():
    model = ef.MultivariateNormal(np.zeros((20, 16)), np.eye(16))
    x, weights = (jax.ShapeDtypeStruct(s, np.float32) for s in [(100_000, 1, 16), (100_000, 20)])
    program = jax.jit(tx.fit).lower(model, x, weights=weights).compile()
    assert program.memory_analysis().temp_size_in_bytes < weights.size * 16 * 16 * 4 / 3


def test_a_fit_with_gaps_and_a_parameter_held():
    x = np.array([[1, 2], [3, np.nan], [2, 5], [np.nan, 1], [0, 0.5]])
    start = ef.MultivariateNormal([1, 1], [[2, 1], [1, 3]])
    for held, free in (("loc", "covariance"), ("covariance", "loc")):
        model = tx.fit(start, x, fixed=held).model
        slope = jax.grad(lambda model: tx.log_prob(model, x).sum())(model)
        assert (getattr(model, held) == getattr(start, held)).all()
        assert_allclose(getattr(slope, free), 0, atol=1e-3)


def test_information_in_normals():
    def entropy(*indices):
        return np.linalg.slogdet(COVARIANCE[np.ix_(indices, indices)])[1] / 2

    right = entropy(0, 4) + entropy(1, 2, 4) - entropy(4) - entropy(0, 1, 2, 4)
    assert_allclose(tx.mutual_information(NORMAL, 0, [1, 2], given=[4]), right, rtol=1e-4)
    diagonal, full = ef.DiagonalNormal(LOC, 2), ef.MultivariateNormal(LOC, 4 * np.eye(5))
    assert_allclose(tx.kl(diagonal, NORMAL), tx.kl(full, NORMAL), rtol=1e-5)
