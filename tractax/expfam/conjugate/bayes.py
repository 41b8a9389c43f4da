"""Posteriors, marginal likelihoods and predictions for a prior and its conjugate likelihood.

Bayes' rule holds at every `θ`: `p(x) = p(x | θ) p(θ) / p(θ | x)`. At the centre of the posterior the
three densities are each accurate, and the rounding of the posterior's parameters is of second order.
A difference of log-partition functions would cancel instead.
"""

from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tractax.core.errors import ModelError, QueryError, listing
from tractax.expfam import constraints, queries
from tractax.expfam.conjugate.pairs import PAIRS, Pair, Seen
from tractax.expfam.distribution import Distribution, Value, compiled, require
from tractax.expfam.families.directional import VonMisesFisher
from tractax.expfam.families.normal import DiagonalNormal, Normal
from tractax.expfam.families.normal_wishart import MatrixNormalInverseWishart
from tractax.expfam.families.poisson import Poisson
from tractax.expfam.families.wishart import InverseWishart
from tractax.expfam.family import Family
from tractax.expfam.fitting import read_weights, refuse_outside, weighed
from tractax.expfam.image import Image
from tractax.expfam.numerics.deviance import Floats
from tractax.expfam.numerics.draws import Shape
from tractax.expfam.numerics.vectors import Vector, total
from tractax.expfam.rows import Rows
from tractax.expfam.values import gaps_in, read_numbers, read_values, refuse_partial

Prior = TypeVar("Prior", bound=Family)


def posterior(
    prior: Prior, likelihood: type[Family], data: Any, *, weights: Any = None, **known: Any
) -> Prior:
    """The prior, updated by independent values. Updates in pieces equal the update at once.

    Args:
        prior: A family that is conjugate to the likelihood; it may be a batch.
        likelihood: The class of the values' family, such as `tx.expfam.Poisson`.
        data: Values, whose axes before the prior's batch axes are rows. NaN is a gap.
        weights: How many times each row counts, as for `tx.fit`.
        known: The likelihood's other parameters, which may differ by row.
    """
    model = _Model.of(prior, likelihood, known)
    x, weights = model.read(data, weights)
    updated, outside = _posterior(model, x, weights)
    refuse_outside(Normal if likelihood is DiagonalNormal else likelihood, x, outside)
    return updated


def log_marginal_likelihood(
    prior: Family, likelihood: type[Family], data: Any, *, weights: Any = None, **known: Any
) -> Float[Array, "*batch"]:
    """The log probability of all the rows together, with the parameters integrated out.

    The arguments are those of `posterior`.
    """
    model = _Model.of(prior, likelihood, known)
    return _log_evidence(model, *model.read(data, weights))


def predictive(prior: Family, likelihood: type[Family], **known: Any) -> Distribution:
    """The distribution of one more value, for `tx.log_prob` and `tx.sample`. Pass a posterior."""
    model = _Model.of(prior, likelihood, known)
    prediction = _predictive(model) if model.pair.predictive else Compound(model)
    if likelihood is not DiagonalNormal:
        return prediction
    return DiagonalNormal._of(prediction) if type(prediction) is Normal else Independent(prediction)


def map_estimate(prior: Family, likelihood: type[Family], **known: Any) -> Family:
    """The member of the likelihood's family at the mode of the prior. Pass a posterior."""
    member = _at_mode(_Model.of(prior, likelihood, known))
    member._check_values()
    return DiagonalNormal._of(member) if likelihood is DiagonalNormal else member


class _Model(eqx.Module):
    prior: Any
    known: dict[str, Array]
    likelihood: type[Family] = eqx.field(static=True)

    @staticmethod
    def of(prior: Family, likelihood: type[Family], known: dict[str, Any]) -> "_Model":
        if not isinstance(likelihood, type) or likelihood not in PAIRS:
            names = listing((kind.__name__ for kind in PAIRS), most=len(PAIRS))
            raise QueryError(f"the likelihood must be one of the classes {names}")
        if (pair := PAIRS[likelihood].get(type(prior))) is None:
            raise QueryError(
                f"{type(prior).__name__} is not conjugate to {likelihood.__name__}, which takes "
                f"{listing(kind.__name__ for kind in PAIRS[likelihood])}"
            )
        optional = {"exposure"} if likelihood is Poisson else set()
        if known.keys() - optional != set(pair.known):
            raise QueryError(
                f"with a prior of {prior._name}, {likelihood.__name__} needs "
                f"{listing(pair.known) or 'nothing'} to be known, not {listing(known) or 'nothing'}"
            )
        dtype, declared = jax.tree.leaves(prior)[0].dtype, likelihood._declared()
        known = {name: read_numbers(value, name, dtype) for name, value in known.items()}
        for name, value in known.items():
            constraint = declared[name].constraint if name in declared else constraints.nonnegative
            if value.ndim >= constraint.rank:
                require(constraint, value, f"{likelihood.__name__}: {name}")
        model = _Model(prior, known, likelihood)
        if likelihood is DiagonalNormal and not _typical(model).batch_shape:
            raise ModelError("a prior for DiagonalNormal needs a last batch axis, for the entries")
        return model

    @property
    def pair(self) -> Pair:
        return PAIRS[self.likelihood][type(self.prior)]

    def read(self, data: Any, weights: Any) -> tuple[Array, Any]:
        member = _typical(self)
        x = read_values(member, data)
        refuse_partial(member, x)
        return x, read_weights(weights, x.dtype)

    def source(self) -> Any:
        return self.prior._source() if isinstance(self.prior, Image) else self.prior

    def member(self, theta: Value) -> Family:
        return self.pair.likelihood(theta, **self.known)

    def typical(self) -> Family:
        return self.member(_centre(self.source()))

    def updated(self, x: Value, rows: Rows) -> Any:
        seen = Seen(x, rows, self.typical(), self.known.get("exposure", 1.0))
        return self.pair.update(self.source(), seen)

    def log_evidence(self, x: Value, rows: Rows) -> Floats:
        updated = self.updated(x, rows)
        theta = jax.lax.stop_gradient(_centre(updated))
        log_ratio = self.source()._log_prob(theta) - updated._log_prob(theta)
        return rows.sum(self.member(theta)._log_prob(x)) + log_ratio


def _centre(prior: Family) -> Value:
    """The mode or the mean, whichever is always inside the support."""
    has_mode = isinstance(prior, InverseWishart | MatrixNormalInverseWishart | VonMisesFisher)
    return prior._mode() if has_mode else prior._mean()


_typical = compiled(_Model.typical)


@compiled
def _predictive(model: _Model) -> Distribution:
    return model.pair.predictive(model.source(), **model.known)  # pyright: ignore


@compiled
def _at_mode(model: _Model) -> Family:
    mode = model.prior._mode()
    return model.member(model.prior._backward(mode) if isinstance(model.prior, Image) else mode)


@compiled
def _posterior(model: _Model, x: Array, weights: Floats | None) -> tuple[Any, Bool[Array, "..."]]:
    data = weighed(model.typical(), x, weights, model.source().batch_shape)
    updated = model.updated(data.x, data.rows)
    return model.prior._of(updated) if isinstance(model.prior, Image) else updated, data.outside


@compiled
def _log_evidence(model: _Model, x: Array, weights: Floats | None) -> Floats:
    data = weighed(model.typical(), x, weights, model.source().batch_shape)
    impossible = data.outside & ~gaps_in(model.typical(), x).some
    rows = Rows(jnp.where(impossible, 0, data.rows.weights), data.rows.shape)
    value = jnp.where(rows.anywhere(impossible), -jnp.inf, model.log_evidence(data.x, rows))
    return total(value) if model.likelihood is DiagonalNormal else value


class Compound(Distribution):
    """A likelihood with its parameters integrated over a conjugate prior."""

    _model: _Model

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._model.likelihood.support

    def _batch_shapes(self) -> dict[str, Shape]:
        return {"the parameters": _typical.eval_shape(self._model).batch_shape}  # pyright: ignore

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

    def _moments(self, what: str) -> tuple[Floats, Floats]:
        if (moments := self._model.pair.moments) is None:
            raise QueryError(f"this predictive has no closed form for its {what}; draw from it")
        return moments(self._model.source(), **self._model.known)

    def _mean(self) -> Floats:
        return self._moments("mean")[0]

    def _variance(self) -> Floats:
        return self._moments("variance")[1]

    def __repr__(self) -> str:
        return f"Compound({self._model.likelihood.__name__}, {self._model.prior!r})"


class Independent(queries.Marginalisable):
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

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Vector:
        return self.entries._sample(key, shape + self.event_shape)

    def _mode(self) -> Vector:
        return self.entries._mode()

    def _mean(self) -> Vector:
        return self.entries._mean()

    def _variance(self) -> Vector:
        return self.entries._variance()
