"""Frames that no record fits: a capture if one is worth its cost, and else plain Python."""

from __future__ import annotations

from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

from magpy_nb import _C, collector, torch_compat
from magpy_nb.capture.code.libraries import is_installed, is_users
from magpy_nb.capture.code.reach import may_reach_tensors
from magpy_nb.ir import torch_settings
from magpy_nb.ir.default_device import call_without
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.report import explanations
from magpy_nb.report.events import Miss
from magpy_nb.report.explanations import Explanation
from magpy_nb.runtime.capturing import Capture
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record

FIRST_RUN = Explanation("first run", is_new_size=False)
SCOUTED = Explanation("an early turn, which is not captured", is_new_size=False)
OTHER_VALUES = Explanation("a tensor's values led another way", is_new_size=False)

# What the frames gave, or LEFT; and whether that was a hit or a miss, as opposed to neither.
Served = tuple[Any, bool]


class Failure(NamedTuple):
    """Of a replay: the step that failed, and what it found."""

    record: Record
    step: int
    found: Any


class Diagnosis(NamedTuple):
    """What is kept of a `Failure`, which may hold the user's objects."""

    why: Explanation
    cause: Hashable  # the same for misses at the same guard
    may_be_size: bool


def interpret(frames: list[Suspended], with_regions: bool = True) -> Any:
    """Run the frames as plain Python, from just past the probe that suspended them."""
    return _C.resume(frames, None, with_regions, False)


def run_given_up(point: Point, frames: list[Suspended], with_regions: bool) -> Any:
    start = perf_counter()
    result = interpret(frames, with_regions)
    seconds = perf_counter() - start
    point.log.plain_seconds += seconds
    point.note_plain_run(seconds, start + seconds)
    return result


class Misses:
    def __init__(self, points: Points, graphs: Graphs) -> None:
        self._points, self._graphs = points, graphs

    def diagnose(self, point: Point, closest: Failure | None, options: Options) -> Diagnosis:
        if closest is None:
            return Diagnosis(FIRST_RUN, None, may_be_size=False)
        # A loop's first two turns differ from the rest in more ways than this guard shows.
        is_early = point.is_loop and point.turns - point.first_turn < 2
        why = self._explain(point, closest, options)
        cause = id(closest.record), closest.step, is_early
        return Diagnosis(why, cause, why.is_new_size or type(closest.found) is int)

    def _explain(self, point: Point, closest: Failure, options: Options) -> Explanation:
        if closest.step == closest.record.graph_step:
            return OTHER_VALUES
        # Putting a miss into words takes longer than a small region does.
        if point.last_miss is None or self._points.may_capture(point, options):
            with self._points.surviving_faults(point):
                step = closest.record.steps[closest.step]
                point.last_miss = explanations.explain(step, closest.found)
        return point.last_miss or FIRST_RUN

    def serve(
        self,
        point: Point,
        frames: list[Suspended],
        options: Options,
        diagnosis: Diagnosis,
        may_count: bool,
        start: float,
    ) -> Served:
        points, (why, cause, may_be_size) = self._points, diagnosis
        if self._is_blocked(point):
            return run_given_up(point, frames, with_regions=False), False
        may_be_bare = point.is_entry and not point.may_see_tensors
        if may_be_bare and self._is_bare(point, frames, options, start):
            return _C.resume(frames, None, None, False), False
        if (empty := point.find_empty_run(frames)) is not None:
            point.empty_runs += 1
            points.retire_if_hopeless(point)
            return interpret(frames, with_regions=not empty.returns), False
        if options.is_accounted:
            call_without(point.feedback.glimpses.take, frames[-1])
        if point.is_loop and points.defers(point, options):
            point.deferred_turns += may_count
            return run_given_up(point, frames, with_regions=point.turns == 1), False
        is_futile = why.is_new_size and point.feedback.dynamic is False
        point.quota.note_miss(cause)
        waits = point.quota.is_rare(cause) or (may_be_size and point.awaits_more_sizes)
        # A first turn is scouted in a later run too, until it has missed in the same way twice.
        waits |= point.is_loop and point.turns == point.first_turn and point.quota.is_new(cause)
        if (waits and options.is_accounted) or not points.may_capture(point, options):
            point.feedback.uncaptured_misses += bool(point.records)
            self._refuse(point, why, may_count)
            # Its callees would miss for the same reason, and are worth less than the whole is.
            if why.is_new_size or (point.log.hits and points.has_quota(point)):
                is_futile |= any(record.covers_turn for record in point.records)
            result = run_given_up(point, frames, with_regions=not is_futile)
            points.note_uncaptured_run(point)
            return result, bool(point.records)

        point.log.gave_up = None
        call_without(point.feedback.glimpses.match, frames[-1])
        capture = Capture(points, self._graphs, point, options)
        try:
            return capture.run(frames, weight=1 + is_futile), bool(capture.kept)
        finally:
            while capture.kept and point.deferred_turns:
                point.deferred_turns -= 1
                self._count(point, SCOUTED, counts=True)
            self._count(point, why, may_count and bool(capture.kept))
            points.retire_if_hopeless(point)

    def _is_blocked(self, point: Point) -> bool:
        """By a torch that lacks something, or by a tool that has to see eager's ops."""
        start = perf_counter()
        if missing := torch_compat.REPLAY.missing:
            self._points.give_up(point, Cause(Reason.MISSING, missing[0], point.log.origin))
            return True
        if (interceptor := call_without(torch_settings.active_interceptor)) is not None:
            point.log.gave_up = Cause(Reason.INTERCEPTED, interceptor, point.log.origin)
            self._points.register(point).note_futile_stop(start)
        return interceptor is not None

    def _is_bare(
        self, point: Point, frames: list[Suspended], options: Options, stop: float
    ) -> bool:
        """Whether the call has no tensor in its reach, and so needs neither hook nor probes."""
        start = perf_counter()
        with collector.paused():  # A full collection would be charged to the account.
            point.may_see_tensors = may_reach_tensors(frames[0], point.has_run_bare)
        if point.may_see_tensors:
            self._graphs.account.charge_since(start, perf_counter())
            return False
        if point.has_run_bare and not (point.routine.is_cell and point.routine.may_loop):
            point.note_futile_stop(stop)
        if point.has_run_bare and not point.routine.is_cell:
            point.empty_runs += options.wait  # under which no probe sleeps
            self._points.retire_if_hopeless(point)
        point.has_run_bare = True
        return True

    def _refuse(self, point: Point, why: Explanation, may_count: bool) -> None:
        origin, has_quota = point.log.origin, self._points.has_quota(point)
        is_repeated = point.turns > 1 or not point.is_entry
        is_repeated &= not self._points.nesting.scouting_seconds(perf_counter())
        if point.records and not has_quota:
            point.log.gave_up = Cause(Reason.TOO_MANY_RECORDS, why.text, origin)
        elif has_quota and (point.log.records or (is_repeated and _is_own(origin.filename))):
            point.log.gave_up = Cause(Reason.IN_DEBT, origin=origin)
            self._points.register(point)
        self._count(point, why, may_count and bool(point.records))

    def _count(self, point: Point, why: Explanation, counts: bool) -> None:
        if counts:
            log = self._graphs.log
            point.log.misses += 1
            log.misses += 1
            log.recent_misses.append(Miss(point.log.origin, why.text))


def _is_own(filename: str) -> bool:
    return is_users(filename) and not is_installed(filename)
