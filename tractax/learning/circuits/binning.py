"""Training on bins of ordered states, such as ages or pixels, and then filling in the states.

A table with a weight for each of 256 states in each unit mostly fits noise. Here the units differ
only in the weights of the bins, and share the frequencies of the states within a bin.
"""

import dataclasses

import numpy as np
from jaxtyping import Float, Real

from tractax.circuits.circuit import Circuit
from tractax.circuits.model import SumProduct
from tractax.circuits.structures.choices import Choices
from tractax.core.arrays import ranges, starts_of
from tractax.core.evidence import is_observed
from tractax.core.labels import numbers_of_states
from tractax.core.variables import Domain
from tractax.learning.tables import Table, edges_of


class Bins:
    """Attributes:
    coarse: The table in at most so many bins, in each column whose states are numbers.
    """

    def __init__(self, table: Table, most: int, weights: Float[np.ndarray, " rows"]) -> None:
        self._domain = domain = table.domain
        sizes = domain.cardinalities.copy()
        self._bins = ranges(np.zeros_like(sizes), sizes)
        self._binned = [
            v for v in np.flatnonzero(sizes > most) if numbers_of_states(domain.variable(v)) is not None
        ]
        self._within = np.zeros(domain.state_count, np.float32)
        for v in self._binned:
            seen, own = table.states[:, v] >= 0, slice(*domain.starts[v : v + 2])
            values = table.states[seen, v].astype(int)
            bins = self._bins[own] = np.searchsorted(edges_of(values, most), np.arange(sizes[v]))
            counts = np.bincount(values, weights[seen], sizes[v]) + 0.5
            self._within[own], sizes[v] = np.log(counts / np.bincount(bins, counts)[bins]), bins[-1] + 1
        self.coarse = Table(Domain(sizes), self.of(table.states), table.families)

    def of(self, states: Real[np.ndarray, "rows V"]) -> Real[np.ndarray, "rows V"]:
        coarse, seen = states.copy(), is_observed(self._domain, states)
        for v in self._binned:
            own = states[seen[:, v], v].astype(int)
            coarse[seen[:, v], v] = self._bins[self._domain.starts[v] + own]
        return coarse

    def refined(self, circuit: Circuit) -> Circuit:
        """A layered circuit of the bins, as one of the states."""
        regions, domain, model = circuit.structure, self._domain, circuit.model
        assert isinstance(model, SumProduct)
        variables, starts = regions.leaf_variables[regions.is_table], regions.leaf_starts.copy()
        sizes, entries = domain.cardinalities[variables], domain.entries(variables)
        rows = starts[regions.is_table].repeat(sizes) + self._bins[entries]
        starts[regions.is_table] = starts_of(sizes)[:-1]
        choices = Choices(domain, regions.choices.owners)
        regions = dataclasses.replace(regions, choices=choices, leaf_starts=starts)
        tables = np.asarray(model.logits[1])[rows] + self._within[entries, None]
        return Circuit(SumProduct.of(regions, (model.logits[0], tables), model.families))
