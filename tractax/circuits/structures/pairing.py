"""Two circuits walked side by side, as their product and the test of determinism both need.

Each side is a tuple of factors. A step splits the two into independent parts, or else takes the
terms of a sum one by one. The pairs that this reaches are polynomial in number if, on the variables
that the sides share, no sum's scope crosses another's: that is compatibility.
"""

from typing import NamedTuple

from tractax.circuits.structures.wiring import LEAF, PRODUCT, Nodes
from tractax.core.bitsets import Scope

Factors = tuple[int, ...]
Pair = tuple[Factors, Factors]


class Step(NamedTuple):
    """Attributes:
    pairs: The terms of `node` with the other side; or, without one, independent parts.
    """

    pairs: list[Pair]
    node: int | None = None


def step(nodes: Nodes, first: Factors, second: Factors, within: Scope = -1) -> Step | None:
    """`None` if the sides are two leaves, or one is empty. Only variables `within` join factors."""
    if not first or not second:
        return None
    if len(parts := _independent(nodes, first, second, within)) > 1:
        return Step(parts)
    kinds, sides = nodes.kinds, (first, second)
    sums = [
        (len(own) == 1, nodes.scopes[node].bit_count(), -side, at)
        for side, own in enumerate(sides)
        for at, node in enumerate(own)
        if kinds[node] not in (LEAF, PRODUCT)
    ]
    is_alone, _, side, at = max(sums, default=(False, 0, 0, 0))
    if not is_alone and any(kinds[node] == PRODUCT for node in first + second):
        return Step([(_opened(nodes, first), _opened(nodes, second))])
    if not sums:
        return None
    own = sides[-side]
    terms = [(*own[:at], term, *own[at + 1 :]) for term in nodes.children[own[at]]]
    return Step([(first, term) if side else (term, second) for term in terms], own[at])


def _opened(nodes: Nodes, factors: Factors) -> Factors:
    return tuple(
        part
        for node in factors
        for part in (nodes.children[node] if nodes.kinds[node] == PRODUCT else (node,))
    )


def _independent(nodes: Nodes, first: Factors, second: Factors, within: Scope) -> list[Pair]:
    """The connected components, where factors that share a variable are joined."""
    scopes = nodes.scopes
    if len(first) == len(second) == 1:
        shared = scopes[first[0]] & scopes[second[0]] & within
        return [(first, second)] if shared else [(first, ()), ((), second)]
    parts: list[Pair] = [((node,), ()) for node in first if not scopes[node] & within]
    joined: dict[Scope, Pair] = {s: ((n,), ()) for n in first if (s := scopes[n] & within)}
    for node in second:
        scope, ours, theirs = scopes[node] & within, (), (node,)
        for met in [scope] if scope in joined else [own for own in joined if own & scope]:
            scope, ours, theirs = scope | met, ours + joined[met][0], joined.pop(met)[1] + theirs
        if scope:
            joined[scope] = ours, theirs
        else:
            parts.append(((), theirs))
    return parts + list(joined.values())
