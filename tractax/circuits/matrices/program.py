"""Regions as data for a fixed loop, so that compile time does not grow with the circuit."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tractax.circuits.structures.regions import Regions
from tractax.core.arrays import starts_of

MOST_AT_ONCE = 4

ONES = 0
"""The slot that holds a message of ones, for padding."""


class Shape(NamedTuple):
    leaves: int
    messages: int


class Program(NamedTuple):
    """A region's values, its message, stay in a slot of a buffer until their last use.

    Attributes:
        leaves: The leaves of each product in turn, and then padding. A row has the variable whose
            state picks a row of the table, the table's first row, the leaf's first entry in the
            domain, its number of states, and the table's number. A numeric leaf has no table.
        messages: Likewise, the slots of the regions in each product.
        leaf_starts: Where each product starts in `leaves`.
        opens: Whether each partition is its region's first.
    """

    leaves: Int[Any, "leaves 5"]
    leaf_starts: Int[Any, " products+1"]
    messages: Int[Any, " messages"]
    message_starts: Int[Any, " products+1"]
    targets: Int[Any, " partitions"]
    opens: Bool[Any, " partitions"]


@lru_cache(maxsize=32)
def program_of(regions: Regions) -> Program:
    products = [product for partition in regions.partitions for product in partition]
    leaves = [[~operand for operand in product if operand < 0] for product in products]
    used = [[operand for operand in product if operand >= 0] for product in products]
    slots = _slots(regions)

    variables, is_table = regions.leaf_variables, regions.is_table
    entries = regions.choices.domain.starts[variables]
    entries[~is_table] = regions.choices.entries[regions.leaf_starts[~is_table]]
    sizes = regions.domain.cardinalities[variables]
    rows = np.stack(
        [
            np.where(is_table, variables, -1),
            regions.leaf_starts * is_table,
            entries,
            sizes,
            np.cumsum(is_table) - is_table,
        ],
        1,
    )
    listed = rows[[leaf for own in leaves for leaf in own]]
    return Program(
        np.concatenate([listed, np.zeros((MOST_AT_ONCE, 5), int)]).astype(np.int32),
        starts_of(list(map(len, leaves))).astype(np.int32),
        np.array(
            [slots[region] for own in used for region in own] + [ONES] * MOST_AT_ONCE, np.int32
        ),
        starts_of(list(map(len, used))).astype(np.int32),
        np.array([slots[region] for region in regions.targets], np.int32),
        np.diff(regions.targets, prepend=-1) > 0,
    )


@lru_cache(maxsize=32)
def shapes_of(regions: Regions) -> tuple[list[Shape], Int[np.ndarray, " products"]]:
    """A few shapes that most products are padded to, and the number of each product's.

    A product that fits none has the next number, and takes a slower loop.
    """
    program = program_of(regions)
    counts = np.stack([np.diff(program.leaf_starts), np.diff(program.message_starts)], axis=1)
    kinds, shapes = np.sign(counts) @ [2, 1], []
    for own in (counts[kinds == kind] for kind in (1, 2, 3)):
        if len(own) > len(counts) // 32:
            usual = np.quantile(own, 0.95, axis=0, method="higher").clip(max=MOST_AT_ONCE)
            shapes.append(Shape(*usual.tolist()))
    fits = [(counts <= shape).all(axis=1) for shape in shapes]
    return shapes, np.argmax([*fits, np.ones(len(counts), bool)], axis=0).astype(np.int32)


def _slots(regions: Regions) -> dict[int, int]:
    read = [{x for product in own for x in product if x >= 0} for own in regions.partitions]
    last_use = {region: time for time, own in enumerate(read) for region in own}
    slots, free, top = {}, [], ONES
    for time, target in enumerate(regions.targets.tolist()):
        if target not in slots:
            top += not free
            slots[target] = free.pop() if free else top
        free += [slots[region] for region in read[time] if last_use[region] == time]
    return slots
