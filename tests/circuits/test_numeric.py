"""Circuits with numeric leaves, against SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import tractax as tx
from tractax import expfam as ef
from tractax.circuits import Indicator, Leaf, Product, Sum, build, product

SHARES, MEANS, SCALES, RATES = np.array([[0.3, 0.7], [-1.0, 2.0], [0.5, 1.5], [1.0, 6.0]])
XS, NS = stats.norm(MEANS, SCALES), stats.poisson(RATES)


def mixed(shift=0.0):
    terms = [
        Product(
            [
                Indicator("kind", k),
                Leaf("x", ef.Normal(MEANS[k] + shift, SCALES[k])),
                Leaf("n", ef.Poisson(RATES[k])),
            ]
        )
        for k in range(2)
    ]
    return build(Sum(terms, SHARES))


def test_values_and_gaps_in_a_table():
    table = pd.DataFrame({"x": [0.3, np.nan, -1, -1], "n": [2, 3, np.nan, -1]})
    terms = SHARES * np.array([XS.pdf(0.3) * NS.pmf(2), NS.pmf(3), XS.pdf(-1)])
    assert_allclose(tx.log_prob(mixed(), table), [*np.log(terms.sum(1)), -np.inf], rtol=1e-5)
    found, shares = tx.marginals(mixed(), table[:3]), terms / terms.sum(1, keepdims=True)
    assert_allclose(found["kind"], shares, atol=1e-6)
    assert_allclose(found["x"].mean, [0.3, shares[1] @ MEANS, -1], rtol=1e-5)
    variance = shares[2] @ (RATES + RATES**2) - (shares[2] @ RATES) ** 2
    assert_allclose(found["n"].variance, [0, 0, variance], rtol=1e-5)


@pytest.mark.parametrize("shift", [0, 1e4])
def test_covariances(shift):
    means = np.array([[0, 1], MEANS, RATES])
    within = np.diag([0, SHARES @ SCALES**2, SHARES @ RATES])
    found = tx.moments(mixed(shift))
    assert_allclose(found.mean, means @ SHARES + [0, shift, 0], rtol=1e-6)
    assert_allclose(found.covariance, np.cov(means, aweights=SHARES, bias=True) + within, 1e-5)


def test_every_verb_given_an_interval():
    given, terms = {"x": tx.Interval(-0.5, 1.0)}, SHARES * (XS.cdf(1) - XS.cdf(-0.5))
    assert_allclose(tx.log_prob(mixed(), given), np.log(terms.sum()), rtol=1e-5)
    mean = integrate.quad(lambda x: x * XS.pdf(x) @ SHARES, -0.5, 1)[0] / terms.sum()
    assert_allclose(tx.marginals(mixed(), given)["x"].mean, mean, rtol=1e-4)
    best = tx.most_probable(mixed(), given)
    assert best.exact and best.to_dict()["x"] == -0.5
    drawn = np.float64(tx.sample(jax.random.key(0), mixed(), given, shape=4000))
    below = (XS.cdf(drawn[:, 1:2]) - XS.cdf(-0.5)) @ SHARES / terms.sum()
    assert stats.kstest(below, "uniform").pvalue > 1e-3
    assert drawn[:, 2].mean() == pytest.approx(terms @ RATES / terms.sum(), abs=0.2)


LEAVES = [
    (ef.Normal(1.0, 2.0), stats.norm(1, 2), [(-1, 2), (60, np.inf), (-np.inf, -50), (1, 1.0001)]),
    (ef.Gamma(2.5, 0.5), stats.gamma(2.5, scale=2), [(-1, 2), (300, np.inf), (0, 1e-6)]),
    (ef.Exponential(2.0), stats.expon(scale=0.5), [(0.1, 0.2), (100, 101)]),
    (ef.Beta(2.0, 0.5), stats.beta(2, 0.5), [(0.2, 0.9), (0.999, 2)]),
    (ef.LogNormal(0.5, 1.5), stats.lognorm(1.5, scale=np.exp(0.5)), [(0.5, 3), (1e6, np.inf)]),
    (ef.Poisson(3.0), stats.poisson(3), [(2, 2), (1.5, 4), (40, np.inf), (-np.inf, 0)]),
]


@pytest.mark.parametrize(("leaf", "peer", "ends"), LEAVES, ids=lambda x: type(x).__name__)
def test_the_mass_of_an_interval_far_in_a_tail_or_narrow(leaf, peer, ends):
    low, high = np.float64(np.float32(ends)).T
    given = {"x": tx.Interval(low, high)}
    low = np.ceil(low) - 1 if hasattr(peer.dist, "pmf") else low
    mass = np.where(low > peer.mean(), peer.sf(low) - peer.sf(high), peer.cdf(high) - peer.cdf(low))
    assert_allclose(tx.log_prob(build(Leaf("x", leaf)), given), np.log(mass), rtol=1e-4)


def test_entropy_kl_and_product():
    entropy = stats.entropy(SHARES) + SHARES @ (XS.entropy() + NS.entropy())
    assert_allclose(tx.entropy(mixed()), entropy, rtol=1e-5)
    assert_allclose(tx.kl(mixed(), mixed(1.0)), SHARES @ (0.5 / SCALES**2), rtol=1e-5)
    normals = build(
        Sum([Leaf("x", ef.Normal(*x)) for x in zip(MEANS, SCALES, strict=True)], SHARES)
    )
    squared = integrate.quad(lambda x: (XS.pdf(x) @ SHARES) ** 2, -20, 20)[0]
    assert_allclose(tx.log_partition(product(normals, normals)), np.log(squared), rtol=1e-5)


def test_a_value_far_from_every_leaf():
    expected = special.logsumexp(XS.logpdf(152.0), b=SHARES)
    value, gradient = jax.value_and_grad(tx.log_prob)(mixed(), np.array([-1, 152.0, np.nan]))
    assert expected < -5000 and value == pytest.approx(expected, rel=1e-6)
    assert np.isfinite(gradient.parameters).all()


def test_infinite_densities_outweigh_the_rest_and_rank_by_their_limits():
    def kind(k, shape):
        far = Leaf("y", ef.Normal(0.0, 1.0))
        return Product([Indicator("kind", k), Leaf("x", ef.Gamma(shape, 1.0)), far])

    circuit = build(Sum([kind(0, 0.2), kind(1, 0.9)]))
    assert tx.log_prob(circuit, {"x": 0.0, "y": 300.0}) == np.inf
    assert_allclose(tx.marginals(circuit, {"x": 0.0})["kind"], [1, 0], atol=1e-6)


def test_an_interval_asks_nothing_of_another_column():
    circuit = build(Product([Leaf("x", ef.Normal(0.0, 1.0)), Leaf("turn", ef.VonMises(0.0, 1.0))]))
    assert tx.sample(jax.random.key(0), circuit, {"x": tx.Interval(2)}, shape=9)[:, 0].min() >= 2


def test_leaves_that_make_no_distribution_are_refused():
    with pytest.raises(tx.ModelError, match="counts and of real numbers"):
        build(Sum([Leaf("x", ef.Poisson(2.0)), Leaf("x", ef.Normal(2.0, 1.0))]))
    with pytest.raises(tx.QueryError, match="no finite integral"):
        product(*[build(Leaf("x", ef.Gamma(0.4, 1.0)))] * 2)
