"""The verbs, and the methods behind them."""

from tractax.inference.passing.methods import BeliefPropagation, TreeReweighted
from tractax.inference.variational.ascent import CoordinateAscent
from tractax.inference.variational.gibbs import BlockGibbs
from tractax.inference.variational.memoised import Memoised
from tractax.inference.variational.method import Info, State
from tractax.inference.variational.moves import BirthMerge
from tractax.inference.variational.queries import LocalMarginals, elbo
from tractax.inference.variational.svi import SVI

__all__ = [
    "SVI",
    "BeliefPropagation",
    "BirthMerge",
    "BlockGibbs",
    "CoordinateAscent",
    "Info",
    "LocalMarginals",
    "Memoised",
    "State",
    "TreeReweighted",
    "elbo",
]
