"""The native functions under which a symbolic size, or a shape that has one, stays symbolic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, TRUE, Obj, Plain, Shadow, Shape
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import items_of
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_ARITHMETIC = "add sub mul floordiv truediv mod pow".split()
_OPS: dict[Any, Op] = {
    **{
        getattr(operator, name): Op("operator", name)
        for name in (*_ARITHMETIC, *"neg lt le eq ne gt ge abs".split())
    },
    **{getattr(operator, f"i{name}"): Op("operator", name) for name in _ARITHMETIC},
    pow: Op("operator", "pow"),
    int: Op("size", "to_int"),
    operator.index: Op("size", "to_int"),
    float: Op("size", "to_float"),
    min: Op("size", "minimum"),
    max: Op("size", "maximum"),
    **{getattr(math, name): Op("size", name) for name in ("floor", "ceil", "sqrt")},
}
_PRODUCTS = (math.prod, torch.Size.numel)


def compute(r: Recorder, function: Callable[..., Any], args: Sequence[Shadow]) -> Shadow | None:
    """None if no argument is symbolic, or if the result can't stay so."""
    if any(isinstance(arg, Shape) and not arg.is_pinned for arg in args):
        return _of_shapes(r, function, args)
    if function in (operator.add, operator.iadd) and r.kind(args[0]) is torch.Size:
        added = _numbers_in(r, args[1]) or []
        return _of_shapes(r, function, args) if any(map(r.sizes.includes, added)) else None
    if function in (min, max) and len(args) > 1:
        return _of_sequence(r, function, _as_numbers(r, args) or [], ())
    if function in (torch.Size, min, max, sum, *_PRODUCTS) and args:
        return _of_sequence(r, function, _numbers_in(r, args[0]) or [], args[1:])
    if not any(map(r.sizes.includes, args)):
        return None
    numbers = _as_numbers(r, args)
    if numbers is None or function not in _OPS:
        return None
    # These raise for a float that is too large, which a size never is.
    may_overflow = _OPS[function].name in ("pow", "to_int", "floor", "ceil")
    is_tame = type(numbers[0].real) is int or r.sizes.is_pure(numbers[0])
    return apply(r, function, *numbers) if is_tame or not may_overflow else None


def shape(parts: Sequence[Plain]) -> Plain:
    if all(part.is_pinned for part in parts):
        return Plain(torch.Size(part.real for part in parts))
    return Shape(parts)


def product(r: Recorder, parts: Sequence[Plain]) -> Plain:
    return functools.reduce(functools.partial(apply, r, operator.mul), parts) if parts else Plain(1)


def apply(r: Recorder, function: Callable[..., Any], *numbers: Plain) -> Plain:
    op = _OPS[function]
    try:
        real = function(*(number.real for number in numbers))
    except Exception:
        raise Cut(Reason.RAISES, function.__name__) from None
    # What follows keeps it from raising, and the result's type from changing, at other sizes.
    if op.name in ("floordiv", "truediv", "mod"):
        _expect(r, operator.ne, numbers[1], Plain(0))
    elif op.name in ("pow", "sqrt") and not _expect(r, operator.gt, numbers[0], Plain(0)):
        r.pin(numbers[0])
    if op.name == "pow":
        r.pin(numbers[1])
    if all(number.is_pinned for number in numbers):
        return Plain(real)
    if op.name == "to_int" and type(numbers[0].real) is int:
        return numbers[0]
    operands = tuple(map(r.operand, numbers))
    key = op, *(part if isinstance(part, Step) else repr(part) for part in operands)
    if key not in r.memos.computed:
        r.memos.computed[key] = r.sizes.new(real, Step(Kind.HOST, function, operands), op, *numbers)
    result = r.memos.computed[key]
    assert isinstance(result, Plain)
    return result


def _expect(r: Recorder, comparison: Callable[..., bool], left: Plain, right: Plain) -> bool:
    return bool(r.pin(apply(r, comparison, left, right)))


def _as_numbers(r: Recorder, values: Sequence[Shadow]) -> list[Plain] | None:
    numbers = [value for value in values if isinstance(value, Plain)]
    if len(numbers) < len(values) or any(map(r.waits_for_values, numbers)):
        return None
    return numbers if all(r.kind(number) in (int, float) for number in numbers) else None


def _numbers_in(r: Recorder, sequence: Shadow) -> list[Plain] | None:
    if isinstance(sequence, Shape):
        return sequence.parts
    kind = r.kind(sequence)
    if kind is torch.Size:
        return list(map(Plain, r.pin(sequence)))
    if kind in (tuple, list) and isinstance(r.class_of(sequence), Plain):
        return _as_numbers(r, items_of(r, sequence).all(r))
    return None


def _of_sequence(
    r: Recorder, function: Any, parts: list[Plain], others: Sequence[Shadow]
) -> Shadow | None:
    start = _as_numbers(r, others)
    if start is None or (start and function is not sum) or not any(map(r.sizes.includes, parts)):
        return None
    if not all(type(part.real) is int for part in (*start, *parts)):
        return None
    if function is torch.Size:
        return shape(parts)
    if function in _PRODUCTS:
        return product(r, parts)
    combine = functools.partial(apply, r, operator.add if function is sum else function)
    return functools.reduce(combine, [*start, *parts])


def _of_shapes(r: Recorder, function: Any, args: Sequence[Shadow]) -> Shadow | None:
    parts = _numbers_in(r, args[0])
    if parts is None:
        return None
    if function is len:
        return Plain(len(parts))
    if function is operator.getitem and isinstance(args[0], Shape):
        return _select(r, parts, args[1])
    if function in (min, max, sum, *_PRODUCTS):
        return _of_sequence(r, function, parts, args[1:])
    others = _numbers_in(r, args[1]) if len(args) == 2 else None
    if others is None or list in map(r.kind, args):
        return None
    if function in (operator.eq, operator.ne):
        pairs = zip(parts, others, strict=False)
        is_equal = len(parts) == len(others) and all(
            one is other or _expect(r, operator.eq, one, other) for one, other in pairs
        )
        return TRUE if is_equal == (function is operator.eq) else FALSE
    are_sizes = all(type(part.real) is int for part in (*parts, *others))
    is_joined = function in (operator.add, operator.iadd) and are_sizes
    return shape([*parts, *others]) if is_joined else None


def _select(r: Recorder, parts: list[Plain], key: Shadow) -> Shadow | None:
    if isinstance(key, Obj) and r.kind(key) is slice:
        bounds = [classes.member(r, key, slice, name) for name in ("start", "stop", "step")]
        window: Any = slice(*(bound and r.pin(bound) for bound in bounds))
    elif r.kind(key) is int:
        window = r.pin(key)
    else:
        return None
    try:
        chosen = parts[window]
    except Exception:
        raise Cut(Reason.RAISES, "indexing a shape") from None
    return chosen if isinstance(chosen, Plain) else shape(chosen)
