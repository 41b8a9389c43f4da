"""Belief propagation against PGMax."""

import importlib.util
from functools import partial
from typing import Any

import jax
import numpy as np

import tractax as tx
from benchmarks.harness import Figures, agree, once, peak_megabytes, seconds, suite
from tractax.inference import BeliefPropagation

_ROUNDS = 100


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
