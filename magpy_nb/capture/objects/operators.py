"""Operators, truth and identity: which method answers, and what the answer depends on."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.objects import calls, iteration
from magpy_nb.capture.state.cuts import Cut, Identity, Transient, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    FALSE,
    FLOATS,
    INTEGERS,
    NUMBERS_AND_TEXT,
    TRUE,
    Obj,
    Plain,
    Run,
    Shadow,
    Shape,
    Tensor,
    new_object,
)
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.operator_table import COMPARISONS, OPERATORS
from magpy_nb.capture.values.stores import constant, items_of, namespace, refuse_nan
from magpy_nb.ir.reasons import Reason

NOT_IMPLEMENTED = Plain(NotImplemented)
_CALLABLE_ALIAS = type(Callable[[], None])


def binary(r: Recorder, symbol: str, left: Shadow, right: Shadow, tail: bool) -> Run[Shadow]:
    op = OPERATORS[symbol]
    if type(left) is Identity and type(right) is Identity and symbol in ("==", "!="):
        return TRUE if identical(r, left.target, right.target) == (symbol == "==") else FALSE
    is_union = symbol == "|" and classes.is_class(r, left)
    if isinstance(left, Plain) and isinstance(right, Plain) and not is_union:
        return host.compute(r, op.function, [left, right])
    if dispatch.are_operands(r, left, right):
        return (yield from dispatch.operate(r, op, left, right, tail))
    if symbol in COMPARISONS and left.real is sys.version_info and r.kind(right) is tuple:
        r.guard(_C.is_same, left.step, left.real)
        left = constant(r, tuple(left.real))
    if _is_computed_natively(r, symbol, left, right):
        return host.compute(r, op.function, [left, right])

    attempts = [(op.method, left, right), (op.reflected, right, left)]
    left_class, right_class = r.class_of(left), r.class_of(right)
    if identical(r, left_class, right_class):
        attempts = attempts if symbol in COMPARISONS else attempts[:1]
    elif classes.is_subclass(r, right_class, left_class):
        if symbol in COMPARISONS:
            attempts.reverse()
        elif isinstance(classes.lookup(r, right_class, op.reflected), Obj):
            raise unmodelled(f"{symbol} of a class and its subclass")
    if op.in_place is not None:
        attempts.insert(0, (op.in_place, left, right))
    for name, owner, other in attempts:
        method = classes.special(r, owner, name)
        if method is None or _declines(r, owner, other):
            continue
        result = yield from calls.call_method(r, method, owner, [other])
        if not identical(r, result, NOT_IMPLEMENTED):
            return result
    if symbol not in ("==", "!="):
        raise Cut(Reason.RAISES, symbol)
    return TRUE if identical(r, left, right) == (symbol == "==") else FALSE


def _is_computed_natively(r: Recorder, symbol: str, left: Shadow, right: Shadow) -> bool:
    """For `"%d" % (n,)`, `shape + (1,)` and `version >= (2, 1)`."""
    kinds = r.kind(left), r.kind(right)
    has_plain = isinstance(left, Plain) or isinstance(right, Plain)
    applies = (
        (kinds[0] is str and symbol in ("%", "%="))
        or (has_plain and torch.Size in kinds and list not in kinds)
        or (symbol in COMPARISONS and kinds[0] is kinds[1])
    )
    return applies and host.is_data(r, left) and host.is_data(r, right)


def _declines(r: Recorder, owner: Shadow, other: Shadow) -> bool:
    """Whether a number's or a tensor's method is sure to give NotImplemented."""
    if isinstance(owner, Tensor):
        is_foreign = r.kind(other) in (object, type(None), str)
        return is_foreign and classes.special(r, other, "__torch_function__") is None
    if not isinstance(owner, Plain) or not isinstance(other, Obj) or classes.is_class(r, owner):
        return False
    kind = r.kind(owner)
    if kind in (int, float, bool, type(None)):
        return not issubclass(r.kind(other), int | float)
    return r.kind(other) in (object, list, dict) and not classes.special(r, other, "__index__")


def unary(r: Recorder, name: str, value: Shadow, tail: bool) -> Run[Shadow]:
    if isinstance(value, Plain):
        return host.compute(r, getattr(operator, name), [value])
    if isinstance(value, Tensor):
        return (yield from dispatch.operate_on_one(r, name, value, tail))
    return (yield from calls.call_special(r, value, f"__{name}__", tail=tail))


def truth(r: Recorder, value: Shadow) -> Run[bool]:
    if isinstance(value, Plain):
        return truth_of_plain(r, value)
    if isinstance(value, Tensor):
        return truth_of_plain(r, tensor_values.read(r, value, bool))
    if classes.is_plain_dict(r, value):  # Each call of a module tests eight of these.
        return truth_of_plain(r, namespace(r, value).size(r))
    for name in ("__bool__", "__len__"):
        method = classes.special(r, value, name)
        if method is not None:
            result = yield from calls.call_method(r, method, value, [])
            if r.kind(result) is not (bool if name == "__bool__" else int):
                raise unmodelled(f"{name} of a {name_of_type(value)}")
            assert isinstance(result, Plain)
            if name == "__len__" and isinstance(method, Obj):
                _refuse_negative(r, result)
            return truth_of_plain(r, result)
    return True


def truth_of_plain(r: Recorder, value: Plain) -> bool:
    if isinstance(value, Shape):
        return bool(value.parts)
    if not value.is_pinned and r.kind(value) in NUMBERS_AND_TEXT:
        r.guard(operator.truth if value.real else _C.is_falsy, value.step)
        return bool(value.real)
    return bool(r.pin(value))


def equal(r: Recorder, left: Shadow, right: Shadow) -> Run[bool]:
    """As containers compare their items."""
    if left is right:
        return True
    are_constants = type(left) is type(right) is Plain and left.step is right.step is None
    if are_constants and type(left.real) is type(right.real) is str:  # as in a search for a name
        return bool(left.real == right.real)
    if isinstance(left, Obj) and isinstance(right, Obj) and left.base not in (tuple, frozenset):
        identical(r, left, right)
    elif left.step is not None and right.step is not None and r.kind(left) in FLOATS:
        refuse_nan(r, left)
    return (yield from truth(r, (yield from binary(r, "==", left, right, False))))


def contains(r: Recorder, container: Shadow, item: Shadow) -> Run[bool]:
    if isinstance(container, Plain):
        return (yield from truth(r, host.compute(r, operator.contains, [container, item])))
    method = classes.special(r, container, "__contains__")
    if method is not None:
        return (yield from truth(r, (yield from calls.call_method(r, method, container, [item]))))
    iterator = yield from iteration.iterate(r, container)
    while (candidate := (yield from iteration.advance(r, iterator))) is not None:
        if (yield from equal(r, candidate, item)):
            return True
    return False


def length(r: Recorder, value: Shadow) -> Run[Shadow]:
    if isinstance(value, Plain):
        return host.compute(r, len, [value])
    size = yield from calls.call_special(r, value, "__len__")
    if r.kind(size) is not int:
        raise unmodelled(f"the length of a {name_of_type(value)}")
    if isinstance(classes.special(r, value, "__len__"), Obj):
        _refuse_negative(r, size)
    return size


def _refuse_negative(r: Recorder, size: Shadow) -> None:
    if not r.expect(size.real >= 0, operator.ge, r.operand(size), 0):
        raise Cut(Reason.RAISES, "len()")


def get_item(r: Recorder, container: Shadow, key: Shadow, tail: bool) -> Run[Shadow]:
    if classes.is_class(r, container) and classes.special(r, container, "__getitem__") is None:
        maker = classes.lookup(r, container, "__class_getitem__")
        if isinstance(maker, Obj) and r.kind(maker) is classmethod:
            maker = classes.member(r, maker, classmethod, "__func__")
        if maker is not None and maker.real is _CALLABLE_ALIAS and r.kind(key) is tuple:
            return _callable_alias(r, maker, items_of(r, key).all(r))
        if not isinstance(maker, Plain):
            raise unmodelled("this generic alias")
        r.pin(maker)
        if classes.is_native(r, container, types.UnionType):  # `typing.Union`, from Python 3.14 on
            return (yield from _union_of(r, key))
        return new_object(types.GenericAlias, origin=container, arguments=key)
    if isinstance(container, Plain):
        if r.kind(container) is torch.Size and r.kind(key) is int:
            assert isinstance(key, Plain)
            rank = len(container.real if isinstance(container, Shape) else r.pin(container))
            if not -rank <= r.pin(key) < rank:
                raise r.error(IndexError)
        return host.compute(r, operator.getitem, [container, key])
    return (yield from calls.call_special(r, container, "__getitem__", [key], tail))


def _callable_alias(r: Recorder, cls: Shadow, arguments: list[Shadow]) -> Shadow:
    """Such as `Callable[[int], str]`, among the annotations of a nested function."""
    if len(arguments) != 2 or r.kind(arguments[0]) not in (list, type(...)):
        raise unmodelled("this generic alias")
    r.guard(_C.is_same, cls.step, _CALLABLE_ALIAS)
    r.frame.is_tolerant = True
    return Transient(types.GenericAlias, r.frame.checkpoint(), cls)


def _union_of(r: Recorder, members: Shadow) -> Run[Shadow]:
    if r.kind(members) is not tuple or len(items := items_of(r, members).all(r)) < 2:
        raise unmodelled("this union of types")
    union, *rest = items
    for member in rest:
        union = yield from calls.call(r, Plain(vars(types.UnionType)["__or__"]), [union, member])
    return union


def set_item(r: Recorder, container: Shadow, key: Shadow, value: Shadow) -> Run[None]:
    method = classes.special(r, container, "__setitem__")
    is_tensors = isinstance(container, Tensor) and classes.is_native(
        r, method, _C.class_entry(torch_compat.TensorBase, "__setitem__")
    )
    # A Python method's result is dropped, so its frame is no tail. A tensor op has no result.
    yield from calls.call_special(r, container, "__setitem__", [key, value], tail=is_tensors)


def as_index(r: Recorder, value: Shadow) -> Run[Plain]:
    if isinstance(value, Tensor):
        return tensor_values.read(r, value, operator.index)
    if not isinstance(value, Plain):
        value = yield from calls.call_special(r, value, "__index__")
    elif r.kind(value) in INTEGERS[1:]:
        value = host.compute(r, operator.index, [value])
    if r.kind(value) not in (int, bool):
        raise Cut(Reason.RAISES, f"a {name_of_type(value)} as an index")
    assert isinstance(value, Plain)
    return value
