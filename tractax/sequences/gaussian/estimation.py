"""The step of EM, as three regressions: of the first state, of each next one, and of each value.

A posterior is a mean and the columns of a factor, and each of those is one row of a regression. Its
target is the residual under the old parameters, so no large sums of squares are subtracted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.expfam.gaps import padded
from tractax.expfam.numerics.matrices import solve
from tractax.sequences.gaussian.factors import root
from tractax.sequences.gaussian.kalman import Filter

REGRESSIONS = (
    (("initial_mean",), "initial_cov"),
    (("dynamics", "dynamics_offset", "dynamics_inputs"), "dynamics_cov"),
    (("emission", "emission_offset", "emission_inputs"), "emission_cov"),
)


class Samples(NamedTuple):
    """The first column of each step is the mean. `counts` says which steps count."""

    regressors: list[Float[Array, "steps size columns"]]
    residuals: Float[Array, "steps targets columns"]
    counts: Float[Array, " steps"]


def samples(found: Filter, inputs: Array | None, length: Array) -> tuple[Samples, Samples, Samples]:
    system, laws, gains = found.system, found.laws_in_time(), found.gains.whole()
    means, spreads = found.path()[..., None], found.spreads()
    inputs = jnp.zeros_like(means[:, :0, 0]) if inputs is None else inputs.astype(means.dtype)
    counts, join = (found.times < length).astype(means.dtype), lambda *x: jnp.concatenate(x, 2)

    def with_known(states: Array) -> list[Array]:
        known = jnp.ones_like(means[:, :1]), inputs[..., None]
        return [states, *(_widened(own, states) for own in known)]

    states = join(means, spreads.factor)
    first = states[:1].at[0, :, 0].add(-system.mean)
    start = Samples([with_known(states)[1][:1]], first, counts[:1])

    earlier = join(means, spreads.onward, gains.factor @ gains.rest)
    later = _widened(jnp.roll(states, -1, axis=0), earlier).at[..., 0].add(-system.pushes)
    moves = Samples(with_known(earlier), later - laws.dynamics @ earlier, jnp.append(counts[1:], 0))

    # The noise of a gap is what the noise of the step's other entries says of it, and a rest.
    errors = _widened(system.values[..., None], states) - laws.emission @ states
    sensor = jnp.broadcast_to(laws.sensor, (len(counts), *laws.sensor.shape[1:]))
    guess = solve(padded(sensor, system.seen), sensor * system.seen[..., None]).mT
    guess = jnp.where(system.seen[..., None], jnp.eye(guess.shape[-1], dtype=guess.dtype), guess)
    factor = jax.vmap(root)(laws.sensor)
    errors = join(guess @ errors, factor - guess @ factor)
    return start, moves, Samples(with_known(_widened(states, errors)), errors, counts)


def _widened(array: Array, like: Array) -> Array:
    return jnp.pad(array, ((0, 0), (0, 0), (0, like.shape[2] - array.shape[2])))


def regressed(
    own: Samples, weights: Float[Array, " sequences"], are_free: Sequence[bool]
) -> tuple[list[Array], Float[Array, "targets targets"]]:
    """How far each free matrix moves, and the new covariance, which is NaN if no step counts."""
    counts = own.counts * weights[:, None]

    def rows(array: Array) -> Array:
        return (jnp.sqrt(counts)[..., None, None] * array).mT.reshape(-1, array.shape[2])

    kept = [
        x[:, :, : x.shape[2] * is_free] for x, is_free in zip(own.regressors, are_free, strict=True)
    ]
    ends, residuals = np.cumsum([x.shape[2] for x in kept]), rows(own.residuals)
    shifts = jnp.zeros((ends[-1], residuals.shape[1]), residuals.dtype)
    if ends[-1]:
        design = rows(jnp.concatenate(kept, axis=2))
        scales = jnp.where((norms := jnp.linalg.norm(design, axis=0)) > 0, norms, 1)
        least = 16 * float(jnp.finfo(design.dtype).eps)
        shifts = jnp.linalg.lstsq(design / scales, residuals, least)[0] / scales[:, None]
        residuals -= design @ shifts
    return jnp.split(shifts.T, ends[:-1], axis=1), residuals.T @ residuals / counts.sum()
