"""Torch's old constructors. Each is recorded as the op that does the same today."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import Variable

from magpy_nb.capture import nodes, tensor_values
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.recorder import Recorder
from magpy_nb.capture.shadows import FALSE, Cut, Plain, Run, Shadow, Tensor
from magpy_nb.capture.stores import items_of, new_sequence
from magpy_nb.trace.graph import Op
from magpy_nb.trace.reasons import Reason

_CPU = Plain(torch.device("cpu"))
_KINDS = "Float Double Half Long Int Short Char Byte Bool".split()


@models(Variable)
def _variable(
    r: Recorder, data: Shadow, /, requires_grad: Any = FALSE, *, _tail: bool
) -> Run[Shadow]:
    if not isinstance(data, Tensor) or r.pin(requires_grad) is not False:
        raise Cut(Reason.TENSOR_OP, "this use of Variable()")
    tensor_values.guarded(r, data)
    return (yield from nodes.record(r, Op("method", "detach"), [data], {}, _tail))


def _model_constructor(cls: Any) -> None:
    @models(cls)
    def _construct(r: Recorder, /, *args: Shadow, _tail: bool) -> Run[Shadow]:
        if cls is torch.Tensor:
            # Every record is guarded on the default dtype.
            is_on_cpu = r.pin(r.read(_DEFAULT_DEVICE(), _DEFAULT_DEVICE)) == "cpu"
            dtype = torch.get_default_dtype()
        else:
            is_on_cpu, dtype = True, cls.dtype
        options = {"dtype": Plain(dtype), "device": _CPU}
        kinds = [r.kind(value) for value in args]
        if is_on_cpu and kinds in ([list], [tuple]) and _holds_only_numbers(r, args[0], dtype):
            return (yield from nodes.record(r, Op("torch", "tensor"), args, options, _tail))
        if is_on_cpu and (kinds == [torch.Size] or set(kinds) <= {int}):
            size = args[0] if kinds == [torch.Size] else new_sequence(tuple, args or [Plain(0)])
            return (yield from nodes.record(r, Op("torch", "empty"), [size], options, _tail))
        raise Cut(Reason.TENSOR_OP, f"this use of {cls.__name__}()")


def _holds_only_numbers(r: Recorder, value: Shadow, dtype: torch.dtype) -> bool:
    if r.kind(value) in (list, tuple):
        return all(_holds_only_numbers(r, item, dtype) for item in items_of(r, value).all(r))
    return r.kind(value) in ((int, float) if dtype.is_floating_point else (int,))


_DEFAULT_DEVICE: Any = vars(torch._C)["_get_default_device"]
for _cls in (torch.Tensor, *(getattr(torch, f"{kind}Tensor") for kind in _KINDS)):
    _model_constructor(_cls)
