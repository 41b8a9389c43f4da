"""Learning networks against pyAgrum, and how well the results predict real tables."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import tractax as tx
from benchmarks import peers, workloads
from benchmarks.circuits import public
from benchmarks.harness import Figures, isolated, once, seconds, suite
from tractax import learning

KEY = jax.random.key(0)
NETWORKS = ("alarm", "hepar2", "andes", "insurance")
CASES = tuple(f"{name}/{rows}" for rows in (10_000, 1_000_000) for name in NETWORKS)
_PEER_LIMIT = 150
_PEER_ROWS = {"alarm": 200, "insurance": 200, "hepar2": 40}
"""pyAgrum's EM takes a fixed time for each row, and on andes too long to wait for."""


def _drawn(case: str) -> tuple[tx.BayesNet, np.ndarray]:
    name, rows = case.split("/")
    net = workloads.network(name)
    return net, np.asarray(tx.sample(KEY, net, shape=int(rows)), np.int8)


def _for_pyagrum(net: tx.BayesNet) -> Any:
    structure = net.structure
    tables = [
        (structure.scope(v), np.float64(net.table(n))) for n, v in net.domain.index_of.items()
    ]
    return peers.pyagrum_network(tables)


def _learner(rows: np.ndarray, template: Any) -> Any:
    """Its reading of the file is not timed."""
    import pyagrum as gum

    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows).replace(-1, "?").to_csv(path := Path(folder, "rows.csv"), index=False)
        return gum.BNLearner(str(path), template, ["?"])


def _bic(parents: list[list[int]], rows: np.ndarray, sizes: np.ndarray) -> float:
    shapes = [([[*own, child]], sizes[[*own, child]]) for child, own in enumerate(parents)]
    groups = [(scope, np.full(shape, 1 / shape[-1])) for scope, shape in shapes]
    return learning.score(tx.BayesNet.from_arrays(sizes, groups), rows)


def _learned(rows: np.ndarray, method: Any) -> tuple[float, float]:
    time, fit = once(lambda: tx.learn_network(rows, method=method))
    return time, learning.score(fit.model, rows)


@suite(public(*CASES))
def hill_climbing(case: str, with_peers: bool) -> Figures:
    """Seconds for a process's first call, and BIC less that of the true graph."""
    net, rows = _drawn(case)
    truth, (time, score) = (
        learning.score(net, rows),
        isolated(_learned, rows, learning.HillClimbing()),
    )
    figures = {"Tractax": time, "BIC": score - truth}
    if with_peers:
        theirs, bic = isolated(_climbed_by_pyagrum, case, limit=_PEER_LIMIT) or (None, None)
        figures |= {
            "pyAgrum": theirs,
            "its BIC": bic and bic - truth,
            "x": theirs and theirs / time,
        }
    return figures


def _climbed_by_pyagrum(case: str) -> tuple[float, float]:
    net, rows = _drawn(case)
    learner = _learner(rows, _for_pyagrum(net))
    learner.useGreedyHillClimbing(), learner.useScoreBIC(), learner.useNoPrior()
    time, dag = once(learner.learnDAG)
    parents = [sorted(dag.parents(v)) for v in range(rows.shape[1])]
    return time, _bic(parents, rows, net.domain.cardinalities)


@suite(public(*CASES[: len(NETWORKS)]))
def searches(case: str, with_peers: bool) -> Figures:
    """Each search's BIC less that of the true graph, and its seconds."""
    net, rows = _drawn(case)
    rows, truth = (
        rows[:, np.random.default_rng(0).permutation(rows.shape[1])],
        learning.score(net, rows),
    )
    methods = {
        "default": None,
        "climbing": learning.HillClimbing(),
        "30 restarts": learning.HillClimbing(restarts=30),
        "annealing": learning.Annealing(),
        "classes": learning.EquivalenceSearch(),
    }
    found = {name: _learned(rows, method) for name, method in methods.items()}
    return {name: f"{score - truth:+,.0f} in {time:.2g} s" for name, (time, score) in found.items()}


@suite(public(*CASES[:-2], CASES[-1]))
def network_em(case: str, with_peers: bool) -> Figures:
    """Microseconds for each row of an iteration, with 30% of the cells missing."""
    net, rows = _drawn(case)
    rows = np.where(
        np.random.default_rng(0).random(rows.shape, np.float32) < 0.3, np.int8(-1), rows
    )
    state = (method := learning.EM(prior="k2")).init(KEY, net, rows)
    first, _ = once(step := partial(method.step, state, rows))
    figures = {"Tractax": (each := 1e6 * seconds(step) / len(rows)), "first step, s": first}
    figures |= {"pyAgrum": None, "x": None}
    if with_peers and (count := _PEER_ROWS.get(case.removesuffix("/10000"))):
        times = []
        for iterations in (1, 3):
            learner = _learner(rows[:count], template := _for_pyagrum(net))
            learner.useSmoothingPrior(1), learner.useEM(1e-12), learner.EMsetMaxIter(iterations)
            time, _ = once(partial(learner.learnParameters, template.dag()))
            times.append((time, learner.EMnbrIterations()))
        ((extra_time, extra_iterations),) = np.diff(times, axis=0)
        theirs = 1e6 * extra_time / extra_iterations / count
        figures |= {"pyAgrum": theirs, "x": theirs / each}
    return figures


@suite(public(*CASES))
def forward_sampling(case: str, with_peers: bool) -> Figures:
    """Thousands of rows a second."""
    net, rows = _drawn(case)
    ours = len(rows) / seconds(lambda: tx.sample(KEY, net, shape=len(rows))) / 1e3
    if not with_peers:
        return {"Tractax": ours}
    import pyagrum as gum

    generator = gum.BNDatabaseGenerator(template := _for_pyagrum(net))  # noqa: F841 (borrowed)
    theirs = 10 / seconds(lambda: generator.drawSamples(10_000))
    return {"Tractax": ours, "pyAgrum": theirs, "x": ours / theirs}


def _real(name: str) -> np.ndarray:
    """The states, with the class first."""
    if name == "20news_w100":
        arrays = np.load(workloads.data("real", f"{name}.npz"))
        table = pd.DataFrame(np.column_stack([arrays["y"], arrays["X"]]))
    else:
        table = pd.read_csv(workloads.data("real", f"{name}.csv"))
    return np.stack([table[column].factorize()[0] for column in table], axis=1)


TABLES = ("house_votes_84", "soybean", "20news_w100")


@suite(public(*TABLES))
def cross_validation(name: str, with_peers: bool) -> Figures:
    """Over five folds: the percentage of classes right, and a row's mean log likelihood."""
    rows, figures = _real(name), {}
    folds, sizes = (
        np.random.default_rng(0).permutation(len(rows)) % 5,
        (rows.max(axis=0) + 1).tolist(),
    )
    methods = {
        "naive Bayes": learning.NaiveBayes(0),
        "TAN": learning.TreeAugmented(0),
        "default": None,
    }
    for label, method in methods.items():
        right, logs = [], []
        for fold in range(5):
            net = tx.learn_network(rows[folds != fold], method=method, variables=sizes).model
            asked = (test := rows[folds == fold]).copy()
            asked[:, 0] = -1
            found = tx.marginals(net, asked)
            probs = np.asarray(found["0"])
            right += list(probs.argmax(axis=1) == test[:, 0])
            logs += list(found.log_partition + np.log(probs[np.arange(len(test)), test[:, 0]]))
        figures[label] = f"{100 * np.mean(right):.1f}%, {np.mean(logs):.2f}"
    return figures


@suite(public(*TABLES[:2]))
def imputation(name: str, with_peers: bool) -> Figures:
    """The percentage of cells restored, when a tenth of those that the table has are hidden."""
    rows = _real(name)
    hidden = (np.random.default_rng(0).random(rows.shape) < 0.1) & (rows >= 0)
    given = np.where(hidden, -1, rows)
    time, fit = once(lambda: tx.learn_network(given))
    votes = given[..., None] == np.arange(rows.max() + 1)
    shared = (given[:, None] >= 0) & (given[None] >= 0)
    distances = ((given[:, None] != given[None]) & shared).sum(2) / shared.sum(2).clip(1)
    nearest = np.empty_like(rows)
    for v in range(rows.shape[1]):
        donors = np.flatnonzero(given[:, v] >= 0)
        nearest[:, v] = votes[donors[distances[:, donors].argsort()[:, :5]], v].sum(1).argmax(1)
    filled = {
        "network": tx.impute(fit.model, given),
        "column's mode": votes.sum(0).argmax(1)[None],
        "5 nearest rows": nearest,
    }
    return {
        **{label: 100 * (own == rows)[hidden].mean() for label, own in filled.items()},
        "learning, s": time,
    }
