"""Logic circuits: SDD and PSDD with their vtrees, and d-DNNF as c2d and d4 write it.

Variables are named by their numbers, from "1", and have the states "0" and "1".
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tractax.circuits.algebra.operands import Shape, circuit_of
from tractax.circuits.algebra.rewriting import smoothed
from tractax.circuits.circuit import Circuit
from tractax.circuits.structures import properties
from tractax.circuits.structures.assembly import Assembly, Derived, Node
from tractax.circuits.structures.wiring import MAX_EDGES
from tractax.core.bitsets import Scope
from tractax.core.errors import FormatError, TooLarge
from tractax.core.files.source import Source, numbers
from tractax.core.recursion import Recursion, memoised
from tractax.core.variables import Domain
from tractax.graphs.network import ROW_TOLERANCE

MAX_VARIABLES = 2**16


class _Line(NamedTuple):
    path: Path
    number: int
    words: list[str]

    @property
    def kind(self) -> str:
        return self.words[0].upper()

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.path}, line {self.number}: {problem}")

    def integers(self, count: int | None = None, words: list[str] | None = None) -> list[int]:
        """The words after the first."""
        words = self.words[1:] if words is None else words
        if count not in (None, len(words)):
            raise self.error(f"{self.words[0]} needs {count} numbers here, but has {len(words)}")
        try:
            return list(map(int, words))
        except ValueError:
            raise self.error(f"{' '.join(words)[:60]!r} should be whole numbers") from None


def _lines(source: Source) -> list[_Line]:
    split = (
        _Line(source.path, n, line.split()) for n, line in enumerate(source.text.split("\n"), 1)
    )
    if not (lines := [line for line in split if line.words and line.kind != "C"]):
        raise FormatError(f"{source.path} has nothing but comments")
    return lines


def _body(
    source: Source, name: str, counts: int = 1, spare: Container[int] = (0,)
) -> tuple[list[int], list[_Line]]:
    """The numbers of the header, the first of which counts the nodes, and a line for each node.

    `spare` says by how many the lines may exceed that count.
    """
    header, *lines = _lines(source)
    if header.kind != name.upper():
        raise header.error(f"the first line should start with {name!r}, not {header.words[0]!r}")
    numbers = header.integers(counts)
    if not lines or len(lines) - numbers[0] not in spare:
        raise header.error(f"the header counts {numbers[0]:,} nodes, but there are {len(lines):,}")
    return numbers, lines


class _Numbered(dict):
    """Things by their numbers in a file."""

    def define(self, line: _Line, number: int, value: object) -> None:
        if number in self:
            raise line.error(f"node {number} is defined twice")
        self[number] = value

    def of(self, line: _Line, number: int, what: str = "node") -> Any:
        if number not in self:
            raise line.error(f"{what} {number} is not defined before it is used")
        return self[number]


class _Reader:
    """An assembly that knows the line on which each of its nodes was made."""

    def __init__(self, first: _Line, variables: int) -> None:
        if variables > MAX_VARIABLES:
            raise TooLarge(
                f"{first.path} has {variables:,} variables; the limit is {MAX_VARIABLES:,}"
            )
        if variables < 1:
            raise first.error("the circuit has no variables")
        names = tuple(map(str, range(1, variables + 1)))
        self.assembly = Assembly(Domain(np.full(variables, 2), names))
        self.nodes, self.lines = _Numbered(), [first]

    def define(self, line: _Line, number: int, node: Node) -> Node:
        self.nodes.define(line, number, node)
        self.lines += [line] * (len(self.assembly) - len(self.lines))
        return node

    def literal(self, line: _Line, literal: int) -> int:
        if not 0 < abs(literal) <= len(self.assembly.domain):
            raise line.error(f"{literal} is no literal of {len(self.assembly.domain):,} variables")
        return self.assembly.leaf(abs(literal) - 1, int(literal > 0))

    def checked(self, root: Node, is_smooth: bool, normalised: bool = False) -> Derived:
        """The formats promise determinism, so it is taken on trust where the search gives up."""
        derived = self.assembly.finished(root, normalised=normalised)
        wiring = derived.wiring
        flaw = (is_smooth and properties.not_smooth(wiring)) or properties.not_deterministic(wiring)
        if flaw and flaw.is_certain:
            line = self.lines[min(derived.origins[flaw.node], len(self.lines) - 1)]
            raise line.error(f"the format needs {flaw.property}, but {flaw.description}")
        return derived._replace(wiring=dataclasses.replace(wiring, known_deterministic=True))


class _Vtree(NamedTuple):
    """The scope of each node, and of the two halves of an inner one."""

    scopes: _Numbered
    halves: dict[int, tuple[Scope, Scope]]
    variables: int


def _read_vtree(source: Source) -> _Vtree:
    scopes, halves, line = _Numbered(), {}, None
    for line in _body(source, "vtree")[1]:
        if line.kind == "L":
            node, variable = line.integers(2)
            if not 0 < variable <= MAX_VARIABLES:
                raise line.error(f"a variable is between 1 and {MAX_VARIABLES:,}, not {variable}")
            scopes.define(line, node, 1 << variable - 1)
        elif line.kind == "I":
            node, *children = line.integers(3)
            left, right = halves[node] = tuple(scopes.of(line, child) for child in children)
            if left & right:
                raise line.error(f"both children have variable {(left & right).bit_length()}")
            scopes.define(line, node, left | right)
        else:
            raise line.error(f"a line of a vtree starts with L or I, not {line.words[0]!r}")
    variables = len(scopes) - len(halves)
    if line and scopes[int(line.words[1])] != (1 << variables) - 1:
        raise line.error(f"the last node must be the root, over the variables 1 to {variables}")
    return _Vtree(scopes, halves, variables)


def _elements(line: _Line, width: int) -> tuple[int, int, list[list[str]]]:
    """A decision's number, its node of the vtree, and the words of each element."""
    node, place, count = line.integers(3, line.words[1:4])
    if count < 1 or len(words := line.words[4:]) != width * count:
        raise line.error(
            f"{count} elements need {width * count} numbers, not {len(line.words) - 4}"
        )
    return node, place, [words[n : n + width] for n in range(0, len(words), width)]


def _factors(
    reader: _Reader, line: _Line, element: list[str], vtree: _Vtree | None, place: int
) -> Iterator[tuple[Node, Scope]]:
    """An element's prime and sub, each with the variables that the vtree gives it."""
    if vtree and place not in vtree.halves:
        raise line.error(f"the vtree has no inner node {place}")
    for side, number in enumerate(line.integers(2, element[:2])):
        node, scope = reader.nodes.of(line, number), vtree.halves[place][side] if vtree else -1
        if node is not None and (odd := reader.assembly.scopes[node] & ~scope):
            raise line.error(
                f"node {number} has variable {odd.bit_length()}, which the vtree puts elsewhere"
            )
        yield node, scope


def read_sdd(source: Source, vtree: Source | None) -> Circuit:
    if vtree is None:
        raise FormatError(
            f"{source.path} needs its vtree, which says what the variables are; "
            "put it beside the file, or pass vtree="
        )
    tree, lines, root = _read_vtree(vtree), _body(source, "sdd")[1], None
    reader = _Reader(lines[0], tree.variables)
    assembly = reader.assembly
    for line in lines:
        if line.kind in ("F", "T"):
            (node,) = line.integers(1)
            root = reader.define(line, node, assembly.one if line.kind == "T" else None)
        elif line.kind == "L":
            node, _, literal = line.integers(3)
            root = reader.define(line, node, reader.literal(line, literal))
        elif line.kind == "D":
            node, place, elements = _elements(line, 2)
            terms = [
                assembly.product(
                    [
                        assembly.padded(*factor)
                        for factor in _factors(reader, line, own, tree, place)
                    ]
                )
                for own in elements
            ]
            root = reader.define(line, node, assembly.sum(terms))
        else:
            raise line.error(f"a line of an SDD starts with F, T, L or D, not {line.words[0]!r}")
    root = assembly.padded(root, (1 << tree.variables) - 1)
    return circuit_of(reader.checked(root, is_smooth=True), np.zeros(0), ())


def read_psdd(source: Source, vtree: Source | None) -> Circuit:
    # Some writers count nodes that they do not write. A vtree shows if the file is whole.
    (declared,), lines = _body(source, "psdd", spare=range(-MAX_EDGES, MAX_EDGES))
    tree = vtree and _read_vtree(vtree)
    named = [
        abs(x)
        for line in lines
        if line.kind in ("L", "T")
        for x in line.integers(1, line.words[3:4])
    ]
    reader, weights, root = (
        _Reader(lines[0], tree.variables if tree else max(named, default=0)),
        [],
        None,
    )
    assembly = reader.assembly

    def summed(line: _Line, terms: list[Node], logs: list[float]) -> Node:
        if not abs((total := np.exp(np.minimum(logs, 1)).sum()) - 1) <= ROW_TOLERANCE:
            raise line.error(
                f"the probabilities, which are natural logarithms, add up to {total:.6g}, not 1"
            )
        live = [(term, log) for term, log in zip(terms, logs, strict=True) if log > -math.inf]
        weights.extend(log for _, log in live)
        sources = range(len(weights) - len(live), len(weights)) if len(live) > 1 else None
        return assembly.sum([term for term, _ in live], sources)

    for line in lines:
        if line.kind == "L":
            node, _, literal = line.integers(3)
            root = reader.define(line, node, reader.literal(line, literal))
        elif line.kind == "T":
            node, _, variable = line.integers(3, line.words[1:4])
            if (
                len(logs := numbers(line.words[4:]).tolist()) != 1
                or variable < 0
                or not logs[0] <= 0
            ):
                raise line.error("T needs a node, a vtree node, a variable and a log probability")
            literals: list[Node] = [reader.literal(line, sign * variable) for sign in (-1, 1)]
            rest = math.log(-math.expm1(logs[0])) if logs[0] else -math.inf
            root = reader.define(line, node, summed(line, literals, [rest, *logs]))
        elif line.kind == "D":
            node, place, elements = _elements(line, 3)
            terms = [
                assembly.product([x for x, _ in _factors(reader, line, own, tree, place)])
                for own in elements
            ]
            root = reader.define(
                line, node, summed(line, terms, numbers([own[2] for own in elements]).tolist())
            )
        else:
            raise line.error(f"a line of a PSDD starts with L, T or D, not {line.words[0]!r}")
    derived = reader.checked(root, is_smooth=True, normalised=True)
    elements = sum(int(line.words[3]) for line in lines if line.kind == "D")
    if not tree and declared not in (len(lines), len(lines) + elements):
        raise lines[-1].error(
            f"the header counts {declared:,} nodes, but there are {len(lines):,}; if the file is "
            "not cut short, give its vtree"
        )
    return circuit_of(derived, np.array(weights), ())


def read_nnf(source: Source, variables: int | None) -> Circuit:
    is_c2d = _lines(source)[0].kind == "NNF"
    reader, root = (_read_c2d if is_c2d else _read_d4)(source, variables)
    wiring = reader.checked(root, is_smooth=False).wiring
    return circuit_of(smoothed(Shape(wiring, 0, np.zeros(0, int), True)), np.zeros(0), ())


def _read_c2d(source: Source, variables: int | None) -> tuple[_Reader, Node]:
    (_, _, declared), lines = _body(source, "nnf", 3, spare=(0, 1))  # some do not count the root
    reader, root = _Reader(lines[0], variables or declared), None
    for number, line in enumerate(lines):
        if line.kind == "L":
            root = reader.define(line, number, reader.literal(line, *line.integers(1)))
            continue
        if line.kind not in ("A", "O"):
            raise line.error(f"a line of c2d's NNF starts with L, A or O, not {line.words[0]!r}")
        count, *children = line.integers()[line.kind == "O" :] or [-1]
        if count != len(children):
            raise line.error(f"the node should count its children, which are {len(children)}")
        join = reader.assembly.product if line.kind == "A" else reader.assembly.sum
        root = reader.define(
            line, number, join([reader.nodes.of(line, child) for child in children])
        )
    return reader, root


def _read_d4(source: Source, variables: int | None) -> tuple[_Reader, Node]:
    """Nodes are declared, and edges with literals join them. The first node is the root."""
    declared, edges, lines = _Numbered(), defaultdict(list), _lines(source)
    for line in lines:
        if line.words[-1] != "0" or len(line.words) < 3:
            raise line.error("a line of d4's NNF has a node or an edge, and ends with 0")
        if line.kind in ("O", "A", "T", "F"):
            declared.define(line, line.integers(2)[0], line)
            continue
        parent, child, *literals, _ = line.integers(None, line.words)
        if declared.of(line, parent).kind in ("T", "F"):
            raise line.error(f"node {parent} is a constant, and has no children")
        edges[parent].append((line, child, literals))
    highest = max(
        (abs(x) for own in edges.values() for *_, literals in own for x in literals), default=0
    )
    reader, entered = _Reader(lines[0], variables or highest), set()
    assembly = reader.assembly

    def made(number: int) -> Recursion[Node]:
        line, parts = declared[number], []
        if number in entered:
            raise line.error(f"node {number} is below itself")
        if line.kind in ("O", "A") and not edges[number]:
            raise line.error(f"node {number} has no edges; is the file cut short?")
        entered.add(number)
        for edge, child, literals in edges[number]:
            declared.of(edge, child)
            parts.append([(yield (child,)), *(reader.literal(edge, x) for x in literals)])
        join = assembly.product if line.kind in ("A", "T") else assembly.sum
        return reader.define(line, number, join(list(map(assembly.product, parts))))

    root = memoised(made)(next(iter(declared)))
    for number in (n for n in declared if n not in entered and declared[n].kind in ("O", "A")):
        raise declared[number].error(f"node {number} is not below the root; is the file cut short?")
    return reader, root
