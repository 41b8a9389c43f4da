"""A table's gaps, filled by stochastic EM: Gibbs draws, from the tables that the filled rows give.

It runs on the host, since the graph changes too often to compile, and at any width.
"""

import math

import numpy as np

from tractax.core.bitsets import variables_in
from tractax.graphs.dag import Dag
from tractax.learning.counts import cells_of, columns_of
from tractax.learning.tables.table import Table

_FEW_ROWS, _MOST_COPIES, _MANY_ROWS = 2**13, 8, 2**17
_SWEEPS = 10
_PSEUDOCOUNT = 0.5
"""For each row of a table. Without it, a state that no row has beside others is never drawn."""


class Filling:
    """No draw counts for more than one row, or a search would fit arcs to its noise.

    So a heavy row has a copy for each time that it counts, or if that makes too many, all the rows
    count for less. A small table has several copies.
    """

    def __init__(self, table: Table, random: np.random.Generator) -> None:
        total = table.weights.sum()
        scale = min(
            np.clip(_FEW_ROWS // total, 1, _MOST_COPIES),
            max(_MANY_ROWS, len(table.weights)) / total,
        )
        copies = np.ceil(table.weights * scale).astype(int)
        weights = np.repeat(min(1, scale) * table.weights / copies.clip(1), copies)
        self.columns, self.random = np.repeat(columns_of(table.states), copies, axis=1), random
        self.columns = self.columns.astype(np.min_scalar_type(-table.domain.cardinalities.max()))
        self.gaps = [np.flatnonzero(column < 0) for column in self.columns]
        self.table = table._replace(states=self.columns.T, weights=weights)
        for variable, rows in enumerate(self.gaps):
            shares = table.frequencies(np.array([variable]))
            self.columns[variable, rows] = random.choice(len(shares), len(rows), p=shares)

    def redrawn(self, dag: Dag, factor: float = 1) -> Table:
        """The table after some sweeps under this graph, with its weights times `factor`.

        The next call changes it.
        """
        sizes, scopes = self.table.domain.cardinalities, []
        around: list[list[int]] = [[] for _ in dag]
        for child, parents in enumerate(dag):
            scopes.append((*variables_in(parents), child))
            for variable in scopes[-1]:
                around[variable].append(child)
        shapes = [tuple(sizes[list(scope)].tolist()) for scope in scopes]
        cells = [cells_of(self.columns, *own) for own in zip(scopes, shapes, strict=True)]

        def stride(child: int, variable: int) -> int:
            return math.prod(shapes[child][scopes[child].index(variable) + 1 :])

        for _ in range(_SWEEPS):
            logs = list(map(self._log_table, cells, shapes, strict=True))
            for variable, rows in enumerate(self.gaps):
                old, states = self.columns[variable, rows], np.arange(sizes[variable])[:, None]
                scores = self.random.gumbel(size=(len(states), len(rows)))
                for child in around[variable]:
                    scores += logs[child][
                        cells[child][rows] + stride(child, variable) * (states - old)
                    ]
                self.columns[variable, rows] = new = scores.argmax(axis=0)
                for child in around[variable]:
                    cells[child][rows] += stride(child, variable) * (new - old)
        return self.table._replace(weights=factor * self.table.weights)

    def _log_table(self, cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        counts = np.bincount(cells, self.table.weights, math.prod(shape)).reshape(-1, shape[-1])
        counts += _PSEUDOCOUNT / shape[-1]
        return np.log(counts / counts.sum(axis=1, keepdims=True)).ravel()
