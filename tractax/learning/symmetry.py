"""Starts from which a fit can tell apart the states that no row shows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from tractax.blocks.data import Batch
from tractax.core.arrays import run_of
from tractax.graphs.model import GraphicalModel


def scrambled[G: GraphicalModel](
    key: PRNGKeyArray, model: G, chosen: Bool[np.ndarray, " P"], scale: float = 1.0
) -> G:
    noise = scale * jax.random.normal(key, model.parameters.shape, model.parameters.dtype)
    return dataclasses.replace(model, parameters=jnp.where(chosen, noise, model.parameters))


def told_apart[G: GraphicalModel](
    key: PRNGKeyArray, graph: G, is_free: np.ndarray, batch: Batch, scale: float = 1.0
) -> G:
    """An undirected graph, with noise for the free parameters behind any `symmetric` entries."""
    states = np.asarray(batch.columns["states"])
    if (states >= 0).all() or not (alike := symmetric(graph, states)).any():
        return graph

    def pull(graph: G) -> Array:
        return graph.log_weights() @ (alike * np.random.default_rng(0).uniform(1, 2, len(alike)))

    return scrambled(
        key, graph, is_free & (np.asarray(jax.grad(pull)(graph).parameters) != 0), scale
    )


def symmetric(model: GraphicalModel, states: np.ndarray) -> Bool[np.ndarray, " P"]:
    """The parameters of such states, where the model treats two alike, as every step would then."""
    structure, found = model.structure, np.zeros(model.structure.support.sum() + 1, bool)
    logs = np.append(np.asarray(model.log_weights(), float), -np.inf)
    for v in np.flatnonzero(~(states >= 0).all(axis=0)):
        unseen = np.setdiff1d(np.arange(model.domain.cardinalities[v]), states[:, v])
        factors = run_of(structure.arities)[structure.scope_variables == v]
        # Its own chances do not tell states apart; only what they do to other variables can.
        factors = [f for f in factors if (f != v if model.normalised else structure.arities[f] > 1)]
        if len(unseen) > 1 and factors:
            tables = (
                np.moveaxis(structure.parameters(f), structure.scope(f).index(v), 0)
                for f in factors
            )
            roles = np.hstack([table[unseen].reshape(len(unseen), -1) for table in tables])
            if len(np.unique(logs[roles].round(4), axis=0)) < len(unseen):
                found[roles] = True
    return found[:-1]
