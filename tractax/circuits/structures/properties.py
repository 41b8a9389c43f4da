"""The properties that make questions tractable. Each check gives the first flaw that it finds."""

import itertools
from functools import lru_cache
from typing import NamedTuple

from tractax.circuits.structures.pairing import Factors, step
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.support import Supports
from tractax.circuits.structures.wiring import LEAF, OR, PRODUCT, SUM, Wiring, named
from tractax.core.bitsets import Scope, scope_of
from tractax.core.errors import MissingProperty
from tractax.core.recursion import Recursion, memoised
from tractax.core.variables import Domain

_PATIENCE = 200_000
"""Steps, beyond a few for each edge, after which the search for a shared state gives up."""


class Flaw(NamedTuple):
    """Attributes:
    is_certain: False if the property could be neither shown nor refuted.
    """

    property: str
    node: int
    description: str
    is_certain: bool = True

    def error(self, purpose: str, advice: str = "") -> MissingProperty:
        return MissingProperty(f"{purpose} needs {self.property}, but {self.description}{advice}")


@lru_cache(maxsize=32)
def not_decomposable(wiring: Wiring) -> Flaw | None:
    """The factors of a product must share no variable."""
    nodes = wiring.nodes
    for node in (node for node, kind in enumerate(nodes.kinds) if kind == PRODUCT):
        seen = 0
        for scope in map(nodes.scopes.__getitem__, nodes.children[node]):
            if shared := seen & scope:
                problem = f"has {named(wiring.domain, shared)} in two factors"
                return _flaw(wiring, "decomposability", node, problem)
            seen |= scope
    return None


@lru_cache(maxsize=32)
def not_smooth(wiring: Wiring) -> Flaw | None:
    """The terms of a sum must have the same variables, and the root must have all."""
    nodes, root = wiring.nodes, len(wiring.kinds) - 1
    for node in (node for node, kind in enumerate(nodes.kinds) if kind in (SUM, OR)):
        for scope in set(map(nodes.scopes.__getitem__, nodes.children[node])) - {
            nodes.scopes[node]
        }:
            missing = named(wiring.domain, nodes.scopes[node] ^ scope)
            return _flaw(wiring, "smoothness", node, f"has a term without {missing}")
    is_zero = nodes.kinds[root] == OR and not nodes.children[root]
    if (missing := scope_of(range(len(wiring.domain))) ^ nodes.scopes[root]) and not is_zero:
        return Flaw("smoothness", root, f"it has no leaf of {named(wiring.domain, missing)}")
    return None


def require_tractable(wiring: Wiring, purpose: str) -> None:
    if flaw := not_decomposable(wiring):
        raise flaw.error(purpose)
    if flaw := not_smooth(wiring):
        raise flaw.error(purpose, "; tx.circuits.smooth mends that")


def require_deterministic(structure: object, purpose: str) -> None:
    if isinstance(structure, Regions) and not structure.deterministic:
        raise MissingProperty(
            f"{purpose} needs determinism, but the sums of a layered circuit overlap"
        )
    if isinstance(structure, Wiring) and (flaw := not_deterministic(structure)):
        raise flaw.error(purpose)


@lru_cache(maxsize=32)
def not_deterministic(wiring: Wiring, within: Scope = -1, among: Scope = -1) -> Flaw | None:
    """No two terms of a sum may allow one state of the variables `within`.

    Only sums that have a variable `among` these count. Weights are taken to be positive.
    """
    if wiring.known_deterministic and within == -1:
        return None
    if flaw := not_decomposable(wiring):
        return flaw
    nodes, supports = wiring.nodes, Supports(wiring, within)
    steps = itertools.count(-_PATIENCE - 4 * len(wiring.parts))

    def meet(first: Factors, second: Factors) -> Recursion[bool | None]:
        if supports.are_apart(first, second):
            return False
        if first == second or (following := step(nodes, first, second, within)) is None:
            return True
        if next(steps) > 0:
            return None
        for pair in following.pairs:  # independent parts must all meet, and of terms any one
            if (found := (yield pair)) is not (following.node is None):
                return found
        return following.node is None

    meets, done = memoised(meet), set()
    for node, (kind, terms) in enumerate(zip(nodes.kinds, nodes.children, strict=True)):
        if (
            kind in (LEAF, PRODUCT)
            or terms in done
            or not (among == -1 or nodes.scopes[node] & among)
            or supports.are_told_apart(terms)
        ):
            continue
        answers = (meets((a,), (b,)) for a, b in itertools.combinations(terms, 2))
        if (found := next((x for x in answers if x is not False), False)) is False:
            done.add(terms)
            continue
        problem = "has two terms that " + ("allow" if found else "may allow") + " the same state"
        name = "determinism" if within == -1 else "marginal determinism"
        return _flaw(wiring, name, node, problem)._replace(is_certain=bool(found))
    return None


def crossing(first: frozenset[Scope], second: frozenset[Scope]) -> tuple[Scope, Scope] | None:
    """Two scopes of sums that overlap though neither holds the other, if there are any."""
    ours, theirs = ([s for s in sorted(own) if s & (s - 1)] for own in (first, second))
    return next(((a, b) for a in ours for b in theirs if a & b not in (0, a, b)), None)


def crossing_error(domain: Domain, scopes: tuple[Scope, Scope], needs: str) -> MissingProperty:
    first, second = (named(domain, scope) for scope in scopes)
    return MissingProperty(f"{needs}, but a sum over {first} crosses a sum over {second}")


def _flaw(wiring: Wiring, name: str, node: int, problem: str) -> Flaw:
    kind = "product" if wiring.kinds[node] == PRODUCT else "sum"
    scope = named(wiring.domain, wiring.nodes.scopes[node]) or "no variable"
    return Flaw(name, node, f"a {kind} over {scope} {problem}")
