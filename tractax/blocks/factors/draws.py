"""A draw from a family whose parameters are known, normal in its location, or conjugate."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tractax.blocks.algebra.expressions import Expression
from tractax.blocks.algebra.scope import Scope
from tractax.blocks.beliefs import Belief, dot
from tractax.blocks.factors.estimates import ESTIMATED, Parameters
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.expfam.conjugate.pairs import PAIRS, Pair
from tractax.expfam.conjugate.peaks import peak
from tractax.expfam.conjugate.updates import Seen
from tractax.expfam.distribution import Value
from tractax.expfam.families.coins import Coin
from tractax.expfam.families.directional import VonMisesFisher
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import Normal
from tractax.expfam.families.poisson import Poisson
from tractax.expfam.families.wishart import InverseWishart
from tractax.expfam.family import Family
from tractax.expfam.image import source_of
from tractax.expfam.numerics import grids
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.matrices import inverse
from tractax.expfam.rows import Rows

PARENT = "parent"
"""In place of a parameter's name, for the block with a conjugate prior."""

_COUNTED = Coin | Poisson | VonMisesFisher
"""The families whose value is their statistic."""


class Draw(Conditional):
    """Attributes:
    parameters: For each argument, the parameter that it gives, with the rank of that parameter.
    prior: The distribution itself, if it has no arguments.
    """

    parameters: tuple[tuple[str, int], ...] = eqx.field(static=True)
    prior: Family | None = None

    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for _, rank in self.parameters)

    @property
    def given(self) -> Mapping[str, Expression]:
        return {name: x for (name, _), x in zip(self.parameters, self.arguments, strict=True)}

    @property
    def pair(self) -> Pair:
        pair = pairs_of(self.family)[self.given[PARENT].kind]
        return pair.source if pair.source and self.child.kind else pair

    def member(self, scope: Scope) -> Any:
        if self.prior is not None:
            prior = jax.tree.map(lambda x: x[None], self.prior)
            return scope.laid(prior, len(self.prior.batch_shape), self.rank)
        known, _ = self._known(scope)
        if PARENT not in self.given:
            return self.family(**known)
        parent = self._parent(scope)
        theta = peak(parent.family).value if parent.value is None else parent.value
        return self.pair.likelihood(theta, **known)

    def bound(self, scope: Scope) -> Bound:
        member, (known, blur) = self.member(scope), self._known(scope)
        if self.child.kind:
            (values, probe), counts = self.latent_terms(scope, member), jnp.ones(())
            child = self.laid_child(scope)
            x, own = _typical(child) if PARENT in self.given else (None, None)
        elif scope.predicts and not any(x.varies for x in self.arguments):
            return self.predicted(scope, member, self.given.get(PARENT), known)
        else:
            (x, counts), child, own = self.observed(scope, member), None, None
            values, probe = _log_prob(member, x), jnp.zeros(())
        if blur is not None:
            values -= _blurring(source_of(member), blur)
        if PARENT in self.given:
            blur = own if blur is None else blur if own is None else blur + own
            parent, shape = self._parent(scope), values.shape
            seen = Seen(x, Rows(jnp.ones(shape), shape), member, known.get("exposure", 1.0), blur)
            if parent.value is None:
                values += self._excess(parent, seen)
            if (
                parent.value is None
                and child
                and child.shift is not None
                and isinstance(member, _COUNTED)
            ):
                tilt = self._excess(parent, seen._replace(x=child.shift))
                probe += scope.averaged(tilt, self.rank).sum()
            if parent.shift is not None:
                weights = scope.weighted(self.rank) * counts
                weights = jnp.broadcast_to(weights, np.broadcast_shapes(weights.shape, shape))
                seen = seen._replace(rows=Rows(weights, parent.family.batch_shape))
                probe += dot(self.pair.increment(seen), parent.shift)  # pyright: ignore
        rows, gates = scope.reduced(jnp.where(counts == 0, 0, values * counts), self.rank)
        return Bound(rows, probe + gates)

    def integrates(self, block: str) -> bool:
        random = [name for name, x in self.given.items() if x.kind]
        return (
            not self.child.kind and random == [PARENT] and self.has_own(self.given[PARENT], block)
        )

    def _excess(self, parent: Belief, seen: Seen) -> Floats:
        """What the parent's uncertainty takes from the log density at its peak."""
        excess, increment = peak(parent.family).excess, self.pair.increment(seen)  # pyright: ignore
        pairs = (
            zip(excess, increment, strict=True)
            if isinstance(excess, tuple)
            else [(excess, increment)]
        )
        rank = seen.rows.weights.ndim
        return sum(_last_axes_summed(e * s, rank) for e, s in pairs if e is not None)  # pyright: ignore

    def _parent(self, scope: Scope) -> Belief:
        return self.laid_block(scope, self.given[PARENT])

    def _known(self, scope: Scope) -> tuple[dict[str, Floats], Floats | None]:
        """The other parameters at their means, and the spread of the one that may be random."""
        known, blur = {}, None
        for (name, rank), argument in zip(self.parameters, self.arguments, strict=True):
            if name != PARENT:
                moments = argument.moments(scope, self.rank + rank, full=rank > 0)
                known[name], spread = scope.laid(moments, self.rank, self.rank)
                blur = blur if spread is None else spread
                if name == "loc" and rank:  # which may be one number for all the entries
                    known[name] += jnp.zeros(self.child.event)
        return known, blur if blur is None else blur + jnp.zeros(self.child.event * 2)


def pairs_of(likelihood: type[Family]) -> dict[Any, Pair]:
    """By the kind of the parent."""
    return {**PAIRS.get(likelihood, {}), Parameters(likelihood): ESTIMATED}


def _typical(child: Belief) -> tuple[Value, Floats | None]:
    """A value that has the mean increment, and the variance about it of a normal one."""
    family = child.family
    if child.value is not None:
        return child.value, None
    if isinstance(family, Normal | MultivariateNormal):
        return family._moments()
    return peak(family).value if isinstance(family, InverseWishart) else family._mean(), None


def _log_prob(member: Any, x: Value) -> Floats:
    if type(member) is MultivariateNormal and grids.is_grid(member.loc, x):
        return -grids.mahalanobis(member.covariance, member.loc, x) / 2 - member._log_volume()
    return member._log_prob(x)


def _blurring(member: Normal | MultivariateNormal, blur: Floats) -> Floats:
    """What an uncertain location takes from the log density."""
    if isinstance(member, Normal):
        return blur / (2 * member.scale**2)
    return (inverse(member.covariance) * blur).sum(axis=(-2, -1)) / 2


def _last_axes_summed(x: Floats, kept: int) -> Floats:
    return x.sum(axis=tuple(range(kept, x.ndim)))
