"""Torch's old constructors. Each is recorded as the op that does the same today."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.autograd import Variable

from magpy_nb import torch_compat
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.models.torch import conversions, parameters
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, INTEGERS, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, nodes, tensor_values
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec

_CPU = Plain(torch.device("cpu"))
_ALL = Plain(...)  # As an index, it gives an alias.
_KINDS = "Float Double Half Long Int Short Char Byte Bool".split()


@models(Variable)
def _variable(
    r: Recorder, data: Shadow, /, requires_grad: Any = FALSE, volatile: Any = FALSE, *, _tail: bool
) -> Run[Shadow]:
    if r.pin(volatile) is not False:
        raise Cut(Reason.TENSOR_OP, "Variable(), which warns,")
    return (yield from parameters.new_leaf(r, data, requires_grad, _tail))


@models(vars(type(torch.FloatTensor))["__instancecheck__"])
def _is_of_type(r: Recorder, cls: Shadow, value: Shadow, /) -> Shadow:
    """A class such as `FloatTensor` stands for a device, a dtype and a layout."""
    if isinstance(value, Tensor):
        return boolean(isinstance(tensor_values.guarded(r, value), r.pin(cls)))
    if r.kind(value) is torch_compat.TensorBase:
        raise Cut(Reason.TENSOR_OP, "isinstance() of this tensor")
    return FALSE


def _model_constructor(cls: Any) -> None:
    @models(cls)
    def _construct(r: Recorder, /, *args: Shadow, _tail: bool) -> Run[Shadow]:
        # Every record is guarded on the default dtype, and on the default type being the CPU's.
        dtype = torch.get_default_dtype() if cls is torch.Tensor else cls.dtype
        options = {"dtype": Plain(dtype), "device": _CPU}
        kinds = [r.kind(value) for value in args]
        if kinds in ([list], [tuple]) and _holds_only_numbers(r, args[0], dtype):
            return (yield from nodes.record(r, Op("torch", "tensor"), args, options, _tail))
        if kinds == [torch.Size] or set(kinds) <= set(INTEGERS):
            size = args[0] if kinds == [torch.Size] else new_sequence(tuple, args or [Plain(0)])
            return (yield from nodes.record(r, Op("torch", "empty"), [size], options, _tail))
        if len(args) == 1 and isinstance(args[0], Tensor):
            return (
                yield from nodes.record(r, Op("method", "__getitem__"), [*args, _ALL], {}, _tail)
            )
        if kinds in ([list], [tuple]) and _tail and _holds_scalars(r, args[0], dtype):
            stacked = unseen.run(r, Op("torch", "stack"), args, {})
            assert isinstance(stacked, Tensor)
            return (yield from dispatch.follow(stacked))
        if kinds in ([list], [tuple], [range], [np.ndarray]):
            return (yield from conversions.convert(r, cls, args[0], {}, _tail))
        raise Cut(Reason.TENSOR_OP, f"this use of {cls.__name__}()")


def _holds_scalars(r: Recorder, sequence: Shadow, dtype: torch.dtype) -> bool:
    """Whether its items are 0-d tensors that need no conversion, and have no history to lose."""
    plain = TensorSpec((), (), dtype, _CPU.real, requires_grad=False)
    return all(
        isinstance(item, Tensor)
        and TensorSpec.of(tensor_values.guarded(r, item)) == plain
        and not item.node.varies
        for item in items_of(r, sequence).all(r)
    )


def _holds_only_numbers(r: Recorder, value: Shadow, dtype: torch.dtype) -> bool:
    if r.kind(value) in (list, tuple):
        return all(_holds_only_numbers(r, item, dtype) for item in items_of(r, value).all(r))
    return r.kind(value) in ((int, float) if dtype.is_floating_point else (int,))


for _cls in (torch.Tensor, *(getattr(torch, f"{kind}Tensor") for kind in _KINDS)):
    _model_constructor(_cls)
