"""What holds of every family. Each example is a batch of two."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import tractax as tx
from tractax import expfam as ef

KEY, DRAWS = jax.random.key(0), 40_000
S = np.array([[[2.0, 0.6], [0.6, 1.0]], [[0.5, -0.2], [-0.2, 0.8]]])
LOC, PROBS = np.array([[0.5, -1.0], [2.0, 0.3]]), np.array([[0.2, 0.5, 0.3], [0.7, 0.1, 0.2]])


class Rayleigh(ef.Family):
    """A family as a user writes one, with a base measure."""

    scale: jax.Array = ef.parameter(ef.constraints.positive)
    support: ClassVar = ef.constraints.positive

    def _natural(self):
        return -0.5 / self.scale**2

    @classmethod
    def _from_natural(cls, natural):
        return cls(jnp.sqrt(-0.5 / natural))

    def _statistics(self, x):
        return x**2

    def _log_base_measure(self, x):
        return jnp.log(x)

    def _log_partition(self):
        return 2 * jnp.log(self.scale)

    def _sample(self, key, shape):
        return self.scale * jnp.sqrt(2 * jax.random.exponential(key, shape))


class Joint:
    """SciPy's parts of a prior on a mean and a covariance."""

    def __init__(self, noise, weights):
        self.noise, self.weights = noise, weights

    def logpdf(self, mean, noise):
        return self.noise.logpdf(noise) + self.weights(noise).logpdf(mean)


EXAMPLES = {
    ef.Bernoulli: ([[0.3, 0.9]], stats.bernoulli),
    ef.Binomial: ([[7, 200], [0.3, 0.8]], stats.binom),
    ef.Geometric: ([[0.3, 0.05]], lambda p: stats.geom(p, loc=-1)),
    ef.NegativeBinomial: ([[2.5, 30], [0.1, 0.6]], stats.nbinom),
    ef.Categorical: ([PROBS], lambda p: stats.rv_discrete(values=(range(3), p))),
    ef.Multinomial: ([[6, 90], PROBS], stats.multinomial),
    ef.Poisson: ([[2.5, 40.3]], stats.poisson),
    ef.Exponential: ([[0.5, 3.0]], lambda rate: stats.expon(scale=1 / rate)),
    ef.Gamma: ([[0.7, 12.0], [2.0, 0.5]], lambda a, b: stats.gamma(a, scale=1 / b)),
    ef.InverseGamma: ([[9.0, 14.0], [2.0, 0.5]], lambda a, b: stats.invgamma(a, scale=b)),
    ef.InverseGaussian: ([[1.5, 0.4], [2.0, 9.0]], lambda m, c: stats.invgauss(m / c, scale=c)),
    ef.Beta: ([[0.8, 12.0], [2.0, 3.0]], stats.beta),
    ef.Dirichlet: ([[[0.7, 2.0, 4.0], [5.0, 3.0, 9.0]]], stats.dirichlet),
    ef.Normal: ([[0.5, -3.0], [2.0, 0.7]], stats.norm),
    ef.LogNormal: ([[0.5, -2.0], [0.6, 0.3]], lambda m, s: stats.lognorm(s, scale=np.exp(m))),
    ef.DiagonalNormal: ([LOC, abs(LOC)], lambda m, s: stats.multivariate_normal(m, s**2)),
    ef.MultivariateNormal: ([LOC, S], stats.multivariate_normal),
    ef.VonMises: ([[0.5, -2.5], [0.8, 15.0]], lambda m, k: stats.vonmises(k, m)),
    ef.VonMisesFisher: ([np.sqrt(PROBS) * [[1], [-1]], [1.5, 30.0]], stats.vonmises_fisher),
    ef.Wishart: ([[3.5, 11.0], S], stats.wishart),
    ef.InverseWishart: ([[16.0, 21.0], S], stats.invwishart),
    ef.NormalGamma: (
        [[0.5, -1.0], [2.0, 0.7], [7.0, 9.0], [3.0, 0.5]],
        lambda m, n, a, b: Joint(
            stats.gamma(a, scale=1 / b), lambda tau: stats.norm(m, (n * tau) ** -0.5)
        ),
    ),
    ef.NormalInverseWishart: (
        [LOC, [2.0, 0.7], [16.0, 21.0], S],
        lambda m, n, df, s: Joint(
            stats.invwishart(df, s), lambda noise: stats.multivariate_normal(m, noise / n)
        ),
    ),
    ef.MatrixNormalInverseWishart: (
        [LOC[:, :, None] * [1, -0.5], S[::-1], [16.0, 21.0], S],
        lambda m, k, df, s: Joint(
            stats.invwishart(df, s), lambda noise: stats.matrix_normal(m, noise, np.linalg.inv(k))
        ),
    ),
    Rayleigh: ([[0.5, 30.0]], lambda scale: stats.rayleigh(scale=scale)),
}


@pytest.fixture(params=EXAMPLES, ids=lambda kind: kind.__name__, scope="module")
def d(request):
    yield request.param(*EXAMPLES[request.param][0])
    jax.clear_caches()


def peers(d):
    parameters, peer = EXAMPLES[type(d)]
    return [peer(*(np.asarray(p)[i] for p in parameters)) for i in range(2)]


def draws(d):
    return tx.sample(KEY, d, shape=DRAWS)


def peer_log_prob(peer, *x):
    x = [np.asarray(part, float) for part in x]
    if isinstance(peer, type(stats.dirichlet([1, 1])) | type(stats.vonmises_fisher([1, 0]))):
        x = [x[0] / np.linalg.norm(x[0], 1 if hasattr(peer, "alpha") else 2)]
    return (
        peer.logpdf(*x) if not hasattr(peer, "logpmf") or is_continuous(peer) else peer.logpmf(*x)
    )


def is_continuous(peer):
    return isinstance(getattr(peer, "dist", None), stats.rv_continuous)


def assert_close(ours, theirs, tolerance=1e-4):
    check = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(check, ours, theirs)


def assert_mean_is(samples, mean):
    """To within 4.5 standard errors."""

    def check(samples, mean):
        samples = np.asarray(samples, float)
        error = samples.std(axis=0) / np.sqrt(len(samples))
        assert (abs(samples.mean(axis=0) - mean) <= 4.5 * error + 1e-6 * abs(mean)).all()

    jax.tree.map(check, samples, mean)


def dot(first, second, axes=1):
    """Over all but the first axes."""
    products = jax.tree.map(lambda a, b: np.asarray(a, float) * np.asarray(b), first, second)
    return sum(x.reshape(*x.shape[:axes], -1).sum(axis=-1) for x in jax.tree.leaves(products))


def at(d, natural):
    return type(d).from_natural(natural, **d._known())


def other(d):
    return at(d, jax.tree.map(lambda eta: 0.8 * eta + 0.2 * eta[::-1], d.natural))


def direction(d):
    return jax.tree.map(jnp.subtract, other(d).natural, d.natural)


def test_density_and_summaries_agree_with_scipy(d):
    x = draws(d)
    log_probs, leaves = np.asarray(tx.log_prob(d, x)), list(map(np.asarray, jax.tree.leaves(x)))
    for i, peer in enumerate(peers(d)):
        assert_close(
            log_probs[:8, i],
            np.array([peer_log_prob(peer, *(x[n, i] for x in leaves)) for n in range(8)]),
        )
        if isinstance(d, Rayleigh) or isinstance(peer, Joint):
            continue
        if not isinstance(d, ef.InverseWishart):  # SciPy's differs from its own density's
            assert_close(tx.entropy(d)[i], peer.entropy())
        if hasattr(peer, "cdf") and hasattr(peer, "dist") and not isinstance(d, ef.VonMises):
            assert_close((d.mean[i], d.variance[i]), (peer.mean(), peer.var()))
            sorted_draws = np.sort(leaves[0][:, i])
            below = np.searchsorted(sorted_draws, sorted_draws, side="right") / DRAWS
            assert abs(peer.cdf(sorted_draws) - below).max() < 2 / np.sqrt(DRAWS)


def test_the_density_is_of_exponential_form(d):
    x = draws(d)
    natural = jax.tree.map(lambda eta: eta[None], d.natural)
    unnormalised = dot(natural, d.statistics(x), 2) + d.log_base_measure(x)
    scale = 1 + abs(np.asarray(tx.log_partition(d)))[None]
    # Accuracy is stated for matrices that are conditioned up to 1e3.
    kept = np.linalg.cond(x) <= 1e3 if isinstance(d, ef.Wishart) else ...
    assert_close((tx.log_partition(d, x) / scale)[kept], (unnormalised / scale)[kept])


def test_draws_have_the_stated_moments(d):
    x = draws(d)
    assert_mean_is(d.statistics(x), d.mean_parameters)
    assert_mean_is(d.sample_statistics(KEY, DRAWS), d.mean_parameters)
    assert_mean_is(tx.log_prob(d, x) - tx.log_prob(other(d), x), tx.kl(d, other(d)))
    if isinstance(d, Rayleigh):
        return
    assert_mean_is(-tx.log_prob(d, x), tx.entropy(d))
    if isinstance(d, ef.VonMises):
        assert_mean_is(1 - np.cos(np.asarray(x) - np.asarray(d.mean)), d.variance)
    else:
        assert_mean_is(x, d.mean)
        assert_mean_is(jax.tree.map(lambda x, m: (x - m[None]) ** 2, x, d.mean), d.variance)
    mode = tx.most_probable(d)
    assert (mode.log_weight >= tx.log_prob(d, x).max(axis=0) - 1e-5).all()


def test_the_geometry_is_that_of_the_log_partition_function(d):
    def log_partition(eta):
        return tx.log_partition(at(d, eta)).sum()

    eta, step = d.natural, direction(d)
    mean, product = jax.jit(lambda: jax.jvp(jax.grad(log_partition), (eta,), (step,)))()
    assert_close(d.mean_parameters, mean)
    assert_close(tx.fisher_product(d, step), product, 1e-3)
    assert_close(tx.fisher_product(d, tx.fisher_solve(d, product)), product, 1e-3)
    rise = tx.log_partition(other(d)) - tx.log_partition(d)
    assert_close(tx.kl(d, other(d)), rise - dot(step, mean), 1e-3)
    assert_close(at(d, eta), d)
    assert_close(type(d).from_mean_parameters(mean, **d._known()), d, 1e-3)


def test_a_natural_step_of_one_reaches_a_conjugate_optimum(d):
    optimiser, target = ef.natural_gradient(1.0), other(d)
    gradient = jax.jit(jax.grad(lambda q: tx.kl(q, target).sum()))(d)
    updates, _ = optimiser.update(gradient, optimiser.init(d), d)
    assert (tx.kl(optax.apply_updates(d, updates), target) < 1e-4 * tx.kl(d, target)).all()
    assert_close(tx.constrain(tx.unconstrain(d)), d)


def test_a_fit_matches_weighted_statistics_and_skips_gaps(d):
    x, weights = draws(d), np.random.default_rng(0).exponential(size=DRAWS)
    gappy = jax.tree.map(lambda x: np.concatenate([x[5:], np.nan * x[:5]]), x)
    fit = tx.fit(other(d), gappy, weights=weights)
    means = jax.tree.map(lambda t: np.average(t[5:], 0, weights[:-5]), d.statistics(x))
    assert_close(fit.model.mean_parameters, means)
    assert fit.converged.all()
    assert (tx.kl(d, fit.model) < 1e-3).all()
    assert (tx.log_prob(d, gappy)[-5:] == 0).all()


def test_transformations_compose(d):
    x = jax.tree.map(lambda x: x[0].astype(float), draws(d))

    @jax.jit
    def scores(d):
        return jax.vmap(jax.value_and_grad(lambda eta, d, x: tx.log_prob(at(d, eta), x)))(
            d.natural, d, x
        )

    values, score = scores(d)
    assert_close(values, tx.log_prob(d, draws(d))[0])
    first = jax.tree.map(lambda t, mean: t[0] - mean, d.statistics(draws(d)), d.mean_parameters)
    assert_close(score, first, 1e-3)


def test_draws_are_reparameterised(d):
    """The mean statistic of draws moves with the natural parameters as the Fisher matrix says."""
    if getattr(d.support, "unconstrain", True) is None:
        assert (np.asarray(draws(d)) % 1 == 0).all()
        return

    def statistics(eta):
        return d.statistics(tx.sample(KEY, at(d, eta), shape=DRAWS))

    change = jax.jit(lambda: jax.jvp(statistics, (d.natural,), (direction(d),))[1])()
    assert_mean_is(change, tx.fisher_product(d, direction(d)))
