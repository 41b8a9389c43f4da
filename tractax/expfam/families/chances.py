"""Probabilities that are held as logits, so that neither they nor their complements round away."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tractax.core import zeros
from tractax.core.arrays import AnyArray
from tractax.core.errors import ModelError
from tractax.core.evidence import is_known
from tractax.expfam.constraints import Constraint
from tractax.expfam.distribution import as_numbers, float_type, require
from tractax.expfam.numerics.basics import Floats, select, times_log
from tractax.expfam.numerics.deviance import exp_excess
from tractax.expfam.numerics.vectors import Vector, largest, summed, total


class Chance(NamedTuple):
    """A probability, and its logarithm, which outlasts it."""

    value: Floats
    log: Floats

    def surprise(self) -> Floats:
        return -times_log(self.value, self.log)

    def deviance(self, other: Chance, log_ratio: Floats) -> Floats:
        """`log_ratio` is `other.log - self.log`, with more digits. It may be NaN at a zero."""
        near = abs(log_ratio) < 0.5
        series = self.value * exp_excess(jnp.where(near, log_ratio, 0))
        return jnp.where(near, series, other.value - self.value + self.gain(other))

    def gain(self, other: Chance) -> Floats:
        """`p log(p / q)`."""
        log_ratio = self.log - other.log
        finite = self.value * jnp.where(jnp.isfinite(log_ratio), log_ratio, 0)
        return jnp.where(log_ratio == jnp.inf, jnp.inf, finite)


def sides(logits: Floats) -> tuple[Chance, Chance]:
    """Success and failure."""
    negative = logits < 0
    logs, gates = zeros.gated(jnp.where(negative, logits, -logits))
    odds = jnp.exp(logs) * gates
    likelier = Chance(1 / (1 + odds), -jnp.log1p(odds))
    rarer = Chance(odds * likelier.value, jnp.where(gates == 0, -jnp.inf, logs + likelier.log))

    def where(first: Chance, second: Chance) -> Chance:
        return jax.tree.map(lambda x, y: jnp.where(negative, x, y), first, second)

    return where(rarer, likelier), where(likelier, rarer)


class Softmax(NamedTuple):
    """What normalises a vector of logits. Each field has a last axis of one.

    Attributes:
        top: The largest logit.
        rest: The weights of the others over its own, which may be too small to add to one.
    """

    top: Vector
    rest: Vector
    log_total: Vector

    @staticmethod
    def of(logits: Vector) -> Softmax:
        top = largest(jax.lax.stop_gradient(logits))[..., None]
        ties = total((logits == top).astype(logits.dtype)) - 1
        rest = summed(lambda x, top: _weight(x, top).value - (x == top), logits, top) + ties
        return Softmax(top, rest[..., None], jnp.log1p(rest)[..., None])

    def chance(self, logits: Floats) -> Chance:
        weight = _weight(logits, self.top)
        return Chance(weight.value / (1 + self.rest), weight.log - self.log_total)


def _weight(logits: Floats, top: Floats) -> Chance:
    logs, gates = zeros.gated(logits)
    shifted = jnp.where(gates == 0, jnp.minimum(logs - top, 80), logs - top)
    return Chance(jnp.exp(shifted) * gates, jnp.where(gates == 0, -jnp.inf, shifted))


def faces(logits: Vector) -> Chance:
    return Softmax.of(logits).chance(logits)


def log_odds(successes: AnyArray, failures: AnyArray) -> AnyArray:
    if isinstance(successes, np.ndarray):
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(successes) - np.log(failures))
    fewer = successes < failures
    smaller, larger = jnp.where(fewer, successes, failures), jnp.where(fewer, failures, successes)
    return jnp.where(fewer, 1, -1) * zeros.log(smaller / larger)


def read_logits(family: str, probs: Any, logits: Any, constraint: Constraint) -> Any:
    """Logits, from whichever of the two was given."""
    if (probs is None) == (logits is None):
        raise ModelError(f"{family} takes either probs or logits")
    if probs is None:
        return logits
    probs = as_numbers(probs, f"{family}: probs")
    if probs.ndim < constraint.rank:
        raise ModelError(f"{family}: probs needs an axis for the categories")
    dtype, known = float_type(probs), is_known(probs)
    probs = np.asarray(probs, np.float64) if known else probs.astype(dtype)
    require(constraint, probs, f"{family}: probs")
    logits = zeros.log(probs) if constraint.rank else log_odds(probs, 1 - probs)
    return logits.astype(dtype) if known else select(constraint.holds(probs), logits, jnp.nan)
