"""Which calls the loops of `_C/arithmetic.c` stand in for.

Torch takes a microsecond or two to set up an element-wise op, and most ops of a small step take
less than that to run. A formula is tried against torch's kernel before its first use in a process.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.schedule import Call, Factor, Number, View

# Above this many values, torch's kernels use several threads.
GRAIN_SIZE = 32_768

_Source = View | Number | Factor | float
# For each family of ops: the formulas that may be its kernel's, and their sources by name.
_FORMULAS: dict[str, tuple[list[str], list[str]]] = {
    family: (formulas.split(), sources.split())
    for family, formulas, sources in [
        *((name, name, "self") for name in ("neg", "abs", "sqrt", "reciprocal", "relu")),
        ("mul", "mul", "self other"),
        ("div", "div", "self other"),
        ("pow", "square copy", "self"),
        ("add", "add_fused add", "self other alpha"),
        ("sub", "sub_fused sub", "self other alpha"),
        ("rsub", "sub_fused sub", "other self alpha"),
        ("lerp", "lerp_fused", "self end weight"),
        ("addcmul", "addcmul_fused addcmul", "self tensor1 tensor2 value"),
        ("addcdiv", "addcdiv", "self tensor1 tensor2 value"),
        ("tanh_backward", "tanh_backward_fused tanh_backward", "grad_output output"),
        ("sigmoid_backward", "sigmoid_backward", "grad_output output"),
        ("threshold_backward", "threshold_backward", "grad_output self threshold"),
    ]
}
# These round nothing, and so need no trial. Each has its source's name, or a value.
_COPIES: dict[str, str | float] = {
    "clone": "self",
    "copy": "src",
    "fill": "value",
    "scalar_tensor": "s",
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), 0.0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1.0),
}
_SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, math.inf, -math.inf, math.nan, 3e38, 1e-40, 1e-20]
# A prime, so that a trial meets both a kernel's vectors and what is left over after them.
_TRIAL_SIZE = 1031
_TRIAL_NUMBERS = (0.3, 0.9, -1.7)


class Arithmetic(NamedTuple):
    loop: _C.Loop
    target: View
    sources: list[_Source]


def as_loop(call: Call, result: View | None) -> Arithmetic | None:
    """`result` is None for a call that makes no tensor."""
    family = _family(call.op)
    if family is None:
        return None
    target = result or call.args[0]
    if target.dtype is not torch.float32 or not 0 < target.size <= GRAIN_SIZE:
        return None
    given = dict(_defaults(call.op))
    given.update(zip(given, call.args, strict=False), **call.kwargs)
    names = _FORMULAS[family][1] if family in _FORMULAS else [_COPIES[family]]
    sources = [given.pop(name) if isinstance(name, str) else name for name in names]
    if not all(_suits(source, target) for source in sources):
        return None
    formula: str | None = "copy"
    if family in _FORMULAS:
        if any(type(option) in (View, Number, Factor) for option in given.values()):
            return None
        kinds = tuple(_kind(source, target) for source in sources)
        formula = _formula(call.op, kinds, tuple(given.items()))
    geometry = _geometry(target, sources) if formula else None
    return (
        Arithmetic(_C.Loop(formula, *geometry), target, sources) if formula and geometry else None
    )


@functools.cache
def _family(op: Any) -> str | None:
    """None unless it has a loop, and makes one tensor or writes to its first argument."""
    if op is None or torch_compat.traits_of(op).written not in ((), ((0, "self"),)):
        return None
    family = torch_compat.op_family(op)
    return family if family in _FORMULAS or family in _COPIES else None


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return torch_compat.named_arguments(op, (), {})


def _suits(source: Any, target: View) -> bool:
    if type(source) is View:
        is_apart = source.buffer != target.buffer or source == target
        return is_apart and source.dtype is torch.float32 and len(source.shape) <= len(target.shape)
    if type(source) in (int, float):
        return bool(abs(source) < 2**52 or source in (math.inf, -math.inf))
    return type(source) in (Number, Factor)


def _kind(source: _Source, target: View) -> str:
    """A kernel may have a path of its own for each."""
    if type(source) is not View:
        return "1" if source == 1 else "number"  # A product with 1 is exact, fused or not.
    return "one value" if source.size == 1 < target.size else "values"


def _geometry(
    target: View, sources: list[_Source]
) -> tuple[int, int, tuple[tuple[int, ...] | None, ...]] | None:
    """The rows, the columns and the places of a loop. None if two dimensions aren't enough."""
    rank = len(target.shape)
    views = [view for view in (target, *sources) if type(view) is View]
    strides = [
        [0] * (rank - len(view.shape))
        + [step if size > 1 else 0 for size, step in zip(view.shape, view.stride, strict=True)]
        for view in views
    ]
    merged: list[tuple[int, list[int]]] = []  # from the innermost: a size, and each view's stride
    for dim in sorted(range(rank), key=target.stride.__getitem__):
        size, steps = target.shape[dim], [own[dim] for own in strides]
        if size > 1 and merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, steps))
    (columns, inner), (rows, outer), *_ = *merged, *[(1, [1] * len(views))] * 2
    if len(merged) > 2 or inner[0] != 1:
        return None
    places = iter(zip((view.offset for view in views), outer, inner, strict=True))
    operands = target, *sources
    return rows, columns, tuple(next(places) if type(one) is View else None for one in operands)


@functools.cache
def _formula(op: Any, kinds: tuple[str, ...], options: tuple[tuple[str, Any], ...]) -> str | None:
    """The one that gives the op's bits, for sources of these kinds."""
    formulas, names = _FORMULAS[torch_compat.op_family(op)]
    if "values" not in kinds:
        return None
    generator = torch.Generator().manual_seed(0)
    for number in _TRIAL_NUMBERS:
        for stride in (1, 2):  # Torch has a loop for each.
            sources = [_trial_source(kind, number, stride, generator) for kind in kinds]
            found = [_try(formula, sources) for formula in formulas]
            # It comes last, since it may write to a source.
            given = dict(zip(names, sources, strict=True), **dict(options))
            wanted = torch_compat.native_of(op)(**given)
            formulas = [
                f for f, got in zip(formulas, found, strict=True) if are_identical(got, wanted)
            ]
    return formulas[0] if formulas else None


def _trial_source(kind: str, number: float, stride: int, generator: torch.Generator) -> Any:
    if kind == "1":
        return 1
    if kind != "values":
        return number if kind == "number" else torch.tensor(number, dtype=torch.float32)
    values = torch.randn(_TRIAL_SIZE * stride, generator=generator, dtype=torch.float32)[::stride]
    picks = torch.randint(len(_SPECIAL), values[::3].shape, generator=generator)
    values[::3] = torch.tensor(_SPECIAL, dtype=torch.float32)[picks]
    return values


def _try(formula: str, sources: list[Any]) -> Tensor:
    target = torch.empty(_TRIAL_SIZE, dtype=torch.float32)
    operands = target, *sources
    places = [(0, 0, sum(one.stride())) if isinstance(one, Tensor) else None for one in operands]
    loop = _C.Loop(formula, 1, _TRIAL_SIZE, tuple(places))
    loop(*(one.data_ptr() if isinstance(one, Tensor) else one for one in operands))
    return target
