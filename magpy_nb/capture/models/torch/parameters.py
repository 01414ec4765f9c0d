"""New leaves, and what a module that is built or moved during a run does with its parameters."""

from __future__ import annotations

from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import TRUE, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason

_CLASS = Plain(_C.class_entry(object, "__class__"))


def new_leaf(r: Recorder, data: Shadow, requires_grad: Shadow, tail: bool) -> Run[Shadow]:
    """The instruction's result, which shares the data's memory and not its history."""
    if not tail or not isinstance(data, Tensor) or r.kind(requires_grad) is not bool:
        raise Cut(Reason.TENSOR_OP, "making this leaf")
    leaf = dispatch.run_unseen(r, Op("method", "detach"), data)
    if r.pin(requires_grad):
        leaf = dispatch.run_unseen(r, Op("method", "requires_grad_"), leaf)
    return (yield from dispatch.follow(leaf))


@models(torch.nn.Parameter)
def _parameter(r: Recorder, data: Shadow, requires_grad: Any = TRUE, *, _tail: bool) -> Run[Shadow]:
    """To the graph it is a plain tensor. One that leaves the trace is then given its class."""
    r.kind(data)
    r.frame.is_tolerant = True
    made = yield from new_leaf(r, data, requires_grad, _tail)
    assert isinstance(made, Tensor)
    made.cls = made.fields["__class__"] = Plain(torch.nn.Parameter)
    r.put(r.effects.written_fields, (made, "__class__"), _CLASS)
    return made


@models(torch_compat.can_take_data)
def _can_take_data(r: Recorder, tensor: Shadow, data: Shadow, /) -> Shadow:
    if not isinstance(tensor, Tensor) or not isinstance(data, Tensor):
        raise Cut(Reason.TENSOR_OP, "moving this parameter")
    reals = tensor_values.guarded(r, tensor), tensor_values.guarded(r, data)
    return boolean(torch_compat.can_take_data(*reals))
