"""Factor graphs in which a rule stands for a table."""

from collections.abc import Iterable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.core.arrays import first_of, take
from tractax.core.errors import ModelError, counted
from tractax.core.variables import Declaration, Domain
from tractax.graphs.factor_graph import Scopes, Table, checked_factors, in_group
from tractax.graphs.model import GraphicalModel, as_table
from tractax.graphs.skeleton import RULES, Rule, Skeleton
from tractax.graphs.structure import Factors, Structure, assemble, checked_scopes


class CompactGraph(GraphicalModel):
    """A factor graph whose factors may have two values: where a rule fails, and where it holds.

    Belief propagation, mean field, Gibbs sampling and graph cuts use the rules, so such a factor
    costs them the sum of its variables' numbers of states. All else writes its table out.
    """

    compact: Skeleton = eqx.field(static=True)
    parameters: Float[Array, " P"]
    normalised: ClassVar[bool] = False

    @staticmethod
    def from_arrays(
        variables: Declaration,
        groups: Iterable[tuple[Scopes, Table] | tuple[Scopes, Table, Rule]],
    ) -> CompactGraph:
        """As `FactorGraph.from_arrays`, and a group may also be `(scopes, log_values, rule)`.

        `log_values` is a pair for all the scopes, or one for each. The rule `"equal"` holds where
        two variables are in the same state, and `"odd"` where an odd number of bits are one.
        """
        domain, checked, rules = Domain.declare(variables), [], []
        for number, (scopes, tables, *rule) in enumerate(groups):
            if rule:
                checked.append(_ruled(domain, scopes, tables, rule[0], number))
            else:
                checked.append(checked_factors(domain, scopes, tables, in_group(number)))
            rules.append(RULES.index(rule[0]) if rule else 0)
        structure, values = assemble(domain, checked, "nonzero")
        rule_of = np.repeat(np.int8(rules), [len(own.tables) for own in checked])
        return CompactGraph(Skeleton(structure, rule_of), jnp.asarray(values, float))  # pyright: ignore

    @property
    def structure(self) -> Structure:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.compact.expanded[0]

    @property
    def skeleton(self) -> Skeleton:
        return self.compact

    @property
    def domain(self) -> Domain:
        return self.compact.structure.domain

    def log_weights(self) -> Float[Array, " entries"]:
        return take(self._checked_parameters(), self.compact.expanded[1])

    def skeleton_weights(self) -> Float[Array, " P"]:
        return self._checked_parameters()

    def __repr__(self) -> str:
        return self._summary(counted(self.compact.structure.factor_count, "factor"))


def _ruled(domain: Domain, scopes: Scopes, values: Table, rule: str, number: int) -> Factors:
    label = in_group(number)
    scopes, values = checked_scopes(domain, scopes, label), as_table(values, f"group {number}")
    sizes = domain.cardinalities[scopes]
    if rule not in RULES[1:]:
        raise ModelError(f"the rule of group {number} must be 'equal' or 'odd', not {rule!r}")
    if values.shape not in ((2,), (len(scopes), 2)):
        raise ModelError(
            f"group {number} needs two log values, or two for each factor, not {values.shape}"
        )
    if rule == "equal":
        needs, misfits = (
            "two variables, with as many states as all in its group",
            (sizes != sizes[:1, :1]).any(axis=1),
        )
        misfits |= scopes.shape[1] != 2
    else:
        needs, misfits = "variables of two states", (sizes != 2).any(axis=1) | (not sizes.size)
    for (row,) in first_of(misfits):
        raise ModelError(f"{label(row)} needs {needs}, but has {sizes[row].tolist()} states")
    return Factors(scopes, values.reshape(-1, 2)).finite(label)
