"""A circuit split by the value of a count. A formula is a count of one.

Two settings of a node's variables that leave the same remainder of the count are alike to all that
is above the node. So each node becomes one node for each remainder, and at the root the remainders
are the count's values. The size grows by the square of the number of remainders at most.
"""

from collections import defaultdict
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tractax.circuits.algebra.formulas import Count, Formula, Remainder, Remainders, Terms
from tractax.circuits.algebra.operands import Model, Shape, circuit_of, operand
from tractax.circuits.algebra.rewriting import wiring_of
from tractax.circuits.circuit import Circuit
from tractax.circuits.structures.assembly import Assembly, Derived, Node
from tractax.circuits.structures.properties import crossing, crossing_error
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.unrolling import unrolled
from tractax.circuits.structures.wiring import LEAF, PRODUCT
from tractax.core.bitsets import Scope, variables_in
from tractax.core.errors import QueryError
from tractax.core.variables import Domain

Split = dict[Remainder, Node]


def restrict(model: Model, formula: Formula) -> Circuit:
    """The model times a formula: states that break it get zero, and the rest keep their weights.

    Every verb then answers given the formula. The size grows with the number of ways in which the
    variables below a node can leave the formula.
    """
    own = operand(model, "a formula")
    return circuit_of(_restricted(own.shape, terms_of(formula)), own.weights, own.families)


def of_formula(formula: Formula, like: Any) -> Circuit:
    """A deterministic circuit without weights, which is one where the formula holds.

    Args:
        like: A structured-decomposable model, with which the result is compatible; or variables,
            declared as for a network, which are then split in halves in their order.
    """
    if isinstance(like, Model):
        shape = operand(like, "a compatible formula").shape
        own = shape.structure if isinstance(shape.structure, Regions) else wiring_of(shape).wiring
        if scopes := crossing(own.sum_scopes, own.sum_scopes):
            raise crossing_error(
                own.domain, scopes, "a compatible formula needs structured decomposability"
            )
        kept = np.flatnonzero(~own.domain.numeric).tolist()
        domain, places = own.domain.subset(kept), {old: new for new, old in enumerate(kept)}
        scopes = {
            sum(1 << places[v] for v in variables_in(s) if v in places) for s in own.sum_scopes
        }
    else:
        domain, scopes = Domain.declare(like), set()
    assembly = Assembly(domain)
    split = _split(
        assembly, _hierarchy(assembly, scopes), domain, terms_of(formula), only_true=True
    )
    return circuit_of(assembly.finished(split.get(1), deterministic=True), np.zeros(0), ())


def with_count(model: Model, count: Count, purpose: str) -> Circuit:
    """The model with one more variable, the last, whose states are the count's values."""
    own = operand(model, purpose)
    return circuit_of(
        _counted(own.shape, count.terms, tuple(count.values.tolist())), own.weights, own.families
    )


def terms_of(formula: Formula) -> Terms:
    if not isinstance(formula, Formula):
        raise QueryError(f"a formula is needed, such as Is(name, state), not {formula!r}")
    return Count(formula).terms


@lru_cache(maxsize=8)
def _restricted(shape: Shape, terms: Terms) -> Derived:
    assembly = Assembly(shape.domain)
    split = _split(
        assembly, unrolled(shape.structure, assembly), shape.domain, terms, only_true=True
    )
    return assembly.finished(split.get(1), deterministic=shape.deterministic, banks=shape.banks)


@lru_cache(maxsize=8)
def _counted(shape: Shape, terms: Terms, values: tuple[int, ...]) -> Derived:
    name = "#" * (1 + max(map(len, shape.domain.index_of)))  # longer than any other
    assembly = Assembly(shape.domain.joined(Domain.declare({name: len(values)})))
    split = _split(assembly, unrolled(shape.structure, assembly), shape.domain, terms)
    last = len(shape.domain)
    root = assembly.sum(
        [
            assembly.product([node, assembly.leaf(last, total - values[0])])
            for total, node in split.items()
        ]
    )
    return assembly.finished(root, deterministic=shape.deterministic, banks=shape.banks)


def _hierarchy(assembly: Assembly, scopes: set[Scope]) -> Node:
    """One in every state, as products that follow these nested scopes."""
    tops: dict[Scope, Node] = {}
    for scope in sorted({*scopes, (1 << len(assembly.domain)) - 1} - {0}, key=int.bit_count):
        inner = [own for own in tops if own & scope]
        tops[scope] = assembly.product([*map(tops.pop, inner), assembly.free(scope ^ sum(inner))])
    return tops.popitem()[1]


def _split(
    assembly: Assembly, root: Node, domain: Domain, terms: Terms, only_true: bool = False
) -> dict[int, Node]:
    """The part of the root at each value of the count. With `only_true`, zero is left out."""
    remainders, starts = Remainders(domain, terms), domain.starts.tolist()
    whole, false = remainders.whole, (remainders.settled, 0) if only_true else None
    # For a scope and a remainder, one setting that leaves it, which stands for all that do.
    settings: dict[tuple[Scope, Remainder], int] = {(0, whole): 0}

    def joined(first: tuple[Scope, Split], second: tuple[Scope, Split]) -> tuple[Scope, Split]:
        scope, products = first[0] | second[0], defaultdict(list)
        for theirs, right in second[1].items():
            setting = settings[second[0], theirs]
            for ours, left in first[1].items():
                if (both := remainders.given(ours, (second[0], setting))) != false:
                    settings.setdefault((scope, both), settings[first[0], ours] | setting)
                    products[both].append(assembly.product([left, right]))
        return scope, {remainder: assembly.sum(own) for remainder, own in products.items()}

    splits: dict[Node, Split] = {None: {}}
    for node in [] if root is None else assembly.below(root):
        scope, children = assembly.scopes[node] & remainders.scope, assembly.children[node]
        if not scope:
            splits[node] = {whole: node}
        elif assembly.kinds[node] == LEAF:
            variable, state = assembly.leaves[node]
            left = remainders.given(whole, (scope, setting := 1 << starts[variable] + state))
            settings.setdefault((scope, left), setting)
            splits[node] = {} if left == false else {left: node}
        elif assembly.kinds[node] == PRODUCT:
            factors = [(assembly.scopes[child] & scope, splits[child]) for child in children]
            rest = [own[whole] for touched, own in factors if not touched]
            _, split = reduce(joined, sorted((x for x in factors if x[0]), key=lambda x: x[0]))
            splits[node] = {left: assembly.product([own, *rest]) for left, own in split.items()}
        else:
            parts = [splits[child] for child in children]
            found = dict.fromkeys(left for part in parts for left in part)
            splits[node] = {
                left: assembly.like(node, [part.get(left) for part in parts]) for left in found
            }
    return {total: node for (_, total), node in splits[root].items()}
