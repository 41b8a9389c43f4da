"""Ready-made models."""

from tractax.models.autoencoder import StructuredSVI, StructuredVAE
from tractax.models.chains import BayesianHMM, StickyHDPHMM
from tractax.models.communities import MMSB
from tractax.models.factors import PPCA, FactorAnalysis
from tractax.models.fields import grid_edges, ising, parity_code, potts, truncated
from tractax.models.mixtures import GaussianMixture, Mixture
from tractax.models.networks import asia
from tractax.models.processes import DirichletProcess, PitmanYor
from tractax.models.switching import SwitchingLDS
from tractax.models.topics import HDP, LDA
from tractax.sequences.crf import ChainCRF
from tractax.sequences.dynamic import DynamicNetwork
from tractax.sequences.hmm import HMM
from tractax.sequences.state_space import LinearGaussianSSM

__all__ = [
    "HDP",
    "HMM",
    "LDA",
    "MMSB",
    "PPCA",
    "BayesianHMM",
    "ChainCRF",
    "DirichletProcess",
    "DynamicNetwork",
    "FactorAnalysis",
    "GaussianMixture",
    "LinearGaussianSSM",
    "Mixture",
    "PitmanYor",
    "StickyHDPHMM",
    "StructuredSVI",
    "StructuredVAE",
    "SwitchingLDS",
    "asia",
    "grid_edges",
    "ising",
    "parity_code",
    "potts",
    "truncated",
]
