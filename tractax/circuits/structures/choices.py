"""A numeric variable as the choice of one of its leaves.

Each term of a smooth, decomposable circuit takes exactly one leaf of each variable. So a numeric
variable's leaves act as the indicators of a categorical variable, and their densities as soft
evidence on it. The evaluators know only that categorical variable.
"""

from functools import cached_property

import numpy as np
from jaxtyping import Int

from tractax.core.arrays import ranges
from tractax.core.evidence import Evidence
from tractax.core.frozen import Frozen
from tractax.core.variables import Domain


class Choices(Frozen):
    """Attributes:
    original: The variables as users know them.
    owners: The variable of each density, in the order in which the model holds them.
    """

    original: Domain
    owners: Int[np.ndarray, " densities"]

    @cached_property
    def domain(self) -> Domain:
        """With a state for each leaf of a numeric variable."""
        own = self.original
        if not own.has_numbers:
            return own
        counts = np.bincount(self.owners, minlength=len(own)).clip(1)
        states = own.given_states and tuple(named or None for named in own.given_states)
        return Domain(np.where(own.numeric, counts, own.cardinalities), own.given_names, states)

    @cached_property
    def states(self) -> Int[np.ndarray, " densities"]:
        counts, states = np.bincount(self.owners), np.empty_like(self.owners)
        states[np.argsort(self.owners, kind="stable")] = ranges(np.zeros_like(counts), counts)
        return states

    @cached_property
    def entries(self) -> Int[np.ndarray, " densities"]:
        return self.domain.starts[self.owners] + self.states

    @cached_property
    def densities(self) -> Int[np.ndarray, " entries"]:
        """The density at each entry of `domain`, or -1 for a true state."""
        found = np.full(self.domain.state_count, -1)
        found[self.entries] = np.arange(len(self.owners))
        return found


class Densities(Evidence):
    """Evidence whose soft part is zero except on the choices of leaves."""
