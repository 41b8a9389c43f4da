"""A kernel density estimate, as a mixture with a term for each row."""

import math
from typing import Any

import numpy as np

from tractax.circuits.algebra.operands import circuit_of
from tractax.circuits.circuit import Circuit
from tractax.circuits.structures.assembly import Assembly, Node, require_room
from tractax.core.errors import EvidenceError, QueryError
from tractax.core.evidence import is_observed
from tractax.expfam import Normal
from tractax.learning.tables.reading import read_table


def kernel_density(
    table: Any, bandwidth: float = 1.0, *, weights: Any = None, variables: Any = None
) -> Circuit:
    """A mixture of a product of kernels at each row, which answers any question of a circuit.

    A numeric column has normal kernels. A categorical one keeps its row's state, but for a share of
    `1 / √rows` that follows the column's frequencies. A gap takes its whole column's kernels. A
    question costs `rows * columns` operations.

    Args:
        bandwidth: Multiplies Scott's rule, `deviation * rows^(-1 / (4 + numeric columns))`. A
            column's deviation is at most its interquartile range over 1.349.
    """
    if not 0 < bandwidth < math.inf:
        raise QueryError(f"the bandwidth must be a finite number above zero, not {bandwidth!r}")
    table = read_table(table, variables, weights=weights)
    require_room(4 * table.states.size)
    states, counts = table.states[table.weights > 0], table.weights[table.weights > 0]
    domain, rows = table.domain, counts.sum()
    assembly, logs, means, scales, columns = Assembly(domain), [], [], [], []

    def summed(terms: list[Node], shares: np.ndarray) -> Node:
        logs.extend(np.log(shares))
        return assembly.sum(terms, range(len(logs) - len(terms), len(logs)))

    for v, seen in enumerate(is_observed(domain, states).T):
        if not seen.any():
            raise EvidenceError(f"column {domain.name(v)!r} has only gaps")
        values, places = np.unique(states[seen, v], return_inverse=True)
        shares = np.bincount(places, counts[seen])
        if domain.numeric[v]:
            width = (
                bandwidth * _deviation(values, shares) * rows ** (-1 / (4 + len(table.families)))
            )
            if not width > 0:
                raise EvidenceError(f"column {domain.name(v)!r} is constant, so it has no density")
            kernels: list[Node] = [assembly.leaf(v, len(means) + n) for n in range(len(values))]
            means, scales = [*means, *values], scales + [width] * len(values)
        else:
            leaves: list[Node] = [assembly.leaf(v, s) for s in range(domain.cardinalities[v])]
            spread, leak = summed(leaves, table.frequencies(np.array([v]))), min(0.5, rows**-0.5)
            kernels = [summed([leaves[int(x)], spread], np.array([1 - leak, leak])) for x in values]
        column = np.full(len(states), None if seen.all() else summed(kernels, shares), object)
        column[seen] = np.array(kernels, object)[places]
        columns.append(column)
    root = summed(list(map(assembly.product, zip(*columns, strict=True))), counts)
    families = [Normal(*np.array([means, scales], float))] if means else []
    return circuit_of(assembly.finished(root, normalised=True), np.array(logs), families)


def _deviation(values: np.ndarray, shares: np.ndarray) -> float:
    variance = np.average((values - np.average(values, weights=shares)) ** 2, weights=shares)
    low, high = np.quantile(values, [0.25, 0.75], weights=shares, method="inverted_cdf")
    return min(math.sqrt(variance), (high - low) / 1.349 or math.inf)
