"""Categorical and multinomial draws, and the Dirichlet draws that give them their probabilities."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import PRNGKeyArray

from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import dot, states_first
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.core.errors import QueryError
from tractax.expfam.families.coins import Bernoulli
from tractax.expfam.families.dice import Categorical, Multinomial
from tractax.expfam.families.dirichlet import Dirichlet
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.vectors import Vector

_FEW = 32
"""Up to so many categories, indicators in a matrix product are quicker than looking each up."""


class Choice(Conditional):
    """Its arguments are the probabilities and, unless the data shows it, a multinomial's count.

    The log density is the counts times the logarithms, so the probabilities may be any expression
    that has `logs`.
    """

    def ranks(self) -> tuple[int, ...]:
        return (int(self.family is not Bernoulli), 0)[: len(self.arguments)]

    def width(self) -> int:
        if self.child.kind or any(gate.selector.plate for gate in self.gates()):
            return super().width()
        return max(
            self.gate_states(), math.prod(self.child.shape) * min(self.child.size or 1, _FEW)
        )

    def member(self, scope: Scope) -> Any:
        return self._at(scope, self._logs(scope))

    def bound(self, scope: Scope) -> Bound:
        logs, probe = self._logs(scope), jnp.zeros(())
        if self.child.kind:
            values, probe = (
                self._latent(scope, logs),
                self.own_probe(scope, logs, self.laid_child(scope)),
            )
        elif scope.predicts and not self.arguments[0].varies:
            member, probs = self.member(scope), self.arguments[0]
            compound = probs if probs.kind is Dirichlet and member._known() else None
            return self.predicted(scope, member, compound, member._known())
        else:
            values = self._observed(scope, logs)
        rows, gates = scope.reduced(values, self.rank)
        return Bound(rows, probe + gates)

    def integrates(self, block: str) -> bool:
        probs = self.arguments[0]
        is_compound = probs.kind is Dirichlet and not self.child.kind
        return (
            (is_compound or self.family is not Multinomial)
            and not probs.varies
            and self.has_own(probs, block)
        )

    def draw(self, key: PRNGKeyArray, scope: Scope) -> Floats:
        if self.family is Multinomial and len(self.arguments) == 1:
            raise QueryError(f"draws of {self.name!r} need the model to give its total_count")
        return super().draw(key, scope)

    def _at(self, scope: Scope, logs: Vector) -> Any:
        if self.family is Bernoulli:
            return Bernoulli(logits=logs[..., 0] - logs[..., 1])
        counts = [x.moments(scope, self.rank).mean for x in self.arguments[1:]]
        trials = scope.laid(counts, self.rank, self.rank)
        if self.family is not Categorical and not trials:
            x = self.laid_child(scope)
            trials = [jnp.where(jnp.isfinite(x), x, 0).sum(axis=-1)]
        return self.family(*trials, logits=logs)

    def _latent(self, scope: Scope, logs: Vector) -> Floats:
        child = scope.values[self.name].probed(None)
        if child.value is not None:
            child = self.laid_child(scope).probed(None)
            return _matched(child.statistics(), logs, ()) + child.family._log_base_measure(
                child.value
            )
        # The base measure cancels that in the entropy.
        counts, own = (
            states_first(scope.laid(self.child.led(scope, x), self.rank, self.rank))
            for x in (child.statistics(), child.natural())
        )
        return (counts * jnp.where(counts == 0, 0, states_first(logs) - own)).sum(axis=0)

    def _observed(self, scope: Scope, logs: Vector) -> Floats:
        member = self._at(scope, jnp.zeros(logs.shape[-1]))  # all have its support and base measure
        x, counted = self.observed(scope, member)
        if self.family is Categorical and logs.shape[-1] > _FEW:
            values = jnp.take_along_axis(logs, x[..., None].astype(int), -1, mode="clip")[..., 0]
            return jnp.where(counted == 0, 0, values * counted)
        counts = (
            jnp.stack([x, 1 - x], axis=-1) if self.family is Bernoulli else member._statistics(x)
        )
        # Summed over the plate too, a mixture's densities are one matrix product.
        axes, base = (
            scope.ungated(self.rank),
            jnp.where(counted == 0, 0, member._log_base_measure(x)),
        )
        return _matched(counts * counted[..., None], logs, axes) + base.sum(axes, keepdims=True)

    def _logs(self, scope: Scope) -> Vector:
        probs = self.arguments[0]
        return scope.laid(probs.logs(scope), len(probs.shape) - self.ranks()[0], self.rank)


def _matched(counts: Vector, logs: Vector, axes: tuple[int, ...]) -> Floats:
    """Their products, summed over the last axis and these, which keep a length of one."""
    every = list(range(logs.ndim))

    def product(right: Vector) -> Floats:
        sums = jnp.einsum(right, every, counts, every, [n for n in every[:-1] if n not in axes])
        return jnp.expand_dims(sums, axes)

    impossible = product((logs == -jnp.inf).astype(float)) > 0
    return jnp.where(impossible, -jnp.inf, product(jnp.where(logs == -jnp.inf, 0, logs)))


class Shares(Conditional):
    """A Dirichlet draw whose concentrations `a` are a plate of gamma blocks, with the sum `s`.

    Its log normaliser is `Σ log a - log s + log Γ(1 + s) - Σ log Γ(1 + a)`. The gamma functions
    add up to at least zero and are dropped (Hughes, Kim and Sudderth 2015), and `-log s` lies above
    its tangent. What is left is affine in `log a` and `a`, so the blocks are conjugate to it.
    """

    inexact: ClassVar[str | None] = "a Dirichlet with random concentrations is known by a bound"

    def ranks(self) -> tuple[int, ...]:
        return (1,)

    def member(self, scope: Scope) -> Dirichlet:
        parent = self._parent(scope)
        return Dirichlet(parent.family._mean() if parent.value is None else parent.value)

    def bound(self, scope: Scope) -> Bound:
        member, parent, child = self.member(scope), self._parent(scope), self.laid_child(scope)
        a, whole = member.concentration, member.concentration.sum(axis=-1)
        if self.child.kind:
            (values, probe), counted = self.latent_terms(scope, member), jnp.ones(())
            logs = child.probed(None).statistics()
        else:
            x, counted = self.observed(scope, member)
            values, probe, logs = member._log_prob(x), jnp.zeros(()), jnp.log(x)
        values -= gammaln(1 + whole) - gammaln(1 + a).sum(axis=-1)
        if parent.value is None:
            values -= parent.family._moments()[1].sum(axis=-1)
        if parent.shift is not None:
            weights = jnp.broadcast_to(scope.weighted(self.rank) * counted, values.shape)[..., None]
            probe += dot((weights, weights * (logs - 1 / whole[..., None])), parent.shift)
        rows, gates = scope.reduced(jnp.where(counted == 0, 0, values * counted), self.rank)
        return Bound(rows, probe + gates)

    def _parent(self, scope: Scope) -> Any:
        parent = self.arguments[0]
        return scope.laid(parent.read(scope), len(parent.plate) - 1, self.rank)
