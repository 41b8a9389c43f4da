"""Exponential families, against efax and NumPyro."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import tractax as tx
from benchmarks import workloads
from benchmarks.harness import Figures, once, seconds, suite
from tractax import expfam as ef

MILLION = 1_000_000
KEY = jax.random.key(0)


class Maker:
    """Moderate parameters, at which the peers' formulas are accurate."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.rng = count, np.random.default_rng(seed)

    def between(self, low: float, high: float, *shape: int) -> np.ndarray:
        return np.exp(self.rng.uniform(np.log(low), np.log(high), (self.count, *shape)))

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(size=(self.count, *shape))

    def unit(self, size: int) -> np.ndarray:
        vectors = self.normal(size)
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    def matrix(self, size: int) -> np.ndarray:
        roots = self.normal(size, size)
        return roots @ roots.mT / size + np.eye(size)


class Case(NamedTuple):
    """Ours, and the peers' from their modules and ours. Each gets the form that it works in."""

    ours: Callable[[Maker], Any]
    efax: Callable[[Any, Any], Any] | None
    numpyro: Callable[[Any, Any], Any]


def _gamma(kind: Any) -> Callable[[Maker], Any]:
    return lambda m: kind(m.between(0.5, 20), m.between(0.1, 10))


def _root(matrix: Any) -> Any:
    return jnp.linalg.cholesky(matrix)


CASES = {
    "Bernoulli": Case(
        lambda m: ef.Bernoulli(logits=m.normal()),
        lambda e, d: e.BernoulliNP(d.logits),
        lambda n, d: n.Bernoulli(logits=d.logits),
    ),
    "Categorical 10": Case(
        lambda m: ef.Categorical(logits=m.normal(10)),
        lambda e, d: e.CategoricalNP(d.logits[:, :-1] - d.logits[:, -1:]),
        lambda n, d: n.Categorical(logits=d.logits),
    ),
    "Binomial": Case(
        lambda m: ef.Binomial(50, logits=m.normal()), None, lambda n, d: n.Binomial(50, d.probs)
    ),
    "Multinomial 4": Case(
        lambda m: ef.Multinomial(20, logits=m.normal(4)),
        None,
        lambda n, d: n.Multinomial(20, d.probs, total_count_max=20),
    ),
    "Poisson": Case(
        lambda m: ef.Poisson(m.between(0.5, 100)),
        lambda e, d: e.PoissonNP(d.natural),
        lambda n, d: n.Poisson(d.rate),
    ),
    "Geometric": Case(
        lambda m: ef.Geometric(logits=m.normal()),
        lambda e, d: e.GeometricNP(d.natural),
        lambda n, d: n.Geometric(d.probs),
    ),
    "NegativeBinomial": Case(
        lambda m: ef.NegativeBinomial(5, logits=m.normal()),
        lambda e, d: e.NegativeBinomialNP(d.natural, d.successes.astype(int)),
        lambda n, d: n.NegativeBinomialLogits(d.successes, -d.logits),
    ),
    "Exponential": Case(
        lambda m: ef.Exponential(m.between(0.1, 10)),
        lambda e, d: e.ExponentialNP(-d.rate),
        lambda n, d: n.Exponential(d.rate),
    ),
    "Gamma": Case(
        _gamma(ef.Gamma),
        lambda e, d: e.GammaNP(-d.rate, d.concentration - 1),
        lambda n, d: n.Gamma(d.concentration, d.rate),
    ),
    "InverseGamma": Case(
        _gamma(ef.InverseGamma),
        lambda e, d: e.InverseGammaNP(-d.scale, d.concentration - 1),
        lambda n, d: n.InverseGamma(d.concentration, d.scale),
    ),
    "InverseGaussian": Case(
        _gamma(ef.InverseGaussian), lambda e, d: e.InverseGaussianNP(*d.natural), lambda n, d: None
    ),
    "Beta": Case(
        lambda m: ef.Beta(m.between(1, 20), m.between(1, 20)),
        lambda e, d: e.BetaNP(d.natural - 1),
        lambda n, d: n.Beta(d.alpha, d.beta),
    ),
    "Dirichlet 5": Case(
        lambda m: ef.Dirichlet(m.between(1, 20, 5)),
        lambda e, d: e.DirichletNP(d.concentration - 1),
        lambda n, d: n.Dirichlet(d.concentration),
    ),
    "Normal": Case(
        lambda m: ef.Normal(m.normal(), m.between(0.5, 2)),
        lambda e, d: e.NormalNP(*d.natural),
        lambda n, d: n.Normal(d.loc, d.scale),
    ),
    "LogNormal": Case(
        lambda m: ef.LogNormal(m.normal(), m.between(0.5, 2)),
        lambda e, d: e.LogNormalNP(*d.natural),
        lambda n, d: n.LogNormal(d.loc, d.scale),
    ),
    "DiagonalNormal 8": Case(
        lambda m: ef.DiagonalNormal(m.normal(8), m.between(0.5, 2, 8)),
        lambda e, d: e.MultivariateDiagonalNormalNP(*d.natural),
        lambda n, d: n.Normal(d.loc, d.scale).to_event(1),
    ),
    "MultivariateNormal 3": Case(
        lambda m: ef.MultivariateNormal(m.normal(3), m.matrix(3)),
        lambda e, d: e.MultivariateNormalNP(*d.natural),
        lambda n, d: n.MultivariateNormal(d.loc, scale_tril=_root(d.covariance)),
    ),
    "VonMises": Case(
        lambda m: ef.VonMises(m.normal(), m.between(0.5, 20)),
        None,
        lambda n, d: n.VonMises(d.loc, d.concentration),
    ),
    "VonMisesFisher 3": Case(
        lambda m: ef.VonMisesFisher(m.unit(3), m.between(0.5, 20)),
        lambda e, d: e.VonMisesFisherNP(d.natural),
        lambda n, d: None,
    ),
    "Wishart 3": Case(
        lambda m: ef.Wishart(m.between(8, 20), m.matrix(3)),
        lambda e, d: e.WishartNP(d.natural[1], d.df - 4),
        lambda n, d: n.Wishart(d.df, scale_tril=_root(d.scale)),
    ),
    "InverseWishart 3": Case(
        lambda m: ef.InverseWishart(m.between(8, 20), m.matrix(3)),
        None,
        lambda n, d: n.InverseWishart(d.df, scale_tril=_root(d.scale)),
    ),
}


def _timed(function: Callable, *arguments: Any) -> tuple[float, float, Any]:
    """Milliseconds of a jitted call, seconds of the first, and the result."""
    jitted = jax.jit(lambda *arguments: function(*arguments))
    first, result = once(lambda: jitted(*arguments))
    return 1e3 * (first if first > 20 else seconds(lambda: jitted(*arguments), 0.3)), first, result


def _peers(case: Case) -> dict[str, tuple[Callable, dict[str, Callable]]]:
    """Each peer's converter, and its three verbs."""
    import numpyro.distributions as numpyro

    numpyro.distribution.enable_validation(False)
    verbs = {"log_prob": lambda d, x: d.log_prob(x), "sample": lambda d, key: d.sample(key)}
    peers = {
        "NumPyro": (lambda d: case.numpyro(numpyro, d), {**verbs, "kl": numpyro.kl_divergence})
    }
    if case.efax and importlib.util.find_spec("efax"):
        import efax

        verbs = {**verbs, "log_prob": lambda d, x: d.log_pdf(x)}
        verbs["kl"] = lambda p, q: p.kl_divergence(q)
        peers["efax"] = (lambda d: case.efax(efax, d), verbs)
    return peers


@suite(lambda: list(CASES))
def families(name: str, peers: bool) -> Figures:
    """A million members: ms for us and for the quicker peer that has the verb."""
    case = CASES[name]
    p, q = (case.ours(Maker(MILLION, seed)) for seed in range(2))
    x = tx.sample(KEY, p)
    jobs = {
        "log_prob": (tx.log_prob, x),
        "kl": (tx.kl, q),
        "sample": (lambda d, key: tx.sample(key, d), KEY),
    }
    figures = {}
    for verb, (function, argument) in jobs.items():
        ours, _, answer = _timed(function, p, argument)
        times = []
        for peer, (convert, verbs) in _peers(case).items() if peers else ():
            if (theirs := convert(p)) is None:
                continue
            if verb == "kl":
                given = convert(q)
            elif (verb, peer, type(p)) == ("log_prob", "efax", ef.Categorical):
                given = p.statistics(x)[:, :-1]
            elif (verb, peer, type(p)) == ("log_prob", "efax", ef.Dirichlet):
                given = x[:, :-1]
            else:
                given = argument
            try:
                time, _, result = _timed(verbs[verb], theirs, given)
            except NotImplementedError, AttributeError:
                continue
            agrees = verb == "sample" or np.allclose(result, answer, rtol=1e-2, atol=1e-2)
            times.append((time, peer if agrees else f"{peer}, differs"))
        best, peer = min(times, default=(None, ""))
        figures |= {
            verb: ours,
            f"{verb}, peer": best
            and f"{best:,.{0 if best >= 100 else 1 if best >= 10 else 2}f} {peer}",
            f"{verb} x": best and best / ours,
        }
    return figures


_INVERTED = ["Gamma", "Dirichlet 5", "VonMisesFisher 3"]


@suite(lambda: _INVERTED)
def inversions(name: str, peers: bool) -> Figures:
    """Mean to natural parameters for 100,000 members, with the largest relative error."""
    d = CASES[name].ours(Maker(100_000, 0))
    ours, first, back = _timed(type(d).from_mean_parameters, d.mean_parameters)
    figures = {"ms": ours, "first call, s": first, "error": _error(back.concentration, d)}
    if peers and importlib.util.find_spec("efax"):
        import efax

        theirs, _, back = _timed(lambda m: m.to_nat(), CASES[name].efax(efax, d).to_exp())
        found = back.kappa() if hasattr(back, "kappa") else jax.tree.leaves(back)[-1] + 1
        figures |= {"efax, ms": theirs, "efax error": _error(found, d), "efax x": theirs / ours}
    return figures


def _error(concentration: Any, d: Any) -> str:
    return f"{abs(concentration / d.concentration - 1).max():.0e}"


@suite(lambda: ["Normal", "Gamma", "Categorical 10", "Dirichlet 5", "MultivariateNormal 3"])
def family_interfaces(name: str, peers: bool) -> Figures:
    """One member and a million values: ms of `log_prob` by each route, and of `fit`."""
    d = CASES[name].ours(Maker(1, 0))[0]
    x = tx.sample(KEY, d, shape=MILLION)
    one, table = x[0], pd.DataFrame(np.asarray(x)) if x.ndim > 1 else pd.Series(np.asarray(x))
    first = once(lambda: tx.log_prob(d, x))[0]
    first_fit = once(lambda: tx.fit(d, x))[0]
    tx.log_prob(d, one), tx.log_prob(d, table)
    return {
        "first call": 1e3 * first,
        "one value": 1e3 * seconds(lambda: tx.log_prob(d, one), 0.3),
        "plain": 1e3 * seconds(lambda: tx.log_prob(d, x), 0.3),
        "jit": _timed(tx.log_prob, d, x)[0],
        "vmap": _timed(jax.vmap(tx.log_prob, (None, 0)), d, x)[0],
        "grad": _timed(jax.grad(lambda d, x: tx.log_prob(d, x).sum()), d, x)[0],
        "table": 1e3 * seconds(lambda: tx.log_prob(d, table), 0.3),
        "first fit": 1e3 * first_fit,
        "fit": 1e3 * seconds(lambda: tx.fit(d, x), 0.3),
        "fit, ten million": _timed(tx.fit, d, jnp.concatenate([x] * 10))[0],
    }


@suite(lambda: ["Poisson", "MultivariateNormal 16", "regression 16"])
def conjugate(name: str, peers: bool) -> Figures:
    """ms for a million rows, and for ten million."""
    size, rng = 16, np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((MILLION, size), np.float32))
    if name == "Poisson":
        prior, kind, data = ef.Gamma(1, 1), ef.Poisson, [jnp.round(x[:, 0] ** 2)]
    elif name.startswith("MultivariateNormal"):
        prior = ef.NormalInverseWishart(np.zeros(size), 1, size, np.eye(size))
        kind, data = ef.MultivariateNormal, [x]
    else:
        weights = ef.MatrixNormalInverseWishart(np.zeros((1, size)), np.eye(size), 1, np.eye(1))
        prior, kind, data = ef.LinearRegression(weights), None, [x, x.sum(axis=1) + x[::-1, 0]]

    def update(prior: Any, *data: Any) -> Any:
        return ef.posterior(prior, kind, *data) if kind else prior.update(*data)

    def evidence(prior: Any, *data: Any) -> Any:
        if kind:
            return ef.log_marginal_likelihood(prior, kind, *data)
        return prior.log_marginal_likelihood(*data)

    first = once(lambda: update(prior, *data))[0]
    return {
        "first update": 1e3 * first,
        "plain": 1e3 * seconds(lambda: update(prior, *data), 0.3),
        "jit": _timed(update, prior, *data)[0],
        "jit, ten million": _timed(update, prior, *(jnp.concatenate([d] * 10) for d in data))[0],
        "marginal likelihood": _timed(evidence, prior, *data)[0],
        "its grad": _timed(jax.grad(evidence), prior, *data)[0],
    }


@suite(lambda: workloads.networks("asia", "alarm", "pigs"))
def information(name: str, peers: bool) -> Figures:
    """ms of a plain call on a network, and seconds of the first."""
    net = workloads.network(name)
    other, rows = jax.tree.map(lambda x: 0.9 * x, net), workloads.random_rows(net, 1000)
    jobs = {
        "entropy of 1,000 rows": lambda: tx.entropy(net, rows),
        "their marginals": lambda: tx.marginals(net, rows),
        "kl": lambda: tx.kl(net, other),
        "fisher_product": lambda: tx.fisher_product(net, other),
    }
    firsts = {job: once(call)[0] for job, call in jobs.items()}
    return {
        job: f"{1e3 * seconds(call, 0.3):.3g} ({firsts[job]:.1f})" for job, call in jobs.items()
    }
