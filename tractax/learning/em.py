"""Expectation-maximisation: coordinate ascent whose global blocks are points."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model
from tractax.circuits.circuit import Circuit
from tractax.core.errors import QueryError
from tractax.inference.variational.method import Info, Method, State
from tractax.learning.circuits.methods import FlowEM


class EM(Method):
    """Point estimates of the global blocks. `info.objective`, the log posterior, never falls.

    Each estimate is the mode in natural coordinates: counts plus pseudo-counts, normalised. It lies
    inside the support, and tends to the maximum of the likelihood as the prior grows weak. Where
    local blocks depend on each other, the objective is a mean-field bound.

    For a circuit, a step sets each weight in proportion to its flow over all the rows.

    Attributes:
        pseudocount: For a circuit, what is added to each flow. A numeric leaf gets a hundredth as
            many rows like its column; a normal, only to keep its width above zero. The default is
            0.1; but in a layered circuit a sum gets 0.3 in all, and a table's are shared out like
            its states. Blocks have priors.
    """

    pseudocount: float | None = eqx.field(static=True, default=None, kw_only=True)

    def init(
        self, key: PRNGKeyArray, model: Any, batch: Any, *, fixed: str | Iterable[str] = ()
    ) -> State:
        own: Any = self._for_circuits() if isinstance(model, Circuit) else super()
        return own.init(key, model, batch, fixed=fixed)

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        return (self._for_circuits() if isinstance(state.model, Circuit) else super()).step(
            state, batch
        )

    def _for_circuits(self) -> FlowEM:
        return FlowEM(self.pseudocount)

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        if self.pseudocount is not None:
            raise QueryError("pseudocount= is for circuits; blocks take theirs from their priors")
        for factor in model.factors:
            if not set(free).isdisjoint(factor.nonconjugate()):
                raise factor.refuse(
                    "it is not conjugate, so EM has no step for it; use CoordinateAscent"
                )

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return block.at_peak(belief) if belief.value is None else belief
