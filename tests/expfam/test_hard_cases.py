"""Inputs on which textbook formulas cancel, overflow or hang, and inputs that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytest import approx
from scipy import special, stats

import tractax as tx
from tractax import expfam as ef

KEY = jax.random.key(0)


def test_narrow_normals():
    assert tx.kl(ef.Normal(1000, 1), ef.Normal(1000.1, 1)) == approx(0.0050, rel=1e-3)
    assert tx.entropy(ef.Normal(1e4, 1)) == approx(1.419, abs=5e-4)
    assert tx.log_prob(ef.Normal(1e4, 1), 1e4 + 0.5) == approx(-1.044, abs=5e-4)


def test_high_and_low_concentrations():
    assert tx.kl(ef.Gamma(1e4, 1e4), ef.Gamma(1.01e4, 1.01e4)) == approx(2.4835e-5, rel=1e-3)
    assert tx.entropy(ef.Gamma(1e6, 1e6)) == approx(-5.49, abs=5e-3)
    assert tx.entropy(ef.Dirichlet([1e6, 2e6, 3e6])) == approx(-14.56, abs=5e-3)
    assert ef.Gamma(1e-8, 1).mean_parameters[0] == approx(-1e8, rel=1e-3)
    assert tx.log_prob(ef.Poisson(1e6), 1e6) == approx(-7.827, abs=5e-4)


def test_zero_probabilities():
    gappy = ef.Categorical([0.5, 0, 0.5])
    assert tx.entropy(gappy) == approx(np.log(2))
    assert tx.entropy(ef.Bernoulli(0)) == 0 == tx.entropy(ef.Bernoulli(1))
    assert tx.entropy(ef.Poisson(0)) == 0
    assert tx.kl(gappy, ef.Categorical([0.25, 0.5, 0.25])) == approx(np.log(2))
    assert tx.kl(ef.Categorical([0.25, 0.5, 0.25]), gappy) == np.inf
    assert tx.kl(ef.Bernoulli([0, 0, 0.5]), ef.Bernoulli([0, 0.5, 0])).tolist() == approx(
        [0, np.log(2), np.inf]
    )
    assert 1 not in tx.sample(KEY, gappy, shape=10_000)
    assert ef.Categorical.from_mean_parameters([0.5, 0, 0.5]).probs.tolist() == [0.5, 0, 0.5]
    assert tx.log_prob(ef.Binomial(5, [0, 1]), [[0], [5]]).tolist() == [[0, -np.inf], [-np.inf, 0]]

    def everything(d):
        return tx.entropy(d) + tx.kl(d, d) + tx.log_prob(d, 0) + tx.log_partition(d)

    for d in (gappy, ef.Bernoulli(0), ef.Poisson(0), ef.Geometric(1)):
        assert np.isfinite(jax.tree.leaves(jax.grad(everything)(d))).all()


def test_a_derivative_at_a_probability_of_zero():
    assert jax.grad(lambda p: tx.log_prob(ef.Bernoulli(p), 0))(0.0) == -1
    assert jax.grad(lambda p: tx.log_prob(ef.Bernoulli(p), 1))(1.0) == 1
    assert jax.grad(lambda p: tx.log_prob(ef.Categorical([p, 0.5 - p, 0.5]), 1))(0.0) == approx(-2)


def test_tiny_is_not_zero():
    assert tx.log_prob(ef.Bernoulli.from_natural(200.0), 0) == -200
    assert tx.log_prob(ef.Categorical.from_natural([0.0, -200.0]), 1) == -200
    assert tx.log_prob(ef.Binomial(3, logits=-200.0), 2) == approx(np.log(3) - 400)
    assert tx.kl(ef.Bernoulli(0.5), ef.Bernoulli(logits=-200.0)) == approx(100 - np.log(2))
    logs = np.asarray(ef.Gamma(1e-3, 2).sample_statistics(KEY, 100_000)[0])
    assert logs.mean() == approx(special.digamma(1e-3) - np.log(2), rel=0.02)
    logs = np.asarray(ef.Dirichlet([1e-3] * 3).sample_statistics(KEY, 100_000))
    assert logs.mean() == approx(special.digamma(1e-3) - special.digamma(3e-3), rel=0.02)


@pytest.mark.parametrize("size, kappa", [(3, [1000, 1e4, 0]), (64, [10]), (768, [100])])
def test_directions(size, kappa):
    direction = np.eye(size)[1]
    d, order = ef.VonMisesFisher(direction, kappa), size / 2 - 1
    inner = np.maximum(kappa, 1e-9)
    peak = order * np.log(inner) - np.log(special.ive(order, inner)) - size / 2 * np.log(2 * np.pi)
    np.testing.assert_allclose(tx.log_prob(d, direction), peak, rtol=1e-5)
    back = ef.VonMisesFisher.from_mean_parameters(d.mean_parameters)
    np.testing.assert_allclose(back.concentration, kappa, rtol=1e-3)


def test_a_spread_that_several_roundings_made_negative():
    mean = np.array(
        [
            [53640.69, 1697.9128, 21061.584],
            [1697.9128, 1639.8951, 1504.4998],
            [21061.584, 1504.4998, 8801.039],
        ]
    )
    given = 22.647385, mean, np.array([-9.012026e6, -2.4399667e5, -3.5167352e6]), 1.515159e9
    found = ef.NormalInverseWishart.from_mean_parameters(given).mean_parameters
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), found, given)


def test_the_uniform_direction_has_a_fisher_matrix():
    d = ef.VonMisesFisher([0, 0, 1], 0)
    np.testing.assert_allclose(tx.fisher_product(d, [3, 6, 9]), [1, 2, 3], rtol=1e-5)


@pytest.mark.parametrize("concentration", [[0.05, 1, 20], [0.01] * 3, [1e-3, 1, 1e3]])
def test_dirichlet_round_trips(concentration):
    back = ef.Dirichlet.from_mean_parameters(ef.Dirichlet(concentration).mean_parameters)
    np.testing.assert_allclose(back.concentration, concentration, rtol=1e-3)


@pytest.mark.parametrize(
    "d",
    [
        ef.Poisson([1e-3, 9.9, 10, 1e6, 1e7]),
        ef.Binomial([1, 19, 20, 1e6, 1e7], [0.5, 0.5, 0.5, 0.7, 3e-7]),
        ef.Gamma([0.1, 1, 30, 1e4, 1e6], 1),
    ],
    ids=lambda d: type(d).__name__,
)
def test_samplers_over_their_whole_range(d):
    z = (np.asarray(tx.sample(KEY, d, shape=200_000), float) - d.mean[None]) / np.sqrt(d.variance)[
        None
    ]
    for values, mean in ((z, 0), (z**2, 1)):
        assert (
            abs(values.mean(axis=0) - mean) <= 4 * values.std(axis=0) / np.sqrt(len(z)) + 1e-6
        ).all()


def test_each_gamma_draw_keeps_its_quantile():
    a = np.repeat([1.0, 3.0, 100.0, 1e6], 200)
    x, slope = jax.jvp(lambda a: tx.sample(KEY, ef.Gamma(a, 1)), (a,), (np.ones(800),))
    quantile, step = stats.gamma.cdf(np.asarray(x, float), a), 1e-4 * np.sqrt(a)
    right = (stats.gamma.ppf(quantile, a + step) - stats.gamma.ppf(quantile, a - step)) / (2 * step)
    np.testing.assert_allclose(slope, right, rtol=2e-4)


def test_doubles_are_right_to_doubles(x64):
    a, x = np.array([1e-3, 0.7, 5.0, 300.0]), np.array([0.01, 1.0, 4.0, 290.0])
    for ours, theirs in [
        (tx.log_prob(ef.Gamma(a, 1), x), stats.gamma(a).logpdf(x)),
        (ef.Gamma(a, 1).mean_parameters[0], special.digamma(a)),
        (
            ef.Dirichlet.from_mean_parameters(
                special.digamma(a) - special.digamma(a.sum())
            ).concentration,
            a,
        ),
        (
            tx.entropy(ef.VonMises(0, a)),
            np.log(2 * np.pi * special.i0e(a)) + a * (1 - special.i1e(a) / special.i0e(a)),
        ),
        (
            tx.entropy(ef.Poisson(a)),
            special.entr(stats.poisson.pmf(np.arange(999)[:, None], a)).sum(0),
        ),
        (tx.entropy(ef.InverseGaussian(a, 1)), stats.invgauss(a).entropy()),
    ]:
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours, theirs, rtol=1e-10)
    assert tx.sample(KEY, ef.Gamma(np.float32(2), 1)).dtype == np.float32


@pytest.mark.parametrize(
    "d, outside",
    [
        (ef.Bernoulli(0.5), [-1, 2, 0.5]),
        (ef.Categorical([0.5, 0.5]), [-1, 2, 0.5]),
        (ef.Binomial(3, 0.5), [-1, 4, 1.5]),
        (ef.Poisson(2), [-1, 0.5, np.inf]),
        (ef.Gamma(2, 1), [-1, 0, np.inf]),
        (ef.Beta(2, 2), [-0.1, 1, 1.1]),
        (ef.Dirichlet([2, 2]), [[0.5, 0.6], [-0.5, 1.5], [0, 1]]),
        (ef.Multinomial(3, [0.5, 0.5]), [[1, 1], [-1, 4], [1.5, 1.5]]),
        (ef.VonMisesFisher([1, 0], 2), [[0, 0], [1, 1]]),
        (ef.Wishart(3, np.eye(2)), [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]]]),
    ],
    ids=lambda d: type(d).__name__,
)
def test_values_outside_the_support(d, outside):
    gradient, values = jax.jit(
        jax.grad(lambda d: ((v := tx.log_prob(d, outside)).sum(), v), has_aux=True)
    )(d)
    assert (values == -np.inf).all()
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(gradient))


def test_the_edge_of_the_support():
    a = np.array([0.5, 1, 2])
    np.testing.assert_allclose(
        tx.log_prob(ef.Gamma(a, 3), 0), stats.gamma.logpdf(0, a, scale=1 / 3)
    )
    np.testing.assert_allclose(tx.log_prob(ef.Beta(3, a), 1), stats.beta.logpdf(1, 3, a), rtol=1e-6)
    assert jax.grad(tx.log_prob, 1)(ef.Beta(1, 3), 0.0) == approx(-2)
    for d in (ef.Beta(0.1, 0.1), ef.Gamma(0.01, 1)):
        assert np.isfinite(tx.log_prob(d, tx.sample(KEY, d, shape=1000))).all()
    mode = tx.most_probable(ef.Beta([0.5, 1, 3, 0.2], [2, 1, 2, 0.1]))
    np.testing.assert_allclose(mode.state, [0, 0.5, 2 / 3, 1], rtol=1e-6)
    assert tx.most_probable(ef.Wishart(2, np.eye(2))).log_weight == np.inf


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: ef.Gamma([1, -2], 1), r"Gamma: concentration must be positive.* -2.* at \[1\]"),
        (lambda: ef.Normal(np.nan, 1), "loc must be finite"),
        (lambda: ef.Normal("0", 1), "loc must be real numbers"),
        (lambda: ef.Normal([0, 0], [1, 1, 1]), r"\(2,\) of loc and \(3,\) of scale"),
        (lambda: ef.Bernoulli(1.5), "probs must be between 0 and 1"),
        (lambda: ef.Bernoulli(), "either probs or logits"),
        (lambda: ef.Geometric(0), "probs must be above 0"),
        (lambda: ef.Categorical([0.5, 0.6]), "probs must be probabilities that sum to one"),
        (lambda: ef.Binomial(2.5, 0.5), "total_count must be a whole number"),
        (lambda: ef.Dirichlet(1.0), r"concentration needs the shape \[..., D\]"),
        (lambda: ef.Dirichlet([1.0]), "at least two"),
        (lambda: ef.VonMisesFisher([1, 1], 1), "direction must be a unit vector"),
        (lambda: ef.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "covariance must be symmetric"),
        (
            lambda: ef.MultivariateNormal([0, 0], np.eye(3)),
            r"covariance needs the shape \[..., 2, 2\]",
        ),
        (lambda: ef.Wishart(2, np.eye(3)), "df must be finite and greater than 2"),
        (lambda: ef.Gamma.from_natural((1.0, 1.0)), "rate must be positive"),
        (lambda: ef.Gamma.from_mean_parameters((1.0, 1.0)), "no Gamma has"),
        (lambda: ef.Dirichlet.from_mean_parameters([-0.1, -0.1]), "no Dirichlet has"),
        (lambda: ef.VonMisesFisher.from_mean_parameters([1.0, 1.0]), "no VonMisesFisher has"),
        (lambda: ef.Binomial.from_natural(0.0), "takes 'total_count'"),
        (lambda: tx.log_prob(ef.Dirichlet([1, 1]), [0.2, 0.3, 0.5]), r"shape \[..., 2\]"),
        (lambda: tx.log_prob(ef.Dirichlet([1, 1]), [0.2, np.nan]), "partly NaN"),
        (lambda: tx.kl(ef.Normal(0, 1), ef.Gamma(1, 1)), "one family"),
        (lambda: tx.kl(ef.Binomial(2, 0.5), ef.Binomial(3, 0.5)), "same total_count"),
        (lambda: tx.sample(KEY, ef.Normal(0, 1), (10,)), "shape=n"),
        (lambda: tx.marginals(ef.Normal(0, 1)), "mean_parameters"),
        (lambda: tx.fit(ef.Poisson(1), [1, -1]), r"at \[1\], -1.0, is outside the support"),
        (lambda: tx.fit(ef.Beta(1, 1), [0.5, 0.2, 1]), r"at \[2\] is on the edge"),
        (lambda: tx.fit(ef.Normal(0, 1), [3, 3]), "no maximum"),
        (lambda: tx.fit(ef.Normal(0, 1), [1, 2], weights=[1, -1]), "each weight"),
        (lambda: tx.fit(ef.Normal(0, 1), [1, 2], fixed="sigma"), "no 'sigma' to fix"),
        (lambda: tx.fit(ef.Normal(0, 1), pd.DataFrame({"a": ["x"]})), "column 'a' holds"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(tx.TractaxError, match=message):
        make()


def test_invalid_traced_parameters_give_nan_and_return():
    @jax.jit
    def answers(x):
        d = ef.Gamma(x, 1)
        inverted = ef.Gamma.from_mean_parameters((-x, 1.0)).rate
        return tx.log_prob(d, 1), tx.entropy(d), tx.sample(KEY, d), inverted

    for answer in answers(jnp.array([-1, np.nan, 2])):
        assert np.isnan(answer).tolist() == [True, True, False]


def test_a_fit_far_from_zero():
    rng = np.random.default_rng(0)
    x = (1e4 + rng.normal(size=(1_000_000, 2)) @ [[1, 0.5], [0, 0.1]]).astype(np.float32)
    full = tx.fit(ef.MultivariateNormal([0, 0], np.eye(2)), x).model
    np.testing.assert_allclose(full.covariance, np.cov(x.T.astype(float), bias=True), rtol=1e-4)
    np.testing.assert_allclose(full.loc, x.mean(axis=0, dtype=float), rtol=1e-7)
    shape, _, scale = stats.gamma.fit(x[:, 0].astype(float), floc=0)
    gamma = tx.fit(ef.Gamma(1, 1), x[:, 0]).model
    assert (gamma.concentration, gamma.rate) == approx((shape, 1 / scale), rel=1e-3)


def test_labels_held_as_categories():
    labels = pd.Series([2, 0, None, 2, 2], dtype="category")
    assert tx.fit(ef.Categorical([0.2, 0.3, 0.5]), labels).model.probs.tolist() == approx(
        [0.25, 0, 0.75]
    )


def test_a_fit_of_a_batch_keeps_a_member_without_weight():
    weights = np.array([[1, 0, 0], [1, 1, 0], [0, 3, 0]])
    fit = tx.fit(ef.Normal([0, 0, 7], 5), [[1], [3], [7]], weights=weights)
    np.testing.assert_allclose(jax.tree.leaves(fit.model), [[2, 6, 7], [1, 3**0.5, 5]], rtol=1e-6)


def test_a_fit_pools_rows_whose_counts_differ():
    assert jax.grad(tx.log_prob)(ef.Binomial(10, 0.5), 3).total_count == 0
    assert tx.fit(ef.Binomial([10, 30], 0.5), [1, 9]).model.probs.tolist() == approx([0.25])


def test_a_fit_with_a_parameter_held():
    x = np.array([1.0, 2.0, 6.0])
    model = tx.fit(ef.Normal(1, 1), x, fixed="loc").model
    assert (model.loc, model.scale) == approx((1, np.sqrt(26 / 3)), rel=1e-5)
    assert tx.fit(ef.Normal(0, 2), [1e4], fixed=["scale"]).model.loc == 1e4
    narrow = tx.fit(ef.InverseGaussian(1, 1e15), [1e4, 1e4 + 0.003], fixed="concentration")
    assert narrow.model.loc == approx(1e4)
    shape = stats.gamma.fit(x, floc=0, fscale=0.5)[0]
    assert tx.fit(ef.Gamma(1, 2), x, fixed="rate").model.concentration == approx(shape, rel=1e-4)


def test_a_fit_differentiates_implicitly():
    x = np.array([1.0, 2.0, 6.0])

    def concentration(x):
        return tx.fit(ef.Gamma(1, 1), x).model.concentration

    steps = 1e-4 * np.eye(3)
    right = [
        (stats.gamma.fit(x + h, floc=0)[0] - stats.gamma.fit(x - h, floc=0)[0]) / 2e-4
        for h in steps
    ]
    np.testing.assert_allclose(jax.grad(concentration)(x), right, rtol=1e-3)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_and_columns(table):
    data = table({"a": [1, None, 3], "b": [2.0, 4.0, None]})
    model = tx.fit(ef.DiagonalNormal([0, 0], 1), data).model
    assert (model.loc.tolist(), model.scale.tolist()) == ([2, 3], [1, 1])
    assert tx.fit(ef.Poisson(1), data["a"]).model.rate == 2


class Natural(ef.Family):
    """The least that a user must write: here a gamma, whose fields are its natural parameters."""

    first: jax.Array = ef.parameter(ef.constraints.greater_than(-1))
    second: jax.Array = ef.parameter(ef.constraints.positive)
    support = ef.constraints.positive

    def _statistics(self, x):
        return jnp.log(x), -x

    def _log_partition(self):
        return jax.scipy.special.gammaln(self.first + 1) - (self.first + 1) * jnp.log(self.second)


def test_a_family_from_statistics_and_a_log_partition_function():
    a, b = np.array([0.05, 3, 40]), np.array([1e3, 1, 1e-3])
    d = Natural(a - 1, b)
    np.testing.assert_allclose(tx.entropy(d), stats.gamma(a, scale=1 / b).entropy(), rtol=1e-4)
    back = Natural.from_mean_parameters(d.mean_parameters)
    np.testing.assert_allclose([back.first + 1, back.second], [a, b], rtol=1e-3)
    with pytest.raises(tx.ModelError, match=r"no Natural has the mean parameters given at \[1\]"):
        Natural.from_mean_parameters((np.array([0, 1, 0]), np.array([-2, -1, -2])))
    impossible = np.linspace(0.001, 3, 40), -np.ones(40)  # a mean log above the log of the mean
    assert np.isnan(jax.jit(Natural.from_mean_parameters)(impossible).first).all()
    with pytest.raises(tx.QueryError, match="_sample"):
        tx.sample(KEY, d)

    with pytest.raises(tx.ModelError, match="no spread that these floats can tell"):
        tx.fit(d[0], 1e3 + np.arange(3.0))

    class OneWay(Natural):
        def _natural(self):
            return self.first, -self.second

    with pytest.raises(tx.ModelError, match="both _natural and _from_natural"):
        OneWay(a, b)

    class Undeclared(Natural):
        least: float = 1.0

    with pytest.raises(tx.ModelError, match=r"declare Undeclared\.least"):
        Undeclared(a, b)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform):
    def everything(a):
        d = ef.Dirichlet(a)
        return tx.kl(d, tx.fit(d, tx.sample(KEY, d, shape=9)).model)

    assert jax.export.export(jax.jit(everything), platforms=[platform])(jnp.ones(3)).mlir_module()
