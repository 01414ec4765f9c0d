"""Takes values from PyYAML's nodes, or raises `BadInput` with the node's line.

YAML's own typing would read the shape `0x128` as 296, `1e-3` as text and a side called `off` as
False. So whoever takes a value says what it should be.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection
from typing import Any

from yaml import Event, MappingNode, Node, ScalarNode, SequenceNode, Token

from magpy_nb.tools.bench.plan import Place
from magpy_nb.tools.command import BadInput, shortened

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{1,30}){0,9}")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_SPECIAL_NUMBER = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null")


def place_of(part: Node | Event | Token) -> Place:
    mark: Any = part.start_mark
    return Place(mark.name, mark.line + 1)


def error_at(part: Node | Event | Token, cause: str) -> BadInput:
    return place_of(part).error(cause)


def quoted(word: str) -> str:
    return repr(shortened(word, 60))


def unexpected(node: Node, wanted: str) -> BadInput:
    if isinstance(node, ScalarNode):
        found = quoted(node.value) if node.value else "nothing"
    else:
        found = "a list" if isinstance(node, SequenceNode) else "a mapping"
    return error_at(node, f"expected {wanted}, found {found}")


def unknown(node: Node, what: str, choices: Collection[str]) -> BadInput:
    close = difflib.get_close_matches(text(node)[:60].lower(), choices, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return error_at(node, f"unknown {what} {quoted(text(node))}; {advice}")


def is_nothing(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value.lower() in _NOTHING


def text(node: Node, wanted: str = "text") -> str:
    if not isinstance(node, ScalarNode) or not node.value.strip():
        raise unexpected(node, wanted)
    return str(node.value).replace("\n", " ").strip()


def choice(node: Node, what: str, choices: Collection[str]) -> str:
    word = text(node, f"one of {', '.join(choices)}").lower()
    if word not in choices:
        raise unknown(node, what, choices)
    return word


def switch(node: Node) -> bool:
    word = text(node, "true or false").lower()
    if word not in _SWITCHES:
        raise unexpected(node, "true or false")
    return _SWITCHES[word]


def integer(node: Node, least: int, most: int) -> int:
    wanted = f"a whole number from {least} to {most}"
    word = text(node, wanted)
    if not (_INTEGER.fullmatch(word) and least <= int(word) <= most):
        raise unexpected(node, wanted)
    return int(word)


def number(node: Node, least: float = -math.inf, most: float = math.inf) -> float:
    wanted = f"a number from {least:g} to {most:g}" if math.isfinite(most) else "a number"
    word = text(node, wanted)
    if not (_NUMBER.fullmatch(word) and least <= float(word) <= most) or math.isinf(float(word)):
        raise unexpected(node, wanted)
    return float(word)


def items(node: Node) -> list[Node]:
    """One value stands for a list of it."""
    return node.value if isinstance(node, SequenceNode) else [node]


def pairs(node: Node) -> dict[str, tuple[Node, Node]]:
    """A mapping's keys and values, by the key's text."""
    if not isinstance(node, MappingNode) and not is_nothing(node):
        raise unexpected(node, "a mapping (key: value)")
    return {} if is_nothing(node) else {text(key): (key, value) for key, value in node.value}


def mapping(node: Node, keys: Collection[str] | None = None) -> dict[str, Node]:
    for name, (key, _) in pairs(node).items():
        if keys is not None and name not in keys:
            raise unknown(key, "key", keys)
    return {name: value for name, (_, value) in pairs(node).items()}


def keywords(node: Node) -> dict[str, Any]:
    return {name: data(value) for name, value in mapping(node).items()}


def data(node: Node) -> Any:
    """For a value that goes to the user's code, and may be of any type."""
    if not isinstance(node, ScalarNode):
        return list(map(data, node.value)) if isinstance(node, SequenceNode) else keywords(node)
    if node.style:  # It is quoted.
        return node.value
    if _INTEGER.fullmatch(node.value):
        return int(node.value)
    if _NUMBER.fullmatch(node.value):
        return float(node.value)
    if _SPECIAL_NUMBER.fullmatch(node.value):
        return float(node.value.replace(".", ""))
    return None if is_nothing(node) else _SWITCHES.get(node.value.lower(), node.value)
