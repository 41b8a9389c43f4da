"""Coordinate ascent on the ELBO."""

import jax.numpy as jnp
from jaxtyping import Array

from tractax.blocks.data import Batch
from tractax.expfam.numerics.roots import iterate
from tractax.inference.variational.method import Method, Proposal, State
from tractax.inference.variational.passes import from_priors, over_rows
from tractax.inference.variational.updates import moved

_HALVINGS = 40


class CoordinateAscent(Method):
    """Mean-field inference on all the rows. `info.objective` is the ELBO, and never falls.

    A step is one pass over the rows for each group of global blocks that share no factor. A block
    of a `Nonconjugate` factor takes the natural-gradient step, halved for as long as that gains.
    """

    def _rate(self, state: State, batch: Batch, proposal: Proposal) -> Array:
        model, targets, current, local = proposal
        if model._nonconjugate.isdisjoint(targets):
            return jnp.ones(())

        def halve(search: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
            rate, best, height = search
            tried = moved(model, targets, rate)[0]
            rows = over_rows(tried, batch, state.key, (), local, held=local is not None)
            value = from_priors(tried, state.key)[1] + rows.total
            gains = value > height
            found = jnp.where(gains, rate, best), jnp.where(gains, value, height)
            return (rate / 2, *found), ~gains & (best > 0)

        floor = current - 4 * jnp.finfo(current.dtype).eps * abs(current)
        search, _ = iterate(
            halve, (jnp.ones(()), jnp.zeros(()), floor), jnp.array(False), _HALVINGS
        )
        return search[1]
