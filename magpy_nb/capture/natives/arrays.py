"""Numbers that are read from a NumPy array, such as a schedule."""

from __future__ import annotations

import numpy as np

from magpy_nb.capture import host
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.recorder import Recorder, Span
from magpy_nb.capture.shadows import NUMPY_SCALARS, Cut, Obj, Plain, Shadow, unmodelled
from magpy_nb.trace.reasons import Reason
from magpy_nb.trace.steps import Kind, Step


@models(np.ndarray.__getitem__)
def _getitem(r: Recorder, array: Obj, index: Shadow, /) -> Shadow:
    if r.class_of(array).real is not np.ndarray or (r.written_inputs and r.lessons.has_aliases):
        raise unmodelled("indexing this array")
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
    assert array.step is not None
    # A tensor that the graph writes to may share its memory.
    bounds = tuple(Step(Kind.HOST, measure, (array.step,)) for measure in (_start, _extent))
    r.assume_unaliased(array.step, Span((_start(array.real), _extent(array.real)), bounds))
    return Plain(real, step, convert.is_volatile)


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
