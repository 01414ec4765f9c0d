"""Does what the mode of a default device would have done, had it not been set aside."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import tensor_values
from magpy_nb.ir import default_device

_CPU = torch.device("cpu")


def applies(r: Recorder, native: Any, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]) -> bool:
    """Whether the default device changes this call."""
    device = default_device.aside()
    if device is None or native not in torch_compat.device_constructors():
        return False
    if not _is_none(r, kwargs.get("device", NONE)):
        return False
    tensors = (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor))
    return device != _CPU or not all(tensor_values.guarded(r, one).is_cpu for one in tensors)


def construct(
    r: Recorder, model: Callable[[Mapping[str, Shadow]], Run[Shadow]], kwargs: Mapping[str, Shadow]
) -> Run[Shadow]:
    """The model is given the device as a keyword, and the real call gets it from the mode."""
    run = model({**kwargs, "device": Plain(default_device.aside())})
    if next(run, None) is not WAIT:
        raise unmodelled("this constructor under a default device")
    r.frame.is_tolerant = True
    default_device.put_back()
    real = yield WAIT
    default_device.set_aside()
    try:
        run.send(real)
    except StopIteration as stop:
        result: Shadow = stop.value
        return result
    raise AssertionError("a constructor is one call")


def hand_over(r: Recorder) -> None:
    """For a function that asks for overrides. Eager calls it again, with the mode taken off.

    So the rest of its frame runs without the mode, and no replay could resume that frame.
    """
    if default_device.aside() is None:
        return
    frame = r.frame
    is_generator = frame.code.real.co_flags & inspect.CO_GENERATOR
    if not _only_calls_itself_again(r, frame) or is_generator or not frame.is_within_trace:
        r.require_no_default_device("has_torch_function()")
    frame.resumed_at = frame.resumed_at or frame.caller
    frame.is_own = frame.has_own_loops = False
    frame.taken_mode, frame.awaits_end = default_device.take(), True


def _only_calls_itself_again(r: Recorder, frame: Frame) -> bool:
    """Torch's own functions do, with no effect before that. Others may do anything."""
    code, module = frame.code.real, str(frame.globals.real.get("__name__"))
    hands_over = any(name.endswith("handle_torch_function") for name in code.co_names)
    if not hands_over or module.partition(".")[0] != "torch":
        return False
    lost = torch_compat.LOST_UNDER_A_MODE.get(code.co_name)
    return lost not in code.co_varnames or _is_none(r, frame.locals[code.co_varnames.index(lost)])


def _is_none(r: Recorder, value: Shadow) -> bool:
    return r.kind(value) is type(None)
