"""`print` is an effect, while it shows only data and tensors."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.capture.autograd import stubs
from magpy_nb.capture.code.libraries import Treatment
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state import output
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Shadow, Tensor
from magpy_nb.capture.tensors import scalars, tensor_values
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.stores import namespace
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step


@models(print)
def _print(r: Recorder, *values: Shadow, **options: Shadow) -> None:
    """Only while `sys.stdout` runs no code of the user's."""
    if not options.keys() <= {"sep", "end", "flush"}:
        raise Cut(Reason.UNKNOWN_CALL, "print() to a file")
    _guard_stdout(r)
    operands = [_printable(r, value) for value in values]
    for name, option in options.items():
        if r.kind(option) not in ((bool,) if name == "flush" else (str, type(None))):
            raise Cut(Reason.RAISES, "print()")
        operands.append(r.operand(option))
    output.defer(r, _C.call_with_keywords, print, tuple(options), *operands)
    r.frame.is_tolerant = True


def _printable(r: Recorder, value: Shadow) -> Any:
    if not isinstance(value, Tensor):
        shown = host.compute(r, str, [value])
        return r.operand(shown)
    tensor = tensor_values.guarded(r, value)
    # The text names an input's `grad_fn`, which no guard covers.
    if type(tensor) is not torch.Tensor or (tensor.requires_grad and not value.is_new):
        raise Cut(Reason.UNKNOWN_CALL, "print() of this tensor")
    early = None if value.is_new else scalars.read_early(r, value.node)
    if early is not None:
        r.steps.append(Step(Kind.HOST, str, (early,)))
        return r.steps[-1]
    if not r.memory.may_copy(value):
        raise Cut(Reason.OUTPUT)
    copy = tensor_values.snapshot(r, value)
    if tensor.grad_fn is not None:
        copy = Step(Kind.BUILD, stubs.spent, (copy, type(tensor.grad_fn).__name__))
    elif tensor.requires_grad:
        copy = Step(Kind.BUILD, torch.Tensor.requires_grad_, (copy,))
    return Step(Kind.BUILD, str, (copy,))


def _guard_stdout(r: Recorder) -> None:
    entries = namespace(r, r.read(vars(sys), _C.instance_dict, sys))
    stream = entries.named(r, "stdout")
    if "stdout" not in entries.written and isinstance(stream, Obj):
        write = classes.special(r, stream, "write")
        if isinstance(write, Plain):
            r.pin(write)
            return
        if isinstance(write, Obj) and classes.is_function(r, write):
            code = classes.member(r, write, types.FunctionType, "__code__") or NONE
            if _C.site_of(code.real).treatment == Treatment.SEALED:
                r.guard(_C.is_same, code.step, code.real)
                return
    raise Cut(Reason.UNKNOWN_CALL, "print() to this stream")
