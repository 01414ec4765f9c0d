"""Tensors whose sizes or strides change: which inputs those are, and what may be asked of one.

An input's guards decide all of its layout but the free numbers. A result that is computed from it
may differ in more, such as its rank. So the graph checks whatever the trace learns of a result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Plain, Shadow, Shape, Tensor
from magpy_nb.capture.state.sizes import SIZE
from magpy_nb.capture.values import size_arithmetic
from magpy_nb.ir.graph import GETITEM, Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.sizes import SMALLEST
from magpy_nb.ir.specs import TensorSpec, Varies
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in
from magpy_nb.policy import widening

_BASE: Any = torch_compat.TensorBase
_SHAPE = _C.class_entry(_BASE, "shape")
MIN_GROWTH = 1.4
# Convolutions gain most from constants, so an image's sizes stay so until they have changed.
IMAGE_RANK = 4
_OF_RANK = ("dim", "ndimension", "result_type")
_OF_LAYOUT = ("stride", "is_contiguous", "is_same_size")


def choose_spec(r: Recorder, value: Tensor) -> TensorSpec:
    """For an input. What has changed is likely to go on changing, and its other sizes to start."""
    spec, dynamic = TensorSpec.of(value.tensor), r.feedback.dynamic
    if type(value.tensor) is torch.nn.Parameter:
        r.weight_shapes = hash((r.weight_shapes, spec.shape))
        return spec
    if dynamic is False or not spec.shape:
        return spec
    # Weights of other sizes need a graph of their own anyway, and so may their optimiser's state.
    key = hash((r.path_of(value.node), r.weight_shapes))
    seen = r.feedback.layouts.add(key, (spec.shape, spec.stride))
    seen.update(r.feedback.glimpses.layouts_like(value.tensor))
    alike = [layout for layout in seen if len(layout[0]) == len(spec.shape)]
    is_expected = bool(dynamic) and not _is_models_own(r, value.node)
    is_expected |= _is_growing_window(r, value.node)
    if not (is_expected or widening.widens(alike, r.feedback.size_limit)):
        return spec
    dims = range(len(spec.shape))
    sizes = [dim for dim in dims if any(shape[dim] != spec.shape[dim] for shape, _ in alike)]
    strides = [dim for dim in dims if any(steps[dim] != spec.stride[dim] for _, steps in alike)]
    if is_expected or (sizes and len(spec.shape) < IMAGE_RANK):
        sizes = list(dims)
    return spec.freed(
        [dim for dim in sizes if spec.shape[dim] >= SMALLEST],
        [dim for dim in (dims if is_expected else strides) if spec.stride[dim] >= SMALLEST],
    )


def _is_growing_window(r: Recorder, step: Step) -> bool:
    """Such as `tokens[:, :length]`, where only one bound changes."""
    index = step.args[1] if step.function is GETITEM.resolve() else None
    parts = index.args if isinstance(index, Step) and index.function is _C.make_tuple else [index]
    slices = (part for part in parts if isinstance(part, Step) and part.function is slice)
    return any(_has_one_bound(part) and r.sizes.follows_a_size(part) for part in slices)


def _has_one_bound(bounds: Step) -> bool:
    return sum(isinstance(bound, Step) for bound in bounds.args) == 1


def _is_models_own(r: Recorder, step: Step) -> bool:
    """Whether it was read from a module, a parameter or an optimiser."""
    source = step.args[0] if step.args else None
    while isinstance(source, Step) and source not in r.model_parts:
        source = source.args[0] if source.args else None
    return isinstance(source, Step)


def guard_free_numbers(r: Recorder, value: Tensor) -> None:
    """For an input whose constant sizes and strides have just been guarded."""
    node, spec = value.node, value.node.spec
    assert spec is not None and spec.free is not None
    node.varies = Varies.SIZES if spec.free.sizes else Varies.STRIDES
    shape = Step(Kind.HOST, _C.field, (node, _SHAPE))
    parts = list(map(Plain, spec.shape))
    for dim in spec.free.sizes:
        size = Step(Kind.HOST, _C.item_at, (shape, dim))
        r.guard(operator.ge, size, SMALLEST)
        parts[dim] = r.sizes.new(spec.shape[dim], size, SIZE, node, dim)
    value.shape = size_arithmetic.shape(parts)

    stride = Step(Kind.HOST, _BASE.stride, (node,))
    steps = [Step(Kind.HOST, _C.item_at, (stride, dim)) for dim in range(len(parts))]
    for dim in spec.free.strides:
        r.guard(operator.ge, steps[dim], SMALLEST)
    for outer, inner in spec.free.links:
        length = parts[inner].step or max(spec.shape[inner], 1)
        r.guard(operator.eq, steps[outer], Step(Kind.HOST, operator.mul, (steps[inner], length)))


def limit_growth(r: Recorder, factor: float) -> None:
    """Guard that the graph's work grows no more than this. It may go with the square of a size."""
    if math.isfinite(factor):
        # With less room, a size that keeps growing would be captured again at each step.
        growth = max(math.sqrt(factor), MIN_GROWTH)
        for step, tensor in r.inputs.items():
            if step.varies is Varies.SIZES:
                count = Step(Kind.HOST, _BASE.numel, (step,))
                r.guard(int.__le__, count, math.ceil(tensor.numel() * growth))


def shape_of(r: Recorder, value: Tensor) -> Plain:
    """Of a tensor that is guarded."""
    real = value.tensor.shape
    if value.node.varies is not Varies.SIZES:
        return Plain(real)
    if value.shape is None:
        r.sizes.check("expect_rank", value.node, len(real))
        parts = [r.sizes.of_result(value.node, dim, size) for dim, size in enumerate(real)]
        value.shape = size_arithmetic.shape(parts)
    return value.shape


def field(r: Recorder, value: Tensor, name: str) -> Shadow | None:
    """None if the real one is a constant."""
    if value.node.varies is not Varies.SIZES or name not in ("shape", "ndim", "nbytes"):
        return None
    shape = shape_of(r, value)
    if name == "nbytes":
        return size_arithmetic.product(r, [*_parts(shape), Plain(value.tensor.itemsize)])
    return shape if name == "shape" else None


def query(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], answer: Any
) -> Shadow | None:
    """None if `answer` is a constant, or has been guarded. All else is guarded or pinned."""
    given = [*args, *kwargs.values()]
    tensors = [value for value in given if isinstance(value, Tensor) and value.node.varies]
    if not tensors:
        return None
    if op.name in _OF_LAYOUT:
        _expect_answer(r, op, given, tuple(kwargs), answer)
    elif op.name in _OF_RANK:
        for tensor in tensors:
            shape_of(r, tensor)
    elif op.name in ("numel", "nelement"):
        return size_arithmetic.product(r, _parts(shape_of(r, tensors[0])))
    elif op.name in ("size", "__len__"):
        shape = shape_of(r, tensors[0])
        dim = given[1].real if len(given) > 1 else None if op.name == "size" else 0
        return shape if dim is None else _parts(shape)[dim]
    return None


def _parts(shape: Plain) -> list[Plain]:
    return shape.parts if isinstance(shape, Shape) else list(map(Plain, shape.real))


def _expect_answer(
    r: Recorder, op: Op, given: list[Shadow], names: tuple[str, ...], answer: Any
) -> None:
    operands = [value.node if isinstance(value, Tensor) else value.real for value in given]
    if not any(isinstance(operand, TensorStep) for operand in operands):
        asked = Step(Kind.HOST, _C.call_with_keywords, (op.resolve(), names, *operands))
        r.guard(_C.is_equal, asked, answer)
        return
    count = len(operands) - len(names)
    named = dict(zip(names, operands[count:], strict=True))
    node = r.sizes.add_node(op, tuple(operands[:count]), named)
    r.sizes.check("expect", r.sizes.add_node(Op("operator", "eq"), (node, answer), {}))


def check_unchanged(r: Recorder, node: TensorStep, returned: Step | list[Step]) -> None:
    """For an op that handed back its operands, and so would need no node."""
    operands = list(steps_in((node.args, node.kwargs)))
    is_decided = len(operands) == 1 and not isinstance(operands[0], TensorStep)
    if node.varies and not is_decided:
        r.steps.append(node)
        r.sizes.check("expect_same", node, returned)


def check_empty(r: Recorder, operands: Iterable[tuple[Tensor, torch.Tensor]]) -> None:
    """With nothing to work on, an op may skip its writes and draws, which then go unseen."""
    for shadow, tensor in operands:
        node = shadow.node
        if isinstance(node, TensorStep) and node.varies is Varies.SIZES and not tensor.numel():
            r.sizes.check("expect_empty", node)


def check_structure(r: Recorder, node: TensorStep, real: Any) -> None:
    """The number of an op's results, and a rank that may decide a later result's dtype."""
    has_parts = type(real) in (tuple, list) and not node.function.name.startswith("_foreach")
    if has_parts:
        counts = r.feedback.values.add(hash((node.function, r.operations)), len(real))
        if widening.widens(counts, widening.CONSTANTS):
            raise Cut(Reason.CHANGING_VALUE)
    if node.varies is not Varies.SIZES:
        return
    if has_parts:
        r.sizes.check("expect_count", node, len(real))
    elif node.function.name == "squeeze":
        r.sizes.check("expect_rank", node, real.dim())
