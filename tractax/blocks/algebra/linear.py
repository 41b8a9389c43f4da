"""Sums and products of independent normal blocks, through their first two moments."""

import math
from collections.abc import Iterable
from functools import reduce

import jax.numpy as jnp
import numpy as np

from tractax.blocks.algebra.expressions import Expression, Moments, is_linear
from tractax.blocks.algebra.scope import Gate, Scope
from tractax.core.errors import ModelError
from tractax.expfam.families.normal import Normal
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.matrices import outer


class Arithmetic(Expression):
    def fault(self) -> str | None:
        for operand in self.operands:
            if not is_linear(operand):
                return f"{self} does arithmetic on {operand}, which is neither normal nor known"
        return None

    @property
    def is_joint(self) -> bool:
        return all(operand.is_joint for operand in self.operands)


class Sum(Arithmetic):
    def moments(self, scope: Scope, rank: int, full: bool = False) -> Moments:
        a, b = (operand.moments(scope, rank, full) for operand in self.operands)
        return Moments(a.mean + b.mean, _added(x for x in (a.spread, b.spread) if x is not None))


class Product(Arithmetic):
    def moments(self, scope: Scope, rank: int, full: bool = False) -> Moments:
        a, b = (operand.moments(scope, rank, full) for operand in self.operands)
        terms = [
            own.spread * (outer(other.mean, other.mean) if full else other.mean**2)
            for own, other in ((a, b), (b, a))
            if own.spread is not None
        ]
        both = [] if a.spread is None or b.spread is None else [a.spread * b.spread]
        return Moments(a.mean * b.mean, _added(terms + both))


class Dot(Arithmetic):
    """A vector or a matrix, times a vector."""

    def fault(self) -> str | None:
        for operand in self.operands:
            if not operand.is_joint:
                return (
                    f"{self} multiplies independent entries of {operand} by each other; "
                    "make them one MultivariateNormal"
                )
        return super().fault()

    def gates(self) -> list[Gate]:
        left, right = (operand.gates() for operand in self.operands)
        return [Gate(g.selector, max(g.after - 1, 0)) for g in left] + [
            Gate(g.selector, len(self.shape)) for g in right
        ]

    @property
    def is_joint(self) -> bool:
        is_known = self.operands[0].kind is None and all(gate.after for gate in self.gates())
        return is_known or self.shape[-1:] in ((), (1,))

    def moments(self, scope: Scope, rank: int, full: bool = False) -> Moments:
        a, b = (operand.moments(scope, rank + 1, full=True) for operand in self.operands)
        zeros = jnp.zeros(self.operands[1].shape * 2)  # a scalar's spread is that of every entry
        a, b = (x if x.spread is None else Moments(x.mean, x.spread + zeros) for x in (a, b))
        mean = jnp.einsum("...i,...i->...", a.mean, b.mean)
        if full and a.spread is None and b.spread is not None:
            return Moments(mean, a.mean @ b.spread[..., 0, :, :] @ a.mean.mT)
        terms = [
            _quadratic(own.spread, other.mean)
            for own, other in ((a, b), (b, a))
            if own.spread is not None
        ]
        if a.spread is not None and b.spread is not None:
            terms.append(jnp.einsum("...ij,...ij->...", a.spread, b.spread))
        return Moments(mean, _added(x[..., None] if full else x for x in terms))


def combined(symbol: str, left: Expression, right: Expression) -> Expression:
    text, kind = f"({left} {symbol} {right})", Normal if left.kind or right.kind else None
    shapes = f"{text} has operands of the shapes {left.shape} and {right.shape}"
    if symbol == "@":
        if len(right.shape) != 1 or left.shape[-1:] != right.shape:
            raise ModelError(f"{shapes}, but needs [..., L] and [L]")
        return Dot(text, left.shape[:-1], (), kind, (left, right))
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        raise ModelError(f"{shapes}, which do not broadcast") from None
    return (Sum if symbol == "+" else Product)(text, shape, (), kind, (left, right))


def is_gaussian(value: Expression) -> bool:
    """Whether it is affine in its normal blocks together."""
    return is_linear(value) and not any(
        part.fault() or (isinstance(part, Product | Dot) and all(x.kind for x in part.operands))
        for part in value.parts()
    )


def _quadratic(matrix: Floats, vector: Floats) -> Floats:
    """In the order whose intermediate array is the smaller."""
    if vector.size < math.prod(np.broadcast_shapes(matrix.shape[:-2], vector.shape[:-1])):
        return jnp.einsum("...ij,...ij->...", matrix, outer(vector, vector))
    return (jnp.einsum("...ij,...j->...i", matrix, vector) * vector).sum(axis=-1)


def _added(terms: Iterable[Floats]) -> Floats | None:
    return reduce(jnp.add, terms) if (terms := list(terms)) else None
