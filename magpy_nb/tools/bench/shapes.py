"""Shapes and dtypes, in the ways that people write them."""

from __future__ import annotations

import math
import re

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from magpy_nb.tools.bench import nodes
from magpy_nb.tools.bench.nodes import error_at
from magpy_nb.tools.bench.plan import Input

FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
DTYPES = (*FLOATS, "int8", "uint8", "int16", "int32", "int64", "bool")
_ALIASES = {
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("float", "fp32"), "float32"),
    **dict.fromkeys(("double", "fp64"), "float64"),
    "bf16": "bfloat16",
    "int": "int32",
    "long": "int64",
}
MAX_ELEMENTS = 1 << 40

_TIMES = re.compile("[xX*\N{MULTIPLICATION SIGN}]")
_SIZE = re.compile(r"[0-9]{1,13}(_[0-9]{3}){0,4}")
_WANTED = "a shape, such as 64x128 or [64, 128]"


def read_dtype(node: Node) -> str:
    name = nodes.text(node, "a dtype").lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise nodes.unknown(node, "dtype", DTYPES)
    return name


def entries_of(shapes: Node) -> list[Node]:
    """Each entry is a comparison of its own. A list of bare numbers is one shape, as anywhere."""
    if isinstance(shapes, SequenceNode) and not shapes.value:
        raise error_at(shapes, "no shapes are listed; a target without inputs takes [{}]")
    return [shapes] if _is_sizes(shapes) else nodes.items(shapes)


def read_inputs(entry: Node) -> tuple[Input, ...]:
    """One input, a list of them, or a mapping from keywords to them."""
    if isinstance(entry, MappingNode) and "shape" not in nodes.mapping(entry):
        return tuple(_read_input(node, keyword) for keyword, node in nodes.mapping(entry).items())
    return tuple(map(_read_input, [entry] if _is_sizes(entry) else nodes.items(entry)))


def _read_input(node: Node, keyword: str | None = None) -> Input:
    if not isinstance(node, MappingNode):
        return Input(_read_shape(node), keyword)
    fields = nodes.mapping(node, ("shape", "dtype", "low", "high"))
    if "shape" not in fields:
        raise error_at(node, "this input has no shape")
    dtype = read_dtype(fields["dtype"]) if "dtype" in fields else None
    bounds = None
    if "low" in fields or "high" in fields:
        low, high = (nodes.number(fields[key]) if key in fields else 0.0 for key in ("low", "high"))
        if "high" not in fields or low >= high:
            raise error_at(node, "give a high that is above low")
        bounds = low, high
    return Input(_read_shape(fields["shape"]), keyword, dtype, bounds)


def _is_sizes(node: Node) -> bool:
    """Wrong sizes count too, or `[64, 1.5]` would pass for a shape of 64 and another."""
    return isinstance(node, SequenceNode) and all(
        isinstance(item, ScalarNode) and re.fullmatch(r"[-+0-9_.eE ]+", item.value)
        for item in node.value
    )


def _read_shape(node: Node) -> tuple[int, ...]:
    if isinstance(node, SequenceNode):
        shape = tuple(nodes.integer(item, 0, MAX_ELEMENTS) for item in node.value)
    else:
        text = nodes.text(node, _WANTED)
        is_bracketed = text[0] + text[-1] in ("()", "[]")
        words = text[1:-1].rstrip(", ").split(",") if is_bracketed else _TIMES.split(text)
        if not all(_SIZE.fullmatch(word.strip()) for word in words):
            raise nodes.unexpected(node, _WANTED)
        shape = tuple(map(int, words))
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise error_at(node, "this shape has over 2**40 elements")
    return shape
