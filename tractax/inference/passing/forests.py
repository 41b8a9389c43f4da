"""A set of forests that covers a graph's factors, for a bound on its partition function."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse import csgraph

from tractax.core.arrays import run_of
from tractax.graphs.structure import Structure

_FEWEST = 4


class Cover(NamedTuple):
    """For each slot of a factor, the share of the forests that have the factor, and the share in
    which it hangs from that slot's variable.
    """

    weights: Float[np.ndarray, " slots"]
    parents: Float[np.ndarray, " slots"]


@lru_cache(maxsize=8)
def cover_of(structure: Structure) -> Cover:
    """Each forest takes first the factors that the others have used least."""
    count, variables = len(structure.domain), structure.scope_variables
    factors, size = run_of(structure.arities), count + structure.factor_count + 1
    uses, parents = np.zeros(structure.factor_count), np.zeros(len(variables))
    random, forests = np.random.default_rng(0), 0
    while forests < _FEWEST or not uses.all():
        costs = (1 + uses + random.random(len(uses)))[factors]
        tree = csgraph.minimum_spanning_tree(
            sparse.csr_array((costs, (variables, count + factors)), (size, size))
        )
        # The last node stands above one variable of each tree, so that one search orients all.
        labels = csgraph.connected_components(tree, directed=False)[1][:count]
        roots = np.unique(labels, return_index=True)[1]
        tree += sparse.csr_array(
            (np.ones(len(roots)), (np.full(len(roots), size - 1), roots)), (size, size)
        )
        above = csgraph.breadth_first_order(tree, size - 1, directed=False)[1]
        is_parent = above[count + factors] == variables
        is_joined = is_parent | (above[variables] == count + factors)
        is_whole = np.bincount(factors, is_joined, len(uses)) == structure.arities
        uses, parents, forests = (
            uses + is_whole,
            parents + is_parent * is_whole[factors],
            forests + 1,
        )
    return Cover(uses[factors] / forests, parents / forests)
