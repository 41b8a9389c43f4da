"""A model whose blocks take their shapes and their priors from the first data that it sees."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tractax.blocks.data import Batch, labels_of
from tractax.blocks.model import Model
from tractax.core.errors import EvidenceError, ModelError
from tractax.expfam import Family, constraints
from tractax.expfam.distribution import as_numbers, require


class Recipe(Model):
    _column: ClassVar[str] = "x"

    def __init__(self) -> None:
        self.factors, self.beliefs, self.labels = (), {}, None

    @abc.abstractmethod
    def _factors(self, key: PRNGKeyArray, x: Any, rows: Array) -> Sequence[Any]:
        """From the values of its column in one batch, out of so many rows."""

    def _names(self) -> tuple[list[str], list[str]]:
        return [self._column], []

    def _labels_in(self, data: Any) -> tuple[str, ...] | None:
        return self.labels or labels_of(data)

    def _described(self, key: PRNGKeyArray, batch: Batch, rows: Array) -> Self:
        if self.factors:
            return self
        x = batch.columns[self._column]
        if not batch.bags:  # so that a prior is valid, and the error can name the value
            x = jnp.where(
                jnp.isinf(x) | (batch.weights == 0).reshape(-1, *(1,) * (x.ndim - 1)),
                np.nan,
                x.astype(float),
            )
        return self._made_of(*self._factors(key, x, rows))

    def _estimate(self, name: str) -> Array:
        """A block's posterior mean, or its value if it is a point."""
        block = self[name]
        return block.mean if isinstance(block, Family) else block

    def _whole(self, value: Any, what: str, least: int = 1) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            raise ModelError(
                f"{type(self).__name__}: {what} must be a whole number from {least}, not {value!r}"
            )
        return int(value)

    def _positive(self, value: Any, what: str) -> Array:
        numbers = as_numbers(value, label := f"{type(self).__name__}: {what}")
        require(constraints.positive, numbers, label)
        return jnp.asarray(numbers, float)

    def _as_table(self, x: Array) -> Array:
        if x.ndim > 2 or not x.size:
            raise EvidenceError(
                f"{type(self).__name__} takes data [rows, columns], not {list(x.shape)}"
            )
        return x.reshape(len(x), -1)
