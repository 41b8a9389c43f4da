"""Markov random fields, on a grid or on any list of edges, and parity-check codes.

A lattice is a tuple, which is the shape of a grid, or an array `[edges, 2]` of numbered variables.
A grid's variables are numbered in the order of `ravel`, and its edges are `grid_edges`. One number
for all the edges, or one row for all the variables, gives a table that they share. Parameters may
be traced.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int
from scipy import sparse

from tractax.core.arrays import as_floats
from tractax.core.errors import ModelError, require_count
from tractax.graphs import CompactGraph, FactorGraph

Lattice = tuple[int, ...] | Int[ArrayLike, "edges 2"]


def grid_edges(shape: tuple[int, ...], periodic: bool = False) -> Int[np.ndarray, "edges 2"]:
    """Each site with the next along the first axis, then along the second, and so on.

    With `periodic`, an axis of over two sites also joins its last to its first.
    """
    for size in shape:
        require_count(size, "the side of a grid", ModelError)
    sites, edges = np.arange(math.prod(shape)).reshape(shape), [np.zeros((0, 2), int)]
    for axis, size in enumerate(shape):
        pairs = np.stack([sites, np.roll(sites, -1, axis)], axis=-1)
        edges.append(pairs.take(range(size - (not periodic or size < 3)), axis).reshape(-1, 2))
    return np.concatenate(edges)


def ising(lattice: Lattice, coupling: ArrayLike, field: ArrayLike = 0.0) -> FactorGraph:
    """The log weight `Σ coupling s t + Σ field s`, where states 0 and 1 are the spins -1 and 1."""
    spins = np.array([-1.0, 1.0])
    parts = _pairwise(lattice, _scaled(field, spins), coupling, np.outer(spins, spins))
    return FactorGraph.from_arrays(*parts)


def potts(
    lattice: Lattice, fields: Float[ArrayLike, "*sites K"], coupling: ArrayLike
) -> CompactGraph:
    """The log weight `Σ fields[state] + Σ coupling [the two states are equal]`."""
    sizes, (own, edges) = _pairwise(lattice, fields, coupling, np.array([0.0, 1.0]))
    return CompactGraph.from_arrays(sizes, [own, (*edges, "equal")])


def truncated(
    lattice: Lattice,
    fields: Float[ArrayLike, "*sites K"],
    coupling: ArrayLike,
    limit: float,
    power: int = 1,
) -> FactorGraph:
    """The log weight `Σ fields[state] - Σ coupling min(|difference of states|^power, limit)`."""
    if not limit >= 0:
        raise ModelError(f"limit must not be negative, but is {limit!r}")
    labels = np.arange(_labels(fields))
    table = -np.minimum(abs(labels - labels[:, None]) ** power, limit)
    return FactorGraph.from_arrays(*_pairwise(lattice, fields, coupling, table))


def parity_code(checks: Any, log_odds: Float[ArrayLike, " bits"]) -> CompactGraph:
    """The words of bits that have an even number of ones under each row of `checks`.

    `checks` is a dense or sparse matrix of zeros and ones. A word's log weight is the sum of the
    `log_odds` of its ones, leaving out those of +inf, which must be one.
    A check costs belief propagation its number of bits.
    """
    matrix: Any = sparse.csr_array(checks, copy=True)
    odds = as_floats(log_odds)
    matrix.eliminate_zeros()
    if matrix.ndim != 2 or odds.shape != matrix.shape[1:]:
        raise ModelError(f"checks {matrix.shape} needs a column for each of log_odds {odds.shape}")
    if (matrix.data != 1).any():
        raise ModelError(f"checks must hold zeros and ones, not {matrix.data[matrix.data != 1][0]}")
    numpy: Any = np if isinstance(odds, np.ndarray) else jnp
    is_one = (odds == np.inf)[:, None]
    fields = numpy.where(
        is_one, np.array([[-np.inf, 0]]), numpy.stack([numpy.zeros_like(odds), odds], 1)
    )
    lengths = np.diff(matrix.indptr)
    groups = [
        (matrix[lengths == length].indices.reshape(-1, length), [0, -np.inf], "odd")
        for length in np.unique(lengths[lengths > 0])
    ]
    own = np.arange(len(fields))[:, None], fields
    return CompactGraph.from_arrays(np.full(len(fields), 2), [own, *groups])  # pyright: ignore


def _labels(fields: Any) -> int:
    if not np.ndim(fields):
        raise ModelError("fields needs a log potential for each state, such as np.zeros(3)")
    return np.shape(fields)[-1]


def _scaled(factors: Any, table: np.ndarray) -> Any:
    factors = as_floats(factors)
    numpy: Any = np if isinstance(factors, np.ndarray) else jnp
    return numpy.tensordot(factors, table.astype(factors.dtype), axes=0)


def _pairwise(lattice: Lattice, fields: Any, coupling: Any, table: np.ndarray) -> tuple[Any, list]:
    """The numbers of states, and the groups of the sites and of the edges."""
    fields, tables = as_floats(fields), _scaled(coupling, table)
    sites, labels = fields.shape[:-1], _labels(fields)
    if isinstance(lattice, tuple) and all(np.isscalar(side) for side in lattice):
        edges, count = grid_edges(lattice), math.prod(lattice)
        if len(sites) > 1 and sites != lattice:
            raise ModelError(f"the grid has the shape {lattice}, but its fields have {sites}")
    else:
        if (edges := np.asarray(lattice)).shape[1:] != (2,):
            raise ModelError(
                f"a lattice is a tuple of sides, or edges [E, 2], not of shape {edges.shape}"
            )
        count = math.prod(sites) if sites else int(edges.max(initial=0)) + 1
    if sites and math.prod(sites) != count:
        raise ModelError(f"there are {count:,} variables, but fields for {math.prod(sites):,}")
    if tables.shape[: -table.ndim] not in ((), (len(edges),)):
        raise ModelError(f"coupling is one number, or one for each of {len(edges):,} edges")
    own = np.arange(count)[:, None], fields.reshape(count, -1) if sites else fields
    return np.full(count, labels), [own, (edges, tables)]
