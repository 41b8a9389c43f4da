"""GeNIe's XDSL. A variable is named by its `id`; display names and pictures are skipped."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from tractax.graphs.dag import topological_order
from tractax.graphs.network import BayesNet
from tractax.io.networks.draft import Draft, intervals
from tractax.io.networks.listing import IDENTIFIER, Listing
from tractax.io.networks.markup import XML_HEADER, Document, Element

_TABLES = {"cpt": "probabilities", "deterministic": "resultingstates"}
_PARTS = ("state", "parents", "property", "intervals", "pointvalues")
_POSITION = "tractax_position"
"""GeNIe needs parents first, so where that changes our order, this property of a node keeps it."""


def read(path: Path) -> BayesNet:
    document = Document(path, "smile")
    draft, nodes = Draft(document.error), document.one(document.root, "nodes")
    document.allow(nodes, _TABLES)
    for dynamic in document.root.all("dynamic"):
        raise document.error(dynamic.line, "a <dynamic> network is not supported")
    draft.title, positions = document.root.attributes.get("id", ""), {}
    for node in nodes.children:
        name = node.attributes.get("id", "")
        draft.declare(node.line, name, _states(node))
        for own in node.all("property"):
            if own.attributes.get("id") == _POSITION:
                positions[name] = len(own.text), own.text
    tables = [
        draft.table(node.line, name, [x for own in node.all("parents") for x in own.text.split()])
        for name, node in zip(draft.states, nodes.children, strict=True)
    ]
    for table, node in zip(tables, nodes.children, strict=True):
        document.allow(node, (*_PARTS, _TABLES[node.tag]))
        given = document.one(node, _TABLES[node.tag])
        (table.fill if node.tag == "cpt" else table.fill_with_states)(
            given.line, given.text.split()
        )
    apps = [
        x.attributes.get("app", "") for own in document.root.all("extensions") for x in own.children
    ]
    if any(own.startswith("aGrUM") for own in apps) and any(len(own.parents) > 1 for own in tables):
        warnings.warn(
            f"{path} is from pyAgrum, whose release 3.3 writes XDSL tables with the parents in "
            "reverse. It is read as GeNIe would read it; save it as .bifxml to be sure",
            stacklevel=3,
        )
    is_ours = len(positions) == len(draft.states)
    return draft.network(sorted(positions, key=positions.__getitem__) if is_ours else None)


def _states(node: Element) -> list[str]:
    """Where they have no ids, their values name them."""
    ids = [own.attributes.get("id", "") for own in node.all("state")]
    for own in node.all("intervals", "pointvalues"):
        values = intervals(own.text.split()) if own.tag == "intervals" else own.text.split()
        if len(values) == len(ids):
            return [name or value for name, value in zip(ids, values, strict=True)]
    return ids


def write(net: BayesNet) -> Iterator[str]:
    title, nodes = Listing.of(net, IDENTIFIER, IDENTIFIER)
    is_sorted = all(max(net.structure.scope(v)) == v for v in range(len(nodes)))
    order = range(len(nodes)) if is_sorted else topological_order(net.structure).tolist()
    yield f'{XML_HEADER}\n<smile version="1.0" id="{title}" numsamples="10000">\n<nodes>'
    for position in order:
        name, states, parents, rows = nodes[position]
        yield f'  <cpt id="{name}">'
        yield from (f'    <state id="{state}" />' for state in states)
        if parents:
            yield f"    <parents>{' '.join(parent.name for parent in parents)}</parents>"
        yield f"    <probabilities>{' '.join(rows)}</probabilities>"
        if not is_sorted:
            yield f'    <property id="{_POSITION}">{position}</property>'
        yield "  </cpt>"
    yield f'</nodes>\n<extensions>\n<genie version="1.0" app="Tractax" name="{title}">'
    for n, position in enumerate(order):
        name, left, top = nodes[position].name, 20 + 160 * (n % 8), 20 + 100 * (n // 8)
        box = f"<position>{left} {top} {left + 120} {top + 50}</position>"
        style = '<interior color="e5f6f7" /><outline color="000080" />'
        font = '<font color="000000" name="Arial" size="8" />'
        yield f'  <node id="{name}"><name>{name}</name>{style}{font}{box}</node>'
    yield "</genie>\n</extensions>\n</smile>"
