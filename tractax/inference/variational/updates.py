"""Steps of global blocks along straight lines in natural parameters."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model
from tractax.expfam.families.normal_wishart import MatrixNormalInverseWishart
from tractax.expfam.families.wishart import InverseWishart, Wishart
from tractax.expfam.family import Statistics
from tractax.expfam.optimisation.natural import length_inside
from tractax.inference.variational.passes import Messages, blended

_ROUNDED = MatrixNormalInverseWishart | InverseWishart | Wishart
"""Families whose sums of squares may stop being positive definite by rounding alone."""


def moved(
    model: Model, targets: Messages, rate: Array | float = 1.0
) -> tuple[Model, Bool[Array, ""]]:
    """With each block this share of the way to its target, and whether any had to stop short."""
    beliefs, shortened = {}, jnp.array(False)
    for name, target in targets.items():
        block, belief = model._blocks[name], model.beliefs[name]
        length = jnp.asarray(rate, float)
        if name in model._nonconjugate or isinstance(getattr(belief, "family", None), _ROUNDED):
            whole = jnp.broadcast_to(length, block.child.plate)
            length = _inside(block, belief, target, whole)
            shortened |= (length < whole).any()
        beliefs[name] = block.at(belief, blended(belief.natural(), target, length))
    return model._believing(beliefs), shortened


def _inside(block: Conditional, belief: Any, target: Statistics, whole: Array) -> Array:
    own = belief.natural()
    length, found = length_inside(
        lambda rate: block.at(belief, blended(own, target, rate)).is_valid(), whole
    )
    return jnp.where(found, length, jnp.nan)
