"""From a plan to a tape: the pass up, and the part of the pass down that a goal needs."""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from tractax.circuits.plan import Plan
from tractax.circuits.tape.format import Tape
from tractax.circuits.tape.tuning import StepShape, step_shape
from tractax.circuits.tape.waves import Job, Scheduler
from tractax.circuits.tape.wires import Wired


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a tape must leave in the buffer, besides the circuit's value.

    Attributes:
        variables: The derivatives of these variables' indicators.
        weights: The derivatives of the weights.
        descent: Every node, for a walk down from the root to the largest term or a random one.
    """

    variables: frozenset[int] = frozenset()
    weights: bool = False
    descent: Literal["largest", "random"] | None = None


def schedule(plan: Plan, goal: Goal) -> Tape:
    """The tape that computes a goal, in time about linear in the number of listed terms."""
    return _schedule(plan, goal, step_shape(plan))


@lru_cache(maxsize=16)
def _schedule(plan: Plan, goal: Goal, shape: StepShape) -> Tape:
    scheduler = Scheduler(plan, shape, keep=goal.descent is not None)
    upward = [
        Job(
            c.target, c.left, c.right, c.terms, (0, 1, 2), c.maximises and goal.descent == "largest"
        )
        for c in plan.contractions
    ]
    scheduler.run(upward)
    wired = None if plan.wires is None else Wired(scheduler, plan.wires)
    if wired:
        wired.upward(goal.descent == "largest")
    upward_steps = sum(len(batch.pages) for batch in scheduler.writer.batches)

    asked = np.isin(plan.leaf_variables, list(goal.variables))
    asked[plan.indicator_count :] = False
    wanted = [
        layer
        for layer, (source, start) in enumerate(plan.inputs)
        if (source == "weights" and goal.weights)
        or (source == "leaves" and asked[start : start + plan.sizes[layer]].any())
    ]
    scheduler.run(_downward(upward, wanted))
    if wired and wanted:
        wired.downward(wanted)
    derivatives = {"leaves": np.zeros_like(plan.leaves), "weights": np.zeros_like(plan.weights)}
    for layer in wanted:
        source, start = plan.inputs[layer]
        if ~layer in scheduler.places:
            derivatives[source][start : start + plan.sizes[layer]] = scheduler.addresses(~layer)
    totals = scheduler.totals(asked, derivatives["leaves"])
    root = scheduler.addresses(len(plan.sizes) - 1)
    return scheduler.tape(
        upward_steps, [root, derivatives["leaves"], totals, derivatives["weights"]]
    )


def _downward(upward: Sequence[Job], wanted: Sequence[int]) -> list[Job]:
    """The chain rule, for the layers that lie above a wanted input."""
    needed, jobs = set(wanted), []
    for target, left, right, terms, *_ in upward:
        if left in needed:
            jobs.append(Job(~left, ~target, right, terms, (1, 0, 2), False))
        if right in needed:
            jobs.append(Job(~right, ~target, left, terms, (2, 0, 1), False))
        if left in needed or right in needed:
            needed.add(target)
    return jobs
