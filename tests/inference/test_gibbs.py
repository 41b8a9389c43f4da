"""Geweke's test: steps of Gibbs that alternate with fresh data must leave the prior as it is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

import tractax as tx
from tractax import expfam as ef
from tractax.blocks import Admixture, Global, Local, Model, Observed, simulate

GIBBS, CHAINS, STEPS = tx.inference.BlockGibbs(), 1500, 25


def last_draws(model, generate):
    """`generate` gives data and local values from a model whose global blocks are points."""

    def step(state, key):
        values = generate(key, state.model)
        memory = state.memory and {
            name: x.at_point(values[name]) for name, x in state.memory.items()
        }
        return GIBBS.step(dataclasses.replace(state, memory=memory), values)[0], None

    @jax.jit
    def chains(state):
        def chain(key):
            first, second = random.split(key)
            return jax.lax.scan(
                step, dataclasses.replace(state, key=first), random.split(second, STEPS)
            )[0].model

        return jax.vmap(chain)(random.split(random.key(1), CHAINS))

    return lambda data: jax.tree.map(
        np.float64, dict(chains(GIBBS.init(random.key(0), model, data)))
    )


def assert_follow(*pairs):
    chances = [stats.kstest(values, law.cdf).pvalue for values, law in pairs]
    assert min(chances) > 0.01 / len(chances), chances


def test_a_mixture_with_a_hierarchy_and_coupled_local_blocks():
    weights = Global("weights", ef.Dirichlet([1.0, 2.0]))
    parts = Global("parts", ef.NormalGamma([0, 1], 2, 3, 3))
    offset, rate = Global("offset", ef.Normal(0, 1)), Global("rate", ef.Gamma(4, 4))
    noise = Global("noise", ef.Gamma, concentration=3, rate=rate)
    z = Local("z", ef.Categorical, weights)
    h = Local("h", ef.Normal, parts[z])
    model = Model(
        weights,
        parts,
        offset,
        rate,
        noise,
        z,
        h,
        Observed("y", ef.Normal, loc=h + offset, precision=noise),
    )
    draws = last_draws(model, lambda key, model: simulate(key, model, 2))(np.zeros(2))
    loc, precision = (x[:, 1] for x in draws["parts"])
    assert_follow(
        (draws["weights"][:, 0], stats.beta(1, 2)),
        (precision, stats.gamma(3, scale=1 / 3)),
        ((loc - 1) * np.sqrt(2 * precision), stats.norm),
        (draws["offset"], stats.norm),
        (draws["rate"], stats.gamma(4, scale=1 / 4)),
        (draws["noise"] * draws["rate"], stats.gamma(3)),
    )


def test_topics():
    topics = Global("topics", ef.Dirichlet([[1.0, 1.0, 2.0], [2.0, 0.5, 1.0]]))
    proportions = Local("proportions", ef.Dirichlet([1.0, 0.5]))

    def generate(key, model):
        first, second = random.split(key)
        own = random.dirichlet(first, jnp.array([[1, 0.5]]), (2,))
        words = random.categorical(second, jnp.log(own @ model["topics"]), shape=(3, 2))
        return {"proportions": own, "words": jax.nn.one_hot(words, 3).sum(axis=0)}

    model = Model(topics, proportions, Admixture("words", proportions, topics))
    draws = last_draws(model, generate)(np.ones((2, 3)))["topics"]
    assert_follow((draws[:, 0, 2], stats.beta(2, 2)), (draws[:, 1, 1], stats.beta(0.5, 3)))


def test_fit_keeps_draws_of_the_posterior():
    rate, counts = Global("rate", ef.Gamma(2, 1)), np.array([3, 0, 5])
    fit = tx.fit(Model(rate, Observed("counts", ef.Poisson, rate)), counts, method=GIBBS)
    assert fit.converged
    assert_follow((fit.draws["rate"], stats.gamma(10, scale=1 / 4)))
    joint = (
        stats.gamma(2).logpdf(fit.draws["rate"][-2])
        + stats.poisson(fit.draws["rate"][-2]).logpmf(counts).sum()
    )
    np.testing.assert_allclose(fit.history[-1], joint, rtol=1e-5)
