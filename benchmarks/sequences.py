"""Chains against dynamax, hmmlearn and CRFsuite."""

import gzip
import os
import tempfile
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tractax as tx
from benchmarks import workloads
from benchmarks.harness import Figures, agree, elsewhere, once, seconds, suite

_ALL_PAIRS = "feature.possible_states", "feature.possible_transitions"


def _timed(function: Any, *arguments: Any) -> tuple[float, float, Any]:
    """Milliseconds for a call, seconds for the first, and its result."""
    first, found = once(call := partial(jax.jit(function), *arguments))
    return 1e3 * seconds(call, 0.5), first, found


def _dynamax(job: str, *arrays: Any) -> dict[str, Any]:
    return elsewhere("dynamax_peer", {f"array{n}": x for n, x in enumerate(arrays)}, job)


def _hmm_cases() -> list[str]:
    shapes = [f"{states}/{shape}" for states in (8, 64) for shape in ("1x10000", "256x500")]
    return [f"{job}/{shape}" for job in ("marginals", "viterbi") for shape in shapes]


@suite(_hmm_cases)
def hidden_markov(case: str, with_peers: bool) -> Figures:
    """Milliseconds from values to answers, with normal emissions: states / sequences x steps."""
    job, states, shape = case.split("/")
    size, (count, steps), rng = int(states), map(int, shape.split("x")), np.random.default_rng(0)
    initial, means = np.full(size, 1 / size), np.arange(size, dtype=float)
    transition = 0.8 * np.eye(size) + 0.2 * rng.dirichlet(np.ones(size), size)
    model = tx.models.HMM(initial, transition, tx.expfam.Normal(means, 1.0))
    values = tx.sequences.simulate(jax.random.key(0), model, steps, count)["value"]
    given, verb = (
        values[0] if count == 1 else values,
        tx.marginals if job == "marginals" else tx.most_probable,
    )
    ours, first, found = _timed(lambda model, y: verb(model, y)["state"], model, given)
    figures = {"Tractax": ours, "first call, s": first}
    if not with_peers:
        return figures
    from hmmlearn.hmm import GaussianHMM

    figures["dynamax"] = _dynamax(job, initial, transition, means, given)["ms"]
    peer = GaussianHMM(size, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.n_features = initial, transition, 1
    peer.means_, peer.covars_ = means[:, None], np.ones((size, 1))
    call = peer.predict_proba if job == "marginals" else peer.predict
    call = partial(call, np.float64(values).reshape(-1, 1), [steps] * count)
    assert np.mean(abs(call().ravel() - found.ravel()) > 1e-4) < (
        1e-3 if job == "viterbi" else 1e-9
    )
    figures["hmmlearn"] = 1e3 * seconds(call, 0.5)
    return figures | {"x": min(figures["dynamax"], figures["hmmlearn"]) / ours}


@suite(
    lambda: [
        f"{j}/{d}/{g}" for g in ("whole", "gaps") for j in ("smoother", "gradient") for d in (4, 16)
    ]
)
def kalman(case: str, with_peers: bool) -> Figures:
    """Milliseconds for 10,000 steps: the job / dimensions of the state / a tenth missing or none.

    The values have half as many dimensions. dynamax takes no gaps, so it gets all the values.
    """
    job, size, gaps = case.split("/")
    size, rng = int(size), np.random.default_rng(0)
    rotation, units = np.linalg.qr(rng.normal(size=(size, size)))[0], np.eye(size)
    arrays = units[0], units, 0.95 * rotation, 0.1 * units, rng.normal(size=(size // 2, size))
    model = tx.models.LinearGaussianSSM(*arrays, np.eye(size // 2))
    values = tx.sequences.simulate(jax.random.key(0), model, 10_000)["value"]
    given = jnp.where(rng.random((10_000, 1)) < 0.1 * (gaps == "gaps"), np.nan, values)

    def smoothed(model: Any, y: Any) -> Any:
        return (own := tx.marginals(model, y)["state"]).mean, own.covariance

    ours, first, found = _timed(
        smoothed if job == "smoother" else jax.grad(tx.log_prob), model, given
    )
    figures = {"Tractax": ours, "first call, s": first}
    if not with_peers:
        return figures
    figures["dynamax"], answer = _dynamax(job, *jax.tree.leaves(model), values).values()
    if gaps == "whole":
        agree(
            found[0] if job == "smoother" else found.dynamics, answer, 1e-3 * np.abs(answer).max()
        )
    return figures | {"x": figures["dynamax"] / ours}


def _tagged() -> tuple[list, list]:
    """Each sentence's tags, and its tokens' features."""
    with gzip.open(
        workloads.data("real", "ud_en_pud_upos.conll.gz"), "rt", encoding="utf-8"
    ) as file:
        sentences = [
            [x.split("\t") for x in own.splitlines()] for own in file.read().strip().split("\n\n")
        ]

    def features(words: list[str], n: int) -> list[str]:
        word, around = words[n].lower(), ["<s>", *map(str.lower, words), "</s>"]
        shape = f"{words[n].istitle()}{words[n].isupper()}{word.isdigit()}"
        ends = [f"end{size}={word[-size:]}" for size in (1, 2, 3)]
        return [
            "bias",
            f"word={word}",
            f"shape={shape}",
            *ends,
            f"last={around[n]}",
            f"next={around[n + 2]}",
        ]

    words = [[word for word, _ in own] for own in sentences]
    return [[tag for _, tag in own] for own in sentences], [
        [features(x, n) for n in range(len(x))] for x in words
    ]


@suite(lambda: ["pud"] if os.environ.get("TRACTAX_DATA") else [])
def tagging(case: str, with_peers: bool) -> Figures:
    """Seconds to train on 800 sentences from features as text, and the accuracy on 200 more."""
    tags, tokens = _tagged()

    def trained() -> Any:
        crf = tx.models.ChainCRF.for_data(tags[:800], tokens[:800])
        return tx.fit(crf, tx.evidence(crf, tags[:800], inputs=tokens[:800]))

    def accuracy(found: list) -> float:
        return 100 * float(np.mean(np.concatenate(found) == np.concatenate(tags[800:])))

    (first, fit), ours = once(trained), once(trained)[0]
    states = np.asarray(
        tx.most_probable(fit.model, tx.evidence(fit.model, inputs=tokens[800:])).state
    )
    found = [np.take(fit.model.labels, own[own >= 0]) for own in states]
    figures = {
        "Tractax": ours,
        "first call": first,
        "steps": len(fit.history),
        "loss": -float(fit.history[-1]),
        "%": accuracy(found),
    }
    if not with_peers:
        return figures
    import pycrfsuite

    def theirs(path: str) -> Any:
        trainer = pycrfsuite.Trainer(
            params={"c2": 0.5, **dict.fromkeys(_ALL_PAIRS, True)}, verbose=False
        )
        for own, labels in zip(tokens[:800], tags[:800], strict=True):
            trainer.append(own, labels)
        trainer.train(path)
        return trainer.logparser.last_iteration["loss"]

    with tempfile.TemporaryDirectory() as folder:
        time, loss = once(partial(theirs, path := f"{folder}/model"))
        (tagger := pycrfsuite.Tagger()).open(path)
        share = accuracy(list(map(tagger.tag, tokens[800:])))
    return figures | {"CRFsuite": time, "its loss": loss, "its %": share, "x": time / ours}


def _other_jobs(steps: int) -> dict[str, tuple]:
    """A function and its arguments."""
    rng, key, models = np.random.default_rng(1), jax.random.key(0), tx.models
    emission, values = tx.expfam.Normal(np.arange(5.0), 1.0), rng.normal(2, 1, steps)
    moves, initial = rng.dirichlet(np.ones(5), 5), np.full(5, 0.2)
    hmm, onward = models.HMM(initial, moves, emission), np.triu(moves)
    table = rng.dirichlet(np.ones(2), (2, 2))
    first = {f"v{n}": ((), [0.5, 0.5]) for n in range(6)}
    later = {f"v{n}": ((f"v{n}[-1]", f"v{(n + 1) % 6}[-1]"), table) for n in range(6)}
    network = models.DynamicNetwork.from_tables(dict.fromkeys(first, 2), first, later)

    def particles(values: Any) -> Any:
        def moved(key: Any, state: Any, time: Any) -> Any:
            return state + jax.random.normal(key)

        return tx.sequences.particle_filter(
            key, values, jax.random.normal, moved, lambda state, y, _: -((y - state) ** 2) / 2
        )

    stays = models.HMM(initial, moves, emission, np.full((5, 20), 0.05))
    zeros = models.HMM(initial, onward / onward.sum(axis=1, keepdims=True), emission)
    return {
        "HMM": (tx.marginals, hmm, values),
        "its gradient": (jax.grad(tx.log_prob), hmm, values),
        "under vmap": (jax.vmap(tx.marginals, (None, 0)), hmm, values.reshape(10, -1)),
        "with zeros": (tx.marginals, zeros, values),
        "with durations": (tx.marginals, stays, values),
        "dynamic network": (tx.marginals, network, rng.integers(-1, 2, (steps, 6))),
        "particles": (particles, values),
    }


@suite(lambda: ["1000", "10000"])
def other_chains(steps: str, with_peers: bool) -> Figures:
    """Milliseconds by the steps: 5 states, stays of up to 20, 6 coupled bits, 1,000 particles."""
    return {name: _timed(*job)[0] for name, job in _other_jobs(int(steps)).items()}
