"""Block Gibbs sampling."""

from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from tractax.blocks.data import Batch
from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model
from tractax.inference.variational.method import Method, State, at_peaks
from tractax.inference.variational.passes import Beliefs, over_rows


class BlockGibbs(Method):
    """Draws each block from its exact conditional. `state.model` holds the global ones.

    `info.objective` is the log joint density. A step costs what one of `CoordinateAscent` does.
    """

    _draws: ClassVar[bool] = True

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        for factor in (factor for factor in model.factors if factor.inexact):
            raise factor.refuse(
                f"{factor.inexact}, so BlockGibbs cannot draw from its conditionals"
            )

    def _init(self, key: PRNGKeyArray, model: Model, batch: Batch, fixed: tuple[str, ...]) -> State:
        state = super()._init(key, model, batch, fixed)
        return eqx.tree_at(lambda s: s.model, state, at_peaks(state.model))

    def _key(self, state: State, colour: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(state.key, state.step), colour)

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return block.at_draw(belief, key) if belief.value is None else belief

    def _memory(
        self, model: Model, batch: Batch, free: tuple[str, ...], key: PRNGKeyArray
    ) -> Beliefs | None:
        return (
            over_rows(model, batch, key, keep=True, draws=True).local if model._iterates else None
        )
