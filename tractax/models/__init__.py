"""Ready-made models."""

from tractax.models.communities import MMSB
from tractax.models.factors import PPCA, FactorAnalysis
from tractax.models.fields import grid_edges, ising, parity_code, potts, truncated
from tractax.models.mixtures import GaussianMixture, Mixture
from tractax.models.networks import asia
from tractax.models.processes import DirichletProcess, PitmanYor
from tractax.models.topics import HDP, LDA

__all__ = [
    "HDP",
    "LDA",
    "MMSB",
    "PPCA",
    "DirichletProcess",
    "FactorAnalysis",
    "GaussianMixture",
    "Mixture",
    "PitmanYor",
    "asia",
    "grid_edges",
    "ising",
    "parity_code",
    "potts",
    "truncated",
]
