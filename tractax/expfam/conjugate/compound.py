"""Predictions that are no named distribution."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from tractax.core.errors import QueryError
from tractax.expfam import constraints, queries
from tractax.expfam.conjugate.model import Model, typical_member
from tractax.expfam.distribution import Distribution, Value, indexed
from tractax.expfam.gaps import Marginalisable
from tractax.expfam.numerics.basics import Floats, Shape
from tractax.expfam.numerics.vectors import Vector, total
from tractax.expfam.rows import Rows


class Compound(Distribution):
    """A likelihood with its parameters integrated over a conjugate prior."""

    _model: Model

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._model.likelihood.support

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"the parameters": typical_member.eval_shape(self._model).batch_shape}  # pyright: ignore

    def _sizes(self) -> dict[str, int]:
        return self._model.prior._sizes() if self.support.rank else {}

    def _is_valid(self) -> Bool[Array, "*batch"]:
        return self._model.prior._is_valid() & self._model.typical()._is_valid()

    def _allows(self, x: Value) -> Array | bool:
        return self._model.typical()._allows(x)

    def _log_prob(self, x: Value) -> Floats:
        shape = np.broadcast_shapes(self.batch_shape, x.shape[: x.ndim - self.support.rank])
        return self._model.log_evidence(x, Rows(jnp.ones(shape, x.dtype), shape))

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Value:
        first, second = jax.random.split(key)
        return self._model.member(self._model.source()._sample(first, shape))._sample(second, shape)

    def _summary(self, what: str) -> tuple[Floats, Floats]:
        if (moments := self._model.pair.moments) is None:
            raise QueryError(f"this predictive has no closed form for its {what}; draw from it")
        return moments(self._model.source(), **self._model.known)

    def _mean(self) -> Floats:
        return self._summary("mean")[0]

    def _variance(self) -> Floats:
        return self._summary("variance")[1]

    def __getitem__(self, index: Any) -> Self:
        model, batch = self._model, self.batch_shape

        def known(name: str, x: Array) -> Array:
            declared = model.likelihood._declared().get(name)
            item = x.shape[x.ndim - (declared.constraint.rank if declared else 0) :]
            return indexed(jnp.broadcast_to(x, batch + item), batch, index)

        known_parts = {name: known(name, jnp.asarray(x)) for name, x in model.known.items()}
        return type(self)(
            Model(model.prior._broadcast_to(batch)[index], known_parts, model.likelihood)
        )

    def __repr__(self) -> str:
        return f"Compound({self._model.likelihood.__name__}, {self._model.prior!r})"


class Independent(Marginalisable):
    """The last batch axis of a distribution of scalars, as the entries of a vector."""

    entries: Distribution
    support: ClassVar[Any] = constraints.real.over("D")

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"the entries": self.entries.batch_shape[:-1]}

    def _sizes(self) -> dict[str, int]:
        return {"D": self.entries.batch_shape[-1]}

    def _is_valid(self) -> Bool[Array, "*batch"]:
        return self.entries._is_valid().all(axis=-1)

    def _log_prob(self, x: Vector) -> Floats:
        return total(self.entries._log_prob(x))

    def _log_marginal(self, x: Vector) -> Floats:
        return total(queries.log_marginal(self.entries, x))

    def _given(self, x: Vector) -> Self:
        return self  # only the gaps of a draw are used, and there is no entropy

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        return type(self)(self.entries[*index, :])

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return self.entries._sample(key, shape + self.event_shape)

    def _mode(self) -> Vector:
        return self.entries._mode()

    def _mean(self) -> Vector:
        return self.entries._mean()

    def _variance(self) -> Vector:
        return self.entries._variance()
