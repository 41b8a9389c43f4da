"""Weighted sums of circuits."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tractax.circuits import queries
from tractax.circuits.algebra.operands import Model, as_circuit, circuit_of, operand
from tractax.circuits.circuit import Circuit
from tractax.circuits.model import SumProduct, bank_numbers, gathered, log_weights
from tractax.circuits.structures.assembly import Assembly
from tractax.circuits.structures.choices import Choices
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.unrolling import unrolled
from tractax.core.arrays import starts_of
from tractax.core.errors import ModelError, listing
from tractax.core.evidence import Evidence, is_known
from tractax.core.zeros import log_product


def mixture(models: Sequence[Model], weights: Any = None) -> Circuit:
    """The distribution that picks one of these at random, by default with equal chances.

    They have the same variables. Layered circuits of one width stay layered, and as quick.
    """
    if not (circuits := list(map(as_circuit, models))):
        raise ModelError("a mixture needs at least one circuit")
    for circuit in circuits[1:]:
        circuits[0].domain.joined(circuit.domain)
        if odd := circuit.domain.index_of.keys() ^ circuits[0].domain.index_of.keys():
            raise ModelError(f"only some of the mixture's circuits have {listing(sorted(odd))}")
    logs = log_weights(weights, len(circuits), normalised=True)
    if is_known(logs):
        circuits, logs = (
            [c for c, x in zip(circuits, logs, strict=True) if x > -np.inf],
            logs[logs > -np.inf],
        )
    forms = {
        isinstance(own := c.structure, Regions) and (own.width, own.arities.shape[1], c.variables)
        for c in circuits
    }
    is_layered = len(forms) == 1 and all(forms) and is_known(logs)
    return _of_regions(circuits, logs) if is_layered else _of_nodes(circuits, jnp.asarray(logs))


def _of_nodes(circuits: list[Circuit], logs: Float[Array, " circuits"]) -> Circuit:
    operands = [operand(circuit, "a mixture") for circuit in circuits]
    weights = starts_of([own.shape.weight_count for own in operands]).tolist()
    densities = starts_of([len(own.shape.banks) for own in operands]).tolist()
    assembly = Assembly(circuits[0].domain)
    roots = [
        unrolled(own.shape.structure, assembly, *firsts)
        for own, *firsts in zip(operands, weights, densities, strict=False)
    ]
    root = assembly.sum(roots, range(weights[-1], weights[-1] + len(roots)))
    if not (normalised := all(getattr(c.structure, "normalised", False) for c in circuits)):
        totals = [queries.log_partition(c, Evidence.of_nothing(c.plan.domain)) for c in circuits]
        logs = jnp.asarray(log_product(logs, -jnp.stack(totals)))
    families = [family for own in operands for family in own.families]
    derived = assembly.finished(root, normalised=normalised, banks=bank_numbers(families))
    return circuit_of(
        derived, jnp.concatenate([*(own.weights for own in operands), logs]), families
    )


def _of_regions(circuits: list[Circuit], logs: Any) -> Circuit:
    """The circuits end to end, and then all the partitions of their roots as one region."""
    models: list[Any] = [circuit.model for circuit in circuits]
    families = [family for model in models for family in model.families]
    order = np.argsort(bank_numbers(families), kind="stable")
    places, first = np.argsort(order), models[0].structure
    regions = leaves = rows = densities = 0
    inner, roots, starts, tables = [], [], [], []
    for model, log in zip(models, logs, strict=True):
        own, (matrices, table) = model.structure, model.log_arrays()
        root, split = own.targets[-1], int(own.runs[0][:-1].sum())
        for target, partition in zip(own.targets, own.partitions, strict=True):
            moved = [
                [x - leaves if x < 0 else x + regions for x in product] for product in partition
            ]
            (roots if target == root else inner).append((target + regions, moved))
        is_density = ~own.is_table
        starts.append(own.leaf_starts + rows)
        starts[-1][is_density] = places[own.leaf_starts[is_density] + densities]
        tables.append((matrices[:split], matrices[split:] + float(log), table))
        regions, leaves, rows = regions + root, leaves + len(own.leaf_variables), rows + len(table)
        densities += len(own.choices.owners)
    owners = np.concatenate([model.structure.choices.owners for model in models])[order]
    structure = Regions.of(
        Choices(first.domain, owners),
        first.width,
        np.concatenate([model.structure.leaf_variables for model in models]),
        np.concatenate(starts),
        [*inner, *((regions, partition) for _, partition in roots)],
    )
    below, above, tables = zip(*tables, strict=True)
    logits = jnp.concatenate([*below, *above]), jnp.concatenate(tables)
    return Circuit(SumProduct.of(structure, logits, gathered(families, order)))
