"""How much each pair of columns tells of the other, and the tree that keeps most of that."""

import itertools

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csgraph
from scipy.special import xlogy

from tractax.core.arrays import Indices, ranges, starts_of

_BLOCK = 2048
"""About so many states are counted against each other at once, over so many rows."""


def mutual_informations(
    codes: Int[np.ndarray, "rows V"], weights: Float[np.ndarray, " rows"] | None = None
) -> Float[np.ndarray, "V V"]:
    """For each pair, in nats, over the rows in which neither is -1; on the diagonal, entropies."""
    return np.where(np.isnan(found := shared(*pair_entropies(codes, weights))), 0, found)


def shared(joint: Float[np.ndarray, "V V"], own: Float[np.ndarray, "V V"]) -> np.ndarray:
    return (own + own.T - joint).clip(0)


def pair_entropies(
    codes: Int[np.ndarray, "rows V"], weights: Float[np.ndarray, " rows"] | None = None
) -> tuple[Float[np.ndarray, "V V"], Float[np.ndarray, "V V"]]:
    """Of each pair, and of its first member, over the rows in which neither is -1; NaN if none.

    The counts of all pairs of states are one matrix product, of the rows as one-hot vectors.
    """
    sizes = codes.max(axis=0, initial=0).astype(int) + 1
    weights = None if np.all(weights == 1) else weights  # a product with itself takes half as long
    cuts = np.flatnonzero(np.diff(starts_of(sizes)[:-1] // _BLOCK, prepend=-1))
    blocks = list(itertools.starmap(slice, itertools.pairwise([*cuts, len(sizes)])))
    joint, own = np.empty((2, len(sizes), len(sizes)))
    for first, second in itertools.combinations_with_replacement(blocks, 2):
        counts = np.zeros((sizes[first].sum(), sizes[second].sum()))
        for rows in (slice(start, start + _BLOCK) for start in range(0, len(codes), _BLOCK)):
            left = one_hot(codes[rows, first], sizes[first])
            right = left if first == second else one_hot(codes[rows, second], sizes[second])
            counts += left.T @ (
                right if weights is None else right * weights[rows, None].astype(np.float32)
            )
        both, left, right = _of_counts(counts, sizes[first], sizes[second])
        joint[first, second], joint[second, first] = both, both.T
        own[first, second], own[second, first] = left, right.T
    return joint, own


def one_hot(codes: Int[np.ndarray, "rows V"], sizes: Indices) -> Float[np.ndarray, "rows states"]:
    states = ranges(np.zeros_like(sizes), sizes).astype(codes.dtype)
    return (np.repeat(codes, sizes, axis=1) == states).astype(np.float32)


def _of_counts(counts: np.ndarray, first: Indices, second: Indices) -> list[np.ndarray]:
    def over(values: np.ndarray, *axes: int) -> np.ndarray:
        for axis in axes:
            values = np.add.reduceat(values, starts_of((first, second)[axis])[:-1], axis=axis)
        return values

    left, right = over(counts, 1), over(counts, 0)
    total = over(left, 0)
    sums = (
        over(xlogy(counts, counts), 1, 0),
        over(xlogy(left, left), 0),
        over(xlogy(right, right), 1),
    )
    return [(xlogy(total, total) - own) / np.where(total > 0, total, np.nan) for own in sums]


def heaviest_tree(strengths: Float[np.ndarray, "V V"]) -> tuple[list[int], Indices]:
    """The maximum spanning tree, hung from its centre.

    Returns:
        The variables depth first, each after its children; and each one's parent, or -1.
    """
    tree = csgraph.minimum_spanning_tree(np.triu(1 + strengths.max() - strengths, 1))
    end = csgraph.breadth_first_order(tree, 0, directed=False)[0][-1]
    order, parents = csgraph.breadth_first_order(tree, end, directed=False)
    path = [order[-1]]
    while path[-1] != end:
        path.append(parents[path[-1]])
    order, parents = csgraph.depth_first_order(tree, path[len(path) // 2], directed=False)
    return order[::-1].tolist(), parents.clip(-1)
