"""Probabilities whose logarithms are sums of blocks' statistics, and their concentrations."""

import math
from typing import Any

import jax.numpy as jnp

from tractax.blocks.algebra.expressions import Expression, expression
from tractax.blocks.algebra.scope import Scope
from tractax.core.errors import ModelError
from tractax.expfam.families.dirichlet import Beta, Dirichlet
from tractax.expfam.families.gamma import Gamma
from tractax.expfam.numerics.vectors import Vector


class Probabilities:
    """The kind of these expressions, which have `logs` and nothing else."""


class Sticks(Expression):
    def logs(self, scope: Scope) -> Vector:
        taken, left = jnp.unstack(self.operands[0].logs(scope), axis=-1)
        nothing = jnp.zeros_like(taken[..., :1])
        before = jnp.concatenate([nothing, jnp.cumsum(left, axis=-1)], axis=-1)
        return before + jnp.concatenate([taken, nothing], axis=-1)


class Outer(Expression):
    def logs(self, scope: Scope) -> Vector:
        first, second = (operand.logs(scope) for operand in self.operands)
        logs = first[..., :, None] + second[..., None, :]
        return logs.reshape(*logs.shape[:-2], -1)


class Sticky(Expression):
    """Its logarithms sum out whether a stay was chosen or drawn, so they are convex, not affine."""

    def logs(self, scope: Scope) -> Vector:
        stays, leaves = jnp.split(self.operands[0].logs(scope), 2, axis=-1)
        drawn = leaves + self.operands[1].logs(scope)
        return jnp.where(jnp.eye(self.plate[0], dtype=bool), jnp.logaddexp(stays, drawn), drawn)


def sticky(stay: Any, transition: Any) -> Expression:
    """Each state stays with the chance in a plate of Beta blocks, and else follows its row."""
    operands = expression(stay), expression(transition)
    plate, text = operands[0].plate, f"sticky({operands[0]}, {operands[1]})"
    return Sticky(text, plate, plate, Probabilities, operands)


class Sparse(Expression):
    def read(self, scope: Scope) -> Any:
        return self.operands[0].read(scope)


def sparse(concentrations: Any) -> Expression:
    """A plate of gamma blocks, as the concentrations of a Dirichlet whose draws are sparse.

    The two are not conjugate. This asks for a lower bound that is, and that is tight only while the
    concentrations are well below one. Their posterior is too low otherwise.
    """
    x = expression(concentrations)
    if x.kind is not Gamma or not x.plate:
        raise ModelError(f"sparse({x}) needs a Gamma block with a plate")
    return Sparse(f"sparse({x})", x.plate, (), Gamma, (x,))


def sticks(fractions: Any) -> Expression:
    """`K` probabilities from a plate of `K - 1` Beta blocks.

    Each takes its fraction of what those before have left, and the last takes the rest.
    """
    fractions = expression(fractions)
    if fractions.kind is not Beta or not fractions.plate or fractions.gates():
        raise ModelError(f"sticks({fractions}) needs a Beta block with a plate")
    *plate, count = fractions.plate
    return Sticks(f"sticks({fractions})", tuple(plate), (count + 1,), Probabilities, (fractions,))


def outer(first: Any, second: Any) -> Expression:
    """The probabilities of two independent choices, as one whose state is `i * K2 + j`."""
    operands = expression(first), expression(second)
    text = f"outer({operands[0]}, {operands[1]})"
    if not all(holds_probabilities(x) and x.shape[:-1] == () for x in operands):
        raise ModelError(f"{text} needs two vectors of probabilities")
    return Outer(text, (), (math.prod(x.shape[0] for x in operands),), Probabilities, operands)


def holds_probabilities(value: Expression) -> bool:
    return bool(value.shape) and value.kind in (None, Dirichlet, Probabilities)
