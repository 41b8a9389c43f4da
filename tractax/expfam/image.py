"""A family that is another seen through a change of variable."""

import abc
from typing import Any, ClassVar, Self

import jax
from jaxtyping import PRNGKeyArray

from tractax.core.errors import ModelError
from tractax.expfam.distribution import Value
from tractax.expfam.family import Family, Statistics
from tractax.expfam.numerics.basics import Floats, Shape
from tractax.expfam.rows import Rows


class Image(Family):
    """It has the geometry of its source. Only the base measure takes the Jacobian."""

    _source_type: ClassVar[type[Family]]

    @abc.abstractmethod
    def _forward(self, y: Value, /) -> Value:
        """A value of the source as one of this family."""

    @abc.abstractmethod
    def _backward(self, x: Value, /) -> Value: ...

    def _log_jacobian(self, x: Value, /) -> Floats | float:
        """Of `_backward`."""
        return 0.0

    def _source(self) -> Any:
        return self._source_type(*jax.tree.leaves(self))

    @classmethod
    def _of(cls, source: Any, /) -> Self:
        return cls(*jax.tree.leaves(source))

    @staticmethod
    def _outward(statistics: Statistics, /) -> Statistics:
        """The source's statistics, in the shapes that this family shows."""
        return statistics

    @staticmethod
    def _inward(statistics: Statistics, /) -> Statistics:
        return statistics

    def _statistics(self, x: Value) -> Statistics:
        return self._outward(self._source()._statistics(self._backward(x)))

    def _log_base_measure(self, x: Value) -> Floats | float:
        return self._source()._log_base_measure(self._backward(x)) + self._log_jacobian(x)

    def _log_partition(self) -> Floats:
        return self._source()._log_partition()

    def _natural(self) -> Statistics:
        return self._outward(self._source()._natural())

    @classmethod
    def _from_natural(cls, natural: Statistics) -> Self:
        return cls._of(cls._source_type._from_natural(cls._inward(natural)))

    def _mean_parameters(self) -> Statistics:
        return self._outward(self._source()._mean_parameters())

    def _moments(self) -> Any:
        return self._source()._moments()

    @classmethod
    def _centred(cls, mean_parameters: Statistics) -> Any:
        return cls._source_type._centred(cls._inward(mean_parameters))

    def _moments_of(self, x: Value, rows: Rows) -> Any:
        return self._source()._moments_of(self._backward(x), rows)

    @classmethod
    def _from_moments(cls, moments: Any) -> Self:
        return cls._of(cls._source_type._from_moments(moments))

    def _log_prob(self, x: Value) -> Floats:
        return self._source()._log_prob(self._backward(x)) + self._log_jacobian(x)

    def _kl(self, other: Any) -> Floats:
        return self._source()._kl(other._source())

    def _fisher_product(self, vector: Statistics) -> Statistics:
        return self._outward(self._source()._fisher_product(self._inward(vector)))

    def _fisher_solve(self, vector: Statistics) -> Statistics:
        return self._outward(self._source()._fisher_solve(self._inward(vector)))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Value:
        return self._forward(self._source()._sample(key, shape))

    def _sample_statistics(self, key: PRNGKeyArray, shape: Shape) -> Statistics:
        return self._outward(self._source()._sample_statistics(key, shape))

    # These four hold where the change of variable only rearranges a value.

    def _entropy(self) -> Floats:
        return self._source()._entropy()

    def _mode(self) -> Value:
        return self._forward(self._source()._mode())

    def _mean(self) -> Value:
        return self._forward(self._source()._mean())

    def _variance(self) -> Value:
        return self._forward(self._source()._variance())


def as_pair(statistics: Statistics, family: str) -> Floats:
    if isinstance(statistics, tuple) or statistics.shape[-1:] != (2,):
        raise ModelError(f"{family} has one statistic, an array whose last axis has two entries")
    return statistics


def source_of(family: Any) -> Any:
    return family._source() if isinstance(family, Image) else family
