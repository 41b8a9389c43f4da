"""The parameters of a circuit that was written or learned."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.circuits.structures.choices import Choices
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.wiring import Wiring
from tractax.core.arrays import AnyArray, Indices, as_floats, is_traced, run_of, starts_of
from tractax.core.errors import ModelError, listing
from tractax.core.variables import Domain
from tractax.core.zeros import log, log_normalised
from tractax.expfam.family import Family
from tractax.expfam.optimisation.unconstrained import Unconstrained, constrain, unconstrain
from tractax.graphs.network import ROW_TOLERANCE


class SumProduct(eqx.Module):
    """A static structure, and float leaves that any optimiser may step.

    Attributes:
        logits: The log weights; in a normalised circuit, up to a constant for each sum.
        banks: The densities at the leaves, a batch for each family.
    """

    structure: Wiring | Regions = eqx.field(static=True)
    logits: tuple[Float[Array, "..."], ...]
    banks: tuple[Unconstrained, ...] = ()

    @staticmethod
    def of(
        structure: Wiring | Regions, logits: Sequence[AnyArray], families: Sequence[Family]
    ) -> SumProduct:
        _require_one_measure(structure.choices, families)
        arrays = tuple(
            jnp.asarray(x, x.dtype if isinstance(x, jax.Array) else float) for x in logits
        )
        return SumProduct(structure, arrays, unconstrain(tuple(families)))

    @property
    def domain(self) -> Domain:
        return self.structure.domain

    @property
    def normalised(self) -> bool:
        return self.structure.normalised

    @property
    def layout(self) -> Wiring | Regions:
        return self.structure

    @property
    def families(self) -> tuple[Family, ...]:
        """The densities at the leaves."""
        return constrain(self.banks)

    def checked_logits(self) -> list[Float[Array, "..."]]:
        if self.logits[0].ndim != 1 + isinstance(self.structure, Regions):
            raise ModelError("this is a stack of circuits; map over it with jax.vmap")
        return [jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)) for x in self.logits]

    def log_arrays(self) -> list[Float[Array, "..."]]:
        """The log weights, in the shapes of `logits`."""
        logits = self.checked_logits()
        return (
            list(map(log_normalised, logits, self.structure.runs, strict=True))
            if self.normalised
            else logits
        )

    def log_weights(self) -> Float[Array, " P"]:
        return jnp.concatenate([array.ravel() for array in self.log_arrays()])

    def with_logits(self, logits: Sequence[Array]) -> SumProduct:
        return dataclasses.replace(self, logits=tuple(logits))


def log_weights(weights: Any, count: int, normalised: bool) -> Any:
    """The checked weights of a sum of so many terms, as logarithms. By default they are equal."""
    try:
        weights = as_floats(
            np.full(count, 1 / count if normalised else 1) if weights is None else weights
        )
    except TypeError, ValueError:
        raise ModelError("the weights are not numbers") from None
    if weights.shape != (count,):
        raise ModelError(f"there are {count} terms, but weights of the shape {weights.shape}")
    if isinstance(weights, np.ndarray):
        if not ((weights >= 0) & (weights < np.inf)).all():
            raise ModelError(f"a weight is negative or not finite: {listing(weights.tolist())}")
        if normalised and abs(weights.sum() - 1) > ROW_TOLERANCE:
            raise ModelError(
                f"the weights add up to {weights.sum():.6g}, not 1: {listing(weights.tolist())}"
            )
    return log(weights)


def _require_one_measure(choices: Choices, families: Sequence[Family]) -> None:
    if len(families) > 1:
        sizes = [own.batch_shape[0] for own in families]
        are_counts = np.repeat([own.support.unconstrain is None for own in families], sizes)
        for variable in np.intersect1d(choices.owners[are_counts], choices.owners[~are_counts])[:1]:
            raise ModelError(
                f"{choices.original.name(variable)!r} has leaves of counts and of real numbers, "
                "and a probability cannot be added to a density"
            )


def bank_numbers(families: Sequence[Family]) -> Indices:
    """For each member of these batches, the number of its family among the distinct ones."""
    kinds = list(dict.fromkeys(map(type, families)))
    sizes = [family.batch_shape[0] for family in families]
    return np.array([kinds.index(type(family)) for family in families], int)[run_of(sizes)]


def gathered(families: Sequence[Family], members: Indices) -> list[Family]:
    """Some members of these batches, as a batch for each family. They are in order of bank."""
    banks, found = bank_numbers(families), []
    firsts = banks[starts_of([family.batch_shape[0] for family in families])[:-1]]
    for bank in np.unique(banks[members]):
        own = [family for family, number in zip(families, firsts, strict=True) if number == bank]
        places = np.cumsum(banks == bank)[members[banks[members] == bank]] - 1
        numpy: Any = jnp if is_traced(own) else np
        found.append(jax.tree.map(lambda *x, n=numpy, at=places: n.concatenate(x)[at], *own))
    return found
