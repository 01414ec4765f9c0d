"""What follows a replay: counting it, going on from its end, and a loop's next turns."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any

from magpy_nb import _C
from magpy_nb.ir.frames import INDEX, Suspended
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.quota import HITS_PER_CAPTURE
from magpy_nb.policy.trials import BURST_SECONDS, MAX_GAIN
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record
from magpy_nb.torch_compat import function_mode_count


class Hits:
    def __init__(self, log: EventLog, account: SessionAccount, points: Points) -> None:
        self._log, self._account, self._points = log, account, points

    def count(
        self, point: Point, record: Record, hits: int, seconds: float, is_listed: bool
    ) -> None:
        """`seconds` is for all of them. A region's later records don't add to its statistics."""
        log, runner, account = point.log, record.runner, self._account
        log.replay_seconds += seconds
        account.hit_seconds += seconds
        log.gave_up = None
        if is_listed:
            log.hits += hits
            self._log.hits += hits
            if log.hits % HITS_PER_CAPTURE < hits:
                point.account.return_stake(perf_counter())
        runner.hits += hits
        record.log.hits += hits
        record.log.seconds += seconds
        own, baseline, steps = point.account, runner.baseline, len(record.steps)
        if point.starts_region:
            own.saving_left = runner.trial.saving
            own.saving_per_step = own.saving_left / runner.trial.steps
        share = min(own.saving_per_step * steps, own.saving_left, MAX_GAIN * seconds / hits)
        saved = baseline.credit(seconds / hits) if baseline else share
        own.saving_left -= share
        account.saved_seconds += saved * hits
        own.saved_seconds += saved * hits
        own.replayed_steps += steps * hits
        if point.records and record is not point.records[0]:
            point.promote(record)
        if runner.hits % HITS_PER_CAPTURE < hits:
            point.note_steadiness()
            if point.is_loop:
                self._points.note_loop(point, record, log.capture_seconds / log.records)

    def go_on(self, record: Record, frames: list[Suspended]) -> Any:
        """In the interpreter, from where the record has ended."""
        if record.break_index is None:
            return _C.resume(frames, None, True, True)
        start = perf_counter()
        result = _C.resume(frames, None, True, True)
        if result is _C.LEFT:  # Otherwise no graph follows, and mending it would gain nothing.
            self._log.break_seconds[record.break_index] += perf_counter() - start
        return result

    def streak(
        self, point: Point, record: Record, frames: list[Suspended], options: Options, start: float
    ) -> Any:
        """Like `go_on`, but it also replays the loop's next turns while the record fits them.

        They are counted together, since the driver's work can take longer than a small turn.
        A replay that fails leaves the frames as they were, so the driver looks into that.
        """
        runner, index, deadline = record.runner, point.index, start + BURST_SECONDS
        function, hits, seconds = runner.function, 0, 0.0
        most = min(
            HITS_PER_CAPTURE,
            math.inf if options.wait else point.next_review - point.turns - 1,
            math.inf if point.is_being_timed else runner.next_sample - runner.hits,
        )
        try:
            while (result := self.go_on(record, frames)) is _C.LEFT and hits < most:
                is_next_turn = len(frames) == 1 and frames[0][INDEX] == index
                if not is_next_turn or runner.function is not function or function_mode_count():
                    break
                if (start := perf_counter()) > deadline:
                    break
                if runner.program.run(frames, function)[0] >= 0:
                    break
                hits, seconds = hits + 1, seconds + perf_counter() - start
            return result
        finally:
            if hits:
                point.turns += hits
                self.count(point, record, hits, seconds, is_listed=True)
