"""Chains that follow a user's proposals."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tractax.core.arrays import small
from tractax.core.errors import QueryError
from tractax.inference.approximation import Row
from tractax.inference.sampling.chains import Chains, Kernel, Plan
from tractax.inference.sampling.sweeps import Placed, penalised


@dataclasses.dataclass(frozen=True)
class MetropolisHastings(Chains):
    """Metropolis-Hastings, in which a sweep is one proposal, and costs one look at each factor.

    Attributes:
        proposal: `proposal(key, state)` takes a joint state `[V]`, and returns a new one with
            `log q(state | new) - log q(new | state)`. A state that is out of range, or that
            disagrees with the evidence, is refused.
    """

    proposal: Callable = dataclasses.field(kw_only=True, repr=False)
    _advice = "raise sweeps=, or propose moves that are accepted more often"

    def _proposed(self, key: PRNGKeyArray, state: Array) -> tuple[Array, Array]:
        found = self.proposal(key, state)
        if not isinstance(found, tuple) or list(map(jnp.shape, found)) != [state.shape, ()]:
            raise QueryError(
                f"proposal(key, state) must return a state of shape {state.shape} and the log of "
                "the backward chance over the forward one, which is 0 if it is symmetric"
            )
        return jnp.asarray(found[0]).astype(np.int32), jnp.asarray(found[1])

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        sizes, seen = small(row.domain.cardinalities)[:, None], row.observed[:, None]

        def step(key: PRNGKeyArray, placed: Placed) -> Placed:
            keys, old = jax.random.split(key, self.chains + 1), plan.shelves.in_order(placed)
            new, log_ratio = jax.vmap(self._proposed, (0, 1), (1, 0))(keys[1:], old)
            is_state = ((new >= 0) & (new < sizes) & ((seen < 0) | (new == seen))).all(axis=0)
            # Term by term, so that the factors that stay as they were cancel exactly.
            after, before = (penalised(row.terms(plan.lookups, own)) for own in (new, old))
            gain = (after - before).sum(axis=0) + log_ratio
            moves = is_state & (jnp.log(jax.random.uniform(keys[0], gain.shape)) < gain)
            return plan.shelves.placed(jnp.where(moves, new, old))

        return step
