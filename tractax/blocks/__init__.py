"""Models made of blocks and the factors that join them, for `tx.fit` and `tx.inference`."""

from tractax.blocks.algebra.expressions import expression as constant
from tractax.blocks.algebra.probabilities import outer, sparse, sticks
from tractax.blocks.chains import LinearChain, MarkovChain, Readout
from tractax.blocks.declare import Estimated, Global, Input, Local, Observed
from tractax.blocks.factors.admixture import Admixture
from tractax.blocks.factors.terms import Nonconjugate, Term
from tractax.blocks.model import Model
from tractax.blocks.simulation import simulate

__all__ = [
    "Admixture",
    "Estimated",
    "Global",
    "Input",
    "LinearChain",
    "Local",
    "MarkovChain",
    "Model",
    "Nonconjugate",
    "Observed",
    "Readout",
    "Term",
    "constant",
    "outer",
    "simulate",
    "sparse",
    "sticks",
]
