"""A vector of nodes for each row, as entries of at most one times a scale that they share.

Plain floats make a partition a matrix product. What underflows in it is less than the smallest
normal float, so outputs that are all far above that have every digit. Where they are not, the
same steps run on logarithms, entry by entry.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from tractax.core.arrays import quotient
from tractax.expfam.numerics.basics import safe_log

Vectors = Float[Array, "rows units"]
Logs = Float[Array, "inputs outputs"]
Scales = Float[Array, " rows"]


def shifted(logs: Vectors) -> tuple[Vectors, Scales]:
    """Logarithms whose largest is zero, and what was taken from them."""
    top = _finite(lax.stop_gradient(logs).max(axis=1))
    return logs - top[:, None], top


def _finite(logs: Array) -> Array:
    return jnp.where(logs == -jnp.inf, 0, logs)


class Plain:
    one = 1.0
    of_logs, to_logs = staticmethod(jnp.exp), staticmethod(jnp.log)
    multiply, add, ratio = staticmethod(jnp.multiply), staticmethod(jnp.add), staticmethod(quotient)

    @staticmethod
    def through(inputs: Vectors, matrix: Logs) -> Vectors:
        return jnp.matmul(inputs, jnp.exp(matrix), precision="highest")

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
        flows: Vectors, inputs: Vectors, matrix: Logs, outputs: Vectors
    ) -> tuple[Vectors, Array]:
        """The flows into the inputs, and through each weight, from those into the outputs."""
        slopes, weights = quotient(flows, outputs), jnp.exp(matrix)
        return (
            inputs * jnp.matmul(slopes, weights.T, precision="highest"),
            weights * jnp.matmul(inputs.T, slopes, precision="highest"),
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
    def through(inputs: Vectors, matrix: Logs) -> Vectors:
        def fold(join: Callable, start: float) -> Vectors:
            def step(total: Vectors, one: tuple[Array, Array]) -> tuple[Vectors, None]:
                return join(total, one[0][:, None] + one[1][None]), None

            first = jnp.full((len(inputs), matrix.shape[1]), start, inputs.dtype)
            return lax.scan(step, first, (inputs.T, matrix))[0]

        top = _finite(lax.stop_gradient(fold(jnp.maximum, -jnp.inf)))
        return top + safe_log(fold(lambda total, term: total + jnp.exp(term - top), 0))

    @staticmethod
    def back(
        flows: Vectors, inputs: Vectors, matrix: Logs, outputs: Vectors
    ) -> tuple[Vectors, Array]:
        def step(one: tuple[Array, Array]) -> tuple[Array, Array]:
            edges = flows * Logarithms.ratio(one[0][:, None] + one[1][None], outputs)
            return edges.sum(axis=1), edges.sum(axis=0)

        into_inputs, through_weights = lax.map(step, (inputs.T, matrix))
        return into_inputs.T, through_weights


Arithmetic = type[Plain] | type[Logarithms]
