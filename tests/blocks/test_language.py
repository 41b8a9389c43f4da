"""What the block language refuses, and that it names the factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tractax as tx
from tractax import expfam as ef
from tractax.blocks import (
    Admixture,
    Estimated,
    Global,
    Input,
    Local,
    Model,
    Nonconjugate,
    Observed,
    Term,
    constant,
)

w = Global("w", ef.MultivariateNormal(np.zeros(2), np.eye(2)))
entries = Global("entries", ef.Normal(0, 1), plate=2)
tau = Global("tau", ef.Gamma(1, 1))
z = Local("z", ef.Categorical([0.5, 0.5]))
c = Local("c", ef.Bernoulli(0.5), plate=2)
x = Input("x", 2)
states = Local("states", tx.compile(tx.models.asia()))

REFUSED = {
    "Bernoulli is not conjugate": lambda: Observed("f", ef.Bernoulli, logits=x @ w),
    "not conjugate to tau .Gamma. as its scale": lambda: Observed("f", ef.Normal, loc=0, scale=tau),
    "as its concentration": lambda: Local("f", ef.Gamma, concentration=tau, rate=1),
    "arithmetic on tau": lambda: Observed("f", ef.Normal, loc=tau + 1, scale=1),
    "uses 'w' twice": lambda: Observed("f", ef.Normal, loc=w @ w, scale=1),
    "uses 'entries' twice": lambda: Observed("f", ef.Normal, loc=entries[0] - entries[1], scale=1),
    "uses 'states' twice": lambda: Observed(
        "f", ef.Normal, loc=entries[states["tub"]] + constant([0, 1])[states["lung"]], scale=1
    ),
    "independent entries of entries by": lambda: Observed("f", ef.Normal, loc=x @ entries, scale=1),
    "use Normal": lambda: Observed("f", ef.MultivariateNormal, loc=entries, covariance=np.eye(2)),
    "differs by row": lambda: Global("f", ef.Normal, loc=entries[z], scale=1),
    "needs 'loc', 'precision'": lambda: Observed("f", ef.Normal, precision=tau),
    "scale must be": lambda: Observed("f", ef.Normal, loc=entries[z], scale=-1),
    "do not broadcast": lambda: Observed("f", ef.Normal, loc=entries, scale=1, plate=3),
    "start must be a Gamma": lambda: Global("f", ef.Gamma(1, 1), start=ef.Normal(0, 1)),
    "uses 'c' twice": lambda: Observed(
        "f", ef.Normal, loc=entries[c[[0, 1]]] + constant([0, 1])[c[[1, 0]]], scale=1
    ),
    "uses 'states' twice, so": lambda: Nonconjugate(
        "f", jnp.multiply, entries[states["tub"]], entries[states["lung"]]
    ),
    "Dirichlet is not conjugate": lambda: Observed(
        "f", ef.Dirichlet, concentration=Global("a", ef.Gamma(1, 1), plate=2)
    ),
    "no block can select it": lambda: Local(
        "f", ef.Binomial, total_count=constant([2, 9])[z], probs=0.5
    ),
    "not affine in the statistics of 'z'": lambda: Model(
        z, Term("f", lambda z, x: x[z.argmax()], z, x)
    ),
    "z is discrete": lambda: Nonconjugate("f", jnp.sin, z),
    "conjugate to Dirichlet blocks": lambda: Admixture("f", w, np.eye(2)),
    "must be observed": lambda: Local("f", ef.Gamma, Estimated("e", ef.Gamma(1, 1))),
    "the block 'tau', which the model was not given": lambda: Model(Observed("f", ef.Poisson, tau)),
    "not affine in the statistics of 'tau'": lambda: Model(
        tau, Term("f", lambda t, y: t[0] * t[1] * y, tau, Input("y"))
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_factor_is_refused_by_name(reason):
    with pytest.raises(tx.ModelError, match=f"factor 'f': .*{reason}"):
        REFUSED[reason]()


def test_methods_refuse_what_they_would_get_wrong():
    key, data = jax.random.key(0), {"x": np.ones((3, 2)), "y": np.ones(3)}
    curved = Model(w, Nonconjugate("f", jnp.sin, x @ w))
    joined = Model(w, tau, Observed("y", ef.Normal, loc=x @ w, precision=tau))
    for method in tx.inference.BlockGibbs(), tx.learning.EM(), tx.inference.Memoised(2):
        with pytest.raises(tx.ModelError, match="factor 'f': it is not conjugate"):
            method.init(key, curved, data)
    with pytest.raises(tx.ModelError, match="factor 'y': it joins the global blocks"):
        tx.inference.Memoised(2).init(key, joined, data)
    with pytest.raises(tx.ModelError, match="takes a mixture"):
        tx.inference.BirthMerge().init(key, joined, data)


def test_names_and_selectors_are_checked():
    with pytest.raises(tx.ModelError, match="two factors have the name 'w'"):
        Model(w, w)
    with pytest.raises(tx.ModelError, match="two different things"):
        Model(w, Nonconjugate("f", jnp.add, x @ w, Input("x")))
    with pytest.raises(tx.ModelError, match="categorical block of 3 states"):
        constant(np.zeros(3))[z]
    with pytest.raises(tx.ModelError, match="has 2 members, and no 2"):
        entries[2]
    with pytest.raises(tx.QueryError, match="no posterior yet"):
        Model(tau, Observed("y", ef.Poisson, tau))["tau"]
