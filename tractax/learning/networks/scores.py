"""Scores of a network's graph, which add up over its families. A Bayesian one is also a prior."""

import abc
import dataclasses
import math
import numbers
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln, xlogy

from tractax.core.errors import QueryError, listing

Counts = Float[np.ndarray, "parts configurations states"]
"""Blocks of rows of tables. A table's score is the sum of its blocks', less its penalty."""


class Score(abc.ABC):
    @abc.abstractmethod
    def _of_counts(self, counts: Counts, entries: Any) -> Float[np.ndarray, " parts"]:
        """`entries` is the size of the whole table that each block is from."""

    def _penalty(self, rows: float) -> float:
        """For each free parameter."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class Penalised(Score):
    """The greatest log likelihood, less `log(rows) / 2` for each free parameter, or less one."""

    name: str

    def _of_counts(self, counts: Counts, entries: Any) -> np.ndarray:
        totals = counts.sum(axis=2)
        return xlogy(counts, counts).sum(axis=(1, 2)) - xlogy(totals, totals).sum(axis=1)

    def _penalty(self, rows: float) -> float:
        return math.log(rows) / 2 if self.name == "bic" else 1.0


class Prior(Score):
    """A Dirichlet for each row of each table. As a score, the log marginal likelihood."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
                raise QueryError(f"{name} must be a finite number above zero, not {value!r}")

    @abc.abstractmethod
    def _pseudocounts(self, entries: Any) -> np.ndarray:
        """Of an entry of tables of these sizes."""

    def _of_counts(self, counts: Counts, entries: Any) -> np.ndarray:
        each = self._pseudocounts(entries).reshape(-1, 1, 1)
        whole = each * counts.shape[2]
        rows = gammaln(whole) - gammaln(whole + counts.sum(axis=2, keepdims=True))
        return (gammaln(each + counts) - gammaln(each)).sum(axis=(1, 2)) + rows.sum(axis=(1, 2))


@dataclasses.dataclass(frozen=True)
class K2(Prior):
    """The Dirichlet prior, and score, that gives every entry of every table one pseudocount."""

    pseudocount: float = 1.0

    def _pseudocounts(self, entries: Any) -> np.ndarray:
        return np.full(np.shape(entries), float(self.pseudocount))


@dataclasses.dataclass(frozen=True)
class BDeu(Prior):
    """The Dirichlet prior, and score, that spreads `size` imagined rows evenly over each table."""

    size: float = 1.0

    def _pseudocounts(self, entries: Any) -> np.ndarray:
        return self.size / np.asarray(entries, float)


_PRIORS = {"bdeu": BDeu(), "k2": K2()}
_SCORES = {"bic": Penalised("bic"), "aic": Penalised("aic"), **_PRIORS}


def read_score(score: Any) -> Score:
    return _named(score, "score", Score, _SCORES)


def read_prior(prior: Any) -> Prior | None:
    return None if prior is None else _named(prior, "prior", Prior, _PRIORS)


def _named(given: Any, what: str, kind: type, known: dict) -> Any:
    if not isinstance(found := known.get(str(given).lower(), given), kind):
        raise QueryError(
            f"the {what} is one of {listing(known)}, or such as tx.learning.BDeu(10); not {given!r}"
        )
    return found
