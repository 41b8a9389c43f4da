"""Rough clusters of rows, in units that do not depend on those of the data."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

GOLDEN = (5**0.5 - 1) / 2
_SORTED = 1024
"""Rows from which a column's centre and width are taken."""
_QUANTILES, _TRIALS, _ROUNDS = 64, 6, 10
_NORMAL_GAP = 3.15
"""The median gap between quantiles of a standard normal, times their number."""


def evenly(rows: int, count: int) -> Int[np.ndarray, " count"]:
    """Rows from all over the data, in a pattern that follows no period of it."""
    if rows <= count:
        return np.arange(rows)
    return ((np.arange(count) + np.arange(count) * GOLDEN % 1) * (rows / count)).astype(np.int32)


def centre_and_width(x: Float[Array, "rows D"]) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
    """For each column, its median and about the standard deviation of one of its clusters.

    The width comes from the gaps between quantiles, so neither the distance between clusters nor
    an outlier enters it. It is the standard deviation where values repeat, and one if all do.
    """
    sample = jnp.sort(x[evenly(len(x), _SORTED)], axis=0)  # with NaN last
    count, seen = (sample == sample).sum(axis=0), x == x
    parts = min(_QUANTILES, max(1, len(sample) // 8))
    places = jnp.arange(2 * parts + 1)[:, None] * jnp.maximum(count - 1, 0) // (2 * parts)
    quantiles = jnp.where(count > 0, jnp.take_along_axis(sample, places, axis=0), 0)
    centre, gaps = quantiles[parts], jnp.sort(jnp.diff(quantiles[::2], axis=0), axis=0)
    width = gaps[parts // 2] * parts / _NORMAL_GAP
    deviation = jnp.sqrt(
        (jnp.where(seen, x - centre, 0) ** 2).sum(axis=0) / jnp.maximum(seen.sum(axis=0), 1)
    )
    width = jnp.where(width > 0, jnp.minimum(width, deviation), deviation)
    return centre, jnp.where(width > 0, width, 1)


def grain(x: Float[Array, "rows D"]) -> Float[Array, " D"]:
    """For each column whose values mostly repeat, the least step between them; otherwise zero."""
    steps = jnp.diff(jnp.sort(x[evenly(len(x), _SORTED)], axis=0), axis=0)
    is_rounded = (steps == 0).sum(axis=0) > (steps > 0).sum(axis=0)
    least = steps.min(axis=0, where=steps > 0, initial=jnp.inf)
    return jnp.where(is_rounded & (least < jnp.inf), least, 0)


def standardised(x: Float[Array, "rows D"]) -> Float[Array, "rows D"]:
    centre, width = centre_and_width(x)
    return jnp.where(x == x, (x - centre) / width, 0)


def clusters(
    key: PRNGKeyArray,
    x: Float[Array, "rows D"],
    weights: Float[Array, " rows"],
    most: int,
    count: Array | None = None,
) -> Int[Array, " rows"]:
    """K-means from greedy k-means++ seeds, with `count` clusters, or `most` of them."""
    unused = jnp.arange(most) >= (most if count is None else count)

    def seed(nearest: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        chances = weights * jnp.where(jnp.isinf(nearest), 1, nearest)
        trials = x[jax.random.choice(key, len(x), (_TRIALS,), p=chances)]
        distances = jnp.minimum(nearest, ((x.T - trials[..., None]) ** 2).sum(axis=1))
        best = jnp.argmin(distances @ weights)
        return distances[best], trials[best]

    def labels(centres: Array) -> Array:
        scores = centres @ x.T - (centres**2).sum(axis=1, keepdims=True) / 2
        return jnp.argmax(jnp.where(unused[:, None], -jnp.inf, scores), axis=0)

    def moved(_: Array, centres: Array) -> Array:
        members = jax.nn.one_hot(labels(centres), most, axis=0) * weights
        sizes = members.sum(axis=1, keepdims=True)
        return jnp.where(sizes > 0, members @ x / sizes, centres)

    seeds = jax.lax.scan(seed, jnp.full(len(x), jnp.inf, x.dtype), jax.random.split(key, most))[1]
    return labels(jax.lax.fori_loop(0, _ROUNDS, moved, seeds))
