"""Walking autograd's nodes, and making our own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from magpy_nb import torch_compat

_EDGES: Any = BackwardCFunction.next_functions


def history_of(nodes: Iterable[Any]) -> Iterator[Any]:
    seen, pending = {None}, list(nodes)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in edges_of(node)]


def edges_of(node: Any) -> tuple[tuple[Any, int], ...]:
    """As the engine follows them. To anyone else, a node of ours shows eager's."""
    is_python = isinstance(node, BackwardCFunction)
    edges: tuple[tuple[Any, int], ...] = _EDGES.__get__(node) if is_python else node.next_functions
    return edges


def leaves_of_history(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    found = [tensor for tensor in tensors if tensor.is_leaf]
    nodes = history_of(tensor.grad_fn for tensor in tensors)
    return found + [node.variable for node in nodes if hasattr(node, "variable")]


def node_class(function: Any) -> Any:
    """The type of the `grad_fn` that an `autograd.Function` gives its results."""
    return getattr(function, torch_compat.CONTEXT_CLASS)


def native_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the checks that the Python one makes for torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def second_pass_message() -> str:
    """In this version of torch's own words."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        freed = leaf.exp()
        torch.autograd.grad(freed, leaf)
        try:
            torch.autograd.grad(freed, leaf)
        except RuntimeError as error:
            return str(error)
    raise AssertionError("a second backward pass didn't raise")
