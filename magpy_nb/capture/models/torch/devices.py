"""What torch's own Python asks about a GPU, in each optimiser step and each autocast block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.natives.folding import attempt
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut, Transient
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, Shadow
from magpy_nb.capture.values import host
from magpy_nb.ir.reasons import Reason


class _CurrentStream(Transient):
    __slots__ = ()


@models(torch_compat.accelerator_stream)
def _current_stream(r: Recorder, index: Shadow, /) -> Shadow:
    current_index = torch_compat.required(torch_compat.accelerator_index)
    if r.pin(index) != r.pin(host.read_state(r, current_index, (), {})):
        raise Cut(Reason.UNKNOWN_CALL, "current_stream() of another device")
    return _CurrentStream(torch.Stream, r.frame.checkpoint())


def _is_capturing(r: Recorder, stream: Shadow, /) -> Shadow:
    """Every record is guarded on the current stream not being captured."""
    if not isinstance(stream, _CurrentStream):
        raise Cut(Reason.UNKNOWN_CALL, "is_capturing()")
    return FALSE


if hasattr(torch.Stream, "is_capturing"):
    models(torch.Stream.is_capturing)(_is_capturing)


def _model_question(function: Callable[..., Any]) -> None:
    """For Python that reads a device's properties, which are a native object."""

    @models(function)
    def _ask(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        r.frame.is_tolerant = True
        return host.read_state(r, function, args, kwargs)


_model_question(torch.cuda.is_bf16_supported)
_model_question(torch.cuda.get_device_capability)


@models(torch.cuda.device_count)
def _device_count(r: Recorder) -> Shadow:
    """Before CUDA has started, it loads NVML on each call. An optimiser's step may ask."""
    r.frame.is_tolerant = True
    if _count_quietly() is None:
        raise Cut(Reason.UNKNOWN_CALL, "device_count()")
    count = host.read_state(r, _count_quietly, (), {})
    r.kind(count)
    return count


def _count_quietly() -> int | None:
    """None if it warns or raises."""
    try:
        return int(attempt(torch.cuda.device_count, ()))
    except Cut:
        return None
