"""Slices whose start is in a tensor, as ops that every backend takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from magpy_nb.ir.graph import PART, STORAGE_OPS, Op
from magpy_nb.ir.steps import Step, TensorStep, Window, steps_in


def settle_windows(
    nodes: list[TensorStep], written: Collection[Step], may_copy: bool
) -> tuple[list[TensorStep], dict[Step, Step]]:
    """Each becomes a copy of its rows, unless that could show. Then its length is checked.

    Returns the new nodes, and the copy that stands for each slice that has gone.
    """
    if not any(node.window for node in nodes):
        return nodes, {}
    may_copy &= not any(map(_depends_on_offsets, nodes))
    # A gradient may be a view of its seed.
    passes = (node for node in nodes if node.function.namespace == "autograd")
    exposed = {*written, *(seed.owner for node in passes for seed in node.args[1])}
    copied = {node for node in nodes if may_copy and node.window and node.owner not in exposed}
    batches, gathered = _batches(copied), dict[_Batch, TensorStep]()
    settled: list[TensorStep] = []
    copies: dict[Step, Step] = {}

    def add(namespace: str, name: str, *args: Any) -> TensorStep:
        settled.append(TensorStep(Op(namespace, name), args, {}, node.grad_enabled, node.origin))
        settled[-1].scope = node.scope
        return settled[-1]

    def gather(starts: Step, window: Window) -> TensorStep:
        rows = add("torch", "arange", window.offset, window.offset + window.length)
        rows = add("method", "flatten", add("operator", "add", starts, rows))
        return add("method", "index_select", node.args[0], 0, rows)

    for node in nodes:
        if (window := node.window) is None:
            settled.append(node)
        elif node not in copied:
            settled.append(node)
            length = add("method", "size", node, 0)
            add("size", "expect", add("operator", "eq", length, window.length))
        elif (batch := batches.get(node)) is None:
            copies[node] = gather(window.base, window)
        else:
            if batch not in gathered:
                gathered[batch] = gather(add("method", "unsqueeze", batch.starts, 1), window)
            first = window.base.args[1] * window.length
            copies[node] = add("method", "narrow", gathered[batch], 0, first, window.length)
    for window_node, copy in copies.items():
        copy.spec = window_node.spec
    return settled, copies


class _Batch(NamedTuple):
    whole: Step
    starts: Step
    offset: int
    length: int


def _batches(nodes: Collection[TensorStep]) -> dict[TensorStep, _Batch]:
    """For the windows of `[data[s : s + n] for s in starts]`, which one op can copy together."""
    groups: dict[_Batch, list[TensorStep]] = {}
    for node in nodes:
        assert node.window is not None
        base, offset, length = node.window
        if base.function == PART and base.args[0].function.name == "unbind":
            starts = steps_in((base.args[0].args, base.args[0].kwargs))[0]
            groups.setdefault(_Batch(node.args[0], starts, offset, length), []).append(node)
    return {
        node: batch
        for batch, group in groups.items()
        if _uses_every_start(batch.starts, group)
        for node in group
    }


def _uses_every_start(starts: Step, windows: list[TensorStep]) -> bool:
    """One that the code leaves out may be out of range."""
    positions = {node.window.base.args[1] for node in windows if node.window}
    return starts.spec is not None and starts.spec.shape == (len(positions),)


def _depends_on_offsets(node: TensorStep) -> bool:
    name, arguments = node.function.name, (*node.args, *node.kwargs.values())
    changes_type = name == "view" and any(type(one) is torch.dtype for one in arguments)
    return changes_type or name == "view_as_complex" or name in STORAGE_OPS
