"""Parameters and structure from data."""

from tractax.learning.batching import batches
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

__all__ = [
    "EM",
    "Descent",
    "StochasticEM",
    "batches",
    "chow_liu",
    "grow",
    "hidden_chow_liu",
    "learn_spn",
    "poon_domingos",
    "prune",
    "quad_tree",
    "random_trees",
    "strudel",
]
