"""Expectation-maximisation: coordinate ascent whose global blocks are points."""

from typing import Any

from jaxtyping import PRNGKeyArray

from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model
from tractax.inference.variational.method import Method


class EM(Method):
    """Point estimates of the global blocks. `info.objective`, the log posterior, never falls.

    Each estimate is the mode in natural coordinates: counts plus pseudo-counts, normalised. It lies
    inside the support, and tends to the maximum of the likelihood as the prior grows weak. Where
    local blocks depend on each other, the objective is a mean-field bound.
    """

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        for factor in model.factors:
            if not set(free).isdisjoint(factor.nonconjugate()):
                raise factor.refuse(
                    "it is not conjugate, so EM has no step for it; use CoordinateAscent"
                )

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return block.at_peak(belief) if belief.value is None else belief
