"""Tables in CSV and Parquet files, with or without a model that says what their states are."""

import collections
import importlib.util
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
lazy import narwhals as nw

from tractax.core.errors import EvidenceError, FormatError
from tractax.core.files import csv
from tractax.core.files.source import Source, format_suffix
from tractax.core.labels import DECIMAL_COMMA, GAPS_IN_FILES, NUMBER, fold, state_index
from tractax.core.variables import Domain

_TEXT, _PARQUET = (".csv", ".tsv", ".txt"), ".parquet"
_SPREADSHEET_ERROR = re.compile(r"#[a-z/0]+[!?]")
_PADDED = re.compile(r"0\d+")


def opened(data: Any, domain: Domain | None = None, declared: Any = None) -> Any:
    """The table that a path names, as states or as columns. Any other data is returned as it is.

    Args:
        declared: Without a domain, what is known of some columns by name, or of all in order.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    if (suffix := format_suffix(path := Path(data))) == _PARQUET:
        return _parquet(path)
    if suffix not in _TEXT:
        raise FormatError(f"{path}: a table's name must end in .csv, .tsv, .txt or .parquet")
    source = Source.read(path)
    if domain is not None:
        return csv.read(source, domain)
    columns = csv.columns(source)
    if not isinstance(declared, Mapping):
        declared = dict(zip(columns, () if declared is None else declared, strict=False))
    known = {str(name): own for name, own in declared.items() if isinstance(own, int | Collection)}
    try:
        return {
            name: _matched(name, known[name], cells) if name in known else _typed(name, cells)
            for name, cells in columns.items()
        }
    except EvidenceError as error:
        raise EvidenceError(f"{path}: {error}") from None


def is_text(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and format_suffix(Path(data)) in _TEXT


def _parquet(path: Path) -> Any:
    for backend in filter(importlib.util.find_spec, ("pyarrow", "polars")):
        path.stat()
        try:
            return nw.read_parquet(str(path), backend=backend).to_native()  # pyright: ignore
        except Exception as error:  # each library has errors of its own
            raise FormatError(f"{path} is no whole Parquet file: {error}") from None
    raise FormatError(f"to read {path}, install pyarrow or polars")


def _matched(name: str, states: Any, cells: tuple[str, ...]) -> np.ndarray:
    variable = Domain.declare({name: states}).variable(0)
    indices = {cell: state_index(variable, cell, from_file=True) for cell in dict.fromkeys(cells)}
    return np.array([*variable.states, None], object)[[indices[cell] for cell in cells]]


def _require_clear(name: str, cells: set[str], texts: dict[str, str]) -> None:
    """In short codes, such as genotypes and regions, case may matter and `NA` may be a value."""
    for cell, usual in texts.items():
        if (own := cell.strip()).split() != usual.split() and not NUMBER.fullmatch(own):
            styles = (own.lower(), own.upper(), own.capitalize(), own.title())
            if (len(own) < 3 and own.lower() != "no") or own not in styles:
                raise EvidenceError(
                    f"column {name!r} has both {usual!r} and {own!r}, which may be one state or "
                    "two; spell them alike, or list its states in variables="
                )
    if "NA" in cells and texts and all(re.fullmatch("[A-Z]{2}", own) for own in texts.values()):
        raise EvidenceError(
            f"in column {name!r}, 'NA' may be a gap or a code like the others; list its states in "
            "variables=, or leave its gaps empty"
        )


def _typed(name: str, cells: tuple[str, ...]) -> np.ndarray:
    """Numbers if all are; or else text, in the commonest of spellings that differ only in case."""
    spellings, texts = {}, {}
    for cell, _ in collections.Counter(cells).most_common():
        folded = fold(cell)
        if _SPREADSHEET_ERROR.fullmatch(folded):
            raise EvidenceError(f"column {name!r} holds the error {cell!r}; mend it, or empty it")
        if folded and folded not in GAPS_IN_FILES - {"none"}:  # `None` is a common label
            texts[cell] = spellings.setdefault(folded, cell.strip())
    _require_clear(name, set(cells), texts)
    values: dict[str, Any] = texts
    numbers = {
        cell: text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text
        for cell, text in texts.items()
    }
    # "1,000" may be a thousand or one, so it stays text unless another cell shows which.
    commas = [text for text in texts.values() if "," in text]
    is_clear = not commas or any(len(text.split(",")[-1]) != 3 for text in commas)
    is_clear &= not any(map(_PADDED.fullmatch, texts.values()))  # such as postal codes
    if is_numeric := is_clear and all(map(NUMBER.fullmatch, numbers.values())):
        values = {cell: float(text) for cell, text in numbers.items()}
    gap = math.nan if is_numeric else None
    return np.array([values.get(cell, gap) for cell in cells], float if is_numeric else object)
