"""Parameters and structure from data."""

from tractax.learning.batching import batches
from tractax.learning.circuits.kernel import kernel_density
from tractax.learning.circuits.layered import (
    hidden_chow_liu,
    poon_domingos,
    quad_tree,
    random_trees,
)
from tractax.learning.circuits.methods import Descent, StochasticEM
from tractax.learning.circuits.resizing import grow, prune
from tractax.learning.circuits.slicing import learn_spn
from tractax.learning.circuits.trees import chow_liu, strudel
from tractax.learning.em import EM
from tractax.learning.fields.contrastive import ContrastiveDivergence
from tractax.learning.fields.likelihood import MaximumLikelihood, PseudoLikelihood
from tractax.learning.fields.neighbours import markov_structure
from tractax.learning.networks.classes import EquivalenceSearch
from tractax.learning.networks.climbing import Annealing, HillClimbing
from tractax.learning.networks.methods import TableSVI
from tractax.learning.networks.orders import K2Search, OrderSearch
from tractax.learning.networks.parameters import table_posterior
from tractax.learning.networks.scores import K2, BDeu
from tractax.learning.networks.structure import score
from tractax.learning.networks.trees import ChowLiu, NaiveBayes, TreeAugmented
from tractax.learning.tables.summaries import information, quantile_bins

__all__ = [
    "EM",
    "K2",
    "Annealing",
    "BDeu",
    "ChowLiu",
    "ContrastiveDivergence",
    "Descent",
    "EquivalenceSearch",
    "HillClimbing",
    "K2Search",
    "MaximumLikelihood",
    "NaiveBayes",
    "OrderSearch",
    "PseudoLikelihood",
    "StochasticEM",
    "TableSVI",
    "TreeAugmented",
    "batches",
    "chow_liu",
    "grow",
    "hidden_chow_liu",
    "information",
    "kernel_density",
    "learn_spn",
    "markov_structure",
    "poon_domingos",
    "prune",
    "quad_tree",
    "quantile_bins",
    "random_trees",
    "score",
    "strudel",
    "table_posterior",
]
