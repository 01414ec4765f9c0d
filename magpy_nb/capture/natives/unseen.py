"""Ops that stand for what a native call does out of sight. Each is run here a second time.

So they must have no effect. Their results are stand-ins, until they are tied to the real ones.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from magpy_nb.capture.natives.folding import attempt
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Shadow, Tensor
from magpy_nb.capture.tensors import nodes
from magpy_nb.capture.values.stores import items_of
from magpy_nb.ir.graph import Op


def run(r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]) -> Shadow:
    known = len(r.results)
    recording = nodes.record(r, op, args, kwargs, tail=True)
    next(recording)
    try:
        reals = [_real(r, value) for value in (*args, *kwargs.values())]
        nodes.before_second_run(r, op, reals)
        real = attempt(op.resolve(), tuple(kwargs), *reals)
    finally:
        r.op_observer.stop()
    try:
        recording.send(real)
    except StopIteration as stop:
        result: Shadow = stop.value
    for made in r.results[known:]:
        made.real = made.tensor
        r.snapshots.append(made)
    return result


def tie(stand_in: Tensor, real: torch.Tensor) -> None:
    stand_in.reference, stand_in.real = weakref.ref(real), None


def forget(stand_ins: Iterable[Shadow]) -> None:
    for stand_in in stand_ins:
        stand_in.real = None


def _real(r: Recorder, value: Shadow) -> Any:
    if isinstance(value, Tensor):
        return value.tensor
    if isinstance(value, Obj):
        return [_real(r, item) for item in items_of(r, value).all(r)]
    return value.real
