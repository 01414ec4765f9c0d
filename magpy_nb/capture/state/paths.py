"""Loops and recursions whose tensor work takes another path at each run.

A record for each path would never pay: 15 gated blocks have 32,768. So once a few paths have been
seen, each turn or each call becomes a region, and has a record for each of its own few.
"""

from __future__ import annotations

from inspect import CO_VARARGS
from typing import Any

from magpy_nb.capture.code.libraries import is_users
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.frames import Frame, OpenLoop
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.ir.reasons import Reason


def enter_loop(r: Recorder, frame: Frame, unrolled: OpenLoop) -> None:
    # One loop, such as `Sequential`'s, may be entered for many ends.
    path = r.feedback.paths.start((frame.routine, frame.index, frame.depth, r.operations))
    if path is None:
        raise Cut(Reason.LOOP)
    r.open_paths[unrolled] = path


def note_turn(r: Recorder, unrolled: OpenLoop) -> None:
    r.open_paths[unrolled].append(r.operations - unrolled.operations)


def note_operation(r: Recorder) -> None:
    chain = r.frame.chain()
    first: dict[Any, Frame] = {}
    for frame in chain:
        outer, code = first.setdefault(frame.routine, frame), frame.code.real
        # A decorator's wrapper is met at many levels too.
        if outer is not frame and not code.co_flags & CO_VARARGS and is_users(code.co_filename):
            _note_recursion(r, outer, sum(other.routine is outer.routine for other in chain))
            return


def _note_recursion(r: Recorder, outer: Frame, level: int) -> None:
    paths = r.feedback.paths
    if outer not in r.open_paths and outer.routine not in paths.wild_recursions:
        earlier = sum(isinstance(other, Frame) for other in r.open_paths)
        if (started := paths.start((outer.routine, earlier))) is not None:
            r.open_paths[outer] = started
    path = r.open_paths.get(outer)
    if path is None:
        paths.wild_recursions.add(outer.routine)
        raise Cut(Reason.RECURSION, outer.code.real.co_name, outer.checkpoint())
    if path[-1:] != [level]:
        path.append(level)
