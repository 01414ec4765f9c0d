"""The autograd engine and its nodes."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.torch_compat.lookup import (
    BACKWARD,
    CHECKPOINTS,
    HISTORY,
    REPLAY,
    MissingError,
    find,
    torch_module,
)

current_pass: Callable[[], int] = find("_C._current_graph_task_id", HISTORY, CHECKPOINTS)
pass_retains_graph: Callable[[], bool] = find(
    "_C._autograd._get_current_graph_task_keep_graph", HISTORY
)
_will_execute = find("_C._will_engine_execute_node", HISTORY)
_unsafe_view = find("ops.aten._unsafe_view.default._op", HISTORY)
# The first `backward` of a process would import this, and so be a break.
with contextlib.suppress(MissingError):
    torch_module("nested._internal.nested_tensor")

run_backward = find("_C._ImperativeEngine.run_backward")
run_engine = find("autograd.graph._engine_run_backward")
stash_in_thread = find("_C._stash_obj_in_tls")
unstash_from_thread = find("_C._remove_obj_from_tls")  # from torch 2.13

AccumulateGrad: Any = find("_C._functions.AccumulateGrad", BACKWARD, HISTORY)
# Of the nodes that are ready, the engine runs the one with the highest number.
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
find("_C._functions.AccumulateGrad._sequence_nr", REPLAY)
find("_C._functions.AccumulateGrad._set_sequence_nr", HISTORY)
_engine = find("autograd.Variable._execution_engine", HISTORY)
_node_classes = find("_C._functions", HISTORY)

HOOK_FIELDS = ("_backward_hooks", "_post_accumulate_grad_hooks")
for _name in HOOK_FIELDS:
    find(f"Tensor.{_name}", BACKWARD, HISTORY)
# Every node names what it has saved in this way, so one stands for all.
for _name in ("_saved_result", "_raw_saved_result"):
    find(f"_C._functions.ExpBackward0.{_name}", BACKWARD, HISTORY)


def set_node_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def after_the_pass(callback: Callable[[], None]) -> None:
    _engine.queue_callback(callback)


def saved_fields(node_name: str) -> list[str]:
    """Of the native class of nodes that has this name."""
    names = dir(getattr(_node_classes, node_name, None))
    return [name for name in names if name.startswith(("_saved_", "_raw_saved_"))]


def untracked_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Gradients flow through it, but to autograd it is no view."""
    alias: torch.Tensor = _unsafe_view(tensor, tensor.shape)
    return alias


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@functools.cache
def saved_tensor_fields(node_type: type) -> list[tuple[str, str]]:
    """For each tensor that such a node saves: the field that unpacks it, and the raw field."""
    raw_names = (name for name in dir(node_type) if name.startswith("_raw_saved_"))
    return [(name.removeprefix("_raw"), name) for name in raw_names]


def holds_tensors(node: Any) -> bool:
    node_type: type = type(node)
    return any(getattr(node, name) is not None for name, _ in saved_tensor_fields(node_type))


def pass_reaches(node: Any) -> bool:
    """Whether the backward pass that is under way needs the gradient that goes to this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # It refuses to answer for just those leaves that `grad` has asked for.
        return True
