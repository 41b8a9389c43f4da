"""Expectation-maximisation: coordinate ascent whose global blocks are points."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model
from tractax.circuits.circuit import Circuit
from tractax.core.errors import QueryError, require_count
from tractax.graphs import BayesNet
from tractax.inference.variational.method import Info, Method, State
from tractax.learning.circuits.methods import FlowEM
from tractax.learning.method import EvidenceMethod
from tractax.learning.networks.methods import TableEM
from tractax.learning.networks.scores import K2, read_prior
from tractax.learning.sequences import SequenceEM
from tractax.sequences.model import SequenceModel


class EM(Method):
    """Point estimates of the global blocks. `info.objective`, the log posterior, never falls.

    Each estimate is the mode in natural coordinates: counts plus pseudo-counts, normalised. It lies
    inside the support, and tends to the maximum of the likelihood as the prior grows weak. Where
    local blocks depend on each other, the objective is a mean-field bound.

    For a circuit or a network, a step sets each weight in proportion to its expected count.

    Attributes:
        pseudocount: For a circuit, what is added to each flow. A numeric leaf gets a hundredth as
            many rows like its column; a normal, only to keep its width above zero. The default is
            0.1; but in a layered circuit a sum gets 0.3 in all, and a table's are shared out like
            its states. A network has none by default, and blocks have priors.
        prior: For a network: "bdeu" or "k2", or a `BDeu` or a `K2`.
        restarts: For a network, how many more runs `tx.fit` makes, from random tables. It keeps the
            best.
    """

    pseudocount: float | None = eqx.field(static=True, default=None, kw_only=True)
    prior: Any = eqx.field(static=True, default=None, kw_only=True, converter=read_prior)
    restarts: int = eqx.field(static=True, default=0, kw_only=True)

    def init(
        self, key: PRNGKeyArray, model: Any, batch: Any, *, fixed: str | Iterable[str] = ()
    ) -> State:
        own: Any = self._for(model) or super()
        return own.init(key, model, batch, fixed=fixed)

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        return (self._for(state.model) or super()).step(state, batch)

    def _for(self, model: Any) -> EvidenceMethod | None:
        if isinstance(model, BayesNet):
            return self._for_networks()
        if isinstance(model, SequenceModel):
            if self.pseudocount is not None or self.prior or self.restarts:
                raise QueryError("EM takes no settings here; for priors, see tx.models.BayesianHMM")
            return SequenceEM()
        return self._for_circuits() if isinstance(model, Circuit) else None

    def _for_circuits(self) -> FlowEM:
        if self.prior or self.restarts:
            raise QueryError("prior= and restarts= are for networks; a circuit has pseudocount=")
        return FlowEM(self.pseudocount)

    def _for_networks(self) -> TableEM:
        require_count(self.restarts or 1, "restarts")
        if self.prior and self.pseudocount is not None:
            raise QueryError("pseudocount=x is the prior K2(x), so give only one of the two")
        return TableEM(K2(self.pseudocount) if self.pseudocount else self.prior)

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        if self.pseudocount is not None or self.prior or self.restarts:
            raise QueryError(
                "pseudocount=, prior= and restarts= are for circuits and networks; blocks have "
                "their own priors"
            )
        for factor in model.factors:
            if not set(free).isdisjoint(factor.nonconjugate()):
                raise factor.refuse(
                    "it is not conjugate, so EM has no step for it; use CoordinateAscent"
                )

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return block.at_peak(belief) if belief.value is None else belief
