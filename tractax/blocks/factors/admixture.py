"""Counts of words, each of which comes from one of several topics."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tractax.blocks.algebra.expressions import Name, expression, names_in
from tractax.blocks.algebra.probabilities import holds_probabilities
from tractax.blocks.algebra.scope import Scope
from tractax.blocks.bags import Bags
from tractax.blocks.factors.factor import Bound, Factor
from tractax.core.arrays import take
from tractax.expfam.families.dice import Multinomial
from tractax.expfam.gaps import in_any_member

_MULTIPLIED = 512
"""Up to so many topics, a table is turned by a product with the identity."""
_TINY = 1e-25
"""Below this, the terms of a sum of scaled probabilities may have underflowed."""


class Admixture(Factor):
    """The column `name`: for each row, counts of words drawn from `proportions @ topics`.

    The topic of each word is summed out at its best distribution, or drawn, and is never stored.
    The cost for a row is the number of topics times its counts that are not zero. As is usual,
    the density is that of the words in some one order.

    Args:
        name: Its data is a SciPy sparse matrix, an array or a table.
        proportions: Probabilities of `K` topics.
        topics: A plate of `K` global vectors of probabilities.
    """

    column: Name
    is_affine: ClassVar[bool] = False

    def __init__(self, name: str, proportions: Any, topics: Any) -> None:
        self.name, self.arguments = name, (expression(proportions), expression(topics))
        mixing, table = self.arguments
        if not all(map(holds_probabilities, self.arguments)) or mixing.gates() or table.gates():
            raise self.refuse(
                f"it is conjugate to Dirichlet blocks, which {mixing} and {table} must be"
            )
        if (
            len(table.shape) != 2
            or mixing.shape != table.shape[:1]
            or any(x.local for x in names_in(table))
        ):
            raise self.refuse(
                "it needs proportions [K] and global topics [K, words], "
                f"not {mixing.shape} and {table.shape}"
            )
        self.column = Name(name, table.shape[1:], (), None, (), local=True)
        self.require_affine()

    def names(self) -> list[Name]:
        return [self.column, *super().names()]

    def guesses(self, scope: Scope, scale: Array) -> dict[str, Array]:
        """Each topic as every word once, and one document. A sharper start locks words in early."""
        if not isinstance(topics := self.arguments[1], Name) or not topics.kind:
            return {}
        bags, (count, size), keys = (
            scope.values[self.name],
            topics.shape,
            jax.random.split(scope.key),
        )
        lengths = scope.weights * jax.ops.segment_sum(
            bags.counts.sum(axis=1), bags.owners, len(bags)
        )
        order = jnp.argsort(jax.random.uniform(keys[0], lengths.shape) - (lengths > 0))
        ranks = jnp.argsort(order).at[bags.owners].get(mode="fill", fill_value=count)
        counts = (
            jnp.zeros((count, size)).at[ranks[:, None], bags.words].add(bags.counts, mode="drop")
        )
        noise = jax.random.uniform(keys[1], counts.shape, minval=0.9, maxval=1.1)
        return {topics.text: (noise + counts) * jnp.maximum(1, scale * lengths.sum() / counts.size)}

    def bound(self, scope: Scope) -> Bound:
        bags: Bags = scope.values[self.name]
        rows, sound = len(bags), (bags.counts >= 0) & (bags.counts < jnp.inf)
        counts = jnp.where(
            sound & (bags.counts % 1 == 0) if scope.draws else sound, bags.counts, jnp.nan
        )
        mixing, topics = (x.logs(scope) for x in self.arguments)
        mixing, topics = jnp.broadcast_to(mixing, (rows, mixing.shape[-1])), topics[0]
        owners = jnp.clip(bags.owners, 0, rows - 1)
        held = lax.stop_gradient((mixing, topics))

        def by_row(x: Array) -> Array:
            return jax.ops.segment_sum(x, owners, rows, indices_are_sorted=True)

        def exact() -> tuple[Array, Float[Array, "strips entries K"]]:
            logs = take(held[0], owners)[:, None] + take(held[1].T, bags.words)
            totals = jnp.where(counts == 0, 0, jax.nn.logsumexp(logs, axis=-1))
            if scope.draws:
                split = Multinomial(counts, logits=logs)._sample(scope.key, counts.shape)
            else:
                split = counts[..., None] * jnp.exp(logs - totals[..., None])
            return totals, jnp.where(counts[..., None] == 0, 0, split)

        # With each vector scaled by its largest entry, a word costs products and no exponential.
        tops = held[0].max(axis=1, keepdims=True), held[1].max(axis=0)
        tops = [jnp.where(top == -jnp.inf, 0, top) for top in tops]
        own = take(jnp.exp(held[0] - tops[0]), owners)
        words = take(_transposed(jnp.exp(held[1] - tops[1]), 0), bags.words)
        sums = jnp.where(counts == 0, 1, _applied(words, own))
        ratios, is_safe = counts / sums, ~in_any_member(~(sums > _TINY))

        def either(quick: Any, careful: Any) -> Array:
            return careful() if scope.draws else lax.cond(is_safe, quick, careful)

        totals = either(
            lambda: jnp.log(sums) + take(tops[0], owners) + take(tops[1], bags.words),
            lambda: exact()[0],
        )
        probe, weights = jnp.zeros(()), take(scope.weights, owners)[:, None]
        if _is_probed(self.arguments[0], scope):
            used = either(
                lambda: own * (words * ratios[..., None]).sum(axis=1),
                lambda: exact()[1].sum(axis=1),
            )
            probe += (by_row(weights * used) * mixing).sum()
        if _is_probed(self.arguments[1], scope):
            split = either(lambda: words * ratios[..., None] * own[:, None], lambda: exact()[1])
            used = (
                jnp.zeros_like(topics.T)
                .at[bags.words]
                .add(weights[..., None] * split, mode="promise_in_bounds")
            )
            probe += (_transposed(used, 1) * topics).sum()
        return Bound(by_row(jnp.where(counts == 0, 0, counts * totals).sum(axis=-1)), probe)


def _applied(matrices: Float[Array, "S W K"], vectors: Float[Array, "S K"]) -> Float[Array, "S W"]:
    # On a CPU, an einsum is several times slower.
    return (matrices * vectors[:, None]).sum(axis=-1)


def _transposed(table: Float[Array, "A B"], short: int) -> Float[Array, "B A"]:
    """XLA would merge a plain transpose into the gather that follows, at ten times the cost."""
    if table.shape[short] > _MULTIPLIED:
        return table.T
    units = jnp.eye(table.shape[short])
    return (
        jnp.einsum("ab,ac->bc", table, units)
        if short == 0
        else jnp.einsum("cb,ab->ca", units, table)
    )


def _is_probed(argument: Any, scope: Scope) -> bool:
    return any(x.kind and scope.values[x.text].shift is not None for x in names_in(argument))
