"""Approximate inference: belief propagation against PGMax, Gibbs against THRML, and errors."""

import importlib.util
import math
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tractax as tx
from benchmarks import workloads
from benchmarks.harness import Figures, agree, once, peak_megabytes, seconds, suite
from tractax import inference
from tractax.inference import BeliefPropagation

_ROUNDS, _SWEEPS = 100, 1000


def _factors(case: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fields, scopes, and a table for each factor or one for all."""
    rng = np.random.default_rng(0)
    if case in ("ising", "potts", "potts-own"):
        side, labels = (100, 2) if case == "ising" else (64, 16)
        count, scopes = side**2, tx.models.grid_edges((side, side))
        tables = 0.4 * np.eye(labels)
        tables = rng.random((len(scopes), 1, 1)) * tables if case != "potts" else tables
    else:
        (count, arity, labels), chances = (
            (5000, 2, 4) if case == "irregular" else (5000, 4, 2),
            None,
        )
        if case == "irregular":  # a few variables have hundreds of neighbours
            chances = (shares := np.arange(1, count + 1) ** -0.7) / shares.sum()
        scopes = np.unique(np.sort(rng.choice(count, (20_000 // arity, arity), p=chances)), axis=0)
        scopes = scopes[np.diff(scopes).all(axis=1)]
        tables = rng.normal(0, 0.2, (len(scopes), *[labels] * arity))
    return rng.normal(0, 0.5, (count, labels)), scopes, tables


def _pgmax(fields: np.ndarray, scopes: np.ndarray, tables: np.ndarray) -> tuple[float, Any]:
    from jax.extend import backend

    # It asks for a function that JAX has since moved.
    jax.lib.xla_bridge = type("Bridge", (), {"get_backend": staticmethod(backend.get_backend)})
    from pgmax import fgraph, fgroup, infer, vgroup

    variables = vgroup.NDVarArray(num_states=fields.shape[1], shape=(len(fields),))
    graph, members = fgraph.FactorGraph(variables), [[variables[v] for v in own] for own in scopes]
    if scopes.shape[1] == 2:
        graph.add_factors(fgroup.PairwiseFactorGroup(members, tables))
    else:
        states = np.array(list(np.ndindex(tables.shape[1:])))
        graph.add_factors(fgroup.EnumFactorGroup(members, states, tables.reshape(len(tables), -1)))
    engine = infer.build_inferer(graph.bp_state, backend="bp")
    run = jax.jit(lambda own: engine.run(own, num_iters=_ROUNDS, damping=0.5, temperature=1.0))
    found = run(start := engine.init(evidence_updates={variables: fields}))
    return seconds(partial(run, start)), infer.get_marginals(engine.get_beliefs(found))[variables]


@suite(lambda: ["ising", "potts", "potts-own", "irregular", "fours"])
def propagation(case: str, with_peers: bool) -> Figures:
    """Milliseconds for a round, over 100 with no early stop."""
    fields, scopes, tables = _factors(case)
    groups = [(np.arange(len(fields))[:, None], fields), (scopes, tables)]
    graph = tx.FactorGraph.from_arrays(np.full(len(fields), fields.shape[1]), groups)
    call = partial(
        jax.jit(partial(tx.marginals, method=BeliefPropagation(_ROUNDS, tolerance=0))), graph
    )
    first, found = once(call)
    assert not found.converged, "it stopped early"
    figures = {"Tractax": 1e3 * seconds(call) / _ROUNDS, "first call, s": first}
    if with_peers and importlib.util.find_spec("pgmax"):
        theirs, probs = _pgmax(fields, scopes, tables)
        agree(found.probs, np.ravel(probs), 1e-3)
        figures |= {"PGMax": (each := 1e3 * theirs / _ROUNDS), "x": each / figures["Tractax"]}
    return figures


@suite(lambda: ["300", "1000"])
def large_grid(side: str, with_peers: bool) -> Figures:
    """Seconds to build an Ising grid of this side, compile, and run 100 rounds."""
    fields = np.random.default_rng(0).normal(0, 0.5, shape := (int(side),) * 2)
    run = jax.jit(partial(tx.marginals, method=BeliefPropagation(_ROUNDS, tolerance=0)))
    time, _ = once(lambda: run(tx.models.ising(shape, 0.4, fields)))
    return {"seconds": time, "peak MB": peak_megabytes()}


def _thrml(fields: np.ndarray, edges: np.ndarray, couplings: np.ndarray, chains: int) -> tuple:
    """Seconds for `_SWEEPS` sweeps that keep every tenth state, and the share of ones."""
    from thrml import Block, SamplingSchedule, SpinNode, models, sample_states

    nodes, is_odd = (
        [SpinNode() for _ in fields.ravel()],
        np.indices(fields.shape).sum(0).ravel() % 2,
    )
    pairs = [(nodes[a], nodes[b]) for a, b in edges]
    model = models.IsingEBM(nodes, pairs, *map(jnp.asarray, (fields.ravel(), couplings, 1.0)))
    blocks = [Block([nodes[v] for v in np.flatnonzero(is_odd == own)]) for own in (0, 1)]
    program = models.IsingSamplingProgram(model, blocks, clamped_blocks=[])
    schedule = SamplingSchedule(_SWEEPS // 5 + 10, _SWEEPS * 4 // 50, 10)

    def chain(key: jax.Array) -> jax.Array:
        start = models.hinton_init(key, model, blocks, ())
        return sample_states(key, program, schedule, start, [], [Block(nodes)])[0].mean(axis=0)

    def timed(generator: str) -> tuple[float, Any]:
        keys = jax.random.split(jax.random.key(0, impl=generator), chains)
        call = partial(jax.jit(jax.vmap(chain)), keys)
        found = call().mean(axis=0)
        return seconds(call), found

    return min(map(timed, ("threefry2x32", "philox4x32")), key=lambda own: own[0])


@suite(lambda: ["1", "32"])
def gibbs(chains: str, with_peers: bool) -> Figures:
    """Millions of site updates a second on a 100 x 100 Ising grid, by the number of chains."""
    rng, edges = np.random.default_rng(0), tx.models.grid_edges((100, 100))
    fields, couplings = rng.normal(0, 0.5, (100, 100)), rng.normal(0, 0.3, len(edges))
    verb = jax.jit(partial(tx.marginals, method=inference.Gibbs(_SWEEPS, int(chains))))
    call = partial(verb, tx.models.ising((100, 100), couplings, fields), key=jax.random.key(0))
    (first, found), updates = once(call), 1e-6 * fields.size * _SWEEPS * int(chains)
    figures = {"Tractax": updates / seconds(call), "first call, s": first}
    if with_peers and importlib.util.find_spec("thrml"):
        time, shares = _thrml(fields, edges, couplings, int(chains))
        assert abs(found.probs[1::2] - shares).mean() < 0.06 / int(chains) ** 0.5
        figures |= {"THRML": updates / time, "x": figures["Tractax"] * time / updates}
    return figures


_METHODS = {
    "propagation": BeliefPropagation(1000),
    "reweighted": inference.TreeReweighted(1000),
    "mean field": inference.MeanField(),
    "Gibbs": inference.Gibbs(),
    "tempering": inference.ParallelTempering(),
    "annealing": inference.AnnealedImportance(),
}
_INSTANCES = (
    "Alchemy_11 CSP_11 DBN_11 Grids_12 ObjectDetection_11 Pedigree_11 Promedus_24 Segmentation_11"
)


@suite(lambda: [name for name in workloads.instances() if name in _INSTANCES.split()])
def errors(name: str, with_peers: bool) -> Figures:
    """Mean total variation of a marginal / error of log Z / seconds. * has not converged."""
    warnings.simplefilter("ignore", tx.NotConverged)
    stem = workloads.data("uai", f"{name}.uai")
    graph, (log10_z, probs), figures = tx.load(f"{stem}.gz"), workloads.published(stem), {}
    evidence = tx.evidence(graph, f"{stem}.evid")
    for label, method in _METHODS.items():
        call = partial(tx.marginals, graph, evidence, method=method, key=jax.random.key(0))
        found, time = once(call)[1], once(call)[0]
        error = abs(found.probs - probs).sum() / 2 / len(graph.domain)
        excess = found.log_partition - log10_z * math.log(10)
        parts = f"{error:.3f}", "-" if np.isnan(excess) else f"{excess:+.1f}", f"{time:.2g}"
        figures[label] = " / ".join(parts) + " *" * (not found.converged)
    return figures


@suite(lambda: ["20", "64"])
def other_methods(side: str, with_peers: bool) -> Figures:
    """Milliseconds for a second plain call on an Ising grid of this side, with 100 steps."""
    warnings.simplefilter("ignore", tx.NotConverged)
    fields = np.random.default_rng(1).normal(0, 0.5, shape := (int(side),) * 2)
    graph = tx.models.ising(shape, 0.3, fields)
    marginals = partial(tx.marginals, graph, key=jax.random.key(0))
    calls = {
        "regions": partial(marginals, method=inference.GeneralisedBeliefPropagation(100)),
        "mean field": partial(marginals, method=inference.MeanField(100)),
        "clusters": partial(marginals, method=inference.SwendsenWang(100)),
        "cut": partial(tx.most_probable, graph, method=inference.GraphCut()),
        "program": partial(tx.most_probable, graph, method=inference.IntegerProgram()),
    }
    return {name: 1e3 * min(once(call)[0], once(call)[0]) for name, call in calls.items()}
