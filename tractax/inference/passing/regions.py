"""A region graph as a graph of its own: outer regions are factors, and inner ones variables."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float
lazy import networkx

from tractax.core.arrays import Indices, ranges, small, starts_of
from tractax.core.errors import QueryError, TooLarge, listing
from tractax.core.variables import Domain
from tractax.graphs.skeleton import Skeleton, entry_under
from tractax.graphs.structure import Structure
from tractax.inference.passing.rules import Nested

Region = frozenset[int]

_LOOP_STATES, _MOST_REGIONS, _MOST_ENTRIES, _MOST_KINDS = 4096, 200_000, 2**26, 256


class RegionGraph(eqx.Module):
    """Attributes:
    sources, targets: The graph's entries, and the outer regions' entries that they add to.
    powers: For each inner region, one over its counting number plus its number of outer regions.
    """

    sources: Indices
    targets: Indices
    powers: Float[np.ndarray, " inner"]
    size: int = eqx.field(static=True)


class _Regions(defaultdict[int, set[Region]]):
    """The regions that hold each variable."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        super().__init__(set)
        for region in regions:
            self.add(region)

    def add(self, region: Region) -> None:
        for v in region:
            self[v].add(region)

    def holding(self, region: Region) -> list[Region]:
        return [own for own in min((self[v] for v in region), key=len) if region <= own]


@lru_cache(maxsize=4)
def region_graph(
    skeleton: Skeleton, given: tuple[tuple[int, ...], ...] | None
) -> tuple[Skeleton, RegionGraph]:
    """Its first variables are those of the graph."""
    structure, sizes = skeleton.structure, skeleton.structure.domain.cardinalities.tolist()
    factors = {f: structure.scope(f) for f in np.flatnonzero(structure.arities > 1).tolist()}
    scopes = set(map(frozenset, factors.values()))
    chosen = _loops(scopes, sizes) if given is None else map(frozenset, given)
    outer, above = [], _Regions()
    for region in sorted({*chosen, *scopes}, key=lambda own: (-len(own), sorted(own))):
        if len(region) > 1 and not above.holding(region):
            outer.append(region)
            above.add(region)
    counts = [math.prod(sizes[v] for v in region) for region in outer]
    if sum(counts) > _MOST_ENTRIES:
        raise TooLarge(f"the regions have {sum(counts):.3g} states; the limit is {_MOST_ENTRIES:,}")
    singles = [frozenset([v]) for v in range(len(sizes))]
    inner = singles + sorted((_intersections(outer) | scopes) - {*outer, *singles}, key=sorted)
    widths = [math.prod(sizes[v] for v in region) for region in inner]
    members: dict[Region, list] = {region: [] for region in outer}
    for number, region in enumerate(inner):
        for own in above.holding(region):
            axes = tuple(n for n, v in enumerate(sorted(own)) if v in region)
            members[own].append((widths[number], axes, number))
    rules: dict[Nested, int] = {}
    rule_of, neighbours = [], []
    for region, own in members.items():
        _, axes, numbers = zip(*sorted(own), strict=True)
        rule = Nested(tuple(sizes[v] for v in sorted(region)), axes)
        rule_of.append(rules.setdefault(rule, len(rules)))
        neighbours.append(numbers)
    if len(rules) > _MOST_KINDS:
        raise TooLarge(
            f"the regions have {len(rules):,} shapes, each of which would be compiled; the limit "
            f"is {_MOST_KINDS}. Give fewer regions=, or use BeliefPropagation"
        )
    starts = starts_of(counts)
    graph = Structure(
        Domain(np.array(widths)),
        starts_of(list(map(len, neighbours))),
        np.fromiter(itertools.chain(*neighbours), np.int64),
        np.arange(len(outer)),
        starts,
        np.ones(starts[-1], bool),
    )
    numbers = {region: number for number, region in enumerate(outer)}
    homes = [min(numbers[x] for x in above.holding(frozenset(own))) for own in factors.values()]
    sources = _sources(skeleton, list(factors), [sorted(outer[home]) for home in homes])
    targets = ranges(starts[homes], np.diff(starts)[homes])
    powers = _powers(structure.domain, inner, above)
    regions = RegionGraph(small(sources), small(targets), powers, int(starts[-1]))
    return Skeleton(graph, np.array(rule_of, int), tuple(rules)), regions


def _loops(scopes: set[Region], sizes: list[int]) -> list[Region]:
    graph: Any = networkx.Graph(pair for own in scopes for pair in itertools.combinations(own, 2))
    loops = list(itertools.islice(networkx.chordless_cycles(graph, 4), _MOST_REGIONS + 1))
    if len(loops) > _MOST_REGIONS:
        raise TooLarge(f"the graph has over {_MOST_REGIONS:,} short loops; choose its regions=")
    return [frozenset(own) for own in loops if math.prod(sizes[v] for v in own) <= _LOOP_STATES]


def _intersections(outer: list[Region]) -> set[Region]:
    """Of two outer regions or more, where they have several variables."""
    by_pair, found, fresh = defaultdict(list), set(), set(outer)
    for region in outer:
        for pair in itertools.combinations(sorted(region), 2):
            by_pair[pair].append(region)
    while fresh:
        found |= fresh
        fresh = {
            region & own
            for region in fresh
            for pair in itertools.combinations(sorted(region), 2)
            for own in by_pair[pair]
        } - found
    return found


def _powers(domain: Domain, inner: list[Region], outer: _Regions) -> Float[np.ndarray, " inner"]:
    """Counting numbers make the regions above and at each one count it once."""
    counts, larger, totals = {}, _Regions(), {}
    for region in sorted(inner, key=len, reverse=True):
        totals[region] = 1 - sum(counts[own] for own in larger.holding(region))
        if totals[region] <= 0:
            raise QueryError(
                f"these regions count {listing(map(domain.name, sorted(region)))} too negatively "
                "for messages to be defined; give other regions="
            )
        counts[region] = totals[region] - len(outer.holding(region))
        larger.add(region)
    return 1 / np.array([totals[region] for region in inner])


def _sources(skeleton: Skeleton, factors: list[int], homes: list[list[int]]) -> Indices:
    """Each factor's entry at each joint state of its region."""
    structure, strides, rules = skeleton.structure, skeleton.strides, skeleton.factor_rules
    found = [np.zeros(0, np.int64)]
    for factor, home in zip(factors, homes, strict=True):
        states = np.indices(structure.domain.cardinalities[home].tolist()).reshape(len(home), -1)
        own = states[[home.index(v) for v in structure.scope(factor)]]
        total = strides[slice(*structure.scope_starts[factor : factor + 2])] @ own
        start = structure.table_starts[structure.table_of[factor]]
        found.append(start + entry_under(skeleton.rules[rules[factor]], total))
    return np.concatenate(found)
