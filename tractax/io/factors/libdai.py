"""libDAI's factor graphs: tables list their nonzero entries, with the first variable fastest."""

import math
from pathlib import Path

import numpy as np

from tractax.core.arrays import first_of
from tractax.core.files.source import MAX_AXES, MAX_TABLE_ENTRIES, Source
from tractax.core.variables import MAX_STATES
from tractax.core.zeros import log
from tractax.graphs.factor_graph import FactorGraph
from tractax.io.tokens import Words


def read(path: Path) -> FactorGraph:
    """Variables are named by their labels, and are in the order of those."""
    words, sizes, factors, entries = Words(Source.read_leniently(path)), {}, [], 0
    for number in range(words.integer("the number of factors", 1)):
        start, arity = words.next, words.integer("an arity", 0, MAX_AXES + 1)
        scope = [words.integer("the label of a variable") for _ in range(arity)]
        shape = [words.integer("a number of states", 1, MAX_STATES + 1) for _ in range(arity)]
        for label, size in zip(scope, shape, strict=True):
            if scope.count(label) > 1:
                raise words.error(start, f"factor {number} names variable {label} twice")
            if sizes.setdefault(label, size) != size:
                problem = f"variable {label} has {size} states here, and {sizes[label]} above"
                raise words.error(start, problem)
        if (entries := entries + math.prod(shape)) > MAX_TABLE_ENTRIES:
            raise words.error(start, f"the tables have over {MAX_TABLE_ENTRIES:,} entries")
        factors.append((scope, shape, *_entries(words, math.prod(shape), f"factor {number}")))
    words.end()
    if not sizes:
        raise words.error(0, "the file declares no variable")

    def table(shape: list[int], indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        logs = np.full(math.prod(shape), -np.inf)
        logs[indices] = log(weights)
        return logs.reshape(shape, order="F")

    variables = {str(label): sizes[label] for label in sorted(sizes)}
    return FactorGraph.from_tables(variables, [(scope, table(*own)) for scope, *own in factors])


def _entries(words: Words, size: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    count = words.integer(f"the number of entries of {what}", 0, size + 1)
    start, (indices, weights) = words.next, words.weights(2 * count, what).reshape(-1, 2).T
    is_repeat = np.ones(count, bool)
    is_repeat[np.unique(indices, return_index=True)[1]] = False
    for (bad,) in first_of((indices >= size) | (indices % 1 != 0) | is_repeat):
        problem = f"{what} needs different indices from 0 to {size - 1:,}, not {indices[bad]:g}"
        raise words.error(start + 2 * bad, problem)
    return indices.astype(np.int64), weights
