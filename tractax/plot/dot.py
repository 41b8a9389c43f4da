"""Graphviz's language, and a picture in it. Users' names reach it only through `text`."""

import dataclasses
import html
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tractax.core.errors import FormatError, MissingLibrary, TooLarge
from tractax.core.files.atomic import write_atomically
from tractax.core.optional import needed
from tractax.plot.style import FAINT, INK, LINE, PAPER, shown

MAX_NODES, MAX_EDGES = 1500, 4000
"""Past these, a layout takes minutes, and nobody can read it."""
BOX = 'shape=box, style="rounded,filled", height=0.3'
_FONT = 'fontname="Helvetica,Arial,sans-serif"'


@dataclasses.dataclass(frozen=True)
class Picture:
    """A notebook shows it.

    Attributes:
        dot: Its source, in Graphviz's language.
        svg: The drawing.
    """

    dot: str = dataclasses.field(repr=False)
    svg: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `.svg`, `.png`, `.pdf` or `.dot`, by the suffix."""
        kind = Path(path).suffix.lower()[1:]
        if kind not in ("svg", "png", "pdf", "dot"):
            raise FormatError(f"{path}: a picture's name must end in .svg, .png, .pdf or .dot")
        ready = {"svg": self.svg, "dot": self.dot}.get(kind)
        write_atomically(Path(path), ready.encode() if ready else _rendered(self.dot, kind))

    def _repr_svg_(self) -> str:
        return self.svg


def picture(
    nodes: Iterable[str], edges: Iterable[str], caption: str = "", **graph: object
) -> Picture:
    """Nodes and edges are statements, in which nodes are named by number."""
    settings = "".join(f", {name}={value}" for name, value in graph.items())
    label = f", label=<{font(caption, FAINT, 10)}>" if caption else ""
    lines = [
        f"graph [{_FONT}, pad=0.15, nodesep=0.3, ranksep=0.4{settings}{label}]",
        f'node [{_FONT}, fontsize=11, fontcolor="{INK}", color="{LINE}", fillcolor="{PAPER}"]',
        f'edge [{_FONT}, fontsize=9, color="{FAINT}", fontcolor="{FAINT}", arrowsize=0.7]',
        *nodes,
        *edges,
    ]
    dot = f"digraph model {{\n  {'\n  '.join(lines)}\n}}\n"
    return Picture(dot, _rendered(dot, "svg").decode())


def require_drawable(nodes: int, edges: int, advice: str) -> None:
    if nodes > MAX_NODES or edges > MAX_EDGES:
        raise TooLarge(
            f"the picture would have {nodes:,} nodes and {edges:,} edges, and the limits are "
            f"{MAX_NODES:,} and {MAX_EDGES:,}; {advice}"
        )


def text(name: str) -> str:
    """For an HTML label, in which Graphviz also reads backslashes, and entities twice."""
    plain = re.sub(r"&(?=#?\w*;)", "&\N{WORD JOINER}", shown(name))
    return html.escape(plain).replace("\\", "\\\\").replace("]", "&#93;") or " "


def font(markup: str, colour: str, size: int = 10) -> str:
    return f'<font color="{colour}" point-size="{size}">{markup}</font>'


def table(rows: Iterable[str], attributes: str = 'border="0"') -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table cellborder="0" cellspacing="0" {attributes}>{body}</table>'


def cell(markup: str, align: str = "right") -> str:
    return f'<td align="{align}">{markup}</td>'


def bar(share: float, colour: str, width: int = 64) -> str:
    filled = round(share * width)
    parts = [
        f'<td fixedsize="true" width="{size}" height="9" bgcolor="{own}"></td>'
        for size, own in ((filled, colour), (width - filled, PAPER))
        if size
    ]
    size = f'fixedsize="true" width="{width}" height="9"'
    return cell(table(["".join(parts)], f'border="0" cellpadding="0" {size}'), "left")


def _rendered(dot: str, kind: str) -> bytes:
    graphviz = needed("graphviz")
    if kind == "png":
        dot = dot.replace("graph [", "graph [dpi=144, ", 1)
    try:
        return graphviz.pipe("dot", kind, dot.encode(), quiet=True)
    except graphviz.ExecutableNotFound as error:
        raise MissingLibrary(
            "this needs the program Graphviz; install it with apt, brew or conda, as graphviz"
        ) from error
