"""Lowering runs its passes through this, so that they can be shown. The worker records nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

Result = TypeVar("Result")


class Version(NamedTuple):
    step: str
    text: str


class Steps:
    def run(self, rewrite: Callable[..., Result], graph: fx.Graph, *args: Any) -> Result:
        result = rewrite(graph, *args)
        self.note(rewrite.__name__.replace("_", " "), graph)
        return result

    def note(self, step: str, graph: fx.Graph) -> None:
        """The graph is as this step has left it."""

    def start_again(self) -> None:
        """The steps so far have led to nothing."""


UNWATCHED = Steps()


class RecordedSteps(Steps):
    def __init__(self) -> None:
        self.versions: list[Version] = []
        self._meaning = ""

    def start_again(self) -> None:
        self.versions.clear()
        self._meaning = ""

    def note(self, step: str, graph: fx.Graph) -> None:
        # A step that only gives the nodes other names has changed nothing.
        meaning = _text(graph, {node: f"v{at}" for at, node in enumerate(graph.nodes)})
        if meaning != self._meaning:
            self._meaning = meaning
            self.versions.append(Version(step, _text(graph, _names(graph))))


def _names(graph: fx.Graph) -> dict[fx.Node, str]:
    """Each trace names the inputs anew, which would show as a change in most lines."""
    inputs = graph.find_nodes(op="placeholder")
    names = {node: node.name for node in graph.nodes}
    return names | {node: f"input_{at}" for at, node in enumerate(inputs)}


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _text(graph: fx.Graph, names: dict[fx.Node, str]) -> str:
    lines = []
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda one: _Name(names[one]))
        arguments = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
        if node.op == "output":
            lines.append(f"return {arguments}")
        elif node.op != "placeholder":
            lines.append(f"{names[node]} = {_target(node.target)}({arguments})")
    return "\n".join(lines)


def _target(target: Any) -> str:
    if hasattr(target, "overloadpacket") or isinstance(target, str):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target)).removeprefix("_")
