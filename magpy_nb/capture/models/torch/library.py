"""Small natives that models lean on: torch's helpers, `partial` and `SimpleNamespace`."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.models.python.mappings import update
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls, iteration
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, NONE, Obj, Plain, Run, Shadow, Tensor, new_object
from magpy_nb.capture.tensors import placement, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import entries_of, items_of, new_dict, new_sequence
from magpy_nb.ir.reasons import Reason


@models(torch_compat.has_torch_function_unary, torch_compat.has_torch_function_variadic)
def _has_torch_function(r: Recorder, *values: Shadow) -> Shadow:
    """Every record is guarded on there being no mode."""
    for value in values:
        if isinstance(value, Tensor | Plain):
            r.kind(value)
        elif classes.special(r, value, "__torch_function__") is not None:
            raise Cut(Reason.TENSOR_OP, f"an op on a {name_of_type(value)}")
    if values:
        placement.hand_over(r)
    return FALSE


@models(torch_compat.has_torch_function)
def _any_has_torch_function(r: Recorder, values: Shadow, /) -> Run[Shadow]:
    return _has_torch_function(r, *(yield from iteration.unpack(r, values, True)))


@models(torch_compat.log_api_usage)
def _log_usage(r: Recorder, event: Shadow, /) -> None:
    r.push(r.effects.calls, (torch_compat.log_api_usage, r.pin(event)))


@models(torch_compat.group_tensors)
def _group_tensors(r: Recorder, lists: Shadow, with_indices: Shadow, /) -> Shadow:
    """The groups depend on metadata alone, so the real function is asked for them."""
    shadows: dict[int, Shadow] = {}

    def real(value: Shadow) -> Any:
        if isinstance(value, Tensor):
            shadows[id(value.tensor)] = value
            return tensor_values.guarded(r, value)
        return (
            r.pin(value) if isinstance(value, Plain) else list(map(real, items_of(r, value).all(r)))
        )

    def shadow(value: Any) -> Shadow:
        if type(value) in (list, tuple):
            return new_sequence(type(value), map(shadow, value))
        return shadows[id(value)] if isinstance(value, torch.Tensor) else Plain(value)

    arguments = real(lists), r.pin(with_indices)
    try:
        groups = torch_compat.group_tensors(*arguments)
    except Exception:
        raise Cut(Reason.RAISES, "grouping tensors") from None
    return new_dict(r, [(shadow(key), shadow(group)) for key, group in groups.items()])


@models(_C.call_hooked)
def _call_hooked(
    r: Recorder, context: Shadow, function: Shadow, args: Shadow, kwargs: Shadow, /, *, _tail: bool
) -> Run[Shadow]:
    """A compiled function that is called from a region is part of that region."""
    arguments = items_of(r, args).all(r)[:]
    return (yield from calls.call(r, function, arguments, keywords_of(r, kwargs), _tail))


def keywords_of(r: Recorder, mapping: Shadow) -> dict[str, Shadow]:
    keywords = {r.pin(key): value for key, value in entries_of(r, mapping).pairs(r)}
    if not all(type(name) is str for name in keywords):
        raise Cut(Reason.RAISES, "**")
    return keywords


@models(types.SimpleNamespace)
def _namespace(r: Recorder, **values: Shadow) -> Run[Shadow]:
    made = new_object(types.SimpleNamespace)
    yield from update(r, attributes.attributes_of(r, made) or NONE, **values)
    return made


@models(functools.partial)
def _partial(r: Recorder, function: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    if r.kind(function) is functools.partial or classes.special(r, function, "__call__") is None:
        raise unmodelled("this use of partial")
    keywords = new_dict(r, [(Plain(name), value) for name, value in kwargs.items()])
    return new_object(
        functools.partial, func=function, args=new_sequence(tuple, args), keywords=keywords
    )


@models(vars(functools.partial)["__call__"])
def _call_partial(
    r: Recorder, partial: Obj, /, *args: Shadow, _tail: bool, **kwargs: Shadow
) -> Run[Shadow]:
    function, first, keywords = (
        classes.member(r, partial, functools.partial, name) or NONE
        for name in ("func", "args", "keywords")
    )
    arguments = [*items_of(r, first).all(r), *args]
    return (yield from calls.call(r, function, arguments, keywords_of(r, keywords) | kwargs, _tail))
