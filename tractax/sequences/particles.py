"""A particle filter for dynamics and likelihoods that the user writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from tractax.core.errors import EvidenceError, QueryError, require_count
from tractax.core.evidence import is_known
from tractax.core.reductions import finite, log_total
from tractax.expfam.values import read_numbers


class Particles(NamedTuple):
    """What `particle_filter` returns. States may be pytrees.

    Attributes:
        log_likelihood: Its exponential is unbiased. If it is -inf, no particle could explain some
            value, and the moments are NaN from there on.
        mean, variance: Of each entry of the state, given the values so far.
        ess: The effective number of particles after each value.
        states, weights: The particles after the last value.
    """

    log_likelihood: Float[Array, ""]
    mean: Any
    variance: Any
    ess: Float[Array, " steps"]
    states: Any
    weights: Float[Array, " particles"]


def particle_filter(
    key: PRNGKeyArray,
    values: Float[ArrayLike, "steps *event"],
    start: Callable,
    dynamics: Callable,
    likelihood: Callable,
    *,
    particles: int = 1000,
    proposal: Callable | None = None,
    threshold: float = 0.5,
    length: Any = None,
) -> Particles:
    """Filter one sequence; `jax.vmap` takes a batch. A step calls each function for each particle.

    The gradient of `log_likelihood` passes through draws that are differentiable, and through
    resampling as Ścibior and Wood (2021) describe.

    Args:
        values: A step that is all NaN is a gap. One that is partly NaN goes to `likelihood`.
        start: `start(key)` draws the first state.
        dynamics: `dynamics(key, state, time)` draws the state at `time` from the one before.
        likelihood: `likelihood(state, value, time)` is a log density.
        proposal: `proposal(key, state, value, time)` draws in place of `dynamics`, except at gaps.
            It returns the new state, and its log density under `dynamics` less that under itself.
        threshold: Particles are resampled, systematically, when `ess` falls below this share.
        length: The steps that are not padding.
    """
    require_count(particles, "particles")
    if not 0 <= threshold <= 1:
        raise QueryError(f"threshold must be between 0 and 1, not {threshold!r}")
    values = jnp.asarray(read_numbers(values, "the values", jnp.result_type(float)))
    if not values.ndim or not len(values):
        raise EvidenceError(f"the values need an axis of steps, but have the shape {values.shape}")
    length = len(values) if length is None else length
    if is_known(length) and not 1 <= length <= len(values):
        raise EvidenceError(f"length must be from 1 to {len(values)}, not {length}")
    # A gap's step still runs under vmap, so it gets a real value, which keeps gradients finite.
    times, flat = jnp.arange(len(values)), values.reshape(len(values), -1)
    is_gap = jnp.isnan(flat).all(axis=1) | (times >= length)
    values = jnp.where(is_gap.all(), 1, values[jnp.where(is_gap, is_gap.argmin(), times)])

    def weighed(states: Any, logs: Array, time: Array) -> tuple[tuple, tuple]:
        own = jax.vmap(likelihood, (0, None, None))(states, values[time], time)
        if own.shape != logs.shape:
            raise QueryError(f"likelihood must return one number, not the shape {own.shape[1:]}")
        logs += jnp.where(is_gap[time], 0, own)
        gain = log_total(logs)
        weights = jnp.where(gain > -jnp.inf, jnp.exp(logs := logs - finite(gain)), jnp.nan)

        def average(x: Array) -> Array:
            return jnp.tensordot(weights, x.astype(weights.dtype), 1, precision="highest")

        mean = jax.tree.map(average, states)
        variance = jax.tree.map(lambda x, centre: average((x - centre[None]) ** 2), states, mean)
        return (states, logs), (gain, mean, variance, 1 / (weights**2).sum())

    def step(old: tuple, time: Array) -> tuple[tuple, tuple]:
        keys = jax.random.split(jax.random.fold_in(key, time), particles + 1)
        is_thin = jnp.exp(2 * old[1]).sum() * threshold * particles > 1
        states, logs = lax.cond(is_thin, _resampled, lambda _, *own: own, keys[0], *old)

        def moved() -> tuple[Any, Array]:
            return jax.vmap(dynamics, (0, 0, None))(keys[1:], states, time), jnp.zeros_like(logs)

        def proposed() -> tuple[Any, Array]:
            return jax.vmap(proposal, (0, 0, None, None))(keys[1:], states, values[time], time)  # pyright: ignore

        states, ratios = lax.cond(is_gap[time], moved, proposed) if proposal else moved()
        new, (gain, *rest) = weighed(states, logs + ratios, time)
        kept = jax.tree.map(lambda a, b: jnp.where(time < length, a, b), new, old)
        return kept, (jnp.where(is_gap[time], 0, gain), *rest)

    states = jax.vmap(start)(jax.random.split(jax.random.fold_in(key, 0), particles))
    first, found = weighed(states, jnp.full(particles, -np.log(particles), values.dtype), times[0])
    (states, logs), later = lax.scan(step, first, times[1:])
    gains, *moments = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), found, later)
    total = jnp.where((gains == -jnp.inf).any(), -jnp.inf, gains.sum())
    return Particles(total, *moments, states, jnp.exp(logs))  # pyright: ignore


def _resampled(key: PRNGKeyArray, states: Any, logs: Array) -> tuple[Any, Array]:
    """Evenly spaced points, with one random offset, each take the particle that they fall in."""
    ends, count = jnp.cumsum(jnp.exp(lax.stop_gradient(logs))), len(logs)
    passed = jnp.ceil(ends / ends[-1] * count - jax.random.uniform(key, dtype=ends.dtype))
    picks = jnp.cumsum(jnp.zeros(count, np.int32).at[passed.astype(np.int32)].add(1, mode="drop"))
    picks = jnp.minimum(picks, jnp.where(logs > -jnp.inf, jnp.arange(count), 0).max())
    own = logs[picks]
    return jax.tree.map(lambda x: x[picks], states), own - lax.stop_gradient(own) - np.log(
        count
    ).item()
