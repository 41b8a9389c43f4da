"""Factors that the user writes as functions of one row."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tractax.blocks.algebra.expressions import Expression, expression, is_linear, names_in
from tractax.blocks.algebra.linear import Arithmetic, is_gaussian
from tractax.blocks.algebra.probabilities import Probabilities
from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import Belief
from tractax.blocks.factors.estimates import Parameters
from tractax.blocks.factors.factor import Bound, Factor
from tractax.core.programs import is_affine
from tractax.expfam.family import Family
from tractax.expfam.image import Image
from tractax.expfam.numerics.basics import Floats

_NODES = 40
"""Of Gauss-Hermite quadrature."""


class _Function(Factor):
    function: Callable[..., Any] = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise self.refuse("the second argument must be a function")
        self.require_independent_gates()
        for block in (x for x in self.names() if isinstance(x.kind, Parameters)):
            raise self.refuse(f"the point estimate {block} can only be the parent of an Observed")
        for gate in self.gates():
            if gate.selector.plate:
                raise self.refuse(f"a function cannot take a whole plate of gates, {gate.selector}")

    def _applied(self, scope: Scope, arguments: Sequence[Any]) -> Floats:
        """At each state of the gates, and in each row."""

        def applied(arguments: Sequence[Any], axes: int) -> Floats:
            if not axes:
                return jnp.sum(self.function(*arguments))
            mapped = jax.tree.map(lambda x: 0 if len(x) > 1 else None, arguments)
            arguments = jax.tree.map(lambda x: x if len(x) > 1 else x[0], arguments)
            if not jax.tree.leaves(mapped):
                return applied(arguments, axes - 1)[None]
            return jax.vmap(lambda given: applied(given, axes - 1), (mapped,))(arguments)

        return applied(list(arguments), scope.lead)


class Term(_Function):
    """A term of the log joint, written in the sufficient statistics of blocks.

    Args:
        name: For error messages.
        function: Takes the statistics of each block among the arguments, and the value of each
            column or constant, for one row. It must be affine in each block, which is checked.
        arguments: Blocks, which may be indexed, and columns.
    """

    def __init__(self, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        self.name, self.function, self.arguments = name, function, tuple(map(expression, arguments))
        for x in self.arguments:
            if x.kind and isinstance(x, Arithmetic):
                raise self.refuse(f"{x} has no statistics; pass its blocks one by one")

    def bound(self, scope: Scope) -> Bound:
        return Bound(
            *scope.reduced(self._applied(scope, [_statistics(x, scope) for x in self.arguments]), 0)
        )

    def check(self, scope: Scope) -> None:
        scope = self.within(scope)
        for block in self.latent():
            belief = scope.values[block]

            def total(shift: Any, block: str = block, belief: Belief = belief) -> Floats:
                return self.bound(scope.believing({block: belief.probed(shift)})).rows.sum()

            if not is_affine(total, belief.natural()):
                raise self.refuse(
                    f"it is not affine in the statistics of {block!r}; write it in values, "
                    "as a Nonconjugate factor"
                )


class Nonconjugate(_Function):
    """Any log density, whose blocks then move by natural gradients of its expectation.

    If the only random argument is a normal scalar, such as `x @ w`, the expectation is taken by
    quadrature. Otherwise it is the mean over `draws` reparameterised draws, which are new at each
    step of `SVI`, and the same at each step of `CoordinateAscent`.

    Args:
        name: For error messages.
        function: Takes the value of each argument for one row, and returns a log density.
        arguments: Expressions in blocks and columns. A discrete block can only be a selector.
    """

    draws: int = eqx.field(static=True)
    is_affine: ClassVar[bool] = False
    inexact: ClassVar[str | None] = "it is not conjugate"

    def __init__(
        self, name: str, function: Callable[..., Any], *arguments: Any, draws: int = 256
    ) -> None:
        self.name, self.function, self.arguments = name, function, tuple(map(expression, arguments))
        self.draws = draws
        if not isinstance(draws, int) or draws < 1:
            raise self.refuse(f"draws must be a positive whole number, not {draws!r}")
        for block in (x for x in names_in(*self.arguments, selectors=False) if x.kind):
            sets = jax.tree.leaves(block.kind.support) if issubclass(block.kind, Family) else []
            if not sets or any(constraint.unconstrain is None for constraint in sets):
                raise self.refuse(f"{block} is discrete, so it can only select, as in w[{block}]")
        for part in (part for x in self.arguments for part in x.parts()):
            if isinstance(part, Arithmetic) and not all(map(is_linear, part.operands)):
                raise self.refuse(f"{part.fault()}; do that inside the function")

    def nonconjugate(self) -> list[str]:
        return list(
            dict.fromkeys(x.text for x in names_in(*self.arguments, selectors=False) if x.kind)
        )

    def width(self) -> int:
        return super().width() + self.gate_states() * (
            _NODES
            if self._is_scalar
            else self.draws * max(1, *(math.prod(x.shape) for x in self.arguments if x.kind))
        )

    @property
    def _is_scalar(self) -> bool:
        random = [x for x in self.arguments if x.kind]
        uses = [x for x in names_in(*random, selectors=False) if x.kind]
        is_one = len(random) == 1 and not random[0].shape and len(uses) == len(self.nonconjugate())
        return not random or (is_one and is_gaussian(random[0]))

    def bound(self, scope: Scope) -> Bound:
        values = self._by_quadrature(scope) if self._is_scalar else self._by_draws(scope)
        return Bound(*scope.reduced(values, 0))

    def _by_quadrature(self, scope: Scope) -> Floats:
        def at(node: Floats) -> Floats:
            def value(x: Expression) -> Floats:
                if not x.kind:
                    return x.read(scope)
                mean, variance = cast(tuple[Floats, Floats], x.moments(scope, 0))
                certain = ~(variance > 0)
                return mean + node * jnp.where(
                    certain, 0, jnp.sqrt(jnp.where(certain, 1, variance))
                )

            return self._applied(scope, list(map(value, self.arguments)))

        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        return jnp.tensordot(
            jnp.asarray(weights / weights.sum(), float), jax.vmap(at)(jnp.asarray(nodes, float)), 1
        )

    def _by_draws(self, scope: Scope) -> Floats:
        beliefs = {block: scope.values[block] for block in self.nonconjugate()}
        beliefs = {block: Belief(x.member()) for block, x in beliefs.items() if x.value is None}

        def at(key: jax.Array) -> Floats:
            keys = jax.random.split(key, len(beliefs))
            drawn = scope.believing(
                {n: x.at_draw(k) for (n, x), k in zip(beliefs.items(), keys, strict=True)}
            )
            return self._applied(scope, [_value(x, drawn) for x in self.arguments])

        return jax.vmap(at)(jax.random.split(scope.key, self.draws)).mean(axis=0)


def _statistics(x: Expression, scope: Scope) -> Any:
    if x.kind is Probabilities:
        return x.logs(scope)
    if not x.kind:
        return x.read(scope)
    statistics = x.read(scope).statistics()
    return x.kind._outward(statistics) if issubclass(x.kind, Image) else statistics


def _value(x: Expression, scope: Scope) -> Any:
    if x.kind is Probabilities:
        return jnp.exp(x.logs(scope))
    if not isinstance(point := x.read(scope), Belief):
        return point
    return (
        x.kind._of(point.family)._forward(point.value) if issubclass(x.kind, Image) else point.value
    )
