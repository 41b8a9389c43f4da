import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tractax import expfam as ef


def trained(loss, params, optimiser, steps):
    def step(carry, _):
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimiser.init(params)), length=steps)[1]


def test_a_natural_step_is_the_inverse_fisher_matrix_times_the_gradient():
    def loss(d):
        return (d.mean - 3) ** 2 + jnp.log(d.variance)

    d = ef.Gamma(5, 2)
    eta = jnp.array(d.natural)
    fisher = jax.hessian(lambda eta: tx.log_partition(ef.Gamma.from_natural(tuple(eta))))(eta)
    gradient = jax.grad(lambda eta: loss(ef.Gamma.from_natural(tuple(eta))))(eta)
    after = trained(loss, d, ef.natural_gradient(0.01), 1)[0]
    assert_allclose(after.natural, eta - 0.01 * np.linalg.solve(fisher, gradient), rtol=1e-5)


def test_long_steps_stay_in_the_domain():
    start = ef.MultivariateNormal(np.zeros((2, 2)), np.eye(2) * [[[1]], [[100]]])
    target = ef.MultivariateNormal([1e4, 0], 50 * np.eye(2))
    path = trained(lambda q: tx.kl(q, target).sum(), start, ef.natural_gradient(1.5), 40)
    assert (np.linalg.eigvalsh(path.covariance) > 0).all()
    assert (tx.kl(path[-1], target) < 1e-5).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: ef.NormalGamma(1e4 + x, 100, 50, 50 + 20 * x),
        lambda x: ef.MultivariateNormal(
            [1e4 + x, 1e4 + x], (1 + x) * np.array([[1, 0.998], [0.998, 1]])
        ),
    ],
)
def test_steps_far_from_zero(make):
    start, target = make(0), make(1)
    for goal in (start, target):
        end = trained(lambda q, goal=goal: tx.kl(q, goal), start, ef.natural_gradient(1), 1)[0]
        assert tx.kl(end, goal) < 1e-3


def test_it_chains_and_takes_other_leaves():
    optimiser = optax.chain(
        ef.scale_by_inverse_fisher(),
        optax.clip_by_global_norm(10.0),
        optax.sgd(optax.constant_schedule(0.2), momentum=0.5),
        ef.step_in_natural_parameters(),
    )
    targets = ef.Categorical([0.2, 0, 0.8]), ef.VonMisesFisher([0, 0.6, -0.8], 5)

    def loss(params):
        return sum(map(tx.kl, params["q"], targets, strict=True)) + (params["w"] - 2) ** 2

    start = {"q": (ef.Categorical([0.5, 0, 0.5]), ef.VonMisesFisher([0, 0, 1], 0)), "w": 0.0}
    assert loss(jax.tree.map(lambda x: x[-1], trained(loss, start, optimiser, 100))) < 1e-6


def test_members_that_share_a_parameter_are_refused():
    shared = ef.MultivariateNormal(np.zeros((3, 2)), np.eye(2))
    with pytest.raises(tx.ModelError, match="share their covariance"):
        ef.natural_gradient(1).init(shared)
    ef.natural_gradient(1).init(shared[...])


def test_an_ordinary_optimiser_leaves_counts_and_zeros_alone():
    targets = [ef.Wishart(6, [[2, 1], [1, 3]]), ef.Multinomial(5, [0.9, 0, 0.1])]
    start = tx.unconstrain([ef.Wishart(2, np.eye(2)), ef.Multinomial(5, [0.5, 0, 0.5])])

    def loss(raw):
        return sum(map(tx.kl, tx.constrain(raw), targets, strict=True))

    last = jax.tree.map(lambda x: x[-1], trained(loss, start, optax.adamw(0.05), 1000))
    assert loss(last) < 1e-4
    assert tx.constrain(last)[1].total_count == 5
    assert tx.constrain(last)[1].probs[1] == 0
