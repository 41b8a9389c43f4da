"""The partitions in stages, whose members do not depend on each other, for accelerators."""

import heapq
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from tractax.circuits.structures.regions import Regions

_START_VALUES = 2**20
"""Starting a stage takes about as long as computing so many values in it."""


class Stages(NamedTuple):
    """Each partition has a slot for each of its products, and one for its region's sum so far if
    any region has several. The root's slot follows them, and then one that stands for none.

    Attributes:
        members: The partitions of each stage. One that is short repeats its first.
        receivers: The slots that a member's result goes to. A stage names no real one twice.
        places: Where each partition is among the members.
        span: The slots of a partition.
    """

    members: Int[Any, "stages size"]
    receivers: Int[Any, "stages size fan_out"]
    places: Int[np.ndarray, " partitions"]
    span: int

    @property
    def root(self) -> int:
        return len(self.places) * self.span


def stages_of(regions: Regions, rows: int) -> Stages:
    """The stages that balance their number against their padding."""

    def cost(stages: Stages) -> int:
        return len(stages.members) * _START_VALUES + stages.members.size * rows * regions.width

    sizes = 2 ** np.arange(len(regions.targets).bit_length())
    return min((_stages(regions, int(size)) for size in sizes), key=cost)


def _receivers(regions: Regions) -> tuple[list[list[int]], int]:
    targets, arity = regions.targets.tolist(), regions.arities.shape[1]
    span, readers = arity + (len(set(targets)) < len(targets)), defaultdict(list)
    for number, partition in enumerate(regions.partitions):
        for n, product in enumerate(partition):
            for operand in product:
                readers[operand].append(number * span + n)
    readers[targets[-1]] = [len(targets) * span]
    following = [*targets[1:], None]
    return [
        [(number + 1) * span + arity] if own == then else readers[own]
        for number, (own, then) in enumerate(zip(targets, following, strict=True))
    ], span


@lru_cache(maxsize=128)
def _stages(regions: Regions, size: int) -> Stages:
    """List scheduling: of the partitions that are ready, those farthest from the root go first."""
    (receivers, span), count = _receivers(regions), len(regions.targets)
    heights, awaited = [0] * (count + 1), [0] * (count + 1)
    for number in reversed(range(count)):
        for slot in receivers[number]:
            heights[number] = max(heights[number], 1 + heights[slot // span])
            awaited[slot // span] += 1
    ready, stages = sorted((-heights[n], n) for n in range(count) if not awaited[n]), []
    while ready:
        members, taken, later = [], set(), []
        while ready and len(members) < size:
            _, number = candidate = heapq.heappop(ready)
            if taken.isdisjoint(receivers[number]):
                members.append(number)
                taken.update(receivers[number])
            else:
                later.append(candidate)
        for above in (slot // span for slot in taken):
            awaited[above] -= 1
            if not awaited[above] and above < count:
                later.append((-heights[above], above))
        for candidate in later:
            heapq.heappush(ready, candidate)
        stages.append(members)

    size, places = max(map(len, stages)), np.zeros(count, np.int32)
    padded = np.array([own + own[:1] * (size - len(own)) for own in stages], np.int32)
    slots = np.full((*padded.shape, max(map(len, receivers))), count * span + 1, np.int32)
    for stage, members in enumerate(stages):
        for n, number in enumerate(members):
            slots[stage, n, : len(receivers[number])] = receivers[number]
            places[number] = stage * size + n
    return Stages(padded, slots, places, span)
