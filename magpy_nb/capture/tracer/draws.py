"""Random numbers of Python's, from one trace of a capture to the next.

They will differ in the next run. So no later trace takes one for a constant, as the corners of a
random patch would be, and no capture is spent on finding out that they change.
"""

from __future__ import annotations

from collections.abc import Iterator

from magpy_nb.capture.state.cuts import Cut, DrawCut
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FLOATS, INTEGERS
from magpy_nb.ir.steps import Step

_NUMBERS = (*INTEGERS, *FLOATS)
# A frame's depth, and a position among its variables and its stack.
_Place = tuple[int, int]


class Draws:
    def __init__(self) -> None:
        self._places: set[_Place] = set()
        self._is_result_drawn = False

    def note_cut(self, r: Recorder, cut: Cut) -> None:
        self._is_result_drawn = type(cut) is DrawCut
        numbers = _numbers_in(r.frame) if r.wide_draws else ()
        self._places = {place for place, step in numbers if r.follows_a_wide_draw(step)}

    def mark(self, r: Recorder, innermost: Frame) -> None:
        """Those among the inputs of a new trace."""
        if self._is_result_drawn and innermost.stack:
            self._places.add((innermost.depth, len(innermost.locals) + len(innermost.stack) - 1))
        numbers = _numbers_in(innermost) if self._places else ()
        r.wide_draws.update(step for place, step in numbers if place in self._places)
        self._places, self._is_result_drawn = set(), False


def _numbers_in(innermost: Frame) -> Iterator[tuple[_Place, Step]]:
    for frame in innermost.chain():
        for slot, value in enumerate((*frame.locals, *frame.stack)):
            if value.step is not None and type(value.real) in _NUMBERS:
                yield (frame.depth, slot), value.step
