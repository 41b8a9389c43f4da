"""Starts from which a fit can tell apart the states that no row shows."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from tractax.core.arrays import run_of
from tractax.graphs.model import GraphicalModel


def scrambled[G: GraphicalModel](key: PRNGKeyArray, model: G, chosen: Bool[np.ndarray, " P"]) -> G:
    noise = jax.random.normal(key, model.parameters.shape, model.parameters.dtype)
    return type(model)(model.structure, jnp.where(chosen, noise, model.parameters))


def symmetric(model: GraphicalModel, states: np.ndarray) -> Bool[np.ndarray, " P"]:
    """The parameters of such states, where the model treats two alike, as every step would then."""
    structure, found = model.structure, np.zeros(len(model.parameters) + 1, bool)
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
