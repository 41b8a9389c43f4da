"""The tokeniser of the text formats: as nested statements, or as one run of words."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from tractax.core.errors import FormatError
from tractax.core.files.source import MAX_DEPTH, Source, numbers

BLOCK_COMMENT = r"/\*.*?(?:\*/|\Z)"
C_COMMENTS = rf"//[^\n]*|{BLOCK_COMMENT}"
_STRING = r'"(?:[^"\\]|\\.)*+(?:(")|\\?\Z)'
_STATEMENT = re.compile(r"[\s;]*+([^{};]*+)([{};]|\Z)")
_QUOTED = "\0"


class Statement(NamedTuple):
    """Text up to a `;`, or up to a `{` and then with a body."""

    position: int
    text: str
    body: list[Statement] | None


class Tokens:
    """A file with its comments blanked and its strings set aside: all punctuation left is syntax.

    Long lists of numbers stay text until a reader splits them, which is what makes it quick.
    """

    def __init__(self, source: Source, comments: str, strings: bool = True) -> None:
        if (position := source.text.find(_QUOTED)) >= 0:
            raise source.error(position, "this is binary or UTF-16; save it as UTF-8 text")
        self._strings: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            newlines = "\n" * (found := match[0]).count("\n")
            if not found.startswith('"'):
                return " " + newlines
            if not match[1]:
                raise source.error(match.start(), "this string has no closing quote")
            self._strings.append(re.sub(r'\\(["\\])', r"\1", found[1:-1]))
            return f" {_QUOTED}{len(self._strings) - 1} {newlines}"

        pattern = f"{_STRING}|{comments}" if strings else comments
        self.source = Source(source.path, re.sub(pattern, set_aside, source.text, flags=re.DOTALL))

    def error(self, position: int, problem: str) -> FormatError:
        return self.source.error(position, self.unquoted(problem))

    def unexpected(self, statement: Statement, wanted: str) -> FormatError:
        found = " ".join(self.unquoted(statement.text)[:60].split())
        return self.error(statement.position, f"expected {wanted}, but found {found!r}")

    def unquoted(self, text: str) -> str:
        if _QUOTED not in text:
            return text
        return re.sub(rf"{_QUOTED}([0-9]+)", lambda mark: self._strings[int(mark[1])], text)

    def names(self, text: str, count: int | None = None) -> list[str]:
        """Names between blanks or commas. Where that gives too many, a name may hold blanks."""
        names = text.replace(",", " ").split()
        if count is not None and len(names) != count and text.count(",") == count - 1:
            names = [name.strip() for name in text.split(",")]
        return list(map(self.unquoted, names)) if _QUOTED in text else names

    def statements(self) -> list[Statement]:
        """Those at the top."""
        opened = [Statement(0, "", body := [])]
        for found in _STATEMENT.finditer(self.source.text):
            text, end = found.groups()
            if end == "{":
                if len(opened) > MAX_DEPTH:
                    raise self.error(found.start(2), f"blocks nest more than {MAX_DEPTH} deep")
                body.append(block := Statement(found.start(1), text, inner := []))
                opened.append(block)
                body = inner
            elif text:
                body.append(Statement(found.start(1), text, None))
            if end == "}":
                if len(opened) == 1:
                    raise self.error(found.start(2), "this '}' closes nothing")
                opened.pop()
                body = opened[-1].body or []
        if len(opened) > 1:
            raise self.error(opened[-1].position, "the file ends before this block's '}'")
        return body

    def fields(self, block: Statement) -> dict[str, Statement]:
        """The statements `name = value` in a block, by name, with the value as their text."""
        found = {}
        for statement in (own for own in block.body or () if own.body is None):
            name, equals, value = statement.text.partition("=")
            if not equals or len(name.split()) != 1:
                raise self.unexpected(statement, "'name = value;'")
            if (name := name.strip().lower()) in found:
                raise self.error(statement.position, f"{name!r} is given twice")
            found[name] = statement._replace(text=value)
        return found


def flattened(text: str) -> str:
    """Nested lists as one. Their brackets only group, and are not always balanced."""
    return text.replace("(", " ").replace(")", " ")


def row_lengths(text: str) -> set[int]:
    """Those of the innermost lists, if there are lists within a list."""
    inner = re.findall(r"\(([^()]*+)\)", text) if text.count("(") > 1 else ()
    return {len(own.replace(",", " ").split()) for own in set(inner)}


class Words:
    """The words of a file, read from first to last."""

    def __init__(self, source: Source) -> None:
        self.source = Tokens(source, rf"#[^\n]*|{BLOCK_COMMENT}", strings=False).source
        self.words = self.source.text.split()
        self.next = 0

    def error(self, index: int, problem: str) -> FormatError:
        found = next(itertools.islice(re.finditer(r"\S+", self.source.text), index, None), None)
        return self.source.error(found.start() if found else len(self.source.text), problem)

    def take(self, count: int, what: str) -> list[str]:
        if self.next + count > len(self.words):
            raise self.error(len(self.words), f"the file ends before {what}")
        self.next += count
        return self.words[self.next - count : self.next]

    def integer(self, what: str, least: int = 0, below: float = math.inf) -> int:
        (word,) = self.take(1, what)
        if not (word.isdecimal() and len(word) < 19 and least <= int(word) < below):
            bounds = "" if below == math.inf else f", from {least} to {below - 1}"
            raise self.error(self.next - 1, f"expected {what}{bounds}, but found {word!r}")
        return int(word)

    def weights(self, count: int, what: str) -> np.ndarray:
        values = numbers(self.take(count, f"the end of {what}"))
        for bad in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
            index = self.next - count + int(bad)
            raise self.error(index, f"{self.words[index]!r} in {what} is not a weight")
        return values

    def end(self) -> None:
        if self.next < len(self.words):
            raise self.error(self.next, f"unexpected {self.words[self.next]!r} after the end")
