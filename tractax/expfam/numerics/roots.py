"""Iterative solvers for a batch of problems. Each is bounded, and differentiates implicitly."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from tractax.expfam.numerics.basics import Floats, select

Points = Float[Array, "*batch P"]
Flags = Bool[Array, "*batch"]

_NEWTON_STEPS = 200
_HALVINGS = 60
_CONTRACTIONS = 5000


def iterate(
    step: Callable[[Any], tuple[Any, Flags]], start: Any, done: Flags, most: int
) -> tuple[Any, Flags]:
    """Repeat `step`, which says which problems it has finished, at most `most` times.

    A finished problem keeps its state, so its answer does not depend on the rest of the batch.
    """

    def advance(carry: tuple) -> tuple:
        state, done, count = carry
        new, finished = step(state)
        return select(done, state, new), done | finished, count + 1

    def goes_on(carry: tuple) -> Array:
        return ~carry[1].all() & (carry[2] < most)

    return lax.while_loop(goes_on, advance, (start, done, 0))[:2]


def invert_decreasing(
    function: Callable[[Floats], Floats], target: Floats, start: Floats
) -> Floats:
    """The `x > 0` at which a positive, decreasing, elementwise function meets its target.

    Newton's method runs on logarithms of both, where a power law takes one step, within a bracket.
    """
    tolerance = math.sqrt(jnp.finfo(start.dtype).eps)

    def solve(residual: Callable[[Floats], Floats], start: Floats) -> Floats:
        def step(state: tuple) -> tuple[tuple, Flags]:
            x, low, high = state
            value, slope = jax.jvp(residual, (x,), (x,))
            low, high = jnp.where(value > 0, x, low), jnp.where(value < 0, x, high)
            move = jnp.clip(value / abs(slope), -8, 8)
            moved, last = x * jnp.exp(move), ~(abs(move) > tolerance)
            kept = last | ((low < moved) & (moved < high))
            return (jnp.where(kept, moved, jnp.sqrt(low) * jnp.sqrt(high)), low, high), last

        bracket = jnp.zeros_like(start), jnp.full_like(start, jnp.inf)
        return iterate(step, (start, *bracket), jnp.isnan(start), _HALVINGS)[0][0]

    return lax.custom_root(
        lambda x: jnp.log(function(x) / target),
        lax.stop_gradient(start),
        solve,
        lambda linear, y: y / linear(jnp.ones_like(y)),
    )


def fixed_point(step: Callable[[Any], Any], start: Any, batch: tuple[int, ...]) -> Any:
    """The limit of a contraction on pytrees of numbers near one; NaN if it is not reached."""
    start, unflattened = flattened(start, batch)
    tolerance = 16 * float(jnp.finfo(start.dtype).eps)

    def change(point: Points) -> Points:
        return flattened(step(unflattened(point)), batch)[0] - point

    def solve(change: Callable[[Points], Points], start: Points) -> Points:
        def advance(state: tuple) -> tuple[tuple, Flags]:
            moved = change(state[0])
            size = abs(moved).max(axis=-1)
            stalled = (size >= state[1]) & (size < math.sqrt(tolerance) / 10)
            return (state[0] + moved, size), stalled | ~(size > tolerance)

        unknown = jnp.full(batch, jnp.inf, start.dtype)
        (point, _), done = iterate(advance, (start, unknown), unknown < 0, _CONTRACTIONS)
        return select(done, point, jnp.nan)

    def tangent_solve(linear: Callable[[Points], Points], y: Points) -> Points:
        def gmres(product: Callable[[Points], Points], y: Points) -> Points:
            return jax.scipy.sparse.linalg.gmres(product, y, tol=10 * tolerance, maxiter=10)[0]

        return lax.custom_linear_solve(linear, y, gmres, transpose_solve=gmres)

    return unflattened(lax.custom_root(change, lax.stop_gradient(start), solve, tangent_solve))


def flattened(tree: Any, batch: tuple[int, ...]) -> tuple[Points, Callable[[Points], Any]]:
    """A pytree of batches as a batch of vectors, and the way back."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = [leaf.shape for leaf in leaves]
    sizes = [math.prod(shape[len(batch) :]) for shape in shapes]

    def unflattened(point: Points) -> Any:
        return structure.unflatten(
            map(jnp.reshape, lax.split(point, sizes, len(batch)), shapes, strict=True)
        )

    parts = [leaf.reshape(*batch, size) for leaf, size in zip(leaves, sizes, strict=True)]
    return jnp.concatenate(parts, axis=-1), unflattened


class _Search(NamedTuple):
    point: Points
    decrement: Float[Array, "*batch"]
    steepest: Float[Array, "*batch"]  # a lower bound on the decrement that leaves no direction out


def minimise(objective: Callable[[Points], Float[Array, "*batch"]], start: Points) -> Points:
    """Damped Newton for objectives in nats that are NaN outside their domain; NaN if it fails.

    Each step costs `P` Hessian products and an eigendecomposition.
    """
    eps = float(jnp.finfo(start.dtype).eps)

    def gradient(point: Points) -> Points:
        return jax.grad(lambda point: objective(point).sum())(point)

    def step(search: _Search) -> tuple[_Search, Flags]:
        point, value = search.point, objective(search.point)
        slope, curved = jax.linearize(gradient, point)
        direction, scales = _solved(curved, -slope)
        direction = jnp.where(abs(direction) <= eps * abs(point), 0, direction)  # lost in rounding
        decrement = -(slope * direction).sum(axis=-1)

        def shorten(length: Array) -> tuple[Array, Flags]:
            trial = point + length[..., None] * direction
            reached = objective(trial)
            # Rounding hides the last of the descent from the values, but not from the slopes.
            falling = (gradient(trial) * direction).sum(axis=-1) <= decrement / 2
            good = (reached < value) | (jnp.isfinite(reached) & falling & (decrement < 1))
            return jnp.where(good, length, length / 2), good

        length, found = iterate(shorten, jnp.ones_like(value), jnp.isnan(decrement), _HALVINGS)
        stalled = (decrement < 1e-4) & (decrement >= search.decrement)
        point = select(found, point + length[..., None] * direction, point)
        steepest = jnp.where((scales > 0) | (slope == 0), (scales * slope) ** 2, jnp.inf).mean(
            axis=-1
        )
        return _Search(point, decrement, steepest), ~found | stalled | ~(decrement > eps**1.5)

    def solve(_: Callable, start: Points) -> Points:
        unknown = jnp.full_like(start[..., 0], jnp.inf)
        search = iterate(step, _Search(start, unknown, unknown), unknown < 0, _NEWTON_STEPS)[0]
        # With no minimum, the search runs off until the curvature is lost in rounding.
        return select(jnp.maximum(search.decrement, search.steepest) < 1e-3, search.point, jnp.nan)

    return lax.custom_root(gradient, lax.stop_gradient(start), solve, lambda *x: _solved(*x)[0])


def _solved(product: Callable[[Points], Points], vector: Points) -> tuple[Points, Points]:
    """Solve with the absolute value of a symmetric matrix, leaving out directions that it lacks.

    The second result scales the matrix to a diagonal of ones.
    """
    size = vector.shape[-1]
    basis = jnp.eye(size, dtype=vector.dtype)
    columns = lax.map(lambda unit: product(jnp.broadcast_to(unit, vector.shape)), basis)
    matrix = jnp.moveaxis(columns, 0, -1)
    diagonal = abs(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    scales = jnp.where(diagonal > 0, lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 0)
    scales = lax.stop_gradient(scales)
    scaled = scales[..., :, None] * matrix * scales[..., None, :]
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
    kept = abs(values) > size * jnp.finfo(vector.dtype).eps
    inverses = jnp.where(kept, 1 / abs(values), 0)

    def apply(matrix: Array, vector: Points) -> Points:
        return jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")

    def solve(_: Callable, vector: Points) -> Points:
        return apply(vectors, inverses * apply(vectors.mT, vector))

    multiply = lambda vector: apply(scaled, vector)  # noqa: E731
    return scales * lax.custom_linear_solve(
        multiply, scales * vector, solve, symmetric=True
    ), scales
