"""A chain's conditional likelihood, by L-BFGS. Sparse products run in SciPy, and chains in JAX."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, PRNGKeyArray

from tractax.blocks.data import weights_for
from tractax.core.arrays import is_traced
from tractax.core.errors import EvidenceError, QueryError
from tractax.core.results import Fit
from tractax.expfam.distribution import compiled
from tractax.learning import driver
from tractax.learning.fields.descent import maximised
from tractax.learning.fields.likelihood import MaximumLikelihood
from tractax.sequences.crf import ChainCRF
from tractax.sequences.discrete import chain as chains
from tractax.sequences.evidence import Sequences, read_sequences
from tractax.sequences.features import SparseFeatures

_CURVATURE = 0.01
"""About the variance of a label's indicator, once the fit is near its end."""


def fit_chain(
    crf: ChainCRF, data: Any, key: PRNGKeyArray, method: Any, options: driver.Options
) -> Fit:
    if (
        is_traced((crf, data))
        or options.valid is not None
        or options.batch_size
        or options.checkpoint
    ):
        raise QueryError(
            "a ChainCRF is fitted on the host to all its data, with no valid= or checkpoint="
        )
    if (found := read_sequences(crf, data)).values is None:
        raise EvidenceError("a fit needs labels: tx.evidence(crf, labels, inputs=features)")
    found = jax.tree.map(np.asarray, found.flat())
    weights = weights_for({"lengths": found.lengths}, options.weights)
    weights = np.ones(len(found.lengths)) if weights is None else np.asarray(weights, float)
    method = MaximumLikelihood(l2=1 / weights.sum()) if method is None else method
    if type(method) is not MaximumLikelihood or method.inference:
        raise QueryError(f"a ChainCRF is fitted by MaximumLikelihood(l1, l2), not {method!r}")
    fixed = [options.fixed] if isinstance(options.fixed, str) else list(options.fixed)
    free, (features, labels) = crf._all_but(fixed, ["weights", "transition"]), crf.weights.shape
    design, shares = _design(found, features), weights / weights.sum()
    counts = (np.asarray(found.is_active) * shares[:, None]).ravel()
    blank, dtype = ChainCRF(labels), crf.weights.dtype
    point = np.vstack([crf.weights, crf.transition], dtype=float)
    is_free = np.repeat(["weights" in free, "transition" in free], [features, labels])
    design = design.astype(dtype)
    transposed, given = (
        design.T.tocsr(),
        jax.device_put((found.values, found.lengths, shares.astype(dtype))),
    )
    is_whole = bool((found.values.ravel()[counts > 0] >= 0).all())

    def objective(own: np.ndarray) -> tuple[float, np.ndarray]:
        point[is_free] = own.reshape(-1, labels)
        logs = (design @ point[:features].astype(dtype)).reshape(*found.values.shape, labels)
        logs += 0 if found.log_likelihood is None else found.log_likelihood
        each, pulls, moves = _gradient(
            blank, point[features:].astype(dtype), logs, *given, is_whole
        )
        gradient = np.vstack([transposed @ np.asarray(pulls).reshape(-1, labels), moves])
        return shares[shares > 0] @ np.asarray(each, float)[shares > 0], gradient[is_free].ravel()

    if not np.isfinite(objective(start := point[is_free].ravel())[0]):
        raise EvidenceError("the labels have no probability, or a feature is not finite")
    # A feature's curvature grows with how often it occurs, over orders of magnitude.
    uses = np.append(transposed.power(2) @ counts, np.full(labels, counts.sum() / labels))
    units = (method.l2 + _CURVATURE * uses[is_free].clip(1 / weights.sum())) ** -0.5
    tolerance = 1e-6 if options.tolerance is None else options.tolerance
    settings = {"maxiter": options.passes or 1000, "ftol": tolerance, "gtol": 0, "maxcor": 5}
    best, history, report = maximised(
        objective, start, method.l1, method.l2, units.repeat(labels), **settings
    )
    point[is_free] = best.reshape(-1, labels)
    parts = [jnp.asarray(own, dtype) for own in np.split(point, [features])]
    model = eqx.tree_at(lambda x: [x.weights, x.transition], crf, parts)
    return Fit(model, jnp.array(history) * weights.sum(), jnp.array(report.success))


def _design(found: Sequences, count: int) -> Any:
    if isinstance(found.inputs, SparseFeatures):
        return found.inputs.matrix(count)
    rows = found.values.size
    return scipy.sparse.csr_array(
        (rows, 0) if found.inputs is None else found.inputs.reshape(rows, -1)
    )


def _log_prob_and_gradient(
    crf: ChainCRF,
    transition: Array,
    logs: Array,
    labels: Array,
    lengths: Array,
    shares: Array,
    is_whole: bool,
) -> tuple[Array, Array, Array]:
    """Each sequence's log probability, and the gradient of their mean."""

    def mean(logs: Array, transition: Array) -> tuple[Array, Array]:
        own, evidence = (
            eqx.tree_at(lambda x: x.transition, crf, transition),
            Sequences(lengths, None, None, logs),
        )
        if is_whole:  # one path needs no recursion
            path, is_active = jnp.where(labels >= 0, labels, 0).astype(np.int32), evidence.is_active
            chosen = jnp.where(jax.nn.one_hot(path, len(transition), dtype=bool), logs, 0).sum(
                axis=2
            )
            share = (chosen + jnp.pad(transition[path[:, :-1], path[:, 1:]], ((0, 0), (1, 0)))).sum(
                1, where=is_active
            )
        else:
            share = chains.log_partition(own._chain(Sequences(lengths, labels, None, logs)))
        each = share - chains.log_partition(own._chain(evidence))
        return jnp.where(shares > 0, each, 0) @ shares, each

    gradients, each = jax.grad(mean, (0, 1), has_aux=True)(logs, transition)
    return each, *gradients


_gradient: Any = compiled(_log_prob_and_gradient, static_argnums=6)
