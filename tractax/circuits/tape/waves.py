"""Writing contractions in waves, each as soon as its operands are made."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tractax.circuits.plan import Dense, Plan, Sparse
from tractax.circuits.tape.format import FIRST_INPUT, ONE, ZERO, Tape
from tractax.circuits.tape.pages import shared_pages
from tractax.circuits.tape.tuning import StepShape
from tractax.circuits.tape.writer import Block, Placement, Writer
from tractax.core.arrays import Indices, run_of, starts_of

Terms = tuple[Indices, Indices, Indices]


class Job(NamedTuple):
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


class Scheduler:
    def __init__(self, plan: Plan, shape: StepShape, keep: bool) -> None:
        self.plan = plan
        self.writer = Writer(*shape, FIRST_INPUT + len(plan.leaves), keep)
        self.places: dict[int, Placement] = {
            layer: Block(ONE if source == "one" else FIRST_INPUT + start)
            for layer, (source, start) in enumerate(plan.inputs)
        }
        self.places[~(len(plan.sizes) - 1)] = Block(ONE)
        self.visits = self.waves = 0
        self._sums: defaultdict[tuple[bool, bool], list[_Sum]] = defaultdict(list)
        self._ready: list[Job] = []
        self._blocked: defaultdict[int, list[Job]] = defaultdict(list)
        self._parts: defaultdict[int, list[Placement]] = defaultdict(list)
        self._part_counts: Counter[int] = Counter()

    def size(self, layer: int) -> int:
        return int(self.plan.sizes[max(layer, ~layer)])

    def addresses(self, layer: int) -> Indices:
        return self.places[layer][np.arange(self.size(layer))]

    def run(self, jobs: Sequence[Job]) -> None:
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
        self.queue(terms, len(self.plan.domain), False, False, places.append)
        self.run([])
        return places[0][variables]

    def _enqueue(self, job: Job) -> None:
        missing = [layer for layer in (job.left, job.right) if layer not in self.places]
        (self._blocked[missing[0]] if missing else self._ready).append(job)

    def _made(self, layer: int, place: Placement) -> None:
        self.places[layer] = place
        for job in self._blocked.pop(layer, ()):
            self._enqueue(job)

    def _made_part(self, job: Job, place: Placement) -> None:
        if self._part_counts[job.target] == 1:
            return self._made(job.target, place)
        parts = self._parts[job.target]
        parts.append(place)
        if len(parts) == self._part_counts[job.target]:
            nodes = np.arange(self.size(job.target))
            terms = np.tile(nodes, len(parts)), np.concatenate([part[nodes] for part in parts])
            self.add(len(nodes), *terms, job.maximises, partial(self._made, job.target))

    def queue(
        self, terms: Terms, size: int, weighted: bool, maximises: bool, then: Callable
    ) -> None:
        """So many sums of listed products, for the next wave."""
        self._sums[weighted, maximises].append(_Sum(size, *terms, then))

    def add(
        self, size: int, targets: Indices, nodes: Indices, maximises: bool, then: Callable
    ) -> None:
        """Queue plain sums of nodes, as sums weighted by one."""
        ones = np.full(len(nodes), ONE, np.int32)
        self.queue((targets, nodes, ones), size, True, maximises, then)

    def _start(self, job: Job) -> None:
        inputs = self.plan.inputs
        weighted = 0 <= job.right < len(inputs) and inputs[job.right].source != "leaves"
        if isinstance(job.terms, Dense):
            return self._start_dense(job, job.terms, weighted)
        targets, left, right = (job.terms.positions[role] for role in job.roles)
        terms = targets, self.places[job.left][left], self.places[job.right][right]
        made = partial(self._made_part, job)
        self.queue(terms, self.size(job.target), weighted, job.maximises, made)

    def _start_dense(self, job: Job, terms: Dense, weighted: bool) -> None:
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
        self.add(size, targets, block[nodes], job.maximises, partial(self._made_part, job))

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
            self.add(entry.size, owners[cut], parts, maximises, merge)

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


def _merge(then: Callable[[Placement], None], uncut: Indices, cut: Indices) -> None:
    then(np.where(cut == ZERO, uncut, cut))
