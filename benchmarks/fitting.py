"""Models made of blocks, against scikit-learn, gensim and NumPyro."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.sparse
from scipy.special import digamma

import tractax as tx
from benchmarks import workloads
from benchmarks.harness import Figures, elsewhere, once, peak_megabytes, seconds, suite
from tractax import expfam as ef
from tractax import models
from tractax.inference import SVI, CoordinateAscent

KEY = jax.random.key(0)
FIRST = 8192
"""Rows from which both libraries take their k-means start."""


def mixture_rows(rows: int, size: int, count: int, seed: int = 0, apart: float = 1.5) -> np.ndarray:
    """From normals with their own full covariances. The seed changes the rows, not the mixture."""
    fixed, rng = np.random.default_rng(size), np.random.default_rng(seed)
    means, roots = apart * fixed.normal(size=(count, size)), fixed.normal(size=(count, size, size))
    roots = np.linalg.cholesky(roots @ roots.mT / size + 0.2 * np.eye(size))
    labels, x = rng.integers(count, size=rows), rng.normal(size=(rows, size))
    for k in range(count):
        x[labels == k] = means[k] + x[labels == k] @ roots[k].T
    return np.float32(x)


def _step_seconds(method: Any, model: Any, x: Any) -> tuple[float, float, Any]:
    """Of the first calls, and of a step on rows that are on the device."""
    first, (state, _) = once(lambda: method.step(method.init(KEY, model, x), x))
    batch = jax.device_put(tx.learning.batches(KEY, state.model, x, 2**30)[0])
    return first, seconds(lambda: method.step(state, batch)), state


def _iteration_seconds(estimator: Callable[[int], Any], x: np.ndarray) -> float:
    """Without the start: the difference between fits of one iteration and of six."""
    warnings.simplefilter("ignore")
    short, long = (min(once(lambda n=n: estimator(n).fit(x))[0] for _ in range(2)) for n in (1, 6))
    return (long - short) / 5


@suite(
    lambda: [
        "full 100000 16 20",
        "full 1000000 16 20",
        "full 10000 2 5",
        "full 30000 64 10",
        "diag 100000 16 20",
    ]
)
def mixtures(case: str, peers: bool) -> Figures:
    """Milliseconds for an iteration of a Gaussian mixture: rows, columns, components."""
    covariance, *sizes = case.split()
    rows, size, count = map(int, sizes)
    x = mixture_rows(rows, size, count)
    first, ours, _ = _step_seconds(CoordinateAscent(), models.GaussianMixture(count, covariance), x)
    theirs = None
    if peers:
        from sklearn.mixture import BayesianGaussianMixture

        options = {
            "covariance_type": covariance,
            "tol": 0,
            "init_params": "random_from_data",
            "random_state": 0,
        }
        theirs = _iteration_seconds(
            lambda n: BayesianGaussianMixture(n_components=count, max_iter=n, **options), x
        )
    return {
        "first calls, s": first,
        "Tractax": 1e3 * ours,
        "scikit-learn": theirs and 1e3 * theirs,
        "scikit-learn x": theirs and theirs / ours,
    }


Curve = list[tuple[float, float]]
"""Seconds of fitting, and the mean log likelihood of held-out rows by then."""


def _numpyro_curve(x: np.ndarray, valid: np.ndarray, count: int, rate: float) -> Curve:
    """Clusters summed out, a mean-field guide that starts at k-means, and steps under `scan`."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import Trace_ELBO, autoguide, init_to_value
    from sklearn.cluster import KMeans

    (rows, size), lower = x.shape, np.tril_indices(x.shape[1], -1)

    def density(p: dict, batch: Any) -> Any:
        """By factors of the precisions, so that it is one matrix product and no solve."""
        factors = jnp.zeros((count, size, size)).at[:, *lower].set(p["below"]) + jnp.exp(p["logs"])[
            ..., None
        ] * jnp.eye(size)
        whitened = jnp.einsum("kij,nj->nki", factors, batch) - jnp.einsum(
            "kij,kj->ki", factors, p["means"]
        )
        logs = p["logs"].sum(axis=1) - ((whitened**2).sum(axis=-1) + size * np.log(2 * np.pi)) / 2
        return jax.nn.logsumexp(logs + jnp.log(p["weights"]), axis=1)

    def model(batch: Any) -> None:
        shapes = {"means": size, "logs": size, "below": len(lower[0])}
        p = {
            name: numpyro.sample(name, dist.Normal(0, 5).expand((count, n)).to_event(2))
            for name, n in shapes.items()
        }
        p["weights"] = numpyro.sample("weights", dist.Dirichlet(jnp.ones(count)))
        numpyro.factor("rows", rows / len(batch) * density(p, batch).sum())

    spent, centres = min(
        (
            once(lambda: KMeans(count, random_state=0).fit(x[:FIRST]).cluster_centers_)
            for _ in range(2)
        ),
        key=lambda pair: pair[0],
    )
    start = {
        "means": centres,
        "logs": jnp.zeros((count, size)),
        "below": jnp.zeros((count, len(lower[0]))),
        "weights": jnp.ones(count) / count,
    }
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_value(values=start), init_scale=0.01)
    svi = numpyro.infer.SVI(
        model, guide, optax.adam(optax.cosine_decay_schedule(rate, 1000, 0.02)), Trace_ELBO()
    )
    state, chunks = svi.init(KEY, x[:1000]), jnp.asarray(x).reshape(-1, 10, 1000, size)
    steps, score = (
        jax.jit(lambda state, chunk: jax.lax.scan(svi.update, state, chunk)[0]),
        jax.jit(density),
    )
    steps(steps(state, chunks[0]), chunks[0])
    curve = []
    for n in range(100):
        took, state = once(lambda n=n, state=state: steps(state, chunks[n % len(chunks)]))
        spent += took
        curve.append((spent, float(score(guide.median(svi.get_params(state)), valid).mean())))
    return curve


def _our_curve(x: np.ndarray, valid: np.ndarray, count: int) -> Curve:
    svi, model = SVI(len(x)), models.GaussianMixture(count)
    chunks = jnp.asarray(x).reshape(-1, 2, 1000, x.shape[1])
    steps = jax.jit(lambda state, chunk: jax.lax.scan(svi.step, state, chunk)[0])
    steps(steps(svi.init(KEY, model, x[:FIRST]), chunks[0]), chunks[0])
    spent, state = min(
        (once(lambda: svi.init(KEY, model, x[:FIRST])) for _ in range(2)), key=lambda pair: pair[0]
    )
    curve = [(spent, float(tx.log_prob(state.model, valid).mean()))]
    for n in range(100):
        took, state = once(lambda n=n, state=state: steps(state, chunks[n % len(chunks)]))
        spent += took
        curve.append((spent, float(tx.log_prob(state.model, valid).mean())))
    return curve


@suite(lambda: ["apart 1.5", "apart 0.75"])
def held_out(case: str, peers: bool) -> Figures:
    """Seconds of SVI, after compiling, to come within 0.05 nats a row of NumPyro's best."""
    x, valid = (
        mixture_rows(rows, 16, 20, seed, float(case.split()[1]))
        for seed, rows in enumerate([100_000, 10_000])
    )
    ours = _our_curve(x, valid, 20)
    theirs = [_numpyro_curve(x, valid, 20, rate) for rate in (0.01, 0.03, 0.1)] if peers else [ours]
    best = max(score for curve in theirs for _, score in curve)

    def reached(*curves: Curve) -> float:
        return min(
            (spent for curve in curves for spent, score in curve if score >= best - 0.05),
            default=np.inf,
        )

    return {
        "best, Tractax": f"{max(score for _, score in ours):.3f}",
        "best, NumPyro": f"{best:.3f}",
        "Tractax": reached(ours),
        "NumPyro": reached(*theirs),
        "NumPyro x": reached(*theirs) / reached(ours),
    }


class Corpus:
    """2,000 of the AP articles to fit, and the rest with their words dealt into two halves."""

    def __init__(self) -> None:
        counts, rng = (
            scipy.sparse.csr_array(scipy.sparse.load_npz(workloads.data("real", "ap.npz"))),
            np.random.default_rng(0),
        )
        order = rng.permutation(counts.shape[0])
        self.train, test = counts[order[:2000]].astype(np.float32), counts[order[2000:]].toarray()
        self.seen = rng.binomial(test.astype(int), 0.5)
        self.unseen = test - self.seen

    def perplexity(self, topics: Any, concentration: Any) -> float:
        """Of one half given the other, by the same float64 code for every library."""
        topics = np.asarray(topics, float)
        table = np.exp(digamma(topics) - digamma(topics.sum(axis=1, keepdims=True)))
        table, own = table / table.max(axis=0), np.ones((len(self.seen), len(topics)))
        for _ in range(100):
            shares = np.exp(digamma(own))
            own = np.asarray(concentration) + shares * (
                (self.seen / (shares @ table + 1e-300)) @ table.T
            )
        chances = (own / own.sum(axis=1, keepdims=True)) @ (
            topics / topics.sum(axis=1, keepdims=True)
        )
        return float(np.exp(-(self.unseen * np.log(chances)).sum() / self.unseen.sum()))


def _lda(library: str, size: int, sweeps: int, counts: Any, seed: int) -> Any:
    """The topics' concentrations after five passes."""
    if library == "Tractax":
        options = {"key": jax.random.key(seed), "method": SVI(sweeps=sweeps), "progress": False}
        return tx.fit(
            models.LDA(50), counts, passes=5, batch_size=size, **options
        ).model.topics.concentration
    from sklearn.decomposition import LatentDirichletAllocation

    options = {"batch_size": size, "max_doc_update_iter": sweeps, "random_state": seed}
    peer = LatentDirichletAllocation(50, learning_method="online", max_iter=5, **options)
    return peer.fit(counts).components_


_SETTINGS = [
    "Tractax 256 15",
    "scikit-learn 128 100",
    "scikit-learn 512 15",
    "gensim 2000 50",
]


@suite(lambda: _SETTINGS if os.environ.get("TRACTAX_DATA") else [])
def topics(case: str, peers: bool) -> Figures:
    """LDA with 50 topics on the AP corpus: library, batch, most updates of a document."""
    (library, size, sweeps), corpus = case.split(), Corpus()
    if library != "Tractax" and not peers:
        return dict.fromkeys(["first call, s", "documents/s", "perplexity"])
    if library == "gensim":
        found = elsewhere("gensim_peer", {"counts": corpus.train.toarray()}, size, sweeps)
        fits = [(found["seconds"], found["topics"])]
    else:
        seeds = [0, 0, 1, 2] if library == "Tractax" else [0, 1, 2]  # our first compiles
        fits = [
            once(partial(_lda, library, int(size), int(sweeps), corpus.train, seed))
            for seed in seeds
        ]
    return {
        "first call, s": fits[0][0],
        "documents/s": 10_000 / float(np.median([took for took, _ in fits[-3:]])),
        "perplexity": float(np.mean([corpus.perplexity(found, 0.02) for _, found in fits[-3:]])),
    }


@suite(lambda: ["100000", "1000000", "10000000"])
def streams(case: str, peers: bool) -> Figures:
    """One pass of SVI over a stream of rows: 16 columns, 20 components, batches of 1,000."""
    pool = mixture_rows(50_000, 16, 20)

    def batches(rows: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        return (pool[rng.integers(len(pool), size=1000)] for _ in range(rows // 1000))

    def fit(rows: int) -> Any:
        return tx.fit(models.GaussianMixture(20), batches(rows), method=SVI(rows), progress=False)

    fit(2000)
    compiled, start = peak_megabytes(), time.perf_counter()
    fit(rows := int(case))
    return {
        "rows/s": rows / (time.perf_counter() - start),
        "peak after compiling, MB": compiled,
        "peak, MB": peak_megabytes(),
    }


def _logistic(rng: np.random.Generator) -> tuple[Any, Any]:
    x = rng.normal(size=(100_000, 20))
    w = tx.blocks.Global("w", ef.MultivariateNormal(np.zeros(20), 100 * np.eye(20)))
    arguments = tx.blocks.Input("x", 20) @ w, tx.blocks.Input("y")
    labels = tx.blocks.Nonconjugate(
        "labels", lambda f, y: jax.nn.log_sigmoid((2 * y - 1) * f), *arguments
    )
    return tx.blocks.Model(w, labels), {
        "x": x,
        "y": rng.logistic(size=len(x)) < x @ rng.normal(size=20) / 3,
    }


def _factors(rng: np.random.Generator) -> tuple[Any, Any]:
    x = rng.normal(size=(100_000, 10)) @ rng.normal(size=(10, 50))
    return models.FactorAnalysis(10), x + rng.uniform(0.5, 2, 50) * rng.normal(size=x.shape)


def _network(rng: np.random.Generator) -> tuple[Any, Any]:
    own = rng.dirichlet(np.full(5, 0.1), 500)
    return models.MMSB(5), rng.random((500, 500)) < own @ (0.3 * np.eye(5) + 0.01) @ own.T


def _columns(family: Any, draw: Callable) -> Callable:
    return lambda rng: (
        models.Mixture(family, 10),
        draw(rng, rng.beta(0.5, 2, (10, 200))[rng.integers(10, size=20_000)]),
    )


_MODELS: dict[str, Callable] = {
    "GaussianMixture 100000x16, 20": lambda _: (
        models.GaussianMixture(20),
        mixture_rows(100_000, 16, 20),
    ),
    "GaussianMixture 300x2, 3": lambda _: (
        models.GaussianMixture(3),
        mixture_rows(300, 2, 3, apart=3),
    ),
    "DirichletProcess 10000x8, 10": lambda _: (
        models.GaussianMixture(models.DirichletProcess()),
        mixture_rows(10_000, 8, 10, apart=4),
    ),
    "Bernoulli mixture 20000x200, 10": _columns(
        ef.Bernoulli, lambda rng, p: rng.random(p.shape) < p
    ),
    "Poisson mixture 20000x200, 10": _columns(ef.Poisson, lambda rng, p: rng.poisson(5 * p)),
    "FactorAnalysis 100000x50, 10": _factors,
    "MMSB 500 nodes, 5": _network,
    "logistic 100000x20": _logistic,
}


@suite(lambda: list(_MODELS))
def fits(case: str, peers: bool) -> Figures:
    """`tx.fit` with its defaults, in seconds."""
    model, data = _MODELS[case](np.random.default_rng(0))
    (first, _), (again, fit) = (once(lambda: tx.fit(model, data, progress=False)) for _ in range(2))
    return {
        "first call": first,
        "again": again,
        "steps": len(fit.history),
        "converged": str(fit.converged),
    }


@suite(lambda: ["1000", "100000"])
def fit_interfaces(case: str, peers: bool) -> Figures:
    """Milliseconds for a step of the 16 x 20 Gaussian mixture on so many rows, and for verbs."""
    x, method = mixture_rows(int(case), 16, 20), CoordinateAscent()
    state, table, rows = (
        method.init(KEY, models.GaussianMixture(20), x),
        pd.DataFrame(x),
        jnp.asarray(x),
    )
    four = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), state)
    calls = {
        "NumPy": (method.step, state, x),
        "DataFrame": (method.step, state, table),
        "jit": (jax.jit(method.step), state, rows),
        "vmap of 4": (jax.jit(jax.vmap(method.step, (0, None))), four, rows),
        "log_prob": (tx.log_prob, state.model, rows),
        "jit log_prob": (jax.jit(tx.log_prob), state.model, rows),
        "marginals": (tx.marginals, state.model, rows),
        "grad of elbo": (jax.jit(jax.grad(tx.inference.elbo)), state.model, rows),
    }
    figures = {}
    for name, (call, *arguments) in calls.items():
        once(lambda call=call, arguments=arguments: call(*arguments))
        figures[name] = 1e3 * seconds(lambda call=call, arguments=arguments: call(*arguments), 0.5)
    return figures
