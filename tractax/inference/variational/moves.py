"""Birth and merge moves, which change how many components of a mixture are in use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.blocks.beliefs import Belief
from tractax.blocks.data import Batch
from tractax.blocks.model import Model
from tractax.core.errors import ModelError
from tractax.expfam.families.dice import Categorical
from tractax.expfam.numerics.basics import select
from tractax.expfam.numerics.roots import iterate
from tractax.inference.variational.ascent import CoordinateAscent
from tractax.inference.variational.method import Info, Method, State
from tractax.inference.variational.passes import from_priors, over_rows
from tractax.inference.variational.seeding import clusters
from tractax.inference.variational.start import gated_data, refitted, started

Parts = Float[Array, "rows K"]
"""How much of each row each component explains, with the larger components first."""

_PIECES = 8
"""A large birth makes so many of one. Two halves of a crowd may fit no better than the whole."""
_ASCENTS = 12
_IN_USE = 0.5
"""Rows that a component must explain in order to count."""


class Search(NamedTuple):
    """Attributes:
    refused: Moves since the last that was accepted.
    exhausted: Whether each component has been tried in each way since then.
    """

    refused: Int[Array, ""]
    exhausted: Bool[Array, ""]


class BirthMerge(Method):
    """Coordinate ascent in a mixture that starts as one cluster, with a proposal at each step.

    Steps take turns to split a component and to merge two that overlap. The model is improved by up
    to twelve passes with the move and without it, and keeps the move only if the ELBO of all the
    data is then higher. `info.objective` is that ELBO, and never falls.
    """

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        blocks = model._local_blocks
        if [(b.family, b.child.plate) for b in blocks] != [(Categorical, ())] or len(free) < len(
            model.keys()
        ):
            raise ModelError(
                "BirthMerge takes a mixture: one local Categorical block, and no fixed one"
            )

    def _started(
        self, key: PRNGKeyArray, model: Model, batch: Batch, scale: Array, fixed: tuple[str, ...]
    ) -> Model:
        if not gated_data(model, model._scope(batch, key)):
            raise ModelError(
                "BirthMerge takes a mixture, whose local block selects an Observed's parameters"
            )
        return started(key, model, batch, scale, fixed, one=True)

    def _memory(
        self, model: Model, batch: Batch, free: tuple[str, ...], key: PRNGKeyArray
    ) -> Search:
        return Search(jnp.zeros((), jnp.int32), jnp.array(False))

    def _step(self, state: State, batch: Batch) -> tuple[State, Info]:
        model, key, name = state.model, state.key, state.model._local_blocks[0].name
        rows = over_rows(model, batch, key, keep=True)
        current = from_priors(model, key)[1] + rows.total
        margin = 1e-3 + 8 * jnp.finfo(current.dtype).eps * (batch.weights @ abs(rows.rows))
        shares = _sorted(rows.local[name].statistics(), batch.weights)  # pyright: ignore
        used, turn = (batch.weights @ shares > _IN_USE).sum(), state.step // 2
        x = gated_data(model, model._scope(batch, key))[name][1]
        proposal = jax.lax.cond(
            state.step % 2 == 0,
            lambda: _born(jax.random.fold_in(key, turn), shares, x, batch.weights, used, turn),
            lambda: _merged(shares, batch.weights, used, state.memory.refused // 2),
        )

        def ascend(carried: tuple[State, Array]) -> tuple[tuple[State, Array], Array]:
            following, info = CoordinateAscent()._step(carried[0], batch)
            return (following, info.objective), ~(info.objective > carried[1] + margin)

        def improved(shares: Parts) -> tuple[Any, Array]:
            local = {name: Belief(Categorical(logits=jnp.log(shares)))}
            first = State(
                refitted(model, batch, local, 1.0, list(state.free), key),
                state.step,
                key,
                None,
                state.free,
            )
            last, bound = iterate(
                ascend, (first, jnp.array(-jnp.inf, float)), jnp.array(False), _ASCENTS
            )[0]
            return last.model.beliefs, bound

        beliefs, bounds = jax.lax.map(
            improved, jnp.stack([shares, _sorted(proposal, batch.weights)])
        )
        accepted = bounds[1] > jnp.fmax(bounds[0], current) + margin
        best = jax.tree.map(lambda x: x[accepted.astype(int)], beliefs)
        beliefs = select(accepted | (bounds[0] > current), best, model.beliefs)
        refused = jnp.where(accepted, 0, state.memory.refused + 1)
        search = Search(refused, refused >= 4 * used + 2)
        return state.following(model._believing(beliefs), search), Info(current, jnp.array(False))


def _sorted(shares: Parts, weights: Array) -> Parts:
    """Stick-breaking weights favour the first components."""
    return shares[:, jnp.argsort(-(weights @ shares))]


def _born(
    key: PRNGKeyArray, shares: Parts, x: Array, weights: Array, used: Array, turn: Array
) -> Parts:
    size, parent = shares.shape[1], turn % jnp.maximum(used, 1)
    pieces = jnp.minimum(
        jnp.where(turn // jnp.maximum(used, 1) % 2 == 0, _PIECES, 2), size - used + 1
    )
    labels = clusters(key, x, weights * shares[:, parent], _PIECES, pieces)
    homes = jax.nn.one_hot(jnp.where(labels == 0, parent, used + labels - 1), size)
    return shares.at[:, parent].set(0) + shares[:, parent, None] * homes


def _merged(shares: Parts, weights: Array, used: Array, rank: Array) -> Parts:
    """Of the pairs in the order of their overlap, that of this rank."""
    products, numbers = (shares.T * weights) @ shares, jnp.arange(shares.shape[1])
    lengths = jnp.sqrt(jnp.diagonal(products))
    is_pair = (numbers[:, None] < numbers) & (numbers < used)
    overlaps = jnp.where(is_pair, products / jnp.outer(lengths, lengths), -1)
    kept, gone = jnp.divmod(
        jnp.argsort(-overlaps.ravel())[rank % jnp.maximum(is_pair.sum(), 1)], len(numbers)
    )
    return shares.at[:, gone].set(0).at[:, kept].add(shares[:, gone])
