"""Running a function over rows a tile at a time, so that its memory does not grow with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Bool

VECTOR_ROWS = 32
"""The fewest rows for which XLA's CPU backend turns a loop over rows into vector instructions."""


def map_tiles(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    most: int,
    summed: Sequence[bool],
    pools: bool = False,
) -> list[Array]:
    """Apply `function`, which treats rows independently, to tiles of the arguments.

    Args:
        function: Takes a tile of each argument, and returns arrays with a row for each of its rows.
        arguments: Arrays with as many rows as the first, or with one row that all rows share.
        most: The most rows in a tile.
        summed: Which results are added up over the rows, to leave one.
        pools: Whether `function` takes `counts=`, which of its rows are new, and may then add up
            a summed result itself.
    """
    if (rows := len(arguments[0])) == 1:
        return list(function(*arguments))
    width = tile_width(max(1, rows), most)
    padded = max(rows, width)

    def pad(array: Array) -> Array:
        padding = [(0, padded - rows)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode="edge" if rows else "constant")

    sources = [pad(array) if len(array) == rows else None for array in arguments]

    def tile_at(start: Array | int, fresh: Array) -> tuple[list[Array], list[Array]]:
        pairs = zip(arguments, sources, strict=True)
        tile = (
            x if whole is None else lax.dynamic_slice_in_dim(whole, start, width)
            for x, whole in pairs
        )
        counts = fresh & (start + jnp.arange(width) < rows)
        answers = function(*tile, counts=counts) if pools else function(*tile)
        results = list(zip(answers, summed, strict=True))

        def total(x: Array) -> Array:
            if len(x) < width:
                return x[0]
            return jnp.where(counts.reshape(-1, *(1,) * (x.ndim - 1)), x, 0).sum(0)

        return [x for x, adds in results if not adds], [total(x) for x, adds in results if adds]

    kept, sums = map(iter, fold_tiles(tile_at, padded, width))
    return [next(sums)[None] if adds else next(kept)[:rows] for adds in summed]


def fold_tiles(
    function: Callable[[Array | int, Bool[Array, " width"]], tuple[Any, Any]], rows: int, width: int
) -> tuple[Any, Any]:
    """Join the first result of `function` over tiles, row by row, and add up the second.

    It takes the first row of a tile, and which of the tile's rows are new: the last tile overlaps
    the one before, since padding would copy every argument.
    """
    if rows == width:
        return function(0, jnp.ones(width, bool))
    function = jax.jit(function, inline=True)  # traced once, for its shapes and for the loop

    def step(tile: Array, carried: tuple) -> tuple:
        # The last goes first, so that each row keeps the result of the tile in which it is new.
        first = (tiles - 1 - tile) * width
        start = jnp.minimum(first, rows - width).astype(np.int32)
        (kept, totals, excesses), (own, terms) = (
            carried,
            function(start, start + jnp.arange(width) >= first),
        )
        kept = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), kept, own
        )
        # Kahan's summation: a million rows add up as accurately as a tile of them.
        terms = jax.tree.map(jnp.subtract, terms, excesses)
        sums = jax.tree.map(jnp.add, totals, terms)
        return (
            kept,
            sums,
            jax.tree.map(lambda new, old, term: (new - old) - term, sums, totals, terms),
        )

    tiles = -(-rows // width)
    own, terms = function.eval_shape(jnp.zeros((), np.int32), jnp.ones(width, bool))
    kept = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), own)
    zeros = jax.tree.map(jnp.zeros_like, terms)
    return lax.fori_loop(0, tiles, step, (kept, zeros, zeros))[:2]


def map_shards(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    mesh: AbstractMesh,
    summed: Sequence[bool],
) -> Sequence[Array]:
    """Apply `function` to each device's own rows, on the terms of `map_tiles`.

    Left to itself, XLA would gather the rows in order to cut them into tiles. An explicit mesh says
    which axes split the rows; on an automatic one they are split over all axes, if they divide.
    """
    rows, axes = len(arguments[0]), jax.typeof(arguments[0]).sharding.spec[0]
    if not mesh.explicit_axes and rows % math.prod(mesh.shape[a] for a in mesh.auto_axes) == 0:
        axes = mesh.auto_axes
    specs = [PartitionSpec(axes if len(array) == rows else None) for array in arguments]

    def on_device(*arguments: Array) -> list[Array]:
        results = zip(function(*arguments), summed, strict=True)
        return [lax.psum(result, axes) if adds and axes else result for result, adds in results]

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            arguments = list(map(jax.sharding.reshard, arguments, specs, strict=True))
        return jax.shard_map(
            on_device,
            in_specs=tuple(specs),
            out_specs=[PartitionSpec(None if adds else axes) for adds in summed],
            axis_names={*mesh.auto_axes, *mesh.explicit_axes},
            check_vma=False,
        )(*arguments)


def tile_width(rows: int, most: int) -> int:
    """Tiles of even size, in whole vectors unless the rows are too few to pay for the padding."""
    if min(rows, most) <= VECTOR_ROWS // 6 or most < VECTOR_ROWS:
        return min(rows, most)
    even = -(-rows // -(-rows // most))
    return -(-even // VECTOR_ROWS) * VECTOR_ROWS
