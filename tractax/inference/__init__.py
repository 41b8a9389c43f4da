"""The verbs, and the methods behind them."""

from tractax.inference.approximation import Guess
from tractax.inference.passing.mean_field import MeanField
from tractax.inference.passing.propagation import (
    BeliefPropagation,
    GeneralisedBeliefPropagation,
    TreeReweighted,
)
from tractax.inference.sampling.chains import ChainMarginals
from tractax.inference.sampling.clusters import SwendsenWang
from tractax.inference.sampling.gibbs import Gibbs, ParallelTempering
from tractax.inference.sampling.importance import (
    AnnealedImportance,
    ImportanceSampling,
    LikelihoodWeighting,
    WeightedMarginals,
)
from tractax.inference.sampling.metropolis import MetropolisHastings
from tractax.inference.solvers.cuts import GraphCut
from tractax.inference.solvers.integer import IntegerProgram
from tractax.inference.variational.ascent import CoordinateAscent
from tractax.inference.variational.gibbs import BlockGibbs
from tractax.inference.variational.memoised import Memoised
from tractax.inference.variational.method import Info, State
from tractax.inference.variational.moves import BirthMerge
from tractax.inference.variational.queries import LocalMarginals, elbo
from tractax.inference.variational.svi import SVI

__all__ = [
    "SVI",
    "AnnealedImportance",
    "BeliefPropagation",
    "BirthMerge",
    "BlockGibbs",
    "ChainMarginals",
    "CoordinateAscent",
    "GeneralisedBeliefPropagation",
    "Gibbs",
    "GraphCut",
    "Guess",
    "ImportanceSampling",
    "Info",
    "IntegerProgram",
    "LikelihoodWeighting",
    "LocalMarginals",
    "MeanField",
    "Memoised",
    "MetropolisHastings",
    "ParallelTempering",
    "State",
    "SwendsenWang",
    "TreeReweighted",
    "WeightedMarginals",
    "elbo",
]
