"""Values of tensors that are known before the graph runs.

A counter such as Adam's `step` is a 0-d tensor on the CPU. It is advanced, read as a number, and
then used in further ops. The graph advances it, and a *twin* on the host repeats the same ops on a
copy, so that reading it needn't split the graph.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from magpy_nb import _C
from magpy_nb.capture.recorder import Recorder, Span
from magpy_nb.trace.graph import TensorSpec
from magpy_nb.trace.steps import Kind, Step, TensorStep, steps_in

_BASE: Any = torch._C.TensorBase


class Twin(NamedTuple):
    step: Step
    sources: frozenset[Step]  # the inputs that it is computed from


def note_op(r: Recorder, node: TensorStep) -> None:
    tensors = [step for step in steps_in((node.args, node.kwargs)) if step.spec is not None]
    twins = {step: twin for step in tensors if _is_scalar(step) and (twin := _twin(r, step))}
    is_repeatable = not (node.random_device or node.base or "empty" in node.function.name)
    if len(twins) < len(set(tensors)) or not is_repeatable or not (node.writes or _is_scalar(node)):
        for owner in node.writes:
            r.put(r.twins, owner, None)
        return
    operands = {step: twin.step for step, twin in twins.items()}
    for owner in node.writes:
        operands[owner] = Step(Kind.HOST, _BASE.clone, (operands[owner],))
    arguments = [_on_host(value, operands) for value in (*node.args, *node.kwargs.values())]
    function, names = node.function.resolve(), tuple(node.kwargs)
    call = Step(Kind.HOST, _C.call_with_keywords, (function, names, *arguments))
    sources = frozenset().union(*(twin.sources for twin in twins.values()))
    r.put(r.twins, node, Twin(call, sources))
    for owner in node.writes:
        # The copy, but only once the call has written to it.
        both = Step(Kind.HOST, _C.make_tuple, (operands[owner], call))
        r.put(r.twins, owner, Twin(Step(Kind.HOST, _C.item_at, (both, 0)), sources))


def read_early(r: Recorder, tensor: Step) -> Step | None:
    """A step that has the tensor's present values and needn't wait for the graph, if any."""
    twin = _twin(r, tensor)
    if twin is None or (r.written_inputs and r.lessons.has_aliases):
        return None
    for source in twin.sources:
        r.assume_unaliased(source, span_of(r, source))
    return twin.step


def span_of(r: Recorder, tensor: Step) -> Span:
    assert tensor.spec is not None
    address, size = Step(Kind.HOST, _BASE.data_ptr, (tensor,)), tensor.spec.extent
    return Span((r.inputs[tensor].data_ptr(), size), (address, size))


def _twin(r: Recorder, tensor: Step) -> Twin | None:
    if tensor in r.twins or tensor.kind is Kind.TENSOR:
        return r.twins.get(tensor)
    return Twin(tensor, frozenset([tensor]))


def _is_scalar(step: Step) -> bool:
    spec: TensorSpec | None = step.spec
    return spec is not None and not (spec.shape or spec.requires_grad) and spec.device.type == "cpu"


def _on_host(value: Any, operands: dict[Step, Step]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        make = _C.make_tuple if kind is tuple else _C.make_list
        return Step(Kind.HOST, make, tuple(_on_host(item, operands) for item in value))
    return operands.get(value, value) if isinstance(value, Step) else value
