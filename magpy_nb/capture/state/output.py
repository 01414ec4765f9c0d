"""Keeps output prompt. A replay shows it after the graph, so little work may follow it in a trace.

A capture times the ops that follow. If they take too long, the loop around the output is replayed
one turn at a time, or else the next capture ends its trace there, and leaves the output to Python.
"""

from __future__ import annotations

import math
from typing import Any

from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.parts import Output
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.ir.reasons import Reason

PROMISED_SECONDS = 0.5
# The rest is for larger sizes and for a busy machine.
MAX_DELAY_SECONDS = 0.1


def defer(r: Recorder, *call: Any) -> None:
    """Make a call that shows something an effect."""
    r.push(r.effects.calls, call)
    if r.feedback.wants_one_graph:
        return
    checkpoint = r.frame.checkpoint()
    place = checkpoint.frame.routine, checkpoint.position
    if place in r.feedback.prompt_outputs:
        raise Cut(Reason.OUTPUT)
    r.push(r.effects.outputs, Output(place, r.effects.work_seconds))
    r.op_observer.is_timing = True


def note_unknown_work(r: Recorder) -> None:
    """For an op whose size depends on data: no guard bounds the time of those that follow."""
    r.op_observer.seconds += PROMISED_SECONDS * r.op_observer.is_timing


def is_overdue(r: Recorder, position: int) -> bool:
    """Whether the trace has an output at this position, and has held it back for too long."""
    return position < len(r.effects.outputs) and _delay(r, position) > MAX_DELAY_SECONDS


def overdue_places(r: Recorder) -> set[tuple[Any, int]]:
    return {output.place for at, output in enumerate(r.effects.outputs) if is_overdue(r, at)}


def room_to_grow(r: Recorder) -> float:
    """How many times longer the work after the first output may take."""
    delay = _delay(r, 0) if r.effects.outputs else 0
    return MAX_DELAY_SECONDS / delay if delay else math.inf


def _delay(r: Recorder, position: int) -> float:
    return r.effects.work_seconds - r.effects.outputs[position].work_seconds
