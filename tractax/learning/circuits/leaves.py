"""Numeric leaves from weighted values: each becomes the member that matches its mean statistics.

A leaf with a location takes its statistics about that, so data far from zero costs no digits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.circuits.model import bank_numbers, gathered
from tractax.core.arrays import Indices, first_of
from tractax.core.errors import EvidenceError
from tractax.expfam import fitting
from tractax.expfam.distribution import compiled
from tractax.expfam.family import Family, Statistics
from tractax.expfam.image import Image, source_of
from tractax.expfam.numerics.basics import select
from tractax.expfam.values import supported
from tractax.learning.tables import Table

PRIOR_SHARE = 0.01
"""A numeric leaf's prior is rows like its whole column: this many for each unit of pseudocount."""


def statistics(family: Any, values: Float[Any, "*rows leaves"]) -> Statistics:
    """Of each value, for its leaf. Those of a gap are finite."""
    values = supported(family, values)[1]
    if family._location is None:
        return family._statistics(values)
    centre = family.loc
    source = family._backward(values) if isinstance(family, Image) else values
    return source_of(family)._statistics(source - centre)


def _about(family: Any, member: Any) -> Family:
    return member if family._location is None else member._shifted(family.loc)


def matched(
    family: Any, sums: Statistics, counts: Array, *priors: tuple[Array | float, Family]
) -> Family:
    """The leaves for these sums of `statistics`, and so many rows like each prior.

    A leaf for which they have no maximum stays as it is.
    """

    def scaled(statistics: Statistics, factor: Any) -> Statistics:
        return jax.tree.map(lambda x: (x.T * factor).T, statistics)

    for count, prior in priors:
        sums = jax.tree.map(jnp.add, sums, scaled(_about(family, prior)._mean_parameters(), count))
        counts = counts + count
    best = family._from_mean(scaled(sums, 1 / counts), **family._known())
    best = best if family._location is None else best._shifted(-family.loc)
    return _if_valid(best, family)


def _if_valid(found: Family, otherwise: Family) -> Family:
    # On the edge of its range a parameter has no finite logarithm, and could never leave.
    free = [
        c.unconstrain(getattr(found, n)) for n, c in found._constraints().items() if c.unconstrain
    ]
    valid = found._is_valid() & jnp.isfinite(jnp.stack(jnp.broadcast_arrays(*free))).all(axis=0)
    return jax.tree.map(lambda new, old: select(valid, new, old), found, otherwise)


@compiled
def of_columns(family: Family, values: Float[Any, "rows columns"], weights: Array | None) -> Family:
    """For each column, the most likely member; or the one given, if there is none."""
    return _if_valid(fitting._fit(family, values, weights, False, frozenset())[0].model, family)


def near(
    table: Table, owners: Indices, anchors: Float[np.ndarray, " leaves"]
) -> tuple[list[Family], list[Family], Indices]:
    """A leaf of each of these variables, like its column but drawn towards a value.

    Returns:
        A batch of leaves for each family; their columns' members, likewise; and the position of
        each of them among `owners`.
    """
    variables = np.array(list(table.families), int)
    members = [jax.tree.map(lambda x: np.asarray(x)[None], own) for own in table.families.values()]
    banks, leaves, columns, order = bank_numbers(members), [], [], [np.zeros(0, int)]
    for bank in np.unique(banks):
        (family,), own = gathered(members, np.flatnonzero(banks == bank)), variables[banks == bank]
        values = table.states[:, own].astype(jnp.result_type(float))
        _require_supported(table, family, own, values)
        order.append(np.flatnonzero(np.isin(owners, own)))
        columns.append(of_columns(family, values, None)[np.searchsorted(own, owners[order[-1]])])
        leaves.append(_drawn_to(columns[-1], anchors[order[-1]].astype(values.dtype)))
    return leaves, columns, np.concatenate(order)


def _require_supported(
    table: Table, family: Family, variables: Indices, values: np.ndarray
) -> None:
    for row, column in first_of(
        ~np.asarray(compiled(supported)(family, values)[0]) & ~np.isnan(values)
    ):
        raise EvidenceError(
            f"column {table.domain.name(variables[column])!r}, row {row}: {values[row, column]} is "
            f"outside the support of {family._name}"
        )


@compiled
def _drawn_to(column: Any, anchors: Float[Any, " leaves"]) -> Family:
    counts = 1.0 - jnp.isnan(anchors)
    sums = jax.tree.map(lambda x: (x.T * counts).T, statistics(column, anchors))
    return matched(column, sums, counts, (1.0, column))
