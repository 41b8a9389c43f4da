"""Chains as blocks: exact where their parameters are points, and able to find regimes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tractax import expfam, models

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
REGIMES = np.cumsum(RNG.random((16, 60)) < 0.04, axis=1) % 2
ANGLES = np.cumsum(0.3 * (2 * REGIMES - 1), axis=1) + RNG.uniform(0, 7, (16, 1))
CIRCLING = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=2)
LEVELS = [own[: 30 + 2 * n] for n, own in enumerate(3 * REGIMES + RNG.normal(size=REGIMES.shape))]


def agreement(probs):
    return 0.5 + abs((probs.argmax(axis=-1) == REGIMES).mean() - 0.5)


def test_with_points_for_parameters_a_chain_block_is_exact():
    fit = tx.fit(models.BayesianHMM(expfam.Normal, 2), LEVELS, method=tx.learning.EM())
    ours, exact = (tx.marginals(own, LEVELS) for own in (fit.model, fit.model.hmm))
    assert np.diff(fit.history).min() > -1e-3
    assert_allclose(np.sort(fit.model.hmm.emission.loc), [0, 3], atol=0.15)
    assert_allclose(ours["state"], exact["state"], atol=1e-4)
    assert_allclose(ours.bound, exact.log_partition, 1e-5)


def test_gibbs_draws_near_the_truth():
    fit = tx.fit(
        models.BayesianHMM(expfam.Normal, 2), LEVELS, method=tx.inference.BlockGibbs(), passes=100
    )
    assert_allclose(fit.draws["transition"][:, 0, 1].mean(), 0.04, atol=0.025)


def test_the_sticky_process_leaves_spare_states_unused():
    fit = tx.fit(models.StickyHDPHMM(expfam.Normal, 6), LEVELS)
    sizes = np.sort(tx.marginals(fit.model, LEVELS)["state"].sum(axis=(0, 1)))
    assert np.diff(fit.history).min() > -1e-2 and sizes[-2:].sum() > 0.9 * sizes.sum()


def test_with_points_for_parameters_a_linear_chain_is_the_kalman_smoother():
    values = CIRCLING[:2, :12] @ RNG.normal(size=(2, 3)) + 0.2 * RNG.normal(size=(2, 12, 3))
    values[0, 3], values[1, 5, 0] = np.nan, np.nan
    values = [values[0], values[1, :8]]
    model = tx.fit(models.SwitchingLDS(1, 2), values, method=tx.learning.EM(), passes=3).model
    (moves, noise), (sight, sensor) = model["dynamics"], model["emission"]
    laws = moves[:, :2], noise, sight[:, 0, :2], np.diag(sensor.ravel())
    offsets = {"dynamics_offset": moves[:, 2], "emission_offset": sight[:, 0, 2]}
    ours = tx.marginals(model, values)
    exact = tx.marginals(models.LinearGaussianSSM([0, 0], np.eye(2), *laws, **offsets), values)
    assert_allclose(ours.bound, exact.log_partition, atol=1e-3)
    assert_allclose(ours["state"].mean[:, :8], exact["state"].mean[:, :8], atol=1e-3)


def test_a_switching_system_finds_the_turns():
    values = 20 + CIRCLING @ RNG.normal(size=(2, 5)) + 0.1 * RNG.normal(size=(16, 60, 5))
    values[RNG.random(values.shape) < 0.1] = np.nan
    fit = tx.fit(models.SwitchingLDS(2, 2), values, passes=10)
    assert (
        np.diff(fit.history).min() > 0
        and agreement(tx.marginals(fit.model, values)["regime"]) > 0.9
    )


class Encoder(eqx.Module):
    log_precision: jax.Array

    def __call__(self, frame):
        return frame, jnp.exp(self.log_precision)


def decoder(state):
    return expfam.Normal(state, 0.05)


@pytest.mark.parametrize("prior", ["mixture", "switching"])
def test_an_autoencoder_learns_the_true_potentials_and_its_prior(prior):

    frames = (
        CIRCLING if prior == "switching" else CIRCLING / 4 + REGIMES[..., None]
    ) + 0.05 * RNG.normal(size=CIRCLING.shape)
    model = models.StructuredVAE(Encoder(jnp.full(2, 4.0)), decoder, (2,), prior, 2)
    fit = tx.fit(model, frames, method=models.StructuredSVI(optax.adam(0.05)), passes=60)
    assert_allclose(fit.model.encoder.log_precision, np.log(400), atol=0.3)
    assert agreement(tx.marginals(fit.model, frames)["regime"]) > 0.9
