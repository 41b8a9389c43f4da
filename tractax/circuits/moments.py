"""Means and covariances, as the first two derivatives of `log Z` in a tilt of the variables."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.circuits import numeric, queries
from tractax.circuits.circuit import Circuit
from tractax.core.arrays import run_of
from tractax.core.evidence import Evidence
from tractax.core.labels import numbers_of_states
from tractax.core.results import Moments, Spread
from tractax.expfam.distribution import compiled


@partial(compiled, static_argnums=2)
def moments(
    circuit: Circuit, evidence: Evidence, asked: tuple[int, ...]
) -> tuple[Moments, Float[Array, "*batch"]]:
    """Given the leaves the variables are independent, so only the leaves' means covary."""
    circuit = Circuit(circuit.model, circuit.compiled, asked)

    def tile(evidence: Evidence) -> tuple[Moments, Array]:
        rows = numeric.lowered(circuit, evidence)
        entries, owners = rows.domain.entries(asked), run_of(rows.domain.cardinalities[list(asked)])
        leaves = jax.tree.map(lambda x: x[..., entries], _of_entries(circuit, evidence))
        nothing = jnp.zeros((*rows.shape, rows.domain.state_count))
        soft = nothing if rows.log_likelihood is None else jnp.asarray(rows.log_likelihood)

        def expected(shares: Array, values: Array) -> Array:
            terms = jnp.moveaxis(numeric.weighted(shares, values), -1, 0)
            return jnp.moveaxis(jax.ops.segment_sum(terms, owners, len(asked)), 0, -1)

        def given(soft: Array) -> tuple[Array, Array]:
            found = queries.marginals(circuit, Evidence(rows.domain, rows.states, soft))
            return found.probs, found.log_partition

        shares, log_z = given(soft)
        rough = expected(shares, leaves.mean)
        mean = rough + expected(shares, leaves.mean - rough[..., owners])
        centred = jnp.where(shares == 0, 0, leaves.mean - mean[..., owners])

        def covariances(variable: Array) -> Array:
            tilt = nothing.at[..., entries].set(jnp.where(owners == variable, centred, 0))
            return expected(jax.jvp(given, (soft,), (tilt.astype(soft.dtype),))[1][0], centred)

        between = jnp.moveaxis(jax.lax.map(covariances, jnp.arange(len(asked))), 0, -1)
        variance = expected(shares, leaves.variance + centred**2)
        is_diagonal = np.eye(len(asked), dtype=bool)
        covariance = jnp.where(is_diagonal, variance[..., None], (between + between.mT) / 2)
        return Moments(mean, jnp.where(jnp.isnan(mean)[..., None], jnp.nan, covariance)), log_z

    return numeric.in_tiles(tile, circuit, evidence)


def _of_entries(circuit: Circuit, evidence: Evidence) -> Spread:
    """A state counts as the number that it names; or as its index, unless all its variable's do."""
    named = [(numbers_of_states(variable), len(variable.states)) for variable in circuit.variables]
    numbers = np.concatenate([np.arange(size) if own is None else own for own, size in named])
    means = jnp.broadcast_to(jnp.asarray(numbers, float), (*evidence.shape, len(numbers)))
    states = Spread(means, jnp.zeros_like(means))
    if not circuit.domain.has_numbers:
        return states
    densities = map(numeric.spreads, numeric.banks_of(circuit, evidence))
    choices = circuit.structure.choices
    return jax.tree.map(
        lambda own, *rest: numeric.on_choices(choices, own, list(rest)), states, *densities
    )
