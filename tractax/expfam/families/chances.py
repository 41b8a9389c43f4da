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
from tractax.expfam.numerics.deviance import Floats, deviance, times_log
from tractax.expfam.numerics.matrices import Vector, total
from tractax.expfam.numerics.roots import select


class Chance(NamedTuple):
    """A probability, and its logarithm, which outlasts it."""

    value: Floats
    log: Floats

    def surprise(self) -> Floats:
        return -times_log(self.value, self.log)

    def deviance(self, other: "Chance", log_ratio: Floats) -> Floats:
        """`log_ratio` is `other.log - self.log`, with more digits. It may be NaN at a zero."""
        near = abs(log_ratio) < 1
        growth = self.value * jnp.expm1(jnp.where(near, log_ratio, 0))
        difference = jnp.where(near, growth, other.value - self.value)
        log_ratio = jnp.where(near, log_ratio, other.log - self.log)
        return deviance(self.value, other.value, difference, log_ratio)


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


def faces(logits: Vector) -> Chance:
    """The softmax."""
    (logs, gates), top = zeros.gated(logits), jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    shifted = jnp.where(gates == 0, jnp.minimum(logs - top, 80), logs - top)
    weights, is_top = jnp.exp(shifted) * gates, logits == top
    # The others are summed apart from the largest, whose logarithm may be tiny.
    others = total(jnp.where(is_top, jnp.expm1(shifted), weights)) + (is_top.sum(axis=-1) - 1)
    log_probs = shifted - jnp.log1p(others)[..., None]
    return Chance(weights / (1 + others[..., None]), jnp.where(gates == 0, -jnp.inf, log_probs))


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
