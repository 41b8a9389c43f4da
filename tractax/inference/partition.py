"""A graph cut into blocks that circuits can solve, for block Gibbs and structured mean field.

Each factor leaves on each block a smaller factor, on the variables that it has there. Its table is
the whole one, averaged over what the other blocks believe; a draw is a belief in one state.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.cluster.hierarchy import DisjointSet

from tractax.circuits.circuit import Circuit
from tractax.circuits.compile import compile
from tractax.core.arrays import Indices, run_of, small, starts_of, take
from tractax.core.errors import QueryError
from tractax.core.evidence import Evidence, gaps_of
from tractax.core.reductions import finite
from tractax.core.variables import Domain, Name, name_sets
from tractax.graphs.factor_graph import FactorGraph
from tractax.graphs.model import GraphicalModel
from tractax.graphs.skeleton import Listing, Skeleton, table_strides
from tractax.graphs.structure import Structure

Blocks = Literal["trees"] | Sequence[Sequence[Name]] | None

_PENALTY = 1000
"""Within a block a zero costs so many times its largest potential, and not infinitely much, so that
a block that cannot avoid one still moves."""


class Part(eqx.Module):
    """Attributes:
    variables, states: Its own, in the whole graph's domain.
    cells: For each row of the listing, its entry in this part's tables, or one past the end.
    terms: The listing's terms in this part: their rows, and their states in the domain.
    """

    structure: Structure = eqx.field(static=True)
    variables: Indices
    states: Indices
    cells: Indices
    terms: Indices

    def shares(self, probs: Float[Array, " states"]) -> Float[Array, " rows"]:
        """The chance of each row's states in this part, if its variables are independent."""
        logs = jnp.log(jnp.where(probs > 0, probs, 1))
        both = take(jnp.stack([logs, probs == 0], axis=1), self.terms[1])
        sums = jax.ops.segment_sum(both, self.terms[0], len(self.cells), indices_are_sorted=True)
        return jnp.where(sums[:, 1] > 0, 0, jnp.exp(sums[:, 0]))

    def averaged(
        self, logs: Float[Array, " rows"], others: Float[Array, " rows"], fields: Array
    ) -> Array:
        both = jnp.stack([finite(logs), logs == -jnp.inf], axis=1) * others[:, None]
        sums = jax.ops.segment_sum(both, self.cells, len(self.structure.support))
        largest = abs(sums[:, 0]).max(initial=0) + abs(finite(fields)).max()
        return sums[:, 0] - jax.lax.stop_gradient(_PENALTY * (1 + largest)) * (sums[:, 1] > 0)

    def circuit(self, tables: Array, fields: Array) -> tuple[Circuit, Evidence]:
        """`fields` are its own."""
        domain = self.structure.domain
        evidence = Evidence(domain, gaps_of(domain), fields)
        return compile(FactorGraph(self.structure, tables)), evidence


class Partition(NamedTuple):
    """`entries` has that of each row of a listing of the factors on several variables."""

    parts: tuple[Part, ...]
    entries: Indices

    def between(self, entries: Array) -> Array:
        """The tables, with only the zeros of the factors that span blocks."""
        spans = sum(part.cells < len(part.structure.support) for part in self.parts) > 1
        is_kept = jnp.zeros(len(entries), bool).at[self.entries].max(spans)
        return jnp.where(is_kept, entries, finite(entries))


def checked_blocks(blocks: Any) -> Any:
    is_named = blocks is None or (isinstance(blocks, str) and blocks == "trees")
    return blocks if is_named else name_sets(blocks, "blocks, unless it is 'trees',")


def partition_of(graph: GraphicalModel, blocks: Blocks) -> Partition | None:
    if blocks is None:
        return None
    given = () if isinstance(blocks, str) else tuple(map(graph.domain.indices, blocks))
    return _partition(graph.skeleton, given)


@lru_cache(maxsize=4)
def _partition(skeleton: Skeleton, given: tuple[tuple[int, ...], ...]) -> Partition:
    structure = skeleton.structure
    listing, entries = skeleton.listed(np.flatnonzero(structure.arities > 1))
    labels = np.full(len(structure.domain), -1)
    for number, block in enumerate(map(list, given)):
        for v in (v for v in block if labels[v] >= 0):
            raise QueryError(f"variable {structure.domain.name(v)!r} is in two blocks")
        labels[block] = number
    _fill_with_forests(structure, labels)
    parts = (_part(structure, listing, labels == own) for own in np.unique(labels))
    return Partition(tuple(parts), small(entries))


def _fill_with_forests(structure: Structure, labels: Indices) -> None:
    """Each new block takes every variable left that closes no loop in it.

    Those beside zeros go first, since zeros between blocks hold them fast.
    """
    is_tied = np.zeros(len(labels), bool)
    is_tied[structure.scope_variables[structure.has_zeros.repeat(structure.arities)]] = True
    count, factors = len(labels), [[] for _ in labels]
    for v, factor in zip(structure.scope_variables, run_of(structure.arities), strict=True):
        factors[v].append(count + int(factor))
    while len(left := np.flatnonzero(labels < 0)):
        label, trees = labels.max() + 1, DisjointSet(range(count + structure.factor_count))
        for v in left[np.argsort(~is_tied[left], kind="stable")].tolist():
            if len({trees[own] for own in factors[v]}) == len(factors[v]):
                labels[v] = label
                for own in factors[v]:
                    trees.merge(v, own)


def _part(structure: Structure, listing: Listing, is_in: np.ndarray) -> Part:
    domain, members = structure.domain, structure.scope_variables
    variables, factors = np.flatnonzero(is_in), run_of(structure.arities)
    is_kept = is_in[members] & (structure.arities[factors] > 1)
    strides = table_strides(structure, is_kept)
    touched, firsts, arities = np.unique(factors[is_kept], return_index=True, return_counts=True)
    starts = starts_of((strides * domain.cardinalities[members])[is_kept][firsts])
    own = Structure(
        Domain(domain.cardinalities[variables]),
        starts_of(arities),
        np.searchsorted(variables, members[is_kept]),
        np.arange(len(touched)),
        starts,
        np.ones(starts[-1], bool),
    )
    offsets = np.full(structure.factor_count, starts[-1])
    offsets[touched] = starts[:-1]
    cells = offsets[listing.factors] + listing.summed(listing.states * strides[listing.slots])
    terms = np.stack([listing.rows, domain.starts[members[listing.slots]] + listing.states])
    arrays = variables, domain.entries(variables), cells, terms[:, is_kept[listing.slots]]
    return Part(own, *map(small, arrays))
