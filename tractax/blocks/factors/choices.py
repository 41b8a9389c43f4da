"""Categorical and multinomial draws, and the Dirichlet draws that give them their probabilities."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax.scipy.special import gammaln

from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import dot
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.expfam.families.dice import Categorical
from tractax.expfam.families.dirichlet import Dirichlet
from tractax.expfam.numerics.basics import times_log
from tractax.expfam.numerics.vectors import Vector


class Choice(Conditional):
    """Its arguments are the probabilities and, for a multinomial, the count unless each row has its own.

    The log density is the counts times the logarithms, so the probabilities may be any expression
    that has `logs`.
    """

    def ranks(self) -> tuple[int, ...]:
        return (1, 0)[: len(self.arguments)]

    def member(self, scope: Scope) -> Any:
        counts = (x.moments(scope, self.rank).mean for x in self.arguments[1:])
        trials = scope.laid(list(counts), self.rank, self.rank)
        if self.family is not Categorical and not trials:
            x = self.laid_child(scope)
            trials = [jnp.where(jnp.isfinite(x), x, 0).sum(axis=-1)]
        return self.family(*trials, logits=self._logs(scope))

    def bound(self, scope: Scope) -> Bound:
        logs, probe = self._logs(scope), jnp.zeros(())
        if self.child.kind:
            child = self.laid_child(scope)
            counts, probe = child.probed(None).statistics(), self.own_probe(scope, logs, child)
            if child.value is None:  # the base measure cancels that in the entropy
                ratios = jnp.where(counts == 0, 0, logs - child.family.logits)
                values = (jnp.moveaxis(counts, -1, 0) * jnp.moveaxis(ratios, -1, 0)).sum(axis=0)
            else:
                values = _matched(counts, logs) + child.family._log_base_measure(child.value)
        elif scope.predicts:
            member, probs = self.member(scope), self.arguments[0]
            return self.predicted(
                scope, member, probs if probs.kind is Dirichlet else None, member._known()
            )
        else:
            member = self.member(scope)
            x, counted = self.observed(scope, member)
            if self.family is Categorical:
                values = jnp.take_along_axis(logs, x[..., None].astype(int), -1, mode="clip")[
                    ..., 0
                ]
            else:
                values = _matched(x, logs) + member._log_base_measure(x)
            values = jnp.where(counted == 0, 0, values * counted)
        rows, gates = scope.reduced(values, self.rank)
        return Bound(rows, probe + gates)

    def _logs(self, scope: Scope) -> Vector:
        probs = self.arguments[0]
        return scope.laid(probs.logs(scope), len(probs.shape) - 1, self.rank)


def _matched(counts: Vector, logs: Vector) -> Any:
    def product(right: Vector) -> Any:
        return jnp.einsum("...k,...k->...", counts, right)

    impossible = product((logs == -jnp.inf).astype(float)) > 0
    return jnp.where(impossible, -jnp.inf, product(times_log(jnp.ones(()), logs)))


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
