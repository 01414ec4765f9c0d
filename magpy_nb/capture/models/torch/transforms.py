"""The transforms of `torch.func`. The monitor follows their Python, and so reaches the user's."""

from __future__ import annotations

from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.cuts import Cut, Raised
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Run, Shadow
from magpy_nb.capture.state.transforms import refusal
from magpy_nb.capture.tensors import transformed
from magpy_nb.capture.values import host
from magpy_nb.ir.reasons import Reason


def _within(r: Recorder, run: Run[Any]) -> Run[Any]:
    state = r.autograd.transforms
    if state.depth:
        return (yield from run)
    torch_compat.TRANSFORMS.require()
    r.recomputed.refuse("its function holds a transform")
    r.require_no_default_device("torch.func")
    if r.autograd.is_in_backward:
        raise Cut(Reason.CUSTOM_FUNCTION)
    modes = torch_compat.is_any_autocast_enabled, torch.is_inference_mode_enabled
    if r.autocast.changes or any(r.pin(host.read_state(r, mode, (), {})) for mode in modes):
        raise refusal("it runs under autocast or inference mode")
    place = tuple((frame.routine, frame.index) for frame in r.frame.chain())
    obstacles = r.feedback.transform_obstacles.get(place, [])
    if obstacles[1:]:  # The first may have been set-up on first use.
        raise refusal(obstacles[-1])
    r.assign(state, "place", place)
    r.assign(state, "depth", 1)
    try:
        result = yield from run
    except Raised:
        raise refusal("its function raises") from None
    r.assign(state, "depth", 0)
    return result


def _model_transform(function: Any) -> None:
    @models(function)
    def _call(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Run[Shadow]:
        run = calls.call_function(r, r.outside[id(function)], args, kwargs, False)
        return _within(r, run)


def _model_step(function: Any, may_stand_alone: bool = False) -> None:
    def observe(r: Recorder, arguments: tuple[Shadow, ...], tail: bool) -> Run[Shadow]:
        real = yield from transformed.observe(r, function.__name__, arguments, tail)
        return transformed.shadow_of(r, real)

    @models(function)
    def _call(r: Recorder, /, *args: Shadow, _tail: bool, **kwargs: Shadow) -> Run[Shadow]:
        if not (r.autograd.transforms.depth or may_stand_alone):
            raise Cut(Reason.UNKNOWN_CALL, f"{function.__name__}()")
        return _within(r, observe(r, (*args, *kwargs.values()), _tail))


for _function in torch_compat.TRANSFORM_CALLS:
    _model_transform(_function)
for _function in torch_compat.TRANSFORM_STEPS:
    _model_step(_function)
_model_step(torch_compat.transform_backward, may_stand_alone=True)  # as `vjp`'s result calls it


@models(torch_compat.is_transform_active)
def _is_active(r: Recorder) -> Shadow:
    """Every record is guarded on none being active at its start."""
    return boolean(torch_compat.is_transform_active())
