"""The entry of every factor at given joint states."""

from functools import lru_cache
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tractax.core.arrays import alike, small, take
from tractax.graphs.skeleton import Rule, Skeleton, entry_under, slots_of


class Lookup(eqx.Module):
    """Factors of one arity and one rule, with the start of each one's table among the entries."""

    starts: Int[np.ndarray, " F"]
    scopes: Int[np.ndarray, "arity F"]
    strides: Int[np.ndarray, "arity F"]
    rule: Rule | None = eqx.field(static=True)

    def cells(self, own: Any) -> Any:
        """From the states of each factor's variables, `[arity, F, draws]`, in NumPy or JAX."""
        total = sum(x * stride[:, None] for x, stride in zip(own, self.strides, strict=True))
        return self.starts[:, None] + entry_under(self.rule, total)


@lru_cache(maxsize=8)
def lookups_of(skeleton: Skeleton) -> tuple[Lookup, ...]:
    """For the factors on several variables."""
    structure, rules, strides = skeleton.structure, skeleton.factor_rules, skeleton.strides
    found, several = [], np.flatnonzero(structure.arities > 1)
    for chosen in alike(np.stack([structure.arities, rules])[:, several]):
        factors = several[chosen]
        slots = slots_of(structure, factors, int(structure.arities[factors[0]]))
        arrays = structure.table_starts[structure.table_of[factors]]
        arrays = arrays, structure.scope_variables[slots], strides[slots]
        found.append(Lookup(*map(small, arrays), rule=skeleton.rules[rules[factors[0]]]))
    return tuple(found)


def factor_values(
    lookups: tuple[Lookup, ...], entries: Float[Array, " entries"], states: Int[Array, "V draws"]
) -> Float[Array, "F draws"]:
    parts = [take(entries, own.cells(take(states, own.scopes).astype(np.int32))) for own in lookups]
    return jnp.concatenate([jnp.zeros((0, states.shape[1]), entries.dtype), *parts])
