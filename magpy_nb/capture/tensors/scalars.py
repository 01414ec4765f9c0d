"""Values of tensors that are known before the graph runs.

A counter such as Adam's `step` is a 0-d tensor on the CPU. It is advanced, read as a number, and
then used in further ops. The graph advances it, and a *host copy* repeats the same ops on a copy,
so that reading it needn't split the graph.

A few ops on integer inputs have host copies too. So `if mask.all()` is a guard like any other,
which chooses between two records and spoils no graph.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.host_copies import HostCopy
from magpy_nb.capture.state.reader import Span
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.ir import numbers
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep, extent_of, steps_in

_BASE: Any = torch_compat.TensorBase
MAX_LENGTH, MAX_SIZE = 12, 1 << 18
_COUNTER_DTYPES = (torch.float32, torch.float64, torch.int64)
_EXACT_BELOW = 2**24  # Each of those holds all whole numbers up to this.


def note_op(r: Recorder, node: TensorStep) -> None:
    if not (node.writes or _is_cheap(node)):
        return
    given = steps_in((node.args, node.kwargs))
    tensors = [step for step in given if step.spec is not None]
    if node.writes and not all(_is_scalar(step) and step.base is None for step in tensors):
        _forget_written(r, node)
        return
    copies = {step: copy for step in tensors if _is_cheap(step) and (copy := _host_copy(r, step))}
    length = max((copy.length for copy in copies.values()), default=0) + 1
    is_repeatable = bool(node.writes) or length <= MAX_LENGTH or _is_scalar(node)
    is_repeatable &= not (node.random_device or "empty" in node.function.name)
    sizes = (getattr(step, "host", None) for step in given)
    is_repeatable &= not any(size.late for size in sizes if size is not None)
    if len(copies) < len(set(tensors)) or not is_repeatable:
        _forget_written(r, node)
        return
    operands = {step: copy.step for step, copy in copies.items()}
    for owner in node.writes:
        operands[owner] = Step(Kind.HOST, _BASE.clone, (operands[owner],))
    arguments = [_on_host(value, operands) for value in (*node.args, *node.kwargs.values())]
    function, names = node.function.resolve(), tuple(node.kwargs)
    call = Step(Kind.HOST, _C.call_with_keywords, (function, names, *arguments))
    sources = frozenset().union(*(copy.sources for copy in copies.values()))
    is_literal = node.function.name == "tensor" and node.args and type(node.args[0]) in (int, float)
    is_literal = is_literal and node.spec is not None and node.spec.dtype in _COUNTER_DTYPES
    base = node.base and _host_copy(r, node.base)
    offset = _whole(node.args[0]) if is_literal else None
    if base or not node.base:
        r.put(
            r.early_reads.host_copies,
            node,
            HostCopy(call, sources, offset, length, base.step if base else None),
        )
    increment = _increment(node, copies)
    for owner in node.writes:
        # The copy, but only once the call has written to it.
        both = Step(Kind.HOST, _C.make_tuple, (operands[owner], call))
        step, before = Step(Kind.HOST, _C.item_at, (both, 0)), copies[owner]
        offset = None if increment is None or before.offset is None else before.offset + increment
        r.put(r.early_reads.host_copies, owner, HostCopy(step, sources, offset))


def _forget_written(r: Recorder, node: TensorStep) -> None:
    for owner in node.writes:
        r.put(r.early_reads.host_copies, owner, None)


def _increment(node: TensorStep, copies: dict[Step, HostCopy]) -> int | None:
    """The whole number that the op adds in place, if that is all it does."""
    if numbers.family(node.function) != "add" or node.kwargs not in ({}, {"alpha": 1}):
        return None
    amount: Any = node.args[-1] if len(node.args) == 2 else None
    if isinstance(amount, Step):
        copy = copies.get(amount)
        return None if copy is None or copy.sources else copy.offset
    return _whole(amount) if type(amount) in (int, float) else None


def _whole(number: float) -> int | None:
    return int(number) if 0 <= number < _EXACT_BELOW and number == int(number) else None


def read_counter(r: Recorder, tensor: Step, value: Any) -> Step | None:
    """What `.item()` gives, from plain arithmetic. That is ten times as fast as a host copy."""
    copy = r.early_reads.host_copies.get(tensor)
    if copy is None or not copy.offset or tensor.kind is Kind.TENSOR or tensor.spec is None:
        return None
    if tensor.spec.dtype not in _COUNTER_DTYPES or _whole(value - copy.offset) is None:
        return None
    if _whole(value) is None or read_early(r, tensor) is None:
        return None
    if (tensor, copy.offset) not in r.early_reads.counter_reads:
        first = Step(Kind.HOST, _BASE.item, (tensor,))
        if tensor.spec.dtype.is_floating_point:
            r.guard(float.is_integer, first)
        r.guard(operator.le, 0, first)
        r.guard(operator.lt, first, _EXACT_BELOW - copy.offset)
        total = Step(Kind.HOST, operator.add, (first, copy.offset))
        r.put(r.early_reads.counter_reads, (tensor, copy.offset), total)
    return r.early_reads.counter_reads[tensor, copy.offset]


def read_early(r: Recorder, tensor: Step) -> Step | None:
    """A step that has the tensor's present values and needn't wait for the graph, if any."""
    copy = _host_copy(r, tensor)
    if copy is None or (r.written_inputs and r.feedback.has_aliases):
        return None
    # The counters of a `_foreach` op all have the same sources.
    if r.written_inputs and copy.sources not in r.early_reads.unaliased_groups:
        r.put(r.early_reads.unaliased_groups, copy.sources)
        for source in copy.sources:
            r.assume_unaliased(source, span_of(r, source))
    return copy.step


def span_of(r: Recorder, tensor: Step) -> Span:
    assert tensor.spec is not None
    address = Step(Kind.HOST, _BASE.data_ptr, (tensor,))
    return Span((r.inputs[tensor].data_ptr(), tensor.spec.extent), (address, extent_of(tensor)))


def _host_copy(r: Recorder, tensor: Step) -> HostCopy | None:
    if tensor in r.early_reads.host_copies or tensor.kind is Kind.TENSOR:
        copy = r.early_reads.host_copies.get(tensor)
        base = tensor.base and _host_copy(r, tensor.base)
        return copy if copy is None or copy.base is (base.step if base else None) else None
    return HostCopy(tensor, frozenset([tensor]), offset=0)


def _is_cheap(step: Step) -> bool:
    spec = step.spec
    is_exact = spec is not None and not (spec.dtype.is_floating_point or spec.dtype.is_complex)
    return _is_scalar(step) or (is_exact and spec is not None and math.prod(spec.shape) <= MAX_SIZE)


def _is_scalar(step: Step) -> bool:
    spec: TensorSpec | None = step.spec
    return spec is not None and not (spec.shape or spec.requires_grad) and spec.device.type == "cpu"


def _on_host(value: Any, operands: dict[Step, Step]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        make = _C.make_tuple if kind is tuple else _C.make_list
        return Step(Kind.HOST, make, tuple(_on_host(item, operands) for item in value))
    if kind is slice:
        parts = value.start, value.stop, value.step
        return Step(Kind.HOST, slice, tuple(_on_host(part, operands) for part in parts))
    if not isinstance(value, Step):
        return value
    return operands.get(value) or getattr(value, "host", None) or value
