"""Reads a YAML file into PyYAML's nodes, whose scalars are still text and know their lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from magpy_nb.tools.bench import nodes
from magpy_nb.tools.bench.nodes import error_at, quoted
from magpy_nb.tools.bench.plan import Place
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.storage import read_bytes

MAX_BYTES = 128 << 10
MAX_DEPTH = 20
# With each alias counted as all that it stands for.
MAX_VALUES = 20_000

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep"


def read_document(path: Path) -> yaml.Node:
    content = read_bytes(path, MAX_BYTES)
    try:
        roots = [root for root in _Loader(content, path).roots() if not nodes.is_nothing(root)]
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise Place(str(path), line).error(f"{error.reason}; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context}, from line {start})" if start != line else ""
        advice = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise Place(str(path), line).error(f"{error.problem}{context}{advice}") from None
    except (ValueError, OverflowError) as error:  # PyYAML doesn't check an escape's range.
        raise BadInput(path, f"an escape or a directive is out of range: {error}") from None
    if not roots:
        raise BadInput(path, "it is empty")
    if len(roots) > 1:
        raise error_at(roots[1], "a second document starts here; a file holds one")
    return roots[0]


class _Loader(yaml.SafeLoader):
    """Checks each node as PyYAML composes it, and so stops before a file has grown large."""

    def __init__(self, content: bytes, path: Path) -> None:
        self._path = str(path)
        super().__init__(content)
        self.name = self._path
        # Text from a web page has no-break spaces. As indentation, they would change the nesting.
        self._as_written = self.buffer
        self.buffer = self.buffer.replace("\N{NO-BREAK SPACE}", " ")
        self._level = 0
        # For each finished list and mapping, with its aliases expanded.
        self._sizes: dict[yaml.Node, int] = {}
        self._depths: dict[yaml.Node, int] = {}

    def roots(self) -> Iterator[yaml.Node]:
        while self.check_node() and (root := self.get_node()) is not None:
            yield root

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            advice = "; save the file as UTF-8" if found[0] == "\0" else ""
            place = Place(self._path, len(data[: found.end()].splitlines()))
            raise place.error(f"YAML can't hold the character U+{ord(found[0]):04X}{advice}")

    def scan_flow_scalar(self, style: str) -> Any:
        """Text in quotes keeps its no-break spaces."""
        spaced, self.buffer = self.buffer, self._as_written
        token = super().scan_flow_scalar(style)
        self.buffer = spaced
        if _SURROGATE.search(token.value):
            raise error_at(token, f"{quoted(token.value)} has an escape that is no character")
        return token

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
                raise error_at(event, f"no anchor {quoted(str(event.anchor))} ends above this")
            return super().compose_node(parent, index)
        if event.tag is not None:
            raise error_at(event, f"tags such as {quoted(event.tag)} are not read")
        if isinstance(event, yaml.CollectionStartEvent) and self._level >= MAX_DEPTH:
            raise error_at(event, _TOO_DEEP)
        self.anchors.pop(event.anchor, None)  # YAML lets a name be used again; PyYAML doesn't.
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(node, yaml.SequenceNode):
            self._check_limits(node, node.value)
        elif isinstance(node, yaml.MappingNode):
            self._check_limits(node, [part for pair in node.value for part in pair])
            _check_keys(node)
            self.flatten_mapping(node)
        return node

    def _check_limits(self, node: yaml.Node, parts: list[yaml.Node]) -> None:
        self._sizes[node] = 1 + sum(self._sizes.get(part, 1) for part in parts)
        self._depths[node] = 1 + max((self._depths.get(part, 0) for part in parts), default=0)
        if self._sizes[node] > MAX_VALUES:
            raise error_at(node, f"this holds over {MAX_VALUES} values, with aliases expanded")
        if self._level + self._depths[node] > MAX_DEPTH:
            raise error_at(node, _TOO_DEEP)


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen: dict[str, yaml.Node] = {}
    for key, _ in mapping.value:
        name = nodes.text(key, "a key")
        if name in seen:
            first = nodes.place_of(seen[name]).line
            raise error_at(key, f"the key {quoted(name)} is there twice, first on line {first}")
        seen[name] = key
