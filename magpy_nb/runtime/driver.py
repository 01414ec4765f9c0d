"""What happens to suspended frames: plain Python, a hit, or a miss."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from magpy_nb import _C
from magpy_nb.builds.compiler import Compiler
from magpy_nb.capture.code.routines import Site
from magpy_nb.ir.default_device import call_without
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.memory import megabytes
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.policy.account import SessionAccount
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.hits import Hits
from magpy_nb.runtime.misses import Failure, Misses, Served, interpret, run_given_up
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record
from magpy_nb.runtime.reviews import Reviewer, run_plain
from magpy_nb.runtime.runners import FOR_PYTHON
from magpy_nb.runtime.sampling import Sampler
from magpy_nb.runtime.visits import Visit
from magpy_nb.torch_compat import function_mode_count


class Driver:
    def __init__(self, compiler: Compiler) -> None:
        self.account = account = SessionAccount(perf_counter(), _C.set_debt)
        self.log = EventLog(account)
        self.points = Points(self.log, account)
        self.graphs = Graphs(compiler, self.log, account)
        self._reviewer = Reviewer(self.points, self.graphs)
        self._hits = Hits(self.log, account, self.points)
        self._misses = Misses(self.points, self.graphs)
        self._options: Options | None = None
        compiler.account = account
        Site.charge = lambda seconds: account.charge(seconds, perf_counter())

    def drive(self, frames: list[Suspended], options: Options) -> Any:
        """Run the frames to their end. They come back here each time that they reach a probe."""
        visit: Visit | None = None
        loops: tuple[Point, ...] = ()
        counted_at = None  # One run of a region is one hit or one miss, however it is cut.
        try:
            while True:
                start, is_for_python = perf_counter(), False
                point = self.points.find(frames, options.option_bits)
                if point is not None and point.starts_region:
                    counted_at = None
                    point.turns += 1
                    if point.is_loop and not point.quota.is_turning:
                        point.quota.is_turning, loops = True, (*loops, point)
                        point.first_turn = point.turns
                    is_due = point.turns >= point.next_review and not options.wait
                    if is_due or not point.records or not (visit is None or visit.is_idle):
                        visit = visit or Visit(self._reviewer, self.points, self.log)
                        is_for_python = visit.begin_turn(point, frames, options, start)
                        start = visit.start
                if point is not None and visit is not None and is_for_python:
                    result = run_plain(point, frames)
                    if visit.is_backing_off:
                        now = perf_counter()
                        point.note_plain_run(now - start, now)
                elif point is None or point.is_dormant:
                    result = interpret(frames)
                else:
                    # A region whose first trace was empty may no longer stop at its start.
                    may_count = (
                        counted_at is None
                        or counted_at is point
                        or (counted_at.is_entry and counted_at.log is not point.log)
                    )
                    result, counts = self._serve(point, frames, options, may_count, start)
                    if may_count:
                        counted_at = point if counts else None
                if result is not _C.LEFT:
                    if visit is not None:
                        visit.note_return()
                    return result
        finally:
            for loop in loops:
                loop.quota.is_turning = False
            if visit is not None:
                visit.end()

    def reconsider(self, options: Options) -> None:
        """What has lost under some options may gain under others."""
        if options != self._options:
            self._options = options
            self.account.note_news()
        self.points.end_rests()

    def _serve(
        self,
        point: Point,
        frames: list[Suspended],
        options: Options,
        may_count: bool,
        start: float,
        last_resorts: tuple[Record, ...] = (),
    ) -> Served:
        """Replay the first record that fits."""
        # It may hold the user's objects, so it is let go of before their code runs on.
        closest: Failure | None = None
        doubtful: tuple[Record, ...] = ()
        for record in last_resorts or point.records:
            runner = record.runner
            if runner.options is not options and not runner.admits(options):
                continue
            is_held_back = runner.awaited is not None or runner.excess_bytes
            if is_held_back and call_without(runner.is_held_back, frames):
                closest = None
                return _stand_in(point, record, frames, start)
            is_sampled = runner.hits >= runner.next_sample and not point.is_being_timed
            sampler = Sampler(runner) if is_sampled else None
            run, function = runner.program.run, sampler or runner.function
            if function_mode_count():
                failed, result = call_without(run, frames, function)
            else:
                failed, result = run(frames, function)
            if failed == record.graph_step:
                # Its sizes may be wrong. A sibling says so sooner than its uncompiled graph does.
                if runner.is_compiled_for_ranges and not last_resorts:
                    doubtful, result = (*doubtful, record), None
                    continue
                failed, result = call_without(runner.retry_uncompiled, frames)
            if failed < 0:
                closest = None
                may_repeat = self._after_hit(point, record, sampler, may_count, start)
                if record.returns:
                    return result, True
                if may_repeat:
                    return self._hits.streak(point, record, frames, options, start), True
                return self._hits.go_on(record, frames), True
            if result is FOR_PYTHON or not _is_a_miss(point, record, failed):
                closest = result = None
                return interpret(frames, with_regions=False), False
            if closest is None or failed > closest.step:
                closest = Failure(record, failed, result)
            result = None
        if doubtful:
            closest = None
            return self._serve(point, frames, options, may_count, start, doubtful)
        diagnosis, closest = self._misses.diagnose(point, closest, options), None
        point.log.miss_seconds += perf_counter() - start
        return self._misses.serve(point, frames, options, diagnosis, may_count, start)

    def _after_hit(
        self,
        point: Point,
        record: Record,
        sampler: Sampler | None,
        may_count: bool,
        start: float,
    ) -> bool:
        """Returns whether the record is likely to fit the loop's next turn too."""
        is_latest = bool(point.records) and record is point.records[0]
        seconds = perf_counter() - start
        self._hits.count(point, record, 1, seconds, may_count)
        if sampler is not None:
            sampler.note(point.log, record, start, seconds)
        is_held_back = record.runner.awaited is not None or record.runner.excess_bytes
        return point.is_loop and is_latest and not (record.late_failures or is_held_back)


def _is_a_miss(point: Point, record: Record, failed: int) -> bool:
    """If not, an op has raised or an interrupt waits, and the interpreter raises as eager does."""
    if _C.has_interrupt():
        return False
    return failed < record.guards_end or point.blame_branches(record, failed)


def _stand_in(point: Point, record: Record, frames: list[Suspended], start: float) -> Served:
    """Plain Python, for a replay that would take too much memory."""
    runner = record.runner
    if (awaited := runner.awaited) is not None:
        result = interpret(frames, with_regions=False)
        awaited.note_uncompiled_run(perf_counter() - start)
        return result, True
    point.log.gave_up = Cause(Reason.TOO_LARGE, megabytes(runner.excess_bytes), record.origin)
    return run_given_up(point, frames, with_regions=True), False
