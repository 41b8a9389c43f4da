"""A file's text, and errors that point into it."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tractax.core.errors import FormatError, TooLarge

MAX_FILE_BYTES = 2**31
MAX_TABLE_ENTRIES = 2**28


class Source(NamedTuple):
    """Text whose lines are those of the file at `path`."""

    path: Path
    text: str

    @staticmethod
    def read(path: Path) -> Source:
        """Read UTF-8, through gzip if the name ends in `.gz`."""
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            with opener(path, "rt", encoding="utf-8-sig") as file:
                blocks = []
                while block := file.read(2**24):
                    blocks.append(block)
                    if len(blocks) * 2**24 > MAX_FILE_BYTES:
                        raise TooLarge(f"{path} holds more than {MAX_FILE_BYTES:,} characters")
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is not a whole gzip file: {error}") from None
        return Source(path, "".join(blocks))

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
