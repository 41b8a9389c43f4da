"""A file's bytes and text, and errors that point into it."""

import gzip
import io
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tractax.core.errors import FormatError, TooLarge

MAX_FILE_BYTES = 2**31
MAX_TABLE_ENTRIES = 2**28
MAX_AXES = 32
MAX_DEPTH = 64


def read_bytes(path: Path) -> bytes:
    """Through gzip, if the name ends in `.gz`."""
    is_packed, blocks = path.suffix.lower() == ".gz", []
    size = 0 if is_packed else path.stat().st_size
    try:
        with (gzip.open if is_packed else open)(path, "rb") as file:
            while size <= MAX_FILE_BYTES and (block := file.read(2**24)):
                blocks.append(block)
                size = max(size, (len(blocks) - 1) * 2**24 + len(block))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path} is not a whole gzip file: {error}") from None
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"{path} holds more than {MAX_FILE_BYTES:,} bytes")
    return b"".join(blocks)


class Source(NamedTuple):
    """Text whose lines are those of the file at `path`."""

    path: Path
    text: str

    @staticmethod
    def read(path: Path, errors: str = "strict") -> Source:
        try:
            return Source(
                path, io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig", errors).read()
            )
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None

    @staticmethod
    def read_leniently(path: Path) -> Source:
        """Model editors write comments in any code page, so only the names have to be UTF-8."""
        return Source.read(path, "surrogateescape")

    def error(self, position: int, problem: str) -> FormatError:
        line = self.text.count("\n", 0, position) + 1
        return FormatError(f"{self.path}, line {line}: {problem}")


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format: the last, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def numbers(words: Sequence[str]) -> np.ndarray:
    """The words as floats, with NaN for any that is no number."""
    try:
        return np.array(words, np.float64)
    except ValueError:
        return np.array([_number(word) for word in words])


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan
