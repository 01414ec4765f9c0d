"""What the user sees of a stage's node: eager's nodes, with their edges, saved values and hooks.

The engine still runs the one node. That stands for eager's at position 0, and an `InnerNode` for
each of the others. Nothing is rebuilt until someone looks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.eager_nodes import Source
from magpy_nb.ir.autograd_nodes import edges_of, second_pass_message


class InnerNode:
    """Its subclasses have the names of eager's."""

    def __init__(self, stage_node: Any, position: int) -> None:
        self.magpy_stage_node, self.magpy_position = stage_node, position

    def __getattr__(self, name: str) -> Any:
        return getattr(_rebuilt_node(self), name)

    @property
    def metadata(self) -> Any:
        return self.magpy_stage_node.magpy_kept.states.metadata[self.magpy_position]


def dress(node_class: Any, name: str) -> None:
    """Give a class of stage nodes the looks of eager's class of this name."""
    node_class.__name__ = node_class.__qualname__ = name
    node_class.magpy_position, node_class.magpy_stage_node = 0, property(lambda node: node)
    for attribute, value in _members(name).items():
        setattr(node_class, attribute, value)


def _members(name: str) -> dict[str, Any]:
    members: dict[str, Any] = {
        "next_functions": property(_next_functions),
        "register_hook": lambda node, hook: _register(node, "post_hooks", hook),
        "register_prehook": lambda node, hook: _register(node, "pre_hooks", hook),
        "__call__": lambda node, *gradients: _rebuilt_node(node)(*gradients),
        "__repr__": lambda node: f"<{name} object at {id(node):#x}>",
    }
    return members | {saved: _saved_value(saved) for saved in torch_compat.saved_fields(name)}


@cache
def _inner_class(name: str) -> Any:
    return torch.autograd.graph.Node.register(type(name, (InnerNode,), _members(name)))


def _rebuilt_node(node: Any) -> Any:
    return node.magpy_stage_node.magpy_kept.shown().nodes[node.magpy_position]


def _next_functions(node: Any) -> tuple[tuple[Any, int], ...]:
    stage_node = node.magpy_stage_node
    shown, outside = stage_node.magpy_kept.shown(), edges_of(stage_node)
    # As in eager, a node is the same object for as long as someone holds it.
    inner = vars(stage_node).setdefault("magpy_inner", weakref.WeakValueDictionary())

    def show(edge: Source | tuple[int, int] | None) -> tuple[Any, int]:
        if edge is None:
            return None, 0
        if isinstance(edge, Source):
            return outside[edge.number]
        position, output = edge
        made = _inner_class(type(shown.nodes[position]).__name__)(stage_node, position)
        return inner.setdefault(position, made), output

    return tuple(map(show, shown.edges[node.magpy_position]))


def _register(node: Any, kind: str, hook: Callable[..., Any]) -> RemovableHandle:
    hooks = getattr(node.magpy_stage_node.magpy_kept.states, kind)[node.magpy_position]
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _saved_value(name: str) -> property:
    def read(node: Any) -> Any:
        kept, rebuilt = node.magpy_stage_node.magpy_kept, _rebuilt_node(node)
        value = getattr(rebuilt, name)
        if name.startswith("_raw"):  # It can be given hooks, which only this rebuild would have.
            kept.runs_shown = True
        elif value is not None and hasattr(rebuilt, f"_raw{name}"):
            if kept.states.is_freed(node.magpy_position):
                raise RuntimeError(second_pass_message())
            return kept.users_own(value)
        return value

    return property(read)
