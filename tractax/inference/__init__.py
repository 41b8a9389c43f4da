"""The verbs, and the methods behind them."""

from tractax.inference.variational.memoised import Memoised
from tractax.inference.variational.methods import SVI, BlockGibbs, CoordinateAscent, Info, State
from tractax.inference.variational.moves import BirthMerge
from tractax.inference.variational.queries import LocalMarginals, elbo

__all__ = [
    "SVI",
    "BirthMerge",
    "BlockGibbs",
    "CoordinateAscent",
    "Info",
    "LocalMarginals",
    "Memoised",
    "State",
    "elbo",
]
