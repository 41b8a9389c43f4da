"""Small array routines that planning and evaluation share."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

Indices = Int[np.ndarray, "..."]
AnyArray = np.ndarray | Array


def is_traced(tree: object) -> bool:
    """Whether any value in the pytree is unknown until a JAX transformation runs."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def as_floats(values: Any) -> AnyArray:
    """A float64 NumPy array where the values are known, and otherwise a traced array."""
    try:
        return np.asarray(values, np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values, float)


def take(array: Shaped[ArrayLike, "n *rest"], indices: Int[ArrayLike, "..."]) -> Array:
    """`array[indices]` for indices known to be in range, which spares XLA the checks."""
    array, indices = jnp.asarray(array), jnp.asarray(indices)
    trailing = tuple(range(indices.ndim, indices.ndim + array.ndim - 1))
    return jax.lax.gather(
        array,
        indices.astype(np.uint32)[..., None],  # unsigned, so that they are clamped on one side only
        jax.lax.GatherDimensionNumbers(trailing, collapsed_slice_dims=(0,), start_index_map=(0,)),
        slice_sizes=(1, *array.shape[1:]),
        mode="promise_in_bounds",
    )


def of_runs(
    values: Shaped[Array, "n *rest"], runs: Indices, largest: bool = False
) -> Shaped[Array, "runs *rest"]:
    """The sum, or the largest, of each run of these lengths along the first axis."""
    common = common_length(runs)
    blocks = values.reshape(len(values) // common, common, *values.shape[1:])
    blocks = blocks.max(axis=1) if largest else blocks.sum(axis=1)
    if (runs == common).all():
        return blocks
    reduce, owners = jax.ops.segment_max if largest else jax.ops.segment_sum, run_of(runs // common)
    return reduce(blocks, owners, len(runs), indices_are_sorted=True, mode="promise_in_bounds")


def common_length(runs: Indices) -> int:
    """The longest block that every run is made of. Blocks need no scatter and no gather."""
    return max(1, int(np.gcd.reduce(runs, initial=0)))


def over_runs(values: Shaped[Array, "runs *rest"], runs: Indices) -> Shaped[Array, "n *rest"]:
    """Each value repeated for the length of its run."""
    common = common_length(runs)
    blocks = values if (runs == common).all() else take(values, run_of(runs // common))
    return jnp.repeat(blocks, common, axis=0)


def drawn(
    shares: Float[Array, "*draws K"], uniform: Float[Array, "*draws"]
) -> Int[Array, "*draws"]:
    """The last nonzero share that starts at or below the draw, so rounding never picks a zero."""
    count = shares.shape[-1]
    if count <= 8:  # XLA fuses these sums, but not a scan
        ends = jnp.stack(list(itertools.accumulate(shares[..., n] for n in range(count))), axis=-1)
    else:
        ends = jnp.cumsum(shares, axis=-1)
    starts = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], axis=-1)
    reached = (starts <= uniform[..., None] * ends[..., -1:]) & (shares > 0)
    return jnp.where(reached, jax.lax.broadcasted_iota(np.int32, ends.shape, ends.ndim - 1), 0).max(
        -1
    )


entry = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
"""`array[index]`, for a traced index known to be in range."""


def rounded(tree: Any, dtype: Any) -> Any:
    """With its floats in this type."""
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def stored(array: Array) -> Array:
    """The same array, with a hint to XLA not to merge the steps before it with those after."""
    return jax.lax.optimization_barrier(array)


def differentiated_as(smooth: Callable) -> Callable:
    """A decorator: under differentiation, `smooth` takes the function's place."""

    def decorate(function: Callable) -> Callable:
        decorated = jax.custom_jvp(function)
        decorated.defjvp(partial(jax.jvp, smooth))
        return decorated

    return decorate


@jax.custom_jvp
def quotient(part: Array, whole: Array) -> Array:
    """`part / whole`, whose derivative does not square the divisor, which might underflow."""
    return part / whole


@quotient.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    result = quotient(*primals)
    return result, quotient(tangents[0] - result * tangents[1], primals[1])


def first_of(faults: np.ndarray) -> list[list[int]]:
    """The index of the first true entry, in a list that is empty if there is none."""
    return np.argwhere(faults)[:1].tolist() if faults.any() else []


def alike(keys: Int[np.ndarray, "parts items"]) -> list[Indices]:
    """The items, in sets with equal keys."""
    order = np.lexsort(keys)
    sets = np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0)))
    return sets if len(order) else []


def power_of_two(counts: Indices) -> Indices:
    """Each rounded up."""
    return 2 ** np.ceil(np.log2(counts.clip(1))).astype(np.int64)


def small(indices: np.ndarray) -> Indices:
    return np.ascontiguousarray(indices, np.int32)


def starts_of(lengths: Any) -> Indices:
    """Where runs of these lengths start when laid end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def run_of(lengths: Any) -> Indices:
    """For runs of these lengths laid end to end, the run that each position belongs to."""
    return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: Any, lengths: Any) -> Indices:
    """`range(start, start + length)` for each pair, laid end to end."""
    ends = starts_of(lengths)
    return np.repeat(starts - ends[:-1], lengths) + np.arange(ends[-1])


def offsets(shape: Any, strides: Any) -> Indices:
    """The dot product of `strides` with each index into `shape`, last axis fastest."""
    result = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        result = (result[:, None] + np.arange(0, size) * stride).ravel()
    return result
