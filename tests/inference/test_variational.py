"""The laws of the variational methods, against closed forms, SciPy and enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import tractax as tx
from tests.loops import assert_rises, run
from tractax import expfam as ef
from tractax.blocks import Global, Input, Local, Model, Nonconjugate, Observed, Term, constant
from tractax.inference import SVI, CoordinateAscent, Memoised, elbo

KEY = jax.random.key(0)


def test_the_elbo_is_the_evidence_where_the_posterior_is_in_the_family():
    rng, n = np.random.default_rng(0), 40
    far = ef.NormalInverseWishart(np.full(2, 1e4), 0.1, 3, np.eye(2))
    cases = {
        "far": (far, ef.MultivariateNormal, 1e4 + rng.normal(size=(n, 2)), {}),
        "large": (ef.Gamma(2, 1e-6), ef.Poisson, rng.poisson(1e6, n), {}),
        "gaps": (ef.Beta(1, 2), ef.Bernoulli, rng.choice([0, 1, np.nan], n), {}),
        "trials": (ef.Beta(1, 2), ef.Binomial, rng.binomial(9, 0.3, n), {"total_count": 9}),
        "die": (ef.Dirichlet(np.ones(300)), ef.Categorical, rng.integers(300, size=n), {}),
        "logs": (ef.NormalGamma(0, 1, 2, 2), ef.LogNormal, rng.lognormal(size=n), {}),
        "angle": (ef.VonMises(0, 1), ef.VonMises, rng.vonmises(1, 3, n), {"concentration": 3}),
        "noise": (ef.InverseGamma(2, 2), ef.Normal, rng.normal(size=n), {"loc": 0.5}),
    }
    factors, data = [], {name: np.float32(case[2]) for name, case in cases.items()}
    for name, (prior, family, _, known) in cases.items():
        factors += [block := Global(f"of {name}", prior), Observed(name, family, block, **known)]
    state, history = run(CoordinateAscent(), Model(*factors), data, 2)
    evidence = 0
    for name, (prior, family, _, known) in cases.items():
        evidence += ef.log_marginal_likelihood(prior, family, data[name], **known)
        exact = ef.posterior(prior, family, data[name], **known)
        for ours, theirs in zip(
            *map(jax.tree.leaves, (state.model[f"of {name}"], exact)), strict=True
        ):
            assert_allclose(ours, theirs, rtol=1e-4, err_msg=name)
    assert_allclose(history, evidence, rtol=1e-5)


def regression(start=None):
    w = Global("w", ef.MultivariateNormal(np.zeros(2), 4 * np.eye(2)), start=start)
    return w, Observed("y", ef.Normal, loc=Input("x", 2) @ w + 1, scale=0.5)


def points(n=30):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n, 2))
    return {"x": x, "y": x @ [1, -2] + 1 + rng.normal(size=n) / 2}


def test_a_regression_has_its_evidence_and_weights_repeat_rows():
    data, weights = points(), np.arange(30) % 3
    fit = tx.fit(Model(*regression()), data, weights=weights)
    x, y = (np.repeat(data[name], weights, axis=0) for name in "xy")
    exact = stats.multivariate_normal(np.ones(30), 4 * x @ x.T + np.eye(30) / 4).logpdf(y)
    assert fit.converged
    assert_allclose(fit.history[-1], exact, rtol=1e-5)


def test_a_whole_step_of_svi_is_one_of_ascent():
    rng = np.random.default_rng(2)
    model, counts = tx.models.LDA(3), rng.poisson(1.0, (20, 12))
    ascent, svi = (run(method, model, counts, 1) for method in (CoordinateAscent(), SVI(20, 1.0)))
    assert_allclose(
        svi[0].model.topics.concentration, ascent[0].model.topics.concentration, rtol=1e-4
    )
    assert_allclose(svi[1], ascent[1], rtol=1e-6)


@pytest.mark.parametrize("conjugate", [True, False])
def test_a_step_is_the_inverse_fisher_times_the_gradient(conjugate):
    data, start = points(), ef.MultivariateNormal([0.5, -1], [[0.5, 0.1], [0.1, 0.3]])

    def state_at(natural):
        w, y = regression(ef.MultivariateNormal.from_natural(natural))
        if not conjugate:
            y = Nonconjugate(
                "tail", lambda f, y: -jnp.logaddexp(f - y, y - f), Input("x", 2) @ w, Input("y")
            )
        return SVI(30, 0.25).init(KEY, Model(w, y), data)

    gradient = jax.jit(jax.grad(lambda natural: elbo(state_at(natural).model, data)))(start.natural)
    moved = SVI(30, 0.25).step(state_at(start.natural), data)[0].model["w"]
    for new, old, step in zip(
        moved.natural, start.natural, tx.fisher_solve(start, gradient), strict=True
    ):
        assert_allclose((new - old) / 0.25, step, rtol=2e-3, atol=2e-3)


def tangle():
    """Hierarchies, two gates, a product of blocks, and local blocks that depend on each other."""
    rate = Global("rate", ef.Gamma(3, 3))
    noise = Global("noise", ef.Gamma, concentration=2, rate=rate, plate=2)
    means = Global("means", ef.MultivariateNormal(np.zeros(2), 4 * np.eye(2)), plate=3)
    w = Global("w", ef.MultivariateNormal(np.zeros(2), np.eye(2)), plate=3)
    weights, chance = Global("weights", ef.Dirichlet(np.ones(3))), Global("chance", ef.Beta(2, 2))
    z, b = Local("z", ef.Categorical, weights), Local("b", ef.Bernoulli, chance)
    h = Local("h", ef.MultivariateNormal, loc=means[z], covariance=np.eye(2))
    y = Observed("y", ef.Normal, loc=w @ h, precision=noise[b])
    return Model(rate, noise, means, w, weights, chance, z, b, h, y)


def test_the_elbo_of_a_tangled_model_rises_and_is_what_draws_estimate():
    rng, count = np.random.default_rng(3), 40_000
    y = rng.normal(size=(6, 3)) * 2
    y[0, 1] = np.nan
    state, history = run(CoordinateAscent(), tangle(), y, 30)
    assert_rises(history)
    q, local = state.model, tx.marginals(state.model, y)

    def drawn(distribution, *shape):
        values = distribution.rvs((count, *shape), random_state=rng)
        return values, distribution.logpdf(values).reshape(count, -1).sum(axis=1)

    def vectors(normal):
        parts = [
            drawn(stats.multivariate_normal(*x))
            for x in zip(normal.loc, normal.covariance, strict=True)
        ]
        return np.stack([x for x, _ in parts], axis=1), sum(log for _, log in parts)

    def choices(probs):
        probs = np.float64(probs)
        values = (rng.random((count, 6, 1)) > probs.cumsum(axis=1)[:, :-1]).sum(axis=-1)
        return values, np.log(probs[np.arange(6), values]).sum(axis=1)

    (rate, noise, chance, means, w, h, z, b), logs = zip(
        drawn(stats.gamma(q["rate"].concentration, scale=1 / q["rate"].rate), 1),
        drawn(stats.gamma(q["noise"].concentration, scale=1 / q["noise"].rate), 2),
        drawn(stats.beta(q["chance"].alpha, q["chance"].beta), 1),
        *map(vectors, (q["means"], q["w"], local["h"])),
        *map(choices, (local["z"], np.stack([1 - local["b"].probs, local["b"].probs], axis=1))),
        strict=True,
    )
    dirichlet, each = stats.dirichlet(q["weights"].concentration), np.arange(count)[:, None]
    weights = dirichlet.rvs(count, random_state=rng)
    terms = [
        stats.gamma(3, scale=1 / 3).logpdf(rate),
        stats.gamma(2, scale=1 / rate).logpdf(noise),
        stats.beta(2, 2).logpdf(chance),
        stats.norm(0, 2).logpdf(means),
        stats.norm.logpdf(w),
        np.log(weights[each, z]),
        stats.bernoulli(chance).logpmf(b),
        stats.norm(means[each, z]).logpdf(h),
        np.nan_to_num(stats.norm(h @ w.mT, noise[each, b, None] ** -0.5).logpdf(y)),
    ]
    ratios = (
        sum(x.reshape(count, -1).sum(axis=1) for x in terms)
        + np.log(2)
        - sum(logs)
        + dirichlet.entropy()
    )
    bound = local.bound.sum() + tx.inference.elbo(q, y, weights=np.zeros(6))
    assert abs(bound - ratios.mean()) < 4 * stats.sem(ratios) < 0.2


def test_a_circuit_gives_the_exact_posterior_of_its_variables():
    net, rng = tx.models.asia(), np.random.default_rng(4)
    states, y = Local("states", tx.compile(net)), rng.normal(size=(5, 8))
    readings = Observed("y", ef.Normal, loc=constant([1.0, -1.0])[states], scale=1)
    bonus = Term("bonus", lambda lung, y: lung[0] * y[0], states["lung"], readings)
    model = Model(states, readings, bonus)
    every = np.array(list(itertools.product([0, 1], repeat=8)))
    logs = np.float64(tx.log_prob(net, every)) + stats.norm(1 - 2 * every).logpdf(y[:, None]).sum(
        -1
    )
    logs += (every[:, 3] == 0) * y[:, :1]
    local = tx.marginals(model, y)
    assert_allclose(local.bound, special.logsumexp(logs, axis=1), rtol=1e-5)
    assert_allclose(
        local["states"]["either"][:, 1], special.softmax(logs, axis=1) @ every[:, 5], atol=1e-5
    )


def test_log_prob_is_exact_or_refused():
    rate, x = Local("rate", ef.Gamma(2, 1)), np.array([[0, 1, 0], [9, 7, 8]])
    found = tx.log_prob(Model(rate, Observed("x", ef.Poisson, rate, plate=3)), x)
    together = stats.nbinom(2, 1 / 4).logpmf(x.sum(axis=1))
    assert_allclose(
        found, together + stats.multinomial.logpmf(x, x.sum(axis=1), [1 / 3] * 3), rtol=1e-5
    )
    fractions = Global("fractions", ef.Beta(1, 1), plate=2, start=ef.Beta(1, 1))
    model = Model(fractions, Observed("x", ef.Multinomial, probs=tx.blocks.sticks(fractions)))
    with pytest.raises(tx.QueryError, match="cannot integrate out 'fractions'"):
        tx.log_prob(CoordinateAscent().init(KEY, model, x).model, x)
    with pytest.raises(tx.QueryError, match="total_count"):
        tx.sample(KEY, model)


def test_selected_blocks_that_are_not_conjugate_are_set_apart():
    w, z = Global("w", ef.Normal(3, 3), plate=2), Local("z", ef.Categorical([0.5, 0.5]))
    model = Model(w, z, Nonconjugate("f", lambda w, x: -((w - x) ** 2) / 2, w[z], Input("x")))
    assert_allclose(
        sorted(run(CoordinateAscent(), model, np.tile([-1.0, 7.0], 20), 10)[0].model["w"].loc),
        [-1, 7],
        atol=0.05,
    )


def test_memoised_steps_give_the_whole_elbo_and_the_optimum_of_ascent():
    rng = np.random.default_rng(5)
    x = np.float32(1e3 + rng.normal(size=(90, 2)) + 3 * rng.integers(2, size=(90, 1)))
    method, parts = Memoised(3), np.tile(x.reshape(3, 30, 2), (12, 1, 1))

    def step(state, batch):
        following, info = method.step(state, batch)
        return following, (info.objective, elbo(state.model, x))

    first = method.init(KEY, tx.models.GaussianMixture(2), parts[0])
    _, (objectives, bounds) = jax.lax.scan(step, first, parts)
    assert_rises(objectives[2:], 1e-5)
    assert (objectives[2:] <= bounds[2:] + 1e-2).all()  # whose local blocks are all fresh
    assert_allclose(objectives[-1], run(CoordinateAscent(), first.model, x, 40)[1][-1], atol=0.02)


def test_logistic_regression_finds_the_best_normal_from_a_vague_prior():
    rng = np.random.default_rng(6)
    x = rng.normal(size=(60, 1)) * 5
    data = {"x": x, "y": rng.random(60) < special.expit(x[:, 0])}
    w = Global("w", ef.MultivariateNormal([0], [[1e4]]))
    labels = Nonconjugate(
        "labels", lambda f, y: tx.log_prob(ef.Bernoulli(logits=f), y), Input("x", 1) @ w, Input("y")
    )
    state, history = run(CoordinateAscent(), Model(w, labels), data, 30)
    assert_rises(history)
    nodes = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)

    def loss(point):
        mean, scale = point[0], np.exp(point[1])
        fit = (
            special.log_expit((2 * data["y"][:, None] - 1) * x * (mean + scale * nodes))
            .mean(1)
            .sum()
        )
        return (mean**2 + scale**2) / 2e4 - 0.5 - np.log(scale / 100) - fit

    best = optimize.minimize(loss, [1, -1])
    found = state.model["w"]
    assert_allclose(
        [found.loc[0], found.variance[0] ** 0.5], [best.x[0], np.exp(best.x[1])], rtol=5e-3
    )
    assert_allclose(history[-1], -best.fun, rtol=1e-3)


def test_a_step_that_would_leave_the_domain_is_shortened():
    w = Global("w", ef.Normal(0, 1))
    model = Model(w, Nonconjugate("hill", lambda w, y: -3 * jnp.cos(w - y), w, Input("y")))
    svi = SVI(4, optax.constant_schedule(1.0))
    state, info = svi.step(svi.init(KEY, model, np.zeros(4)), np.zeros(4))
    assert info.shortened
    assert 1 < state.model["w"].scale < np.inf


def test_local_blocks_that_are_not_conjugate_approach_a_conjugate_answer():
    y, rate = np.array([0.0, 3.0, 12.0]), Local("rate", ef.Gamma(2, 1))
    counts = Nonconjugate(
        "counts", lambda rate, y: y * jnp.log(rate) - rate, rate, Input("y"), draws=4000
    )
    found = tx.marginals(Model(rate, counts), y)["rate"]
    assert_allclose([found.concentration, found.rate], [2 + y, np.full(3, 2)], rtol=0.1)


def test_tiles_change_nothing(monkeypatch):
    rng = np.random.default_rng(7)
    jobs = [
        (tx.models.GaussianMixture(2), rng.normal(size=(150, 2))),
        (tx.models.LDA(2), rng.poisson(0.7, (150, 70))),
    ]
    states = [CoordinateAscent().init(KEY, model, x) for model, x in jobs]
    whole = [CoordinateAscent().step(state, x) for state, (_, x) in zip(states, jobs, strict=True)]
    monkeypatch.setattr("tractax.blocks.bags._TILE", 64)
    monkeypatch.setattr("tractax.inference.variational.passes._ENTRIES", {"cpu": 64 * 128})
    jax.clear_caches()
    for state, (_, x), (expected, info) in zip(states, jobs, whole, strict=True):
        tiled = CoordinateAscent().step(state, x)
        assert_allclose(tiled[1].objective, info.objective, rtol=1e-6)
        for ours, theirs in zip(
            *map(jax.tree.leaves, (tiled[0].model, expected.model)), strict=True
        ):
            assert_allclose(ours, theirs, rtol=2e-4, atol=1e-5)


def test_words_that_plain_floats_would_lose():
    """The document's own topic is 200 nats behind for its second word, and the rest for it."""
    concentration = np.array([[50.0, 0.005], [0.005, 50.0]])
    topics = Global("topics", ef.Dirichlet(np.ones((2, 2))), start=ef.Dirichlet(concentration))
    mixing = Global("mixing", ef.Dirichlet(np.ones(2)), start=ef.Dirichlet(concentration[0]))
    model, counts = (
        Model(topics, mixing, tx.blocks.Admixture("words", mixing, topics)),
        np.array([[1, 2]]),
    )
    logs = special.digamma(concentration) - special.digamma(50.005)
    bound = tx.marginals(CoordinateAscent().init(KEY, model, counts).model, counts).bound
    assert_allclose(bound, counts @ special.logsumexp(logs[0, :, None] + logs, axis=0), rtol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_lowers_for_accelerators(platform):
    x, svi = jnp.ones((8, 6)), SVI(80)

    def objective(x):
        return [
            svi.step(svi.init(KEY, model, x), x)[1].objective
            for model in (tx.models.GaussianMixture(2), tx.models.LDA(2))
        ]

    assert jax.export.export(jax.jit(objective), platforms=[platform])(x).platforms == (platform,)
