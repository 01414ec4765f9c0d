"""What happens to suspended frames: a hit, a capture, or plain Python."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from magpy_nb import _C
from magpy_nb.compiler.builds import Compiler
from magpy_nb.runtime import explanations
from magpy_nb.runtime.capturing import Capture
from magpy_nb.runtime.contests import Contest
from magpy_nb.runtime.events import EventLog, Miss
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record
from magpy_nb.trace import ambient
from magpy_nb.trace.frames import Suspended
from magpy_nb.trace.reasons import Cause, Reason
from magpy_nb.trace.steps import Kind

HITS_PER_CAPTURE = 64
# A branch on a result is left to Python once it has spoilt this many replays, and this share.
MAX_LATE_FAILURES = 3
MAX_LATE_SHARE = 0.1

Failure = tuple[Record, int, Any]


class Driver:
    def __init__(self, compiler: Compiler) -> None:
        self.log = EventLog()
        self.points = Points(self.log)
        self.graphs = Graphs(compiler, self.log)
        self._break_places: set[Any] = set()

    def drive(self, frames: list[Suspended], options: Options) -> Any:
        """Run the frames to their end. They come back here each time that they reach a probe."""
        is_counted = False  # One run of a region is one hit or one miss, however it is cut.
        while True:
            point = self.points.find(frames, options.flavour)
            if point is None or point.is_dormant:
                result = _C.resume(frames, None, True, False)
            else:
                is_counted &= not point.starts_region
                result, counts = self._serve(point, frames, options, not is_counted)
                is_counted |= counts
            if result is not _C.LEFT:
                return result

    def _serve(
        self, point: Point, frames: list[Suspended], options: Options, may_count: bool
    ) -> tuple[Any, bool]:
        closest: Failure | None = None
        for record in point.records:
            if record.options is not options:
                record.use(options)
            if record.contest is not None and record.contest.is_plains_turn(frames):
                return record.contest.run_plain(frames), True
            start = perf_counter()
            failed, result = record.program.run(frames, record.function)
            if failed < 0:
                self._count_hit(point, record, perf_counter() - start, may_count)
                closest = None
                return result if record.returns else _C.resume(frames, None, True, True), True
            if closest is None or failed > closest[1]:
                closest = record, failed, result
            if failed >= record.guards_end and not self._after_late_failure(point, record, failed):
                # The graph raised. The interpreter does so too, in the user's own frames.
                closest = result = None
                return _C.resume(frames, None, False, False), False
        result = None
        explanation = explanations.explain(*closest) if closest else None
        closest = None
        return self._miss(point, frames, options, explanation, may_count)

    def _count_hit(self, point: Point, record: Record, seconds: float, may_count: bool) -> None:
        point.log.replay_seconds += seconds
        point.log.hits += may_count
        self.log.hits += may_count
        record.hits += 1
        if record is not point.records[0]:
            point.promote(record)
        if not record.hits % HITS_PER_CAPTURE:
            point.forgive()
            point.log.gave_up = None
        if record.eager_seconds is not None:
            record.contest = record.contest or Contest(point, record)
            record.contest.note_replay(self, seconds)

    def _after_late_failure(self, point: Point, record: Record, failed: int) -> bool:
        """Return whether it was a guard, so that another record may fit."""
        step = record.steps[failed]
        if step.kind is not Kind.GUARD:
            return False
        record.late_failures += 1
        if record.late_failures >= max(MAX_LATE_FAILURES, MAX_LATE_SHARE * record.hits):
            point.lessons.unstable_branches.add(step.note)
            point.records = [
                other
                for other in point.records
                if not any(guard.note == step.note for guard in other.steps[other.guards_end :])
            ]
            point.forgive()
        return True

    def _miss(
        self,
        point: Point,
        frames: list[Suspended],
        options: Options,
        explanation: str | None,
        may_count: bool,
    ) -> tuple[Any, bool]:
        interceptor = ambient.active_interceptor()
        if interceptor is not None:
            point.log.gave_up = Cause(Reason.INTERCEPTED, interceptor, point.log.origin)
            self.points.register(point)
            return _C.resume(frames, None, False, False), False
        if point.runs_without_tensors(frames):
            point.empty_runs += 1
            if point.is_hopeless:
                self.points.retire(point)
            return _C.resume(frames, None, True, False), False
        if not point.may_capture():
            detail = explanation or "it can't be traced"
            point.log.gave_up = Cause(Reason.TOO_MANY_RECORDS, detail, point.log.origin)
            self._count_miss(point, explanation, may_count and bool(point.records))
            return _C.resume(frames, None, True, False), True

        point.log.gave_up = None
        capture = Capture(self, point, options)
        try:
            return capture.run(frames), bool(capture.kept)
        finally:
            self._count_miss(point, explanation, may_count and bool(capture.kept))
            if point.is_hopeless:
                self.points.retire(point)

    def _count_miss(self, point: Point, explanation: str | None, counts: bool) -> None:
        if counts:
            point.log.misses += 1
            self.log.misses += 1
            self.log.recent_misses.append(Miss(point.log.origin, explanation or "first run"))

    def log_break(self, cause: Cause) -> None:
        # A re-run cell has a new file name, and is still the same place.
        place = cause.reason, cause.detail, explanations.source_text(cause.origin)
        if place not in self._break_places:
            self._break_places.add(place)
            self.log.breaks.append(cause)

    def give_up(self, point: Point, cause: Cause) -> None:
        point.log.gave_up = cause
        self.points.retire(self.points.register(point))
