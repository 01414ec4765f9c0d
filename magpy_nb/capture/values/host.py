"""Native functions of plain data. On constants they are folded; otherwise a replay calls them."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from magpy_nb import _C
from magpy_nb.capture.state.cuts import Cut, Raised, Transient, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NUMPY_SCALARS, SUBCLASSED, Obj, Plain, Shadow, is_plain
from magpy_nb.capture.values import classes, size_arithmetic
from magpy_nb.capture.values.failures import can_fail
from magpy_nb.capture.values.stores import constant, entries_of, items_of, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, is_step

# The types of their arguments don't decide the type of their result.
_VARIOUSLY_TYPED = (pow, operator.pow, operator.ipow, operator.getitem, getattr, min, max)
MAX_NESTING = 12
SLICE_FIELDS = ("start", "stop", "step")


class Operands:
    """Turns shadows of plain data into real values, and into arguments for a step."""

    def __init__(self, r: Recorder, pin: bool = False, allows_subclasses: bool = False) -> None:
        self.r = r
        self.pin = pin
        self.allows_subclasses = allows_subclasses
        self.is_volatile = self.waits_for_values = self.has_numpy = False
        self.late_sizes: list[Plain] = []
        self._depth = 0

    def __call__(self, value: Shadow) -> tuple[Any, Any]:
        r = self.r
        if isinstance(value, Plain):
            if self.pin or (type(value.real) is bool and not r.waits_for_values(value)):
                r.pin(value)
            self.has_numpy |= r.kind(value) in NUMPY_SCALARS
            self.is_volatile |= value.is_volatile and not value.is_pinned
            if r.waits_for_values(value):
                self.waits_for_values = True
            elif not value.is_pinned and value.step is not None and value.step.late:
                self.late_sizes.append(value)
            return value.real, r.operand(value)
        base = r.kind(value)
        if self.allows_subclasses and base in SUBCLASSED and value.step is not None:
            return value.real, value.step
        if base is slice:
            return self._combine(slice, slice_parts(r, value))
        if base in (tuple, list) and isinstance(r.class_of(value), Plain):
            make = _C.make_tuple if base is tuple else _C.make_list
            return self._combine(make, items_of(r, value).all(r))
        if base is dict and isinstance(r.class_of(value), Plain):
            pairs = [new_sequence(tuple, pair) for pair in entries_of(r, value).pairs(r)]
            return self._combine(dict, [new_sequence(tuple, pairs)])
        raise unmodelled(f"this use of a {name_of_type(value)}")

    def _combine(self, make: Callable[..., Any], parts: list[Shadow]) -> tuple[Any, Any]:
        self._depth += 1
        if self._depth > MAX_NESTING:  # It may hold itself.
            raise unmodelled("a deeply nested value")
        pairs = [self(part) for part in parts]
        self._depth -= 1
        real, operands = make(*(real for real, _ in pairs)), tuple(step for _, step in pairs)
        return real, Step(Kind.HOST, make, operands) if any(map(is_step, operands)) else real


def compute(
    r: Recorder,
    function: Callable[..., Any],
    args: Sequence[Shadow],
    kwargs: Mapping[str, Shadow] | None = None,
    reads_state: bool = False,
    pin: bool = False,
) -> Shadow:
    """`reads_state` is for a function whose result depends on more than its arguments."""
    if r.sizes.terms and not (kwargs or pin or reads_state):
        symbolic = size_arithmetic.compute(r, function, args)
        if symbolic is not None:
            return symbolic
    if not (kwargs or reads_state or _is_numpys(function)) and _are_usual_constants(args):
        return constant(r, _call(_C.call_with_keywords, function, (), [one.real for one in args]))
    convert = Operands(r, pin, _ignores_subclasses(function))
    names = tuple(kwargs or ())
    pairs = [convert(value) for value in (*args, *(kwargs or {}).values())]
    uses_numpy = convert.has_numpy or _is_numpys(function)
    call = _call_strictly if uses_numpy else _C.call_with_keywords
    real = _call(call, function, names, [real for real, _ in pairs])
    if convert.late_sizes and not convert.waits_for_values and type(real) is not str:
        # As a constant it is of use before the graph has run. Text is mostly only shown.
        for size in convert.late_sizes:
            r.pin(size)
        return compute(r, function, args, kwargs, reads_state, pin)
    operands = tuple([operand for _, operand in pairs])
    # The text of a NumPy scalar depends on its print options.
    may_fold = not reads_state and (pin or not (uses_numpy and type(real) is str))
    if may_fold and not any(map(is_step, operands)):
        return constant(r, real)
    if type(real) is list and not reads_state:
        return compute(r, function, args, kwargs, pin=True)
    if not is_plain(real) and type(real) is not tuple:
        raise unmodelled(f"a {type(real).__name__} that native code made")
    key = function, names, *[part if isinstance(part, Step) else repr(part) for part in operands]
    if key in r.memos.computed and not uses_numpy:  # Two kinds of scalar may have one `repr`.
        return r.memos.computed[key]
    if names:
        step = Step(Kind.HOST, _C.call_with_keywords, (function, names, *operands))
    else:
        step = Step(Kind.HOST, function, operands)
    if step.late and r.written_inputs and can_fail(step):
        r.prefer_to_end_here()
    r.steps.append(step)  # It may raise, though nothing uses its result.
    if r.drawn and r.is_drawn(operands):
        r.drawn.add(step)
    result = r.wrap(real, step)
    if isinstance(result, Plain):
        result.is_volatile |= convert.is_volatile
        result.is_typed = not reads_state and function not in _VARIOUSLY_TYPED
    if reads_state and not names:
        r.memos.state_reads[function, operands] = result
    r.memos.computed[key] = result
    return result


def _are_usual_constants(values: Sequence[Shadow]) -> bool:
    """None of them needs a guard, or is NumPy's."""
    for value in values:
        if type(value) is not Plain or not (value.is_pinned and value.is_typed):
            return False
        if type(value.real) in NUMPY_SCALARS:
            return False
    return True


def _is_numpys(function: Any) -> bool:
    return type(function) is np.ufunc or function in NUMPY_SCALARS


def _call(call: Any, function: Any, names: tuple[str, ...], reals: list[Any]) -> Any:
    try:
        return call(function, names, *reals)
    except FloatingPointError:  # Whether that warns or raises is up to `np.seterr` at the time.
        raise unmodelled("NumPy arithmetic that may warn") from None
    except Exception:
        raise Cut(Reason.RAISES, getattr(function, "__name__", "a call")) from None


def _call_strictly(function: Callable[..., Any], names: tuple[str, ...], /, *args: Any) -> Any:
    with np.errstate(all="raise"):
        return _C.call_with_keywords(function, names, *args)


def read_state(
    r: Recorder, function: Callable[..., Any], args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> Shadow:
    """Libraries ask about devices that may be absent, and catch the error."""
    if (function, ()) not in r.memos.state_reads and not args and not kwargs:
        error = _error_of(function)
        if error is not None:
            r.memos.state_reads[function, ()] = r.read(error, _error_of, function)
    known = r.memos.state_reads.get((function, ())) if not args and not kwargs else None
    if known is not None and isinstance(known.real, type):
        raise Raised(Transient(r.layout_of(known), r.frame.checkpoint(), known))
    return known or compute(r, function, args, kwargs, reads_state=True, pin=True)


def _error_of(function: Callable[[], Any]) -> type | None:
    try:
        function()
    except Exception as error:
        return type(error)
    return None


def _ignores_subclasses(function: Any) -> bool:
    """Whether it treats an enum member, say, as the number or the text that it is."""
    is_slot = type(function) is types.WrapperDescriptorType
    return is_slot and function.__objclass__ in SUBCLASSED and "mod" not in function.__name__


def slice_parts(r: Recorder, value: Shadow) -> list[Shadow]:
    assert isinstance(value, Obj)
    parts = [classes.member(r, value, slice, name) for name in SLICE_FIELDS]
    return [part for part in parts if part is not None]


def is_data(r: Recorder, value: Shadow, depth: int = MAX_NESTING) -> bool:
    """Whether `compute` can take it."""
    if isinstance(value, Plain):
        return True
    base = r.kind(value)
    if base not in (slice, tuple, list, dict) or not isinstance(r.class_of(value), Plain):
        return False
    if base is dict:
        parts = [part for pair in entries_of(r, value).pairs(r) for part in pair]
    else:
        parts = slice_parts(r, value) if base is slice else items_of(r, value).all(r)
    return depth > 0 and all(is_data(r, part, depth - 1) for part in parts)
