"""Learned circuits against cirkit and published likelihoods, and logic circuits against KLay."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import tractax as tx
from benchmarks import workloads
from benchmarks.harness import Figures, agree, elsewhere, once, peak_megabytes, seconds, suite
from tractax.learning import StochasticEM

KEY = jax.random.key(0)
DENSITIES = (
    *("nltcs", "msnbc", "kdd", "plants", "baudio", "bnetflix", "accidents", "tretail"),
    *("dna", "msweb", "book", "tmovie", "cr52", "c20ng", "bbc", "ad"),
)
MODELS = ("baudio-32", "baudio-128", "mnist-32", "mnist-128", "quad-32")


def public(*cases: str) -> Callable[[], tuple[str, ...]]:
    return lambda: cases if os.environ.get("TRACTAX_DATA") else ()


def _splits(name: str) -> Any:
    return np.load(workloads.data("density", f"{name}.npz"))


_on_torch = partial(elsewhere, "torch_peers")


def layered_model(case: str) -> tuple[tx.Circuit, jax.Array]:
    """A case is a model and its width, and may end in a number of rows: "mnist-32/4096"."""
    name, width, *rows = re.split("[-/]", case)
    train = _splits("mnist" if name == "quad" else name)["train"]
    if name == "quad":
        circuit = tx.learning.quad_tree(KEY, train[:4096], (28, 28), int(width))
    else:
        circuit = tx.learning.hidden_chow_liu(KEY, train[:16384], int(width))
    count = int(rows[0]) if rows else 512 if name == "baudio" else 256
    return circuit, jnp.asarray(train[:count], np.int32)


def _peak() -> float:
    """Operations a second in a large matrix product."""
    square, product = jnp.ones((2048, 2048)), jax.jit(partial(jnp.matmul, precision="highest"))
    product(square, square)
    return 2 * 2048**3 / seconds(lambda: product(square, square), 0.5)


def _same_model(circuit: tx.Circuit, rows: jax.Array, peer: str, way: str) -> dict[str, Any]:
    regions, (matrices, tables) = circuit.structure, circuit.model.logits
    arrays = {
        "matrices": matrices.reshape(-1, regions.width, regions.width),
        "tables": tables.reshape(len(regions.leaf_variables), -1, regions.width),
        "variables": regions.leaf_variables,
        "operands": regions.operands,
        "arities": regions.arities,
        "rows": rows,
    }
    return _on_torch(arrays, peer, way)


def _layered(case: str, peer: tuple[str, str] | None) -> Figures:
    circuit, rows = layered_model(case)

    def total(own: tx.Circuit, rows: jax.Array) -> jax.Array:
        return tx.log_prob(own, rows).sum()

    calls = [jax.jit(f) for f in (tx.log_prob, jax.grad(total), jax.value_and_grad(total))]
    firsts, (values, _, _) = zip(*(once(partial(f, circuit, rows)) for f in calls), strict=True)
    forward, backward, both = (seconds(partial(f, circuit, rows)) for f in calls)
    theirs = peer and _same_model(circuit, rows, *peer)
    if theirs:
        least = -80 if peer[0] == "cirkit" else -np.inf  # cirkit clamps what is far below this
        exact = np.flatnonzero(np.asarray(values) > least)
        agree(values[exact], np.array(theirs["values"])[exact], rtol=1e-5)
    share = 200 * len(rows) * circuit.model.logits[0].size / _peak()
    return {
        "likelihood, rows/s": len(rows) / forward,
        "% of peak": share / forward,
        "likelihood x": theirs and theirs["forward"] / forward,
        "grad, rows/s": len(rows) / backward,
        "grad, % of peak": 3 * share / backward,
        "grad x": theirs and theirs["both"] / backward,
        "value_and_grad x": theirs and theirs["both"] / both,
        "first value_and_grad, s": firsts[2],
    }


@suite(public(*MODELS))
def layered(case: str, peers: bool) -> Figures:
    """Layered circuits, and how many times as fast they are as in cirkit."""
    return _layered(case, ("cirkit", "eager") if peers else None)


@suite(public(*MODELS))
def layered_compiled(case: str, peers: bool) -> Figures:
    """The same, against cirkit under `torch.compile`."""
    return _layered(case, ("cirkit", "compiled") if peers else None)


def _on_gpu() -> list[str]:
    cases = [f"{model}/{rows}" for model in MODELS for rows in (512, 8192)]
    return list(public(*cases)()) if jax.default_backend() == "gpu" else []


@suite(_on_gpu)
def layered_gpu(case: str, peers: bool) -> Figures:
    """The same on a GPU, against PyJuice in float32."""
    return _layered(case, ("pyjuice", "float32") if peers else None)


@suite(public("baudio-32", "mnist-32", "kdd-16"))
def circuit_interfaces(case: str, peers: bool) -> Figures:
    """Microseconds for each row, of which a quarter is hidden."""
    circuit, rows = layered_model(case)
    rows = jnp.where(jax.random.bernoulli(KEY, 0.25, rows.shape), -1, rows)
    tenfold, frame = jnp.tile(rows, (10, 1)), tx.to_frame(circuit, rows)
    method = StochasticEM(rows=10**4)
    first, (state, _) = once(lambda: method.step(method.init(KEY, circuit, rows), rows))
    mapped, step = jax.jit(jax.vmap(tx.log_prob, (None, 0))), jax.jit(method.step)
    calls = {
        "plain": lambda: tx.log_prob(circuit, rows),
        "vmap": lambda: mapped(circuit, rows),
        "DataFrame": lambda: tx.log_prob(circuit, frame),
        "10 times the rows": lambda: tx.log_prob(circuit, tenfold),
        "EM step": lambda: step(state, rows),
        "marginals": lambda: tx.marginals(circuit, rows),
        "sample": lambda: tx.sample(KEY, circuit, rows),
        "most_probable": lambda: tx.most_probable(circuit, rows),
    }
    figures = {}
    for name, call in calls.items():
        once(call)
        figures[name] = 1e6 * seconds(call, 0.5) / len(tenfold if "10" in name else rows)
    return {**figures, "first init and EM step, s": first}


@suite(public(*DENSITIES))
def densities(name: str, peers: bool) -> Figures:
    """Mean test log likelihood of `tx.learn_circuit` with its defaults."""
    splits = _splits(name)
    published = pd.read_csv(workloads.data("density", "published.csv"), index_col="name").loc[name]
    time, fit = once(
        lambda: tx.learn_circuit(splits["train"], key=KEY, valid=splits["valid"], progress=False)
    )
    ours = np.mean(np.float64(tx.log_prob(fit.model, splits["test"])))
    return {
        "Tractax": f"{ours:.3f}",
        "best published": f"{published.max():.2f} ({published.idxmax()})",
        "gain, %": f"{100 * (1 - ours / published.max()):+.2f}",
        "seconds": time,
        "parameters": fit.model.parameter_count,
        "MB": peak_megabytes(),
    }


def _klay(path: Path, weights: jax.Array, expected: jax.Array) -> list[float]:
    """The best times of its two backends and its two semirings, where they are right."""
    import klay

    (circuit := klay.Circuit()).add_sdd_from_file(str(path))
    times = []
    for semiring, logarithm in (("log", np.asarray), ("real", np.log)):
        given = jnp.log(weights) if semiring == "log" else weights
        forward = jax.jit(jax.vmap(circuit.to_jax_function(semiring)))
        with np.errstate(divide="ignore"):
            if not np.allclose(logarithm(forward(given).ravel()), expected, 1e-4, 1e-4):
                continue
        found = _on_torch({"weights": weights}, "klay", str(path), semiring)
        times += [[found["forward"], found["both"]], [seconds(partial(forward, given)), math.inf]]
        if semiring == "log":  # on JAX, the other has no gradient
            both = jax.jit(jax.value_and_grad(lambda x, f=forward: f(x).sum()))
            once(partial(both, given))
            times[-1][1] = seconds(partial(both, given))
    return np.min(times, axis=0).tolist()


SDDS = ("sudoku_4", "4-grid", "alarm", "seq_fun")


@suite(public(*(f"{name}/{rows}" for name in SDDS for rows in (128, 4096))))
def model_counts(case: str, peers: bool) -> Figures:
    """Microseconds for each row of weights of an SDD, and how many times as fast as KLay."""
    name, rows = case.split("/")
    circuit = tx.load(path := workloads.data("circuits", f"{name}.sdd"))
    weights = jax.random.uniform(KEY, (int(rows), len(circuit.variables)), float, 0.05, 0.95)
    forward = jax.jit(lambda x: tx.log_model_count(circuit, x))
    both = jax.jit(jax.value_and_grad(lambda x: forward(x).sum()))
    values, first = forward(weights), once(lambda: both(weights))[0]
    ours = [seconds(lambda f=f: f(weights), 0.5) for f in (forward, both)]
    theirs = _klay(path, weights, values) if peers else None
    return {
        "value": 1e6 * ours[0] / len(weights),
        "value x": theirs and theirs[0] / ours[0],
        "with gradient": 1e6 * ours[1] / len(weights),
        "gradient x": theirs and theirs[1] / ours[1],
        "first gradient, s": first,
    }


@suite(public("mnist"))
def digits(name: str, peers: bool) -> Figures:
    """Bits for each pixel of MNIST's test images, with 5,000 training images held out."""
    train, test = (_splits(name)[split] for split in ("train", "test"))

    def learn() -> tx.Fit:
        tree = tx.learning.hidden_chow_liu(KEY, train[:-5000], hidden=64)
        return tx.fit(tree, train[:-5000], valid=train[-5000:], passes=15, progress=False)

    time, fit = once(learn)
    bits = -np.mean(np.float64(tx.log_prob(fit.model, test))) / (test.shape[1] * math.log(2))
    return {"bits": f"{bits:.4f}", "seconds": time, "parameters": fit.model.parameter_count}
