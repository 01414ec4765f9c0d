"""Slices whose start is in a tensor, as ops that every backend takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from magpy_nb.ir.graph import STORAGE_OPS, Op
from magpy_nb.ir.steps import Step, TensorStep


def settle_windows(
    nodes: list[TensorStep], written: Collection[Step], may_copy: bool
) -> tuple[list[TensorStep], dict[Step, Step]]:
    """Each becomes a copy of its rows, unless that could show. Then its length is checked.

    Returns the new nodes, and the copy that stands for each slice that has gone.
    """
    may_copy &= not any(map(_depends_on_offsets, nodes))
    # A gradient may be a view of its seed.
    passes = (node for node in nodes if node.function.namespace == "autograd")
    exposed = {*written, *(seed.owner for node in passes for seed in node.args[1])}
    settled: list[TensorStep] = []
    copies: dict[Step, Step] = {}
    ranges: dict[int, TensorStep] = {}

    def add(namespace: str, name: str, *args: Any) -> TensorStep:
        settled.append(TensorStep(Op(namespace, name), args, {}, node.grad_enabled, node.origin))
        settled[-1].scope = node.scope
        return settled[-1]

    for node in nodes:
        if (length := node.window_length) is None:
            settled.append(node)
        elif may_copy and node.owner not in exposed:
            whole, bounds = node.args
            if length not in ranges:
                ranges[length] = add("torch", "arange", length)
            rows = add("operator", "add", ranges[length], bounds.start)
            copies[node] = add("method", "index_select", whole, 0, rows)
            copies[node].spec = node.spec
        else:
            settled.append(node)
            add("size", "expect", add("operator", "eq", add("method", "size", node, 0), length))
    return settled, copies


def _depends_on_offsets(node: TensorStep) -> bool:
    name, arguments = node.function.name, (*node.args, *node.kwargs.values())
    changes_type = name == "view" and any(type(one) is torch.dtype for one in arguments)
    return changes_type or name == "view_as_complex" or name in STORAGE_OPS
