"""A vector of nodes for each row, as entries of at most one times a scale that they share.

Plain floats make a partition a matrix product. What underflows in it is less than the smallest
normal float, so outputs that are all far above that have every digit. Where they are not, the
same steps run on logarithms, entry by entry.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from tractax.core.arrays import Indices, of_runs, over_runs, quotient
from tractax.expfam.numerics.basics import safe_log

Vectors = Float[Array, "rows units"]
Matrix = Float[Array, "inputs outputs"]
Scales = Float[Array, " rows"]
Runs = tuple[int, ...]

_CACHED = 2**20


def shifted(logs: Vectors) -> tuple[Vectors, Scales]:
    """Logarithms whose largest is zero, and what was taken from them."""
    top = _finite(lax.stop_gradient(logs).max(axis=1))
    return logs - top[:, None], top


def _finite(logs: Array) -> Array:
    return jnp.where(logs == -jnp.inf, 0, logs)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_totals(logits: Float[Array, "n units"], runs: Runs) -> Float[Array, "runs units"]:
    """The log of the sum of each run's exponentials, with no copy of large logits."""

    def of(logits: Array, lengths: Indices) -> Array:
        top = of_runs(logits, lengths, largest=True)
        return top + jnp.log(of_runs(jnp.exp(logits - over_runs(top, lengths)), lengths))

    lengths = np.array(runs, int)
    if logits.size <= _CACHED or len(set(runs)) > 1:
        return of(logits, lengths)
    count = max(
        n
        for n in range(1, len(runs) + 1)
        if n == 1 or (not len(runs) % n and n * logits.size <= _CACHED * len(runs))
    )
    blocks = logits.reshape(-1, count * runs[0], logits.shape[1])
    return lax.map(lambda block: of(block, lengths[:count]), blocks).reshape(len(runs), -1)


@log_totals.defjvp
def _(runs: Runs, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    totals, lengths = log_totals(primals[0], runs), np.array(runs, int)
    return totals, of_runs(jnp.exp(primals[0] - over_runs(totals, lengths)) * tangents[0], lengths)


class Plain:
    one = 1.0
    of_logs, to_logs = staticmethod(jnp.exp), staticmethod(jnp.log)
    multiply, add, ratio = staticmethod(jnp.multiply), staticmethod(jnp.add), staticmethod(quotient)

    @staticmethod
    def through(inputs: Vectors, matrix: Matrix) -> Vectors:
        return jnp.matmul(inputs, matrix, precision="highest")

    @staticmethod
    def rescaled(values: Vectors) -> tuple[Vectors, Scales]:
        top = lax.stop_gradient(values).max(axis=1)
        return values * (1 / top)[:, None], jnp.log(top)

    @staticmethod
    def is_exact(least_outputs: Array, fan_in: int) -> Bool[Array, ""]:
        info = jnp.finfo(least_outputs.dtype)
        return (least_outputs > 1000 * fan_in * float(info.tiny / info.eps)).all()

    @staticmethod
    def back(
        flows: Vectors, inputs: Vectors, matrix: Matrix, outputs: Vectors
    ) -> tuple[Vectors, Array]:
        """The flows into the inputs, and through each weight, from those into the outputs."""
        slopes = quotient(flows, outputs)
        return (
            inputs * jnp.matmul(slopes, matrix.T, precision="highest"),
            matrix * jnp.matmul(inputs.T, slopes, precision="highest"),
        )


class Logarithms:
    """It loops over the inputs, so as to hold nothing larger than a vector for each row."""

    one = 0.0
    of_logs = to_logs = staticmethod(jnp.asarray)
    multiply, rescaled = staticmethod(jnp.add), staticmethod(shifted)

    @staticmethod
    def add(first: Array, second: Array) -> Array:
        top = _finite(lax.stop_gradient(jnp.maximum(first, second)))
        return top + safe_log(jnp.exp(first - top) + jnp.exp(second - top))

    @staticmethod
    def ratio(part: Array, whole: Array) -> Array:
        return jnp.exp(part - _finite(whole))

    @staticmethod
    def through(inputs: Vectors, matrix: Matrix) -> Vectors:
        def fold(join: Callable, start: float) -> Vectors:
            def step(total: Vectors, one: tuple[Array, Array]) -> tuple[Vectors, None]:
                return join(total, one[0][:, None] + one[1][None]), None

            first = jnp.full((len(inputs), matrix.shape[1]), start, inputs.dtype)
            return lax.scan(step, first, (inputs.T, matrix))[0]

        top = _finite(lax.stop_gradient(fold(jnp.maximum, -jnp.inf)))
        return top + safe_log(fold(lambda total, term: total + jnp.exp(term - top), 0))

    @staticmethod
    def back(
        flows: Vectors, inputs: Vectors, matrix: Matrix, outputs: Vectors
    ) -> tuple[Vectors, Array]:
        def step(one: tuple[Array, Array]) -> tuple[Array, Array]:
            edges = flows * Logarithms.ratio(one[0][:, None] + one[1][None], outputs)
            return edges.sum(axis=1), edges.sum(axis=0)

        into_inputs, through_weights = lax.map(step, (inputs.T, matrix))
        return into_inputs.T, through_weights


Arithmetic = type[Plain] | type[Logarithms]
