"""Sets of variables that can be updated at once."""

from functools import lru_cache

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import csgraph

from tractax.graphs.structure import Structure


@lru_cache(maxsize=8)
def colours_of(structure: Structure) -> Int[np.ndarray, " V"]:
    """No two variables of a factor have one colour. Going breadth first, it finds two if two do."""
    members, count = structure.scope_variables, len(structure.domain)
    parts = np.ones(len(members), bool), members, structure.scope_starts
    scopes = sparse.csr_array(parts, (structure.factor_count, count))
    graph = (scopes.T @ scopes).tocsr()
    starts, neighbours, colours = graph.indptr.tolist(), graph.indices.tolist(), [-1] * count
    for v in csgraph.reverse_cuthill_mckee(graph, True)[::-1].tolist():
        taken, colour = {colours[u] for u in neighbours[starts[v] : starts[v + 1]]}, 0
        while colour in taken:
            colour += 1
        colours[v] = colour
    return np.array(colours)
