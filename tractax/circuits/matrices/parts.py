"""What a leaf adds to a matrix of totals, and where. The parts of many leaves may be stacked."""

from typing import Any, NamedTuple

from jax import lax
from jaxtyping import Array, Float, Int


class Scattered(NamedTuple):
    """Single rows. Those past the end are dropped."""

    rows: Int[Array, "*leaves n"]
    values: Float[Array, "*leaves n columns"]

    def added_to(self, total: Array) -> Array:
        values = self.values.astype(total.dtype)
        return total.at[self.rows].add(values, mode="drop", wrap_negative_indices=False)


class Rows(NamedTuple):
    start: Int[Array, "*leaves"]
    values: Float[Array, "*leaves n columns"]

    def added_to(self, total: Array) -> Array:
        return _with_span(total, *self, axis=0)


class Columns(NamedTuple):
    start: Int[Array, "*leaves"]
    values: Float[Array, "*leaves rows n"]

    def added_to(self, total: Array) -> Array:
        return _with_span(total, *self, axis=1)


def absorbed(totals: dict[Any, Array], parts: dict[Any, list]) -> dict[Any, Array]:
    totals = dict(totals)
    for name, own in parts.items():
        for part in own:
            totals[name] = part.added_to(totals[name])
    return totals


def _with_span(total: Array, start: Array, values: Array, axis: int) -> Array:
    values = values.astype(total.dtype)
    if start.ndim:
        numbers = lax.ScatterDimensionNumbers((1, 2), (), (axis,))
        return lax.scatter_add(total, start[:, None], values, numbers, mode="clip")
    old = lax.dynamic_slice_in_dim(total, start, values.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, old + values, start, axis)
