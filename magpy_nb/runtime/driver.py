"""What happens to suspended frames: a hit, a capture, or plain Python."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.builds.compiler import Compiler
from magpy_nb.capture.code.reach import may_reach_tensors
from magpy_nb.ir import ambient
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.memory import megabytes
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.report import explanations
from magpy_nb.report.events import EventLog, Miss
from magpy_nb.report.explanations import Explanation
from magpy_nb.runtime.capturing import Capture
from magpy_nb.runtime.contests import Contest
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record
from magpy_nb.runtime.sampling import Sampler

HITS_PER_CAPTURE = 64
BARE_RUN_PAYOFF = 4
FIRST_RUN = Explanation("first run", is_new_size=False)

# What the frames gave, or LEFT; and whether that was a hit or a miss, as opposed to neither.
Served = tuple[Any, bool]


def interpret(frames: list[Suspended], with_regions: bool = True) -> Any:
    """Run the frames as plain Python, from just past the probe that suspended them."""
    return _C.resume(frames, None, with_regions, False)


def _given_up(point: Point, frames: list[Suspended], with_regions: bool) -> Any:
    start = perf_counter()
    result = interpret(frames, with_regions)
    point.log.plain_seconds += perf_counter() - start
    return result


class Driver:
    def __init__(self, compiler: Compiler) -> None:
        self.log = EventLog()
        self.points = Points(self.log)
        self.graphs = Graphs(compiler, self.log)

    def drive(self, frames: list[Suspended], options: Options) -> Any:
        """Run the frames to their end. They come back here each time that they reach a probe."""
        is_counted = False  # One run of a region is one hit or one miss, however it is cut.
        counted_at = None
        while True:
            start = perf_counter()
            point = self.points.find(frames, options.flavour)
            if point is None or point.is_dormant:
                if point is not None:
                    self.points.back_off(point, options)
                result = interpret(frames)
            else:
                # A region whose first trace was empty may no longer stop at its start.
                is_counted = is_counted and not point.starts_region and point is not counted_at
                result, counts = self._serve(point, frames, options, not is_counted, start)
                if counts and not is_counted:
                    is_counted, counted_at = True, point
            if result is not _C.LEFT:
                return result

    def _serve(
        self, point: Point, frames: list[Suspended], options: Options, may_count: bool, start: float
    ) -> Served:
        closest: tuple[Record, int, Any] | None = None
        candidates = point.records[:]
        for record in candidates:
            if record.options is not options:
                if options.dynamic is False and record.graph and record.graph.free_numbers:
                    continue
                record.use(options)
            if (awaited := record.awaited) is not None and record.is_waiting(frames):
                result = interpret(frames, with_regions=False)
                awaited.note_uncompiled_run(perf_counter() - start)
                return result, True
            if record.excess_bytes and record.program.check(frames)[0] < 0:
                excess = megabytes(record.excess_bytes)
                point.log.gave_up = Cause(Reason.TOO_LARGE, excess, record.origin)
                return _given_up(point, frames, with_regions=True), False
            if (contest := record.contest) is not None:
                if contest.is_plains_turn(frames):
                    return contest.run_plain(frames), True
                contest.start_replay()
            sampler = Sampler(record) if record.hits >= record.next_sample else None
            failed, result = record.program.run(frames, sampler or record.function)
            if failed == record.graph_step:
                # Its sizes may be wrong. A sibling says so sooner than its uncompiled graph does.
                if record.is_compiled_for_ranges and candidates.count(record) == 1:
                    candidates.append(record)
                    continue
                if not _C.has_interrupt():
                    retried = record.retry_uncompiled(frames)
                    if retried is None:
                        closest = result = None
                        return interpret(frames, with_regions=False), False
                    failed, result = retried
                    del retried
            if failed >= 0 and _C.has_interrupt():  # That may be why its graph was abandoned.
                closest = result = None
                return interpret(frames, with_regions=False), False
            if failed < 0:
                seconds = perf_counter() - start
                self._count_hit(point, record, seconds, may_count)
                if sampler is not None:
                    sampler.note(point.log, record, start, seconds)
                closest = None
                if record.returns:
                    return result, True
                if record.break_index is None:
                    return _C.resume(frames, None, True, True), True
                return self._cross_break(record.break_index, frames), True
            if closest is None or failed > closest[1]:
                closest = record, failed, result
            if failed >= record.guards_end and not point.blame_branches(record, failed):
                # An op raises. The interpreter will too, and in the user's own frames.
                closest = result = None
                return interpret(frames, with_regions=False), False

        # Putting a miss into words takes longer than a small region does.
        if closest is not None and not (point.last_miss and point.is_backing_off):
            with self.points.surviving_faults(point):
                point.last_miss = explanations.explain(closest[0].steps[closest[1]], closest[2])
        why = (point.last_miss if closest else None) or FIRST_RUN
        closest = result = None  # They may be the user's objects, which the run may free.
        point.log.miss_seconds += perf_counter() - start
        return self._miss(point, frames, options, why, may_count)

    def _cross_break(self, index: int, frames: list[Suspended]) -> Any:
        start = perf_counter()
        result = _C.resume(frames, None, True, True)
        if result is _C.LEFT:  # Otherwise no graph follows, and mending it would gain nothing.
            self.log.break_seconds[index] += perf_counter() - start
        return result

    def _miss(
        self,
        point: Point,
        frames: list[Suspended],
        options: Options,
        why: Explanation,
        may_count: bool,
    ) -> Served:
        if torch_compat.REPLAY.missing:
            self.points.give_up(
                point, Cause(Reason.MISSING, torch_compat.REPLAY.missing[0], point.log.origin)
            )
            return _given_up(point, frames, with_regions=False), False

        interceptor = ambient.active_interceptor()
        if interceptor is not None:
            point.log.gave_up = Cause(Reason.INTERCEPTED, interceptor, point.log.origin)
            self.points.register(point)
            return _given_up(point, frames, with_regions=False), False

        if point.is_entry and not point.may_see_tensors:
            start = perf_counter()
            if not may_reach_tensors(frames[0], point.has_run_bare):
                return self._run_bare(point, frames, perf_counter() - start), False
            point.may_see_tensors = True

        empty = point.find_empty_run(frames)
        if empty is not None:
            if point.is_hopeless:
                self.points.retire(point)
            self.points.back_off(point, options)
            return interpret(frames, with_regions=not empty.returns), False

        if not point.may_capture(why.is_new_size):
            if point.records:
                point.log.gave_up = Cause(Reason.TOO_MANY_RECORDS, why.text, point.log.origin)
                self._count_miss(point, why, may_count)
            self.points.back_off(point, options)
            # Its callees would meet the new sizes too.
            is_futile = why.is_new_size and point.lessons.dynamic is False
            return _given_up(point, frames, with_regions=not is_futile), bool(point.records)

        point.log.gave_up = None
        capture = Capture(self.points, self.graphs, point, options)
        try:
            return capture.run(frames), bool(capture.kept)
        finally:
            self._count_miss(point, why, may_count and bool(capture.kept))
            if point.is_hopeless:
                self.points.retire(point)

    def _run_bare(self, point: Point, frames: list[Suspended], cost: float) -> Any:
        start, point.has_run_bare = perf_counter(), True
        try:
            return _C.resume(frames, None, None, False)
        finally:
            # For a short call, asking costs more than the hook does.
            point.empty_runs += perf_counter() - start < cost * BARE_RUN_PAYOFF
            if point.is_hopeless and not point.routine.is_cell:
                self.points.retire(point)

    def _count_hit(self, point: Point, record: Record, seconds: float, may_count: bool) -> None:
        log = point.log
        log.replay_seconds += seconds
        log.gave_up = None
        if may_count:
            log.hits += 1
            self.log.hits += 1
        record.hits += 1
        if record.baseline is not None:
            record.baseline.credit(log, seconds)
        point.misses_in_a_row = 0
        if point.records and record is not point.records[0]:
            point.promote(record)
        if not record.hits % HITS_PER_CAPTURE:
            point.forgive()
            point.note_steadiness()
        if record.eager_seconds is not None:
            record.contest = record.contest or Contest(self.points, point, record)
            record.contest.note_replay(seconds)

    def _count_miss(self, point: Point, why: Explanation, counts: bool) -> None:
        if counts:
            point.log.misses += 1
            self.log.misses += 1
            self.log.recent_misses.append(Miss(point.log.origin, why.text))
