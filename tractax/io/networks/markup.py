"""XML as elements that know their lines. Entities are refused, so nothing expands or is fetched."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from xml.parsers import expat

from tractax.core.errors import FormatError
from tractax.core.files.source import MAX_DEPTH, read_bytes

XML_HEADER = '<?xml version="1.0" encoding="UTF-8"?>'


@dataclasses.dataclass(slots=True)
class Element:
    """Its tag and the names of its attributes are in lower case."""

    line: int
    tag: str
    attributes: dict[str, str]
    children: list[Element]
    pieces: list[str]

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip(" \t\r\n")

    def all(self, *tags: str) -> list[Element]:
        return [child for child in self.children if child.tag in tags]


class Document:
    def __init__(self, path: Path, root_tag: str) -> None:
        self.path, parser = path, expat.ParserCreate()
        opened = [Element(1, "", {}, [], [])]

        def start(tag: str, attributes: dict[str, str]) -> None:
            if len(opened) > MAX_DEPTH:
                raise self.error(parser.CurrentLineNumber, f"elements nest over {MAX_DEPTH} deep")
            own = {name.lower(): value for name, value in attributes.items()}
            element = Element(parser.CurrentLineNumber, tag.rpartition(":")[2].lower(), own, [], [])
            opened[-1].children.append(element)
            opened.append(element)

        def entity(name: str, *_: object) -> None:
            raise self.error(parser.CurrentLineNumber, f"the XML entity {name!r} is not supported")

        def doctype(_: str, outside: str | None, *__: object) -> None:
            # With an outer DTD, the parser drops an unknown entity from an attribute in silence.
            if outside and (found := re.search(rb"&(?!#|amp;|lt;|gt;|quot;|apos;)(\w++);", data)):
                entity(found[1].decode())

        # XMLBIF 0.2 opens with a declaration in capitals, which is not XML.
        data = re.sub(rb"\A<\?XML[^>\n]*>", b"", read_bytes(path))
        parser.StartDoctypeDeclHandler = doctype
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = start, lambda _: opened.pop()
        parser.CharacterDataHandler = lambda text: opened[-1].pieces.append(text)
        parser.EntityDeclHandler = parser.SkippedEntityHandler = entity
        try:
            parser.Parse(data, True)
        except FormatError:
            raise
        except (expat.ExpatError, LookupError, ValueError) as error:  # or an unknown encoding
            problem = str(error).partition(": line")[0]
            raise self.error(
                parser.CurrentLineNumber, f"this is not whole XML: {problem}"
            ) from None
        (self.root,) = opened[0].children
        if self.root.tag != root_tag:
            raise self.error(self.root.line, f"expected <{root_tag}>, but found <{self.root.tag}>")

    def error(self, line: int, problem: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {problem}")

    def one(self, parent: Element, tag: str) -> Element:
        if len(found := parent.all(tag)) != 1:
            raise self.error(parent.line, f"<{parent.tag}> needs one <{tag}>, not {len(found)}")
        return found[0]

    def allow(self, parent: Element, tags: Collection[str]) -> None:
        for child in (child for child in parent.children if child.tag not in tags):
            named = f" {child.attributes['id']!r}" if "id" in child.attributes else ""
            raise self.error(child.line, f"<{child.tag}>{named} in <{parent.tag}> is not supported")
