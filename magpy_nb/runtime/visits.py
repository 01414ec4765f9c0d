"""What is under way in one frame while the driver has it: turns that are timed or scouted."""

from __future__ import annotations

import math
from time import perf_counter

from magpy_nb import _C
from magpy_nb.ir.frames import Suspended
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.reviews import Reviewer, Turn


class Visit:
    """The driver makes one only when a turn misses, or is due for a review."""

    def __init__(self, reviewer: Reviewer, points: Points, log: EventLog) -> None:
        self._reviewer, self._points, self._log = reviewer, points, log
        self._nesting = points.nesting
        # The session's hits at the latest turn of each place with no record.
        self._hits_before: dict[Point, int] = {}
        # The timed turns and the scouted or weighed loops, each with the outermost first.
        self._turns: list[Turn] = []
        self._scouted: list[Point] = []
        self._unrecorded_call: Point | None = None
        self._call_start = 0.0
        # The earliest next trial of its loops. Zero unless a verdict has sent each turn to Python.
        self._lost_until = math.inf
        # Of the latest turn. Its start leaves out the time that deciding has taken.
        self.is_backing_off, self.start = False, 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._turns or self._scouted or self._unrecorded_call)

    def begin_turn(
        self, point: Point, frames: list[Suspended], options: Options, start: float
    ) -> bool:
        """Returns whether it is for plain Python."""
        point.lost_until = 0.0
        is_for_python = self._begin_turn(point, frames, options, start)
        if point.is_loop:
            self._lost_until = min(self._lost_until, point.lost_until)
        return is_for_python

    def _begin_turn(
        self, point: Point, frames: list[Suspended], options: Options, start: float
    ) -> bool:
        reviewer = self._reviewer
        if self._scouted or point.turns == 1 or (point.is_loop and point.quota.is_being_weighed):
            self._scout(point, options)
        if self._turns:
            found = perf_counter() - start
            reviewer.end_turns(self._turns, point, start)
            start = perf_counter() - found
        self.is_backing_off, self.start, is_exempt = False, start, False
        # A call may come again within itself, as a decorator's wrapper does.
        if not point.records and point.quota not in self._nesting.calls:
            self._note_hits(point)
            self._hits_before[point] = self._log.hits
            self.is_backing_off = reviewer.backs_off(point, frames, options, start)
            is_exempt = self._leaves_trial_to_outer(point)
            if point.is_entry:
                self._unrecorded_call, self._call_start = point, start
                self._nesting.calls.add(point.quota)
        if self.is_backing_off or is_exempt or point.turns < point.next_review or options.wait:
            return self.is_backing_off
        is_for_python = reviewer.review(point, frames, options, start, self._turns)
        self.start = perf_counter()
        return is_for_python

    def note_return(self) -> None:
        if self._turns:
            self._reviewer.end_turns(self._turns, None, perf_counter())

    def end(self) -> None:
        """Also after an exception, whose turns say nothing."""
        if (call := self._unrecorded_call) is not None:
            has_lost = self._lost_until < math.inf and self._hits_before[call] == self._log.hits
            if has_lost and call.routine.is_cell:  # A run that began later would outlast the loss.
                now = perf_counter()
                self._points.rest(call, self._lost_until - now - (now - self._call_start))
            self._note_hits(call)
            self._nesting.calls.discard(call.quota)
            if call.quota.is_in_library and call.backoff and not call.backoff.has_held_hits:
                self._points.note_library_call(call, self._call_start)
        for point in self._hits_before:
            self._nesting.on_trial.pop(point.quota, None)
        if self._turns:
            self._reviewer.abandon(self._turns)
        if self._scouted:
            for loop in self._scouted:
                self._nesting.end_turn(loop.quota)
            _C.set_scouting(self._nesting.seconds_without_layouts(perf_counter()))

    def _leaves_trial_to_outer(self, point: Point) -> bool:
        """Only a place that holds hits does. Any other is best left to plain Python by itself."""
        nesting = self._nesting
        for ended in self._hits_before:
            if ended is not point and not ended.encloses(point):
                nesting.on_trial.pop(ended.quota, None)
        if point.backoff is None or not point.backoff.has_held_hits:
            return False
        if nesting.is_tried_from_outside(point.quota, point.turns):
            return True
        nesting.on_trial[point.quota] = point.turns
        return False

    def _note_hits(self, point: Point) -> None:
        """For a turn that has ended."""
        hits = self._log.hits
        if point.backoff is not None and self._hits_before.get(point, hits) != hits:
            point.backoff.has_held_hits = True

    def _scout(self, point: Point, options: Options) -> None:
        loops, nesting, now = self._scouted, self._nesting, perf_counter()
        while loops and (loops[-1].probe is point.probe or not loops[-1].encloses(point)):
            nesting.end_turn(loops.pop().quota)
        may_wait = point.is_loop and options.is_accounted
        if may_wait and nesting.begin_turn(point.quota, point.turns == 1, now):
            loops.append(point)
        _C.set_scouting(nesting.seconds_without_layouts(now))
