"""A bench file in, a plan out. A mistake in a case spoils that case alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from magpy_nb.tools.bench import nodes
from magpy_nb.tools.bench.document import read_document
from magpy_nb.tools.bench.nodes import error_at, is_nothing, place_of, quoted
from magpy_nb.tools.bench.plan import EAGER, MAGPY, TORCH_COMPILE, BadCase, Case, Place, Plan, Side
from magpy_nb.tools.bench.shapes import entries_of, read_dtype, read_inputs
from magpy_nb.tools.command import BadInput

# Each side is a process.
MAX_SIDES = 16

Readers = Mapping[str, Callable[[Node], Any]]


def _device(node: Node) -> str:
    name = nodes.text(node, "a device").lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", name):
        raise nodes.unexpected(node, "cpu, cuda or cuda:N")
    return name


def _init(node: Node) -> Any:
    return nodes.data(node) if isinstance(node, SequenceNode) else nodes.keywords(node)


_TIMING: Readers = {
    "rounds": lambda node: nodes.integer(node, 3, 10_000),
    "round_seconds": lambda node: nodes.number(node, 0, 60),
    "timeout": lambda node: nodes.number(node, 1, 86_400),
    "timer": lambda node: nodes.choice(node, "timer", ("auto", "events")),
}
# These, with `shapes` and `dtypes`, may be given for the whole file and for a case.
_SHARED: Readers = {
    "backward": nodes.switch,
    "train": nodes.switch,
    "device": _device,
    "threads": lambda node: nodes.integer(node, 1, 1024),
    "seed": lambda node: nodes.integer(node, 0, 2**32 - 1),
    "rtol": lambda node: nodes.number(node, 0, 1e9),
    "atol": lambda node: nodes.number(node, 0, 1e9),
}
_SHARED_KEYS = ("shapes", "dtypes", *_SHARED)
_OWN: Readers = {"init": _init, "kwargs": nodes.keywords}
_COMPILING: Readers = {
    "backend": lambda node: nodes.text(node, "a backend"),
    "dynamic": lambda node: None if is_nothing(node) else nodes.switch(node),
    "fullgraph": nodes.switch,
}
_ARGUMENTS: dict[str, Readers] = {
    EAGER: {},
    TORCH_COMPILE: {
        **_COMPILING,
        "mode": lambda node: nodes.text(node, "a mode"),
        "options": nodes.keywords,
    },
    MAGPY: {**_COMPILING, "cuda_graphs": nodes.switch},
}


def read_plan(path: Path) -> Plan:
    root = read_document(path)
    fields = nodes.mapping(root, ("sides", "cases", *_SHARED_KEYS, *_TIMING))
    for key in ("sides", "cases"):
        label, listed = nodes.pairs(root).get(key, (root, None))
        if listed is None or is_nothing(listed) or not listed.value:
            raise error_at(label, f"the file lists no {key}")
    sides, timing = _read_sides(fields["sides"]), _read(fields, _TIMING)
    shared = {key: node for key, node in fields.items() if key in _SHARED_KEYS}
    _read(shared, _SHARED)  # A mistake in these is said once, not for each case.
    cases: list[Case | BadCase] = []
    for number, node in enumerate(nodes.items(fields["cases"]), 1):
        name = _name_of(node, number)
        try:
            cases += _read_case(node, name, shared)
        except BadInput as error:
            cases.append(BadCase(name, error))
    return Plan(path.absolute().parent, sides, cases, **timing)


def _read(fields: Mapping[str, Node], readers: Readers) -> dict[str, Any]:
    return {key: read(fields[key]) for key, read in readers.items() if key in fields}


def _read_sides(node: Node) -> list[Side]:
    named = list(nodes.pairs(node).values()) if isinstance(node, MappingNode) else []
    for item in () if named else nodes.items(node):
        is_named = isinstance(item, MappingNode) and len(nodes.pairs(item)) == 1
        named += nodes.pairs(item).values() if is_named else [(item, item)]
    sides: dict[str, Side] = {}
    for label, description in named:
        name = nodes.text(label, "a side, such as eager, or one `name: {use: ...}`")
        if name in sides:
            raise error_at(label, f"two sides are called {quoted(name)}")
        sides[name] = _read_side(name, place_of(label), description)
    if not 2 <= len(sides) <= MAX_SIDES:
        raise error_at(node, f"a comparison takes 2 to {MAX_SIDES} sides, not {len(sides)}")
    return list(sides.values())


def _read_side(name: str, place: Place, node: Node) -> Side:
    if not isinstance(node, MappingNode) and not is_nothing(node):
        return Side(name, nodes.choice(node, "side", _ARGUMENTS), place=place)
    given = nodes.mapping(node).get("use")
    if given is None and name not in _ARGUMENTS:
        raise place.error(f"give side {quoted(name)} a `use`: {', '.join(_ARGUMENTS)}")
    use = name if given is None else nodes.choice(given, "side", _ARGUMENTS)
    fields = nodes.mapping(node, ("use", *_ARGUMENTS[use], "env"))
    environment = {}
    for key, value in nodes.mapping(fields["env"]).items() if "env" in fields else ():
        if not isinstance(value, ScalarNode) or "=" in key or "\0" in key + value.value:
            raise error_at(value, f"{quoted(key)} can't be set in the environment like this")
        environment[key] = value.value
    return Side(name, use, _read(fields, _ARGUMENTS[use]), environment, place)


def _name_of(node: Node, number: int) -> str:
    with contextlib.suppress(BadInput, KeyError):
        fields = _case_fields(node)
        if "name" in fields:
            return nodes.text(fields["name"])
        return nodes.text(fields["target"]).rpartition(":")[2]
    return f"case {number}"


def _case_fields(node: Node) -> dict[str, Node]:
    return {"target": node} if isinstance(node, ScalarNode) else nodes.mapping(node)


def _read_case(node: Node, name: str, shared: dict[str, Node]) -> Iterator[Case | BadCase]:
    if not isinstance(node, ScalarNode):
        nodes.mapping(node, ("name", "target", *_OWN, *_SHARED_KEYS))
    fields = shared | _case_fields(node)
    if "target" not in fields:
        raise error_at(node, "this case has no target")
    if "name" in fields:
        nodes.text(fields["name"], "a name")
    target = fields["target"]
    settings = _read(fields, {**_SHARED, **_OWN})
    case = Case(name, nodes.text(target, "a target"), place=place_of(target), **settings)
    dtypes: list[str | None] = [None]
    if "dtypes" in fields:
        dtypes = list(dict.fromkeys(map(read_dtype, nodes.items(fields["dtypes"]))))
        if not dtypes:
            raise error_at(fields["dtypes"], "no dtypes are listed")
    for entry in entries_of(fields["shapes"]) if "shapes" in fields else [None]:
        try:
            inputs = None if entry is None else read_inputs(entry)
        except BadInput as error:
            yield BadCase(name, error)
        else:
            yield from (replace(case, inputs=inputs, dtype=dtype) for dtype in dtypes)
