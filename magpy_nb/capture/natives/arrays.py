"""NumPy arrays from outside, as sources of numbers (a schedule) and of tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from magpy_nb import _C
from magpy_nb.capture import host, tensors
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.recorder import Recorder, Span
from magpy_nb.capture.shadows import NUMPY_SCALARS, WAIT, Cut, Obj, Plain, Run, Shadow, unmodelled
from magpy_nb.trace.graph import Op
from magpy_nb.trace.reasons import Reason
from magpy_nb.trace.steps import Kind, Step


@models(np.ndarray.__getitem__)
def _getitem(r: Recorder, array: Obj, index: Shadow, /) -> Shadow:
    _read_early(r, array)
    convert = host.Operands(r)
    real_index, operand = convert(index)
    try:
        real = array.real[real_index]
    except Exception:
        raise Cut(Reason.RAISES, "indexing an array") from None
    if type(real) not in NUMPY_SCALARS:
        raise unmodelled("a part of a NumPy array")
    step = Step(Kind.HOST, np.ndarray.__getitem__, (array.step, operand))
    r.steps.append(step)
    return Plain(real, step, convert.is_volatile)


def _read_early(r: Recorder, array: Obj) -> None:
    """A tensor that the graph writes to may share its memory."""
    assert array.step is not None
    if r.class_of(array).real is not np.ndarray or (r.written_inputs and r.lessons.has_aliases):
        raise unmodelled("reading this array")
    bounds = tuple(Step(Kind.HOST, measure, (array.step,)) for measure in (_start, _extent))
    r.assume_unaliased(array.step, Span((_start(array.real), _extent(array.real)), bounds))


@models(vars(torch._C.TensorBase)["__getitem__"])
def _index_tensor(r: Recorder, tensor: Shadow, index: Shadow, /, *, _tail: bool) -> Run[Shadow]:
    """An array of positions, such as a shuffled batch's, is taken as a tensor."""
    if isinstance(index, Obj) and r.kind(index) is np.ndarray:
        array = index.real
        if array.dtype == np.int64 and array.ndim and array.flags.carray:
            _read_early(r, index)
            index = r.read(torch.from_numpy(array), torch.from_numpy, index.step)
    return (yield from tensors.call(r, Op("method", "__getitem__"), [tensor, index], {}, _tail))


def _model_conversion(native: Any) -> None:
    @models(native)
    def _convert(r: Recorder, /, *args: Shadow, _tail: bool, **options: Shadow) -> Run[Shadow]:
        """The tensor is made before the graph, and becomes one of its inputs."""
        op = tensors.op_of(native)
        assert op is not None
        if len(args) != 1 or not isinstance(args[0], Obj) or r.kind(args[0]) is not np.ndarray:
            return (yield from tensors.call(r, op, args, options, _tail))
        if not _tail or args[0].real.dtype.hasobject:
            raise unmodelled(f"this use of {op.name}()")
        _read_early(r, args[0])
        values = map(r.pin, options.values())
        step = Step(
            Kind.HOST, _C.call_with_keywords, (native, tuple(options), args[0].step, *values)
        )
        r.steps.append(step)
        return r.wrap((yield WAIT), step)


for _native in (torch.from_numpy, torch.as_tensor, torch.tensor):
    _model_conversion(_native)


@models(np.ndarray.__len__)
def _len(r: Recorder, array: Obj, /) -> Shadow:
    if r.class_of(array).real is not np.ndarray or not array.real.ndim:
        raise unmodelled("the length of this array")
    r.steps.append(Step(Kind.HOST, np.ndarray.__len__, (array.step,)))
    return Plain(len(array.real), r.steps[-1])


def _start(array: np.ndarray) -> int:
    backwards = (
        min(stride * (size - 1), 0) for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return array.ctypes.data + sum(backwards)


def _extent(array: np.ndarray) -> int:
    reaches = (
        abs(stride) * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return sum(reaches) + array.itemsize


def _model_reduction(function: Any) -> None:
    @models(function)
    def _reduce(r: Recorder, /, *args: Shadow) -> Shadow:
        """Of plain numbers, such as a shape."""
        r.frame.is_tolerant = True
        result = host.compute(r, function, args)
        if isinstance(result, Plain):
            result.is_typed = result.is_pinned  # A large product is no `int64`.
        return result


for _function in (np.prod, np.sum, np.mean, np.min, np.max, np.round, np.clip):
    _model_reduction(_function)
