"""Conversions, text, and the functions of `operator`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives import folding
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import calls, iteration, operators
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import tensor_values
from magpy_nb.capture.values import host
from magpy_nb.capture.values.operator_table import OPERATORS
from magpy_nb.capture.values.stores import new_sequence

EMPTY = Plain("")


@models(len)
def _len(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    return (yield from operators.length(r, value))


@models(bool, operator.truth)
def _bool(r: Recorder, value: Shadow = FALSE, /) -> Run[Shadow]:
    if isinstance(value, Tensor):
        return tensor_values.read(r, value, bool)
    return boolean((yield from operators.truth(r, value)))


@models(operator.not_)
def _not(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    return boolean(not (yield from operators.truth(r, value)))


def _model_number(kind: type) -> None:
    @models(kind)
    def _convert(r: Recorder, *args: Shadow) -> Shadow:
        if len(args) == 1 and isinstance(args[0], Tensor):
            return tensor_values.read(r, args[0], kind)
        if len(args) == 1 and folding.is_array(r, args[0]):
            return folding.fold(r, kind, args, {})
        return host.compute(r, kind, args)


_model_number(int)
_model_number(float)


@models(operator.index)
def _index(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    return host.compute(r, operator.index, [(yield from operators.as_index(r, value))])


def _model_unary(native: Callable[..., Any], name: str) -> None:
    @models(native)
    def _operate(r: Recorder, value: Shadow, /, *, _tail: bool) -> Run[Shadow]:
        return (yield from operators.unary(r, name, value, _tail))


for _name in ("abs", "neg", "pos", "invert"):
    _model_unary(getattr(operator, _name), _name)
_model_unary(abs, "abs")


def _model_binary(symbol: str) -> None:
    @models(OPERATORS[symbol].function)
    def _operate(r: Recorder, left: Shadow, right: Shadow, /, *, _tail: bool) -> Run[Shadow]:
        return (yield from operators.binary(r, symbol, left, right, _tail))


for _symbol in OPERATORS:
    _model_binary(_symbol)


@models(operator.getitem)
def _getitem(r: Recorder, container: Shadow, key: Shadow, /, *, _tail: bool) -> Run[Shadow]:
    return (yield from operators.get_item(r, container, key, _tail))


def _as_text(r: Recorder, result: Shadow) -> Shadow:
    if r.kind(result) is not str or not isinstance(result, Plain):
        raise unmodelled(f"a {name_of_type(result)} as text")
    return result


@models(str)
def to_str(r: Recorder, value: Shadow = EMPTY, /) -> Run[Shadow]:
    if host.is_data(r, value):
        return host.compute(r, str, [value])
    return _as_text(r, (yield from calls.call_special(r, value, "__str__")))


@models(repr)
def to_repr(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    if host.is_data(r, value):
        return host.compute(r, repr, [value])
    return _as_text(r, (yield from calls.call_special(r, value, "__repr__")))


@models(format)
def to_format(r: Recorder, value: Shadow, spec: Shadow = EMPTY, /) -> Run[Shadow]:
    if host.is_data(r, value):
        return host.compute(r, format, [value, spec])
    return _as_text(r, (yield from calls.call_special(r, value, "__format__", [spec])))


@models(str.join)
def join(r: Recorder, separator: Shadow, parts: Shadow, /) -> Run[Shadow]:
    items = yield from iteration.unpack(r, parts, True)
    return host.compute(r, str.join, [separator, new_sequence(tuple, items)])
