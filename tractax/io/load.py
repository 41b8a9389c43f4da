"""Opening a model file by its suffix."""

import os
from pathlib import Path

from tractax.circuits.circuit import Circuit
from tractax.core.errors import FormatError, listing, require_count
from tractax.core.files.source import Source, format_suffix
from tractax.graphs.factor_graph import FactorGraph
from tractax.graphs.network import BayesNet
from tractax.io import bif, logic, uai

_GRAPHS = {".bif": bif.read, ".uai": uai.read}
_WITH_VTREES = {".sdd": logic.read_sdd, ".psdd": logic.read_psdd}


def load(
    path: str | os.PathLike[str],
    *,
    vtree: str | os.PathLike[str] | None = None,
    variables: int | None = None,
) -> BayesNet | FactorGraph | Circuit:
    """Read a `.bif`, `.uai`, `.sdd`, `.psdd` or `.nnf` file, gzipped if the name ends in `.gz`.

    The time is about linear in its size.

    Args:
        vtree: For an SDD or a PSDD; by default the `.vtree` of the same name. An SDD needs one.
        variables: For an `.nnf`, how many there are. d4 does not write that, so by default they go
            up to the highest that it names.

    Raises:
        FormatError: Naming the file, the line and the cause.
    """
    suffix = format_suffix(path := Path(path))
    if suffix not in (known := [*_GRAPHS, *_WITH_VTREES, ".nnf"]):
        raise FormatError(f"{path}: a model file's name must end in {listing(known)}, or .gz")
    if (vtree is not None and suffix not in _WITH_VTREES) or (
        variables is not None and suffix != ".nnf"
    ):
        raise FormatError(f"{path}: vtree= is for an .sdd or a .psdd, and variables= for an .nnf")
    source = Source.read(path)
    if suffix in _WITH_VTREES:
        stem = path.name[: path.name.lower().rindex(suffix)]
        beside = (path.with_name(stem + end) for end in (".vtree", ".vtree.gz"))
        vtree = vtree or next(filter(Path.exists, beside), None)
        return _WITH_VTREES[suffix](source, Source.read(Path(vtree)) if vtree else None)
    if variables is not None:
        require_count(variables, "variables")
    return logic.read_nnf(source, variables) if suffix == ".nnf" else _GRAPHS[suffix](source)
