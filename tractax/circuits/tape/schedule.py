"""From a plan to a tape: contractions run in waves, each as soon as its operands are made."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from tractax.circuits.plan import Dense, Plan, Sparse, Wires
from tractax.circuits.tape.format import FIRST_INPUT, ONE, ZERO, Tape
from tractax.circuits.tape.pages import shared_pages
from tractax.circuits.tape.tuning import step_shape
from tractax.circuits.tape.writer import Block, Placement, Writer
from tractax.core.arrays import Indices, run_of, starts_of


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


class _Job(NamedTuple):
    """A contraction. The derivative of layer `n` is the layer `~n`.

    Attributes:
        roles: Which rows of `terms` go with the target, the left and the right.
    """

    target: int
    left: int
    right: int
    terms: Sparse | Dense
    roles: tuple[int, int, int]
    maximises: bool


class _Sum(NamedTuple):
    """Listed terms, by address. `then` is given the addresses of the `size` sums."""

    size: int
    targets: Indices
    left: Indices
    right: Indices
    then: Callable[[Placement], None]


@lru_cache(maxsize=16)
def schedule(plan: Plan, goal: Goal) -> Tape:
    """The tape that computes a goal, in time about linear in the number of listed terms."""
    scheduler = _Scheduler(plan, keep=goal.descent is not None)
    upward = [
        _Job(
            c.target, c.left, c.right, c.terms, (0, 1, 2), c.maximises and goal.descent == "largest"
        )
        for c in plan.contractions
    ]
    scheduler.run(upward)
    wired = None if plan.wires is None else _Wired(scheduler, plan.wires)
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


def _downward(upward: Sequence[_Job], wanted: Sequence[int]) -> list[_Job]:
    """The chain rule, for the layers that lie above a wanted input."""
    needed, jobs = set(wanted), []
    for target, left, right, terms, *_ in upward:
        if left in needed:
            jobs.append(_Job(~left, ~target, right, terms, (1, 0, 2), False))
        if right in needed:
            jobs.append(_Job(~right, ~target, left, terms, (2, 0, 1), False))
        if left in needed or right in needed:
            needed.add(target)
    return jobs


class _Scheduler:
    def __init__(self, plan: Plan, keep: bool) -> None:
        self.plan = plan
        self.writer = Writer(*step_shape(plan), FIRST_INPUT + len(plan.leaves), keep)
        self.places: dict[int, Placement] = {
            layer: Block(ONE if source == "one" else FIRST_INPUT + start)
            for layer, (source, start) in enumerate(plan.inputs)
        }
        self.places[~(len(plan.sizes) - 1)] = Block(ONE)
        self.visits = self.waves = 0
        self._sums: defaultdict[tuple[bool, bool], list[_Sum]] = defaultdict(list)
        self._ready: list[_Job] = []
        self._blocked: defaultdict[int, list[_Job]] = defaultdict(list)
        self._parts: defaultdict[int, list[Placement]] = defaultdict(list)
        self._part_counts: Counter[int] = Counter()

    def size(self, layer: int) -> int:
        return int(self.plan.sizes[max(layer, ~layer)])

    def addresses(self, layer: int) -> Indices:
        return self.places[layer][np.arange(self.size(layer))]

    def run(self, jobs: Sequence[_Job]) -> None:
        self._part_counts = Counter(job.target for job in jobs)
        for job in jobs:
            self._enqueue(job)
        while self._ready or self._sums:
            while self._ready:
                self._start(self._ready.pop())
            sums, self._sums = self._sums, defaultdict(list)
            for (weighted, maximises), group in sums.items():
                self._write(group, weighted, maximises)
            self.waves += 1

    def totals(self, asked: np.ndarray, derivatives: Indices) -> Indices:
        """Sum each asked variable's leaves times their derivatives."""
        leaves, places = np.flatnonzero(asked), []
        variables = self.plan.leaf_variables
        terms = variables[leaves], derivatives[leaves], FIRST_INPUT + leaves
        self._sums[False, False].append(_Sum(len(self.plan.domain), *terms, places.append))
        self.run([])
        return places[0][variables]

    def _enqueue(self, job: _Job) -> None:
        missing = [layer for layer in (job.left, job.right) if layer not in self.places]
        (self._blocked[missing[0]] if missing else self._ready).append(job)

    def _made(self, layer: int, place: Placement) -> None:
        self.places[layer] = place
        for job in self._blocked.pop(layer, ()):
            self._enqueue(job)

    def _made_part(self, job: _Job, place: Placement) -> None:
        if self._part_counts[job.target] == 1:
            return self._made(job.target, place)
        parts = self._parts[job.target]
        parts.append(place)
        if len(parts) == self._part_counts[job.target]:
            nodes = np.arange(self.size(job.target))
            terms = np.tile(nodes, len(parts)), np.concatenate([part[nodes] for part in parts])
            self._add(len(nodes), *terms, job.maximises, partial(self._made, job.target))

    def _add(
        self, size: int, targets: Indices, nodes: Indices, maximises: bool, then: Callable
    ) -> None:
        """Queue plain sums of nodes, as sums weighted by one."""
        ones = np.full(len(nodes), ONE, np.int32)
        self._sums[True, maximises].append(_Sum(size, targets, nodes, ones, then))

    def _start(self, job: _Job) -> None:
        inputs = self.plan.inputs
        weighted = 0 <= job.right < len(inputs) and inputs[job.right].source != "leaves"
        if isinstance(job.terms, Dense):
            return self._start_dense(job, job.terms, weighted)
        targets, left, right = (job.terms.positions[role] for role in job.roles)
        terms = targets, self.places[job.left][left], self.places[job.right][right]
        made = partial(self._made_part, job)
        self._sums[weighted, job.maximises].append(_Sum(self.size(job.target), *terms, made))

    def _start_dense(self, job: _Job, terms: Dense, weighted: bool) -> None:
        operands = self._block(job.left, job.maximises), self._block(job.right, job.maximises)
        order = np.argsort(-terms.strides[job.roles[0]], kind="stable")
        shape, strides = terms.shape[order], terms.strides[list(job.roles)][:, order]
        # A target too small to fill its pages keeps some summed axes, for a second sum to finish.
        kept, size = int(np.count_nonzero(strides[0])), self.size(job.target)
        while kept < len(shape) and math.prod(shape[:kept]) < 2 * self.writer.page:
            kept += 1
        block, links = self.writer.dense(
            shape, strides[1:], kept, operands, weighted, job.maximises
        )
        self.visits += links
        self.waves += 1
        nodes = np.arange(math.prod(shape[:kept]))
        if len(nodes) == size:
            return self._made_part(job, block)
        targets = nodes // (len(nodes) // size)
        self._add(size, targets, block[nodes], job.maximises, partial(self._made_part, job))

    def _block(self, layer: int, maximises: bool) -> Block:
        if not isinstance(place := self.places[layer], Block):
            place = self.places[layer] = self.writer.gathered(place, maximises)
            self.visits += 1
        return place

    def _write(self, sums: list[_Sum], weighted: bool, maximises: bool) -> None:
        starts = starts_of([entry.size for entry in sums])
        targets = np.concatenate(
            [entry.targets + s for entry, s in zip(sums, starts, strict=False)]
        )
        # Sorting the position along with the key is several times quicker than a stable argsort.
        order = np.sort(targets.astype(np.int64) << 32 | np.arange(len(targets))) & 0xFFFFFFFF
        left = np.concatenate([entry.left for entry in sums], dtype=np.int32)[order]
        right = np.concatenate([entry.right for entry in sums], dtype=np.int32)[order]
        counts = np.bincount(targets, minlength=starts[-1])
        pieces, addresses = self.writer.listed(counts, left, right, weighted, maximises)
        self.visits += len(sums)

        firsts = starts_of(pieces)
        whole = np.where(pieces == 1, np.append(addresses, ZERO)[firsts[:-1]], ZERO)
        cut_before = starts_of(pieces > 1)
        for entry, start, end in zip(sums, starts, starts[1:], strict=False):
            if cut_before[start] == cut_before[end]:
                entry.then(whole[start:end])
                continue
            owners = run_of(pieces[start:end])
            cut = pieces[start:end][owners] > 1
            parts = addresses[firsts[start] : firsts[end]][cut]
            merge = partial(_merge, entry.then, whole[start:end])
            self._add(entry.size, owners[cut], parts, maximises, merge)

    def tape(self, upward: int, results: list[Indices]) -> Tape:
        """Lay the batches end to end, with their pages shared, and relocate `results` to match."""
        writer, page = self.writer, self.writer.page
        if not writer.batches:  # a circuit that is zero has no terms, but the loop needs a step
            writer.gathered(np.array([ZERO]), False)
        place = (
            np.arange(writer.page_count)
            if writer.keep
            else shared_pages(writer, np.concatenate(results))
        )
        shift = ((place - np.arange(len(place))) * page).astype(np.int32)

        def relocated(addresses: Indices) -> Indices:
            return addresses + shift[addresses // page]

        kinds = sorted({batch.kind for batch in writer.batches})
        step_starts = starts_of([len(batch.pages) for batch in writer.batches])
        pattern_starts = 1 + starts_of([2 * batch.patterns.shape[1] for batch in writer.batches])
        patterns = np.zeros((pattern_starts[-1], page), np.int32)  # the first is for padding
        shape = (step_starts[-1], 2, max(kind.fan_in for kind in kinds))
        pattern_of, bases = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        for number, batch in enumerate(writer.batches):
            steps, fan_in = slice(*step_starts[number : number + 2]), batch.kind.fan_in
            for side, own in enumerate(batch.patterns):
                first = pattern_starts[number] + side * len(own)
                base, moves = batch.bases[:, side], not (side and batch.kind.weighted)
                patterns[first : first + len(own)] = (
                    relocated(own) if moves and not batch.relative else own
                )
                bases[steps, side, :fan_in] = relocated(base) if moves else base
                pattern_of[steps, side, :fan_in] = first + batch.pattern_of
        root, *derivatives = (relocated(addresses).astype(np.int32) for addresses in results)
        return Tape(
            tuple(kinds),
            np.repeat([kinds.index(b.kind) for b in writer.batches], np.diff(step_starts)).astype(
                np.int32
            ),
            place[np.concatenate([batch.pages for batch in writer.batches])].astype(np.int32),
            patterns,
            pattern_of,
            bases,
            upward,
            int(place.max() + 1) * page,
            int(root[0]),
            *derivatives,
            visits=self.visits,
            depth=self.waves,
        )


class _Wired:
    """Runs `Wires` a layer at a time, with the address of every node and of its derivative."""

    def __init__(self, scheduler: _Scheduler, wires: Wires) -> None:
        self.scheduler, self.wires, self.plan = scheduler, wires, scheduler.plan
        self.starts, self.inputs = starts_of(self.plan.sizes), len(self.plan.inputs)
        self.values = np.zeros(self.starts[-1], np.int32)
        self.is_weight = np.zeros(self.starts[-1], bool)
        for layer, (source, _) in enumerate(self.plan.inputs):
            self.values[self._nodes(layer)] = scheduler.addresses(layer)
            self.is_weight[self._nodes(layer)] = source == "weights"

    def _nodes(self, layer: int) -> slice:
        return slice(*self.starts[layer : layer + 2])

    def _summed(self, layer: int, terms: Sequence[Indices], kinds: Indices) -> list[Indices]:
        """For each kind of term, `2 * weighted + maximises`, the addresses of its sums."""
        (targets, left, right), size, parts = terms, self.scheduler.size(layer), []
        for kind in np.unique(kinds):
            own = kinds == kind
            listed = _Sum(
                size, targets[own] - self.starts[layer], left[own], right[own], parts.append
            )
            self.scheduler._sums[bool(kind & 2), bool(kind & 1)].append(listed)
        self.scheduler.run([])
        return parts or [np.zeros(size, np.int32)]

    def upward(self, maximises: bool) -> None:
        scheduler, first = self.scheduler, self.starts[self.inputs]
        visits, ends = (
            np.zeros(self.starts[-1], int),
            np.searchsorted(self.wires.positions[0], self.starts),
        )
        for layer in range(self.inputs, len(self.plan.sizes)):
            targets, left, right = self.wires.positions[:, ends[layer] : ends[layer + 1]]
            kinds = 2 * self.is_weight[right] + (self.wires.maximises[targets - first] & maximises)
            waves, terms = scheduler.waves, (targets, self.values[left], self.values[right])
            # A node has terms of one kind, and is at `ZERO` among the sums of the others.
            places = np.sum(self._summed(layer, terms, kinds), axis=0, dtype=np.int32)
            scheduler.places[layer] = self.values[self._nodes(layer)] = places
            np.maximum.at(visits, targets, visits[left] + visits[right] + scheduler.waves - waves)
        scheduler.visits = int(visits[-1])

    def downward(self, wanted: Sequence[int]) -> None:
        """Each term is read twice more: for its left operand's derivative, and for its right's."""
        scheduler, (targets, left, right) = self.scheduler, self.wires.positions
        operands, others = np.concatenate([left, right]), np.concatenate([right, left])
        order = np.argsort(operands, kind="stable")
        operands, parents, others = operands[order], np.tile(targets, 2)[order], others[order]
        ends, derivatives = np.searchsorted(operands, self.starts), np.zeros_like(self.values)
        derivatives[-1] = ONE
        for layer in [*range(len(self.plan.sizes) - 2, self.inputs - 1, -1), *wanted]:
            own, places = slice(*ends[layer : layer + 2]), derivatives[self._nodes(layer)]
            terms = operands[own], derivatives[parents[own]], self.values[others[own]]
            parts = np.array(self._summed(layer, terms, 2 * self.is_weight[others[own]]))
            places[:] = parts.sum(axis=0)
            if len(both := np.flatnonzero((parts != ZERO).sum(axis=0) > 1)):
                terms = np.tile(np.arange(len(both)), 2), parts[:, both].ravel()
                scheduler._add(len(both), *terms, False, partial(places.__setitem__, both))
                scheduler.run([])
            scheduler.places[~layer] = places


def _merge(then: Callable[[Placement], None], uncut: Indices, cut: Indices) -> None:
    then(np.where(cut == ZERO, uncut, cut))
