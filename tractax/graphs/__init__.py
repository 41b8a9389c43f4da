"""Descriptions of models as graphs, and the questions that the graph alone answers."""

from tractax.graphs.compact import CompactGraph
from tractax.graphs.elimination import EliminationOrder, elimination_order
from tractax.graphs.equivalence import cpdag, equivalent, structural_hamming_distance
from tractax.graphs.factor_graph import FactorGraph
from tractax.graphs.log_linear import LogLinear
from tractax.graphs.network import BayesNet
from tractax.graphs.separation import d_separated, markov_blanket, moralize, separated

__all__ = [
    "BayesNet",
    "CompactGraph",
    "EliminationOrder",
    "FactorGraph",
    "LogLinear",
    "cpdag",
    "d_separated",
    "elimination_order",
    "equivalent",
    "markov_blanket",
    "moralize",
    "separated",
    "structural_hamming_distance",
]
