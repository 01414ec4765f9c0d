"""Reading and editing calls of ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx

from magpy_nb import torch_compat


def is_aten_call(node: fx.Node) -> bool:
    return torch_compat.is_aten_op(node.target)


def aten_calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """Each ATen call, in order. Meanwhile, new nodes go in just before it."""
    for node in list(graph.nodes):
        if is_aten_call(node):
            with graph.inserting_before(node):
                yield node


def family(node: fx.Node) -> str:
    return torch_compat.op_family(node.target)


def arguments(node: fx.Node) -> dict[str, Any]:
    return torch_compat.named_arguments(node.target, node.args, node.kwargs)


def written_arguments(node: fx.Node) -> list[Any]:
    return torch_compat.written_arguments(node.target, node.args, node.kwargs)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(list(arguments(node)).index(name), value)


def value_of(argument: Any) -> Any:
    """The fake tensor that stands for a node. A constant stands for itself."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in torch_compat.leaves(value_of(node)) if isinstance(leaf, Tensor)]


def call(graph: fx.Graph, function: Callable[..., Any], *args: Any, like: Any = None) -> fx.Node:
    """Insert a call whose result has the same metadata as the node `like`."""
    node = graph.call_function(function, args)
    node.meta["val"] = value_of(like)
    return node


def replace(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def append_outputs(graph: fx.Graph, extra: list[fx.Node]) -> None:
    output = graph.output_node()
    outputs: Any = output.args[0]
    output.args = ((*outputs, *extra),)
