"""Rows of states with their variables and weights, and coarser views of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

from tractax.core.arrays import Indices
from tractax.core.errors import EvidenceError, QueryError, listing
from tractax.core.evidence import UNOBSERVED, Evidence, is_observed
from tractax.core.files.tables import opened
from tractax.core.labels import numbers_of_states
from tractax.core.observe import observe
from tractax.core.variables import Domain
from tractax.expfam import Family

_MOST_CELLS = 2**24


class Table(NamedTuple):
    """Attributes:
    families: For each numeric variable, a member of the family of its leaves.
    weights: How many times each row counts.
    """

    domain: Domain
    states: Real[np.ndarray, "rows V"]
    families: dict[int, Family]
    weights: Float[np.ndarray, " rows"]

    def spread(self, most: int, phase: float = 0.5) -> Indices:
        """Rows that stand for all, with equal weights: each as often as it counts, or fewer.

        They lie at even steps through the total weight, and `phase` says where in each step.
        """
        ends = np.cumsum(self.weights, dtype=float)
        count = min(most, max(np.count_nonzero(self.weights), round(ends[-1])))
        return np.searchsorted(ends, (np.arange(count) + 1 - phase) * (ends[-1] / count)).clip(
            max=len(ends) - 1
        )

    def taken(self, rows: Indices) -> Table:
        """These rows, once each."""
        return self._replace(states=self.states[rows], weights=np.ones(len(rows)))

    def require_categorical(self, purpose: str) -> None:
        if self.families:
            names = listing(map(self.domain.name, self.families))
            raise QueryError(
                f"{purpose} needs categorical columns, but {names} hold numbers; bin them, or "
                "declare their states in variables="
            )

    def rows_of(self, other: Any) -> Real[np.ndarray, "rows V"]:
        """The states of another table with these variables."""
        return states_in(self.domain, other)

    def frequencies(self, variables: Indices) -> Float[np.ndarray, " states"]:
        """Those of the states of each of these variables in turn. None is zero."""
        domain, counts = self.domain, np.full(self.domain.state_count, 0.5)
        sample = self.states[self.spread(1 + _MOST_CELLS // len(domain))]
        seen = is_observed(domain, sample) & ~domain.numeric
        entries = (domain.starts[:-1] + np.where(seen, sample, 0).astype(int))[seen]
        counts += np.bincount(entries, minlength=len(counts))
        shares = counts / np.bincount(domain.owners, counts)[domain.owners]
        return shares[domain.entries(variables)]

    def codes(self, most: int) -> Int[np.ndarray, "rows V"]:
        """Each column in at most so many classes, with -1 for a gap.

        Numbers and numbered states go by quantile. Of named states, the rarest go together.
        """
        seen, sizes = is_observed(self.domain, self.states), self.domain.cardinalities
        codes = np.where(seen & ~self.domain.numeric, self.states, np.int16(UNOBSERVED)).astype(
            np.int16
        )
        for v in np.flatnonzero((sizes == 0) | (sizes > most)):
            values = self.states[seen[:, v], v]
            if not len(values):
                continue
            if numbers_of_states(self.domain.variable(v)) is None:
                order = np.argsort(
                    -np.bincount(values.astype(int), minlength=sizes[v]), kind="stable"
                )
                codes[seen[:, v], v] = np.argsort(order).clip(max=most - 1)[values.astype(int)]
            else:
                codes[seen[:, v], v] = np.searchsorted(edges_of(values, most), values)
        return codes


def edges_of(values: np.ndarray, classes: int) -> np.ndarray:
    """The tops of all classes but the last, by quantile. A common value gets one of its own."""
    (distinct, counts), edges, first = np.unique(values, return_counts=True), [], 0
    ends = np.cumsum(counts)
    while first < len(distinct) and len(edges) < classes - 1:
        before = ends[first] - counts[first]
        share = (ends[-1] - before) / (classes - len(edges))
        last = min(int(np.searchsorted(ends, before + share)), len(distinct) - 1)
        if len(common := np.flatnonzero(counts[first : last + 1] > share / 2)):
            last = first + max(0, common[0] - 1)
        edges.append(distinct[last])
        first = last + 1
    return np.array(edges)


def states_in(domain: Domain, table: Any) -> Real[np.ndarray, "rows V"]:
    states = np.asarray(rows_in_table(domain, table).states)
    if states.ndim != 2 or not len(states):
        raise EvidenceError("the table has no rows")
    return states


def require_counts(weights: Any) -> None:
    """Beside weights that were scaled to a total of one, any prior would outweigh the data."""
    if (total := float(np.sum(weights))) < min(1.01, np.count_nonzero(weights)) or not total:
        raise EvidenceError(
            f"the weights add up to {total:.3g}, but each is how many times its row counts; "
            "scale them to add up to the number of rows"
        )


def rows_in_table(domain: Domain, data: Any) -> Evidence:
    """Evidence, or a file. In a dict of columns a list is rows, and not a set of states."""
    if isinstance(data := opened(data, domain), Mapping):
        data = {
            name: np.array(x, object) if isinstance(x, list | tuple) else x
            for name, x in data.items()
        }
    return observe(domain, data)
