"""The Bayesian Interchange Format, as JavaBayes, bnlearn, aGrUM and pgmpy write it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tractax.core.arrays import first_of
from tractax.core.errors import FormatError, ModelError, listing
from tractax.core.files.source import MAX_TABLE_ENTRIES, Source, numbers
from tractax.graphs.network import BayesNet

ROW_TOLERANCE = 0.0101
"""Rows this near to one are rescaled: files round their probabilities, some to two digits."""

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_BLOCK = re.compile(r"\s*+(network|variable|probability)\b([^{}]*+)\{", re.IGNORECASE)
_STATEMENT = re.compile(r"[\s;]*+(?:(\})|\(([^();{}]*+)\)([^;{}()]*+);|([a-zA-Z]++)([^;]*+);)")
_DISCRETE = re.compile(r"\s*discrete\s*\[\s*(\d{1,9})\s*\]\s*\{([^{}]*)\}\s*", re.IGNORECASE)
_QUOTED = "\0"


class _Statement(NamedTuple):
    position: int
    keyword: str  # empty for a row, which has a key instead
    key: str
    rest: str


def read(source: Source) -> BayesNet:
    return _Reader(source).network()


class _Reader:
    def __init__(self, source: Source) -> None:
        # Strings are set aside and comments blanked, so that all punctuation left is syntax.
        self.strings: dict[str, str] = {}
        text = source.text
        if any(mark in text for mark in ('"', "//", "/*")):
            text = _STRING_OR_COMMENT.sub(self._set_aside, text)
        self.source = Source(source.path, text)
        self.states: dict[str, dict[str, int]] = {}

    def _set_aside(self, match: re.Match[str]) -> str:
        found = match[0]
        newlines = "\n" * found.count("\n")
        if not found.startswith('"'):
            return " " + newlines
        mark = f"{_QUOTED}{len(self.strings)}"
        self.strings[mark] = re.sub(r'\\(["\\])', r"\1", found[1:-1])
        return f" {mark} {newlines}"

    def _names(self, text: str, count: int | None = None) -> list[str]:
        """Names between blanks or commas. Where that gives too many, a name may hold blanks."""
        names = text.replace(",", " ").split()
        if count is not None and len(names) != count and text.count(",") == count - 1:
            names = [name.strip() for name in text.split(",")]
        return [self.strings.get(name, name) for name in names] if self.strings else names

    def network(self) -> BayesNet:
        blocks = list(self._blocks())
        for position, kind, header, body in blocks:
            if kind == "variable":
                self._variable(position, header, body)
        tables = {}
        for position, kind, header, body in blocks:
            if kind == "probability":
                child, *parents = self._scope(position, header)
                if child in tables:
                    raise self.source.error(position, f"{child!r} has a second table")
                tables[child] = parents, self._table(position, child, parents, body)
        try:
            return BayesNet.from_tables({v: list(s) for v, s in self.states.items()}, tables)
        except ModelError as error:
            raise FormatError(f"{self.source.path}: {error}") from None

    def _blocks(self) -> Iterator[tuple[int, str, str, list[_Statement]]]:
        text, position = self.source.text, 0
        while block := _BLOCK.match(text, position):
            position, body = block.end(), []
            while (found := _STATEMENT.match(text, position)) and not found[1]:
                _, key, row, keyword, rest = found.groups("")
                position = found.end()
                if keyword.lower() != "property":
                    start = found.start(4 if keyword else 2)
                    body.append(_Statement(start, keyword.lower(), key, row or rest))
            if not found:
                raise self._unexpected(position, "a statement that ends in ';', or '}'")
            position = found.end()
            yield block.start(1), block[1].lower(), block[2], body
        if text[position:].strip():
            raise self._unexpected(position, "'network', 'variable' or 'probability'")

    def _unexpected(self, position: int, wanted: str) -> FormatError:
        rest = self.source.text[position:].lstrip()
        found = repr(rest[:40].splitlines()[0]) if rest else "the end of the file"
        start = len(self.source.text) - len(rest)
        return self.source.error(start, f"expected {wanted}, but found {found}")

    def _variable(self, position: int, header: str, body: list[_Statement]) -> None:
        (name,) = self._names(header, 1) if header.strip() and "," not in header else ("",)
        if not name or name in self.states:
            problem = f"{name!r} is declared twice" if name else "a variable needs one name"
            raise self.source.error(position, problem)
        kind = len(body) == 1 and body[0].keyword == "type" and _DISCRETE.fullmatch(body[0].rest)
        if not kind:
            raise self.source.error(position, f"{name!r} needs one 'type discrete [n] {{...}};'")
        states = self._names(kind[2], int(kind[1]))
        self.states[name] = {state: index for index, state in enumerate(states)}
        if not 0 < len(states) == len(self.states[name]) == int(kind[1]):
            raise self.source.error(
                body[0].position,
                f"{name!r} needs {kind[1]} different states, but lists {listing(states)}",
            )

    def _scope(self, position: int, header: str) -> list[str]:
        """The child, then its parents."""
        header = header.strip()
        names = self._names(header[1:-1].replace("|", ","))
        if not (header.startswith("(") and header.endswith(")") and names):
            raise self.source.error(position, "expected 'probability (child | parents)'")
        if not all(name in self.states for name in names):
            spelled = header[1:-1].replace("|", ",")
            names = self._names(spelled, spelled.count(",") + 1) if "|" in header else names
        for name in names:
            if name not in self.states:
                raise self.source.error(position, f"no variable is named {name!r}")
        return names

    def _table(
        self, position: int, child: str, parents: list[str], body: list[_Statement]
    ) -> np.ndarray:
        shape = [len(self.states[name]) for name in (*parents, child)]
        if math.prod(shape) > MAX_TABLE_ENTRIES or len(shape) > 32:
            raise self.source.error(
                position,
                f"the table of {child!r} has {len(shape)} axes and {math.prod(shape):,} entries; "
                f"the limits are 32 and {MAX_TABLE_ENTRIES:,}",
            )
        table = np.zeros((math.prod(shape[:-1]), shape[-1]))
        origin = np.full(len(table), -1)  # where in the file each row came from
        # Listed rows win over a whole table, which wins over a default.
        unkeyed = sorted((s for s in body if s.keyword), key=lambda s: s.keyword)
        for earlier, statement in zip([None, *unkeyed], unkeyed, strict=False):
            repeated = earlier and earlier.keyword == statement.keyword
            if repeated or statement.keyword not in ("default", "table"):
                raise self.source.error(statement.position, f"unexpected {statement.keyword!r}")
            count = len(statement.rest.replace(",", " ").split())
            one_row = statement.keyword == "default" and count != table.size
            values = self._probabilities([statement], shape[-1] if one_row else table.size)
            table[:] = values.reshape(shape[-1], -1).T  # the child is slowest
            origin[:] = statement.position
        if rows := [statement for statement in body if not statement.keyword]:
            listed = self._row_numbers(rows, parents)
            table[listed] = self._probabilities(rows, shape[-1])
            origin[listed] = [row.position for row in rows]
        sums = table.sum(axis=1, keepdims=True)
        for row, _ in first_of(abs(sums - 1) > ROW_TOLERANCE):
            states = zip(parents, np.unravel_index(row, shape[:-1]) if parents else (), strict=True)
            given = ", ".join(f"{name}={list(self.states[name])[state]}" for name, state in states)
            missing = origin[row] < 0
            raise self.source.error(
                position if missing else origin[row],
                f"in the table of {child!r}, the row {f'for {given} ' if given else ''}"
                + ("is missing" if missing else f"sums to {sums[row, 0]:.6g}, not 1"),
            )
        return (table / sums).reshape(shape)

    def _row_numbers(self, rows: list[_Statement], parents: list[str]) -> list[int]:
        lookups, numbered = [self.states[parent] for parent in parents], {}
        for row in rows:
            key, number = self._names(row.key, len(parents)), 0
            if len(key) != len(parents):
                problem = f"the row names {listing(key)} for the parents {listing(parents)}"
                raise self.source.error(row.position, problem)
            for parent, lookup, state in zip(parents, lookups, key, strict=True):
                if state not in lookup:
                    problem = f"{parent!r} has no state {state!r}; it has {listing(lookup)}"
                    raise self.source.error(row.position, problem)
                number = number * len(lookup) + lookup[state]
            if numbered.setdefault(number, row) is not row:
                raise self.source.error(row.position, f"the row for {listing(key)} is listed twice")
        return list(numbered)

    def _probabilities(self, statements: list[_Statement], each: int) -> np.ndarray:
        words = []
        for statement in statements:
            found = statement.rest.replace(",", " ").split()
            if len(found) != each:
                problem = f"expected {each:,} probabilities, but found {len(found):,}"
                raise self.source.error(statement.position, problem)
            words += found
        values = numbers(words)
        for (bad,) in first_of(~(values >= 0)):
            problem = f"{self._names(words[bad])[0]!r} is not a probability"
            raise self.source.error(statements[bad // each].position, problem)
        return values.reshape(-1, each)
