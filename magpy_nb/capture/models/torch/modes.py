"""Torch's modes: grad mode, autocast, profiler ranges, and the switch that disables TorchDynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.profiler import record_function

from magpy_nb import torch_compat
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes
from magpy_nb.capture.state.builder import Builder, Rebuildable
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow
from magpy_nb.capture.values import host
from magpy_nb.capture.values.identity import identical
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Step, TensorStep


@models(torch.is_grad_enabled)
def _is_grad_enabled(r: Recorder) -> Shadow:
    return boolean(r.grad_mode)


@models(torch_compat.set_grad_enabled)
def _set_grad_enabled(r: Recorder, mode: Shadow, /) -> None:
    if r.kind(mode) is not bool:
        raise Cut(Reason.RAISES, "set_grad_enabled()")
    r.assign(r, "grad_mode", r.pin(mode))


def _model_query_of_modes(native: Any) -> None:
    @models(native)
    def _ask(r: Recorder) -> Shadow:
        r.require_no_default_device("asking for torch function modes")
        return host.read_state(r, native, (), {})


_model_query_of_modes(torch_compat.function_mode_count)
_model_query_of_modes(torch_compat.is_function_mode_enabled)


# Autocast is switched by nodes of the graph, so a trace covers a `with` block whole or not at all.


def _model_setting(getter: Any, setter: Any, selectors: int) -> None:
    @models(getter)
    def _get(r: Recorder, *which: Shadow) -> Shadow:
        if len(which) != selectors:
            if r.autocast.changes:
                raise Cut(Reason.UNKNOWN_CALL, f"{getter.__name__}()")
            return host.read_state(r, getter, which, {})
        key = setter, *map(r.pin, which)
        if key in r.autocast.changes:
            return Plain(r.autocast.changes[key][1])
        return host.read_state(r, getter, which, {})

    @models(setter)
    def _set(r: Recorder, *arguments: Shadow) -> None:
        if len(arguments) != selectors + 1:
            raise Cut(Reason.UNKNOWN_CALL, f"{setter.__name__}()")
        *which, value = map(r.pin, arguments)
        key, present = (setter, *which), r.pin(_get(r, *arguments[:-1]))
        if type(value) is not type(present):
            raise Cut(Reason.RAISES, f"{setter.__name__}()")
        if value != present:
            r.put(r.autocast.changes, key, (r.autocast.changes.get(key, (present,))[0], value))
            _switch(r, setter.__name__, *which, value)
            _update_obligation(r)


_model_setting(torch.is_autocast_enabled, torch.set_autocast_enabled, 1)
_model_setting(torch.get_autocast_dtype, torch.set_autocast_dtype, 1)
_model_setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, 0)


@models(torch_compat.is_any_autocast_enabled)
def _is_any_enabled(r: Recorder) -> Shadow:
    if r.autocast.changes:
        raise Cut(Reason.UNKNOWN_CALL, "_is_any_autocast_enabled()")
    return host.read_state(r, torch_compat.is_any_autocast_enabled, (), {})


def _nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _model_nesting(native: Any, change: int) -> None:
    @models(native)
    def _nest(r: Recorder) -> Shadow:
        if r.autocast.depth + change < 0:
            raise Cut(Reason.UNKNOWN_CALL, "the end of an autocast block")
        r.assign(r.autocast, "depth", r.autocast.depth + change)
        _update_obligation(r)
        return Plain(r.pin(host.read_state(r, _nesting, (), {})) + r.autocast.depth)


_model_nesting(torch.autocast_increment_nesting, 1)
_model_nesting(torch.autocast_decrement_nesting, -1)


@models(torch.clear_autocast_cache)
def _clear_cache(r: Recorder) -> None:
    if r.autocast.changes:
        _switch(r, "clear_autocast_cache")
    else:
        r.push(r.effects.calls, (torch.clear_autocast_cache,))


def _switch(r: Recorder, name: str, *arguments: Any) -> None:
    r.steps.append(TensorStep(Op("mode", name), arguments, {}, r.grad_mode, r.frame.origin()))


def _update_obligation(r: Recorder) -> None:
    state = r.autocast
    if state.block is None:
        r.assign(state, "block", r.begin_block(object))
    assert state.block is not None
    is_open = bool(state.depth) or any(first != now for first, now in state.changes.values())
    r.put(r.effects.obligations, state.block, is_open)
    if not is_open:
        r.assign(state, "block", None)


# Every record is guarded on the profiler being off, so its ranges can be left out.


class _Range(Rebuildable):
    __slots__ = ("label",)

    def __init__(self, r: Recorder, label: Shadow) -> None:
        super().__init__(torch.ScriptObject, r.frame.checkpoint())
        self.label = label

    def rebuild(self, escape: Builder) -> Step:
        return escape.build(torch_compat.enter_profiler_range, escape(self.label), None)


@models(record_function.__enter__)
def _enter_range(r: Recorder, manager: Shadow, /) -> Run[Shadow]:
    torch_compat.required(torch_compat.enter_profiler_range)
    label = yield from attributes.get(r, manager, "name")
    yield from attributes.put_generically(r, manager, "record", _Range(r, label))
    r.frame.is_tolerant = True
    return manager


@models(record_function.__exit__)
def _exit_range(r: Recorder, manager: Obj, /, *exception: Shadow) -> Run[None]:
    if not isinstance((yield from attributes.get(r, manager, "record")), _Range):
        raise Cut(Reason.UNKNOWN_CALL, "the end of a profiler range")
    r.frame.is_tolerant = True


@models(torch_compat.set_dynamo_callback)
def _set_eval_frame(r: Recorder, callback: Shadow, /) -> None:
    """Optimisers turn TorchDynamo off, which does nothing while it is off."""
    present = host.read_state(r, torch_compat.required(torch_compat.dynamo_callback), (), {})
    if not (identical(r, callback, NONE) and identical(r, present, NONE)):
        raise Cut(Reason.UNKNOWN_CALL, "torch.compile")
