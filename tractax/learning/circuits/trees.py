"""Deterministic, structured-decomposable circuits: the Chow-Liu tree, and splits of it."""

import collections
import copy
import functools
import itertools
import math
import operator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from tractax.circuits.algebra.operands import circuit_of
from tractax.circuits.circuit import Circuit
from tractax.circuits.structures.assembly import Assembly, Node, require_room
from tractax.circuits.structures.wiring import LEAF, PRODUCT, SUM, Nodes
from tractax.core.bitsets import variables_in
from tractax.core.errors import require_count
from tractax.core.recursion import Recursion, memoised
from tractax.inference.verbs import sample
from tractax.learning.circuits.methods import PSEUDOCOUNT, require_pseudocount
from tractax.learning.em import EM
from tractax.learning.fit import fit
from tractax.learning.randomness import generator_of
from tractax.learning.tables.dependence import heaviest_tree, mutual_informations
from tractax.learning.tables.reading import MAX_STATES, read_table
from tractax.learning.tables.table import Table

_COPIED = 2
"""A split copies so many levels of sums below it, which then learn weights of their own."""
_PATIENCE = 100
_ROWS_FOR_A_SPLIT = 1024


def chow_liu(
    table: Any, *, weights: Any = None, pseudocount: float = PSEUDOCOUNT, variables: Any = None
) -> Circuit:
    """The most likely tree-shaped network for categorical columns, as a fitted circuit.

    Counting all pairs of states costs `rows * states²` operations, in matrix products.
    """
    table = read_table(table, variables, weights=weights)
    return _fitted(_tree(table), table, pseudocount)


def strudel(
    key: PRNGKeyArray,
    table: Any,
    *,
    valid: Any = None,
    splits: int = 500,
    pseudocount: float = 1.0,
    variables: Any = None,
) -> Circuit:
    """The Chow-Liu tree, refined by splits and fitted (Dang, Vergari and Van den Broeck 2020).

    Each split takes the edge that most rows use, and gives it a copy for each state of the variable
    that tells most about the others below it. It costs a pass over the circuit.

    Args:
        key: For filling gaps while the structure is chosen, and for samples of rows.
        valid: Held-out rows. The splitting stops when a hundred splits have not helped them, and
            the best circuit is returned.
    """
    require_count(splits, "splits")
    require_pseudocount(pseudocount)
    table, random = read_table(table, variables, valid), generator_of(key)
    nodes, parts = _tree(table), [table.states]
    if valid is not None:
        parts.append(table.rows_of(valid))
    if not all((part >= 0).all() for part in parts):
        tree = _fitted(nodes, table, pseudocount)
        parts = [
            np.asarray(sample(jax.random.fold_in(key, n), tree, x)) for n, x in enumerate(parts)
        ]
    rows = [_Rows(part.astype(np.int16)) for part in parts]
    best, score, behind = nodes.copy(), -math.inf, 0
    for _ in range(splits + 1):
        flows = [own.flows(nodes) for own in rows]
        own = _log_likelihood(flows[0], flows[-1], pseudocount)
        behind = 0 if own > score or valid is None else behind + 1
        if not behind:
            best, score = nodes.copy(), own
        if behind >= _PATIENCE or not _split(nodes, rows[0], flows[0], random):
            break
    return _fitted(best, table, pseudocount)


class _Growing(Nodes):
    """Nodes of which a sum may be given other children, so that the order is no longer known."""

    root: int

    def copy(self) -> _Growing:
        other = copy.copy(self)
        other.children = list(self.children)
        return other

    def in_order(self) -> list[int]:
        order, seen, waiting = [], set(), [self.root]
        while waiting:
            if (node := waiting.pop()) < 0:
                order.append(~node)
            elif node not in seen:
                seen.add(node)
                waiting += [~node, *self.children[node]]
        return order


def _tree(table: Table) -> _Growing:
    table.require_categorical("a Chow-Liu tree")
    order, parents = heaviest_tree(mutual_informations(table.codes(MAX_STATES), table.weights))
    nodes, sizes = _Growing(), [*table.domain.cardinalities.tolist(), 1]
    require_room(sum(sizes[v] * sizes[parents[v]] for v in order))
    below: list[list[list[int]]] = [[[] for _ in range(size)] for size in sizes]
    for v in order:
        terms = [
            nodes.append(PRODUCT, (nodes.append(LEAF, (v, s)), *own))
            for s, own in enumerate(below[v])
        ]
        for given in below[parents[v]]:
            given.append(nodes.append(SUM, tuple(terms)))
    nodes.root = len(nodes) - 1
    return nodes


def _fitted(nodes: _Growing, table: Table, pseudocount: float) -> Circuit:
    assembly, count = Assembly(table.domain), 0
    made: dict[int, Node] = {}
    for node in nodes.in_order():
        children = [made[child] for child in nodes.children[node]]
        if nodes.kinds[node] == LEAF:
            made[node] = assembly.leaf(*nodes.leaves[node])
        elif nodes.kinds[node] == PRODUCT or len(children) == 1:
            made[node] = assembly.product(children)
        else:
            made[node] = assembly.sum(children, range(count, count := count + len(children)))
    derived = assembly.finished(made[nodes.root], normalised=True, deterministic=True)
    method = EM(pseudocount=pseudocount)
    return fit(
        circuit_of(derived, np.zeros(count), ()),
        table.states,
        method=method,
        weights=table.weights,
        progress=False,
    ).model


_Flows = dict[int, list[int]]
"""For each sum, the rows that take each of its edges. A set of rows has a bit for each."""


class _Rows:
    def __init__(self, states: Int[np.ndarray, "rows V"]) -> None:
        self.states, self._with = states, functools.cache(self._with_state)

    def _with_state(self, variable: int, state: int) -> int:
        bits = np.packbits(self.states[:, variable] == state, bitorder="little")
        return int.from_bytes(bits.tobytes(), "little")

    def numbers(self, rows: int) -> np.ndarray:
        packed = np.frombuffer(rows.to_bytes(-(-len(self.states) // 8), "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little"))

    def flows(self, nodes: _Growing) -> _Flows:
        order, allowed, flows = nodes.in_order(), {}, {}
        for node in order:
            join = operator.and_ if nodes.kinds[node] == PRODUCT else operator.or_
            own = nodes.children[node]
            allowed[node] = (
                functools.reduce(join, map(allowed.__getitem__, own))
                if own
                else self._with(*nodes.leaves[node])
            )
        reached = collections.defaultdict(int, {nodes.root: allowed[nodes.root]})
        for node in reversed(order):
            rows, own = reached.pop(node, 0), nodes.children[node]
            if nodes.kinds[node] == SUM:
                flows[node] = [rows & allowed[child] for child in own]
            for child, sent in zip(own, flows.get(node) or itertools.repeat(rows), strict=False):
                reached[child] |= sent
        return flows


def _log_likelihood(fitted: _Flows, scored: _Flows, pseudocount: float) -> float:
    total = 0.0
    for node, edges in fitted.items():
        counts = [rows.bit_count() + pseudocount for rows in edges]
        uses = zip(map(int.bit_count, scored[node]), counts, strict=True)
        total += sum(n * math.log(count / sum(counts)) for n, count in uses if n and count)
    return total


def _split(nodes: _Growing, rows: _Rows, flows: _Flows, random: np.random.Generator) -> bool:
    """Whether there was an edge with dependent variables below it."""
    edges = [(own.bit_count(), node, at) for node in flows for at, own in enumerate(flows[node])]
    for _, node, at in sorted(edges, reverse=True):
        child = nodes.children[node][at]
        if (scope := nodes.scopes[child]).bit_count() < 3:
            continue
        numbers, variables = rows.numbers(flows[node][at]), list(variables_in(scope))
        numbers = random.permutation(numbers)[:_ROWS_FOR_A_SPLIT]
        strengths = mutual_informations(rows.states[numbers][:, variables])
        if (told := strengths.sum(axis=0) - strengths.diagonal()).max() > 1e-9:
            variable, own = variables[told.argmax()], nodes.children[node]
            states = sorted({s for v, s in nodes.leaves.values() if v == variable})
            copies = (_given(nodes, child, variable, state) for state in states)
            nodes.children[node] = (
                *own[:at],
                *(x for x in copies if x is not None),
                *own[at + 1 :],
            )
            return True
    return False


def _given(nodes: _Growing, top: int, variable: int, state: int) -> Node:
    """A copy of the node that allows only this state."""

    def copied(node: int, depth: int) -> Recursion[Node]:
        kind, is_touched = nodes.kinds[node], nodes.scopes[node] >> variable & 1
        if kind == LEAF or (depth == _COPIED and not is_touched):
            return None if is_touched and nodes.leaves[node][1] != state else node
        children = []
        for child in nodes.children[node]:
            children.append((yield child, min(depth + (kind == SUM), _COPIED)))
        kept = tuple(child for child in children if child is not None)
        if not kept or (kind == PRODUCT and None in children):
            return None
        return kept[0] if len(kept) == 1 else nodes.append(kind, kept)

    return memoised(copied)(top, 0)
