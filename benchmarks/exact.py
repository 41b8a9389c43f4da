"""Exact inference."""

import gzip
import importlib.util
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import tractax as tx
from benchmarks import peers, workloads
from benchmarks.harness import (
    Figures,
    agree,
    isolated,
    once,
    peak_megabytes,
    row_by_row,
    seconds,
    suite,
)

HAS_CK = importlib.util.find_spec("ck") is not None
PEER_LIMIT = 60
"""The seconds that a peer may take to compile, or to answer its first rows."""


def _batch(name: str, verb: Callable, fixed: bool = False) -> tuple:
    """A network, rows for it, and our answer and figures from one jitted call."""
    net = workloads.network(name)
    pattern = workloads.random_rows(net, 1, fixed)[0] >= 0
    observed = [v.name for v, seen in zip(net.variables, pattern, strict=True) if seen]
    planning, circuit = once(lambda: tx.compile(net, observed=observed if fixed else None))
    rows = workloads.random_rows(net, workloads.batch_size(circuit.plan.term_count), fixed)
    call, on_device = jax.jit(verb), jnp.asarray(rows)
    first, answer = once(lambda: call(circuit, on_device))
    later = seconds(lambda: call(circuit, on_device))
    figures = {
        "rows": len(rows),
        "compile s": planning + first - later,
        "peak MB": peak_megabytes(),
        "µs a row": later / len(rows) * 1e6,
    }
    return peers.tables_of(net), rows, answer, figures


def _against_pyagrum(tables: peers.Tables, rows: np.ndarray, probs: jax.Array) -> float:
    each, answers = row_by_row(peers.pyagrum(tables), rows)
    agree(probs, answers)
    return each * 1e6


def _compiled_knowledge(tables: peers.Tables, rows: np.ndarray) -> tuple | None:
    compiling, answer = peers.compiled_knowledge(tables)
    return row_by_row(answer, rows) if compiling < PEER_LIMIT else None


def _against_compiled_knowledge(tables: peers.Tables, rows: np.ndarray, probs: jax.Array) -> float:
    """Infinite if it is not installed, or takes too long to compile."""
    if not HAS_CK:
        return math.inf
    if not (found := isolated(_compiled_knowledge, tables, rows[:5000], limit=PEER_LIMIT + 6)):
        return math.inf
    agree(probs, found[1])
    return found[0] * 1e6


@suite(workloads.networks)
def marginals(name: str, with_peers: bool) -> Figures:
    """All marginals, with a quarter of the variables observed at random in each row."""
    tables, rows, answer, figures = _batch(name, tx.marginals)
    if not with_peers:
        return figures
    agrum = _against_pyagrum(tables, rows, answer.probs)
    # It needs more than its minute for munin2, and the networks after that are larger still.
    hopeless = workloads.NETWORKS.index(name) > workloads.NETWORKS.index("munin2")
    knowledge = math.inf if hopeless else _against_compiled_knowledge(tables, rows, answer.probs)
    return figures | {
        "pyAgrum µs": agrum,
        "Compiled Knowledge µs": knowledge if knowledge < math.inf else None,
        "pyAgrum x": agrum / figures["µs a row"],
        "best peer x": min(agrum, knowledge) / figures["µs a row"] if HAS_CK else None,
    }


@suite(workloads.networks)
def observed(name: str, with_peers: bool) -> Figures:
    """All marginals, with the same quarter observed in every row and given as `observed=`."""
    tables, rows, answer, figures = _batch(name, tx.marginals, fixed=True)
    if not with_peers:
        return figures
    agrum = _against_pyagrum(tables, rows, answer.probs)
    return figures | {"pyAgrum µs": agrum, "pyAgrum x": agrum / figures["µs a row"]}


@suite(lambda: workloads.networks("barley", "munin1", "link"))
def grouped(name: str, with_peers: bool) -> Figures:
    """As `marginals`, in a plain call on 8,000 rows, which groups them by what they observe."""
    net = workloads.network(name)
    rows = workloads.random_rows(net, 8000)
    (first, answer), (later, _) = (once(lambda: tx.marginals(net, rows)) for _ in range(2))
    each = later / len(rows) * 1e6
    figures = {"compile s": first - later, "peak MB": peak_megabytes(), "µs a row": each}
    if not with_peers:
        return figures
    agrum = _against_pyagrum(peers.tables_of(net), rows, answer.probs)
    return figures | {"pyAgrum µs": agrum, "pyAgrum x": agrum / each}


def _toulbar2(tables: peers.Tables, rows: np.ndarray, incremental: bool) -> tuple[float, list]:
    return row_by_row(peers.toulbar2(tables, incremental), rows, budget=2)


@suite(workloads.networks)
def most_probable(name: str, with_peers: bool) -> Figures:
    """Most probable states, on the rows of `marginals`. toulbar2 gets the better of two ways."""
    tables, rows, answer, figures = _batch(name, tx.most_probable)
    if not with_peers:
        return figures
    runs = [isolated(_toulbar2, tables, rows[:5000], way, limit=PEER_LIMIT) for way in (1, 0)]
    for _, log_weights in filter(None, runs):
        agree(answer.log_weight, log_weights, atol=len(tables) / 10**peers.COST_DIGITS, rtol=1e-5)
    best = min((run[0] * 1e6 for run in runs if run), default=None)
    return figures | {"toulbar2 µs": best, "toulbar2 x": best and best / figures["µs a row"]}


@suite(lambda: workloads.networks("asia", "alarm", "hepar2", "pathfinder", "pigs"))
def interfaces(name: str, with_peers: bool) -> Figures:
    """Microseconds a row through each interface, for marginals unless another verb is named."""
    net = workloads.network(name)
    rows = workloads.random_rows(net, min(10_000, workloads.batch_size(tx.cost(net).operations)))
    frame, on_device = tx.to_frame(net, rows), jnp.asarray(rows)
    jitted, mapped = jax.jit(tx.marginals), jax.jit(jax.vmap(tx.marginals, (None, 0)))
    gradient = jax.jit(jax.grad(lambda net, rows: tx.log_prob(net, rows).sum()))
    calls = {
        "jit": lambda: jitted(net, on_device),
        "vmap": lambda: mapped(net, on_device),
        "plain": lambda: tx.marginals(net, rows),
        "pandas in and out": lambda: tx.marginals(net, frame).to_frame(),
        "log_prob": lambda: tx.log_prob(net, on_device),
        "its grad": lambda: gradient(net, on_device),
        "sample": lambda: tx.sample(jax.random.key(0), net, on_device),
    }
    return {way: once(call) and seconds(call, 1) / len(rows) * 1e6 for way, call in calls.items()}


def _single_calls(name: str, hands_over: bool) -> tuple[float, float]:
    jax.config.update("jax_cpu_enable_async_dispatch", hands_over)
    net = workloads.network(name)
    (row,), circuit, jitted = workloads.random_rows(net, 1), tx.compile(net), jax.jit(tx.marginals)
    named = {v.name: v.states[s] for v, s in zip(net.variables, row, strict=True) if s >= 0}
    on_device = jnp.asarray(row)
    calls = lambda: jitted(circuit, on_device), lambda: tx.marginals(net, named)
    return tuple(once(call) and seconds(call, 1) * 1e6 for call in calls)


@suite(lambda: workloads.networks("asia", "alarm", "hepar2", "pathfinder"))
def one_row(name: str, with_peers: bool) -> Figures:
    """Microseconds for all marginals of one row; "inline" turns off JAX's asynchronous dispatch."""
    figures = dict(zip(("jit", "dict"), _single_calls(name, True), strict=True))
    figures["jit, inline"] = isolated(_single_calls, name, False)[0]
    net = workloads.network(name)
    rows = workloads.random_rows(net, 1000)
    if not with_peers:
        return figures
    against = peers.tables_of(net), rows, tx.marginals(net, rows).probs
    knowledge = _against_compiled_knowledge(*against)
    return figures | {
        "pyAgrum": _against_pyagrum(*against),
        "Compiled Knowledge": knowledge if knowledge < math.inf else None,
    }


def _files() -> list[str]:
    names = workloads.networks("alarm", "pathfinder", "mildew", "diabetes", "munin")
    return [name for name in names if workloads.network_path(name).exists()]


@suite(_files)
def first_answer(name: str, with_peers: bool) -> Figures:
    """Seconds to read a BIF file, and from the file to all marginals of a row, after imports."""
    jnp.zeros(()).block_until_ready()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.bif")
        path.write_bytes(gzip.decompress(workloads.network_path(name).read_bytes()))
        reading, net = once(lambda: tx.load(path))
        name, states = net.variables[-1]
        answering, _ = once(lambda: tx.marginals(net, {name: states[0]}))
        figures = {"read s": reading, "first answer s": reading + answering}
        if with_peers:
            import pyagrum

            figures["pyAgrum read s"] = once(lambda: pyagrum.loadBN(str(path)))[0]
    return figures


@suite(workloads.instances)
def competition(name: str, with_peers: bool) -> Figures:
    """`tx.marginals` with defaults on the UAI 2014 instances, against the published answers."""
    stem = workloads.data("uai", f"{name}.uai")
    graph = tx.load(f"{stem}.gz")
    evidence = tx.evidence(graph, f"{stem}.evid")
    figures = dict.fromkeys(["first call s", "next call s", "peak MB", "largest error"])
    try:
        figures["first call s"], answer = once(lambda: tx.marginals(graph, evidence))
    except tx.TooLarge:
        return figures | {"peak MB": peak_megabytes(), "largest error": "refused"}
    log10_z, probs = workloads.published(stem)
    assert math.isclose(answer.log_partition / math.log(10), log10_z, rel_tol=1e-5, abs_tol=1e-4)
    if probs is not None:
        agree(answer.probs, probs)
        figures["largest error"] = float(abs(answer.probs - probs).max())
    figures["next call s"] = once(lambda: tx.marginals(graph, evidence))[0]
    return figures | {"peak MB": peak_megabytes()}


@suite(lambda: workloads.networks("asia", "alarm", "pathfinder", "pigs"))
def memory(name: str, with_peers: bool) -> Figures:
    """Megabytes that XLA reserves beyond the input and the output, by the number of rows."""
    net = workloads.network(name)
    gradient = jax.grad(lambda net, rows: tx.log_prob(net, rows).sum())

    def megabytes(function: Callable, count: int) -> float:
        rows = jax.ShapeDtypeStruct((count, len(net.variables)), np.int32)
        program = jax.jit(function).lower(net, rows).compile()
        return program.memory_analysis().temp_size_in_bytes / 2**20

    return {
        f"{verb}, {count:,}": megabytes(function, count)
        for verb, function in {"marginals": tx.marginals, "grad": gradient}.items()
        for count in (10_000, 1_000_000)
    }


@suite(lambda: ["100_000", "1_000_000", "10_000_000"])
def building(factors: str, with_peers: bool) -> Figures:
    """Seconds to build a chain of this many factors from arrays, with one shared table."""
    count, table = int(factors), np.array([[0.9, 0.1], [0.2, 0.8]])
    sizes, links = np.full(count + 1, 2), np.arange(count)[:, None] + np.arange(2)
    graph = once(lambda: tx.FactorGraph.from_arrays(sizes, [(links, np.log(table))]))[0]
    net = once(lambda: tx.BayesNet.from_arrays(sizes, [([[0]], table[0]), (links, table)]))[0]
    return {"FactorGraph": graph, "BayesNet": net, "peak MB": peak_megabytes()}
