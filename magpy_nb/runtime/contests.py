"""Times a record against plain Python, where there is doubt that it gains."""

from __future__ import annotations

from typing import Any

from magpy_nb import _C
from magpy_nb.builds.races import VARIED_MARGIN, VARIED_TRIALS, typical_seconds
from magpy_nb.builds.timings import Timings
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.runtime.baselines import Baseline
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record

TRIALS = 8
RUNS_FOR_STATISTICS = 3
LONG_RUN_SECONDS = 0.02  # Few of these are enough, and more would cost the user time.
SLOW_INSTRUCTION_SECONDS = 100e-9
# Replay has to lose by this much. Less is noise, and would make the statistics flicker.
MARGIN = 1.1


class Contest:
    """Replays and plain runs take turns. The fastest of each counts."""

    def __init__(self, points: Points, point: Point, record: Record) -> None:
        self._points, self._point = points, point
        self._record = record
        self._is_whole = record.is_whole and point.starts_region
        self._do_sizes_vary = record.graph is not None and record.graph.is_dynamic
        self._gpu = gpu = None if record.graph is None else record.graph.gpu
        self._replays, self._plain_runs = Timings(gpu), Timings(gpu)

    def is_plains_turn(self, frames: list[Suspended]) -> bool:
        is_behind = self._is_whole and len(self._replays) - self._trials > len(self._plain_runs)
        return is_behind and self._record.program.check(frames)[0] < 0

    def run_plain(self, frames: list[Suspended]) -> Any:
        depth = len(frames)
        self._point.log.timing_runs += 1
        self._plain_runs.start()
        # A loop that the record has unrolled would become a region, and be compiled for nothing.
        result = self._point.run_past_inner_probes(frames, to_the_end=self._record.returns)
        has_turned = result is _C.LEFT and len(frames) == depth and self._point.holds(frames)
        if has_turned or (result is not _C.LEFT and self._record.returns):
            self._plain_runs.stop()
        elif result is _C.LEFT:  # It stopped somewhere else, so there is nothing to compare.
            self._end()
        return result

    def start_replay(self) -> None:
        self._replays.start()

    def note_replay(self, seconds: float) -> None:
        record = self._record
        self._replays.stop(seconds)
        replays, plain_runs = self._replays.seconds, self._plain_runs.seconds
        if not replays:
            return
        best = typical_seconds(replays, self._do_sizes_vary)
        assert record.eager_seconds is not None
        # Plain Python runs the same ops, and more besides.
        if best <= record.eager_seconds:
            self._note_baseline(record.eager_seconds, best, is_lower_bound=True)
            # A few short runs are still timed, for the statistics.
            wanted = VARIED_TRIALS if self._do_sizes_vary else RUNS_FOR_STATISTICS
            if not self._is_whole or best >= LONG_RUN_SECONDS:
                self._end()
            elif len(plain_runs) >= wanted:
                plain = typical_seconds(plain_runs, self._do_sizes_vary)
                self._note_baseline(plain, best, is_lower_bound=False)
                if best <= plain:
                    self._end()
                else:  # Its ops were timed in a slow moment, so the whole contest has to decide.
                    record.eager_seconds = plain
        elif len(plain_runs) >= self._trials:
            plain = typical_seconds(plain_runs, self._do_sizes_vary)
            self._note_baseline(plain, best, is_lower_bound=False)
            self._decide(best, plain)
        elif not self._is_whole and len(replays) >= self._trials:
            # A plain run would not stop where it does, so there is only an upper bound.
            bound = record.eager_seconds + record.instructions * SLOW_INSTRUCTION_SECONDS
            self._decide(best, bound if record.eager_seconds else best)

    @property
    def _trials(self) -> int:
        if self._do_sizes_vary:
            return VARIED_TRIALS
        return TRIALS if min(self._replays.seconds, default=0) < LONG_RUN_SECONDS else 2

    def _decide(self, replay: float, plain: float) -> None:
        if replay <= (VARIED_MARGIN if self._do_sizes_vary else MARGIN) * plain:
            self._end()
            return
        self._record.contest = None  # It keeps `eager_seconds`: if it is woken, it is tried again.
        if (baseline := self._record.baseline) is not None:  # No later hit will show the loss.
            for seconds in self._replays.seconds:
                baseline.credit(self._point.log, seconds)
        ratio = f"{replay * 1e6:.0f} us against {plain * 1e6:.0f} us"
        self._points.give_up(self._point, Cause(Reason.NO_GAIN, ratio, self._record.origin))
        self._points.note_loss(self._point, self._record.options)

    def _note_baseline(self, seconds: float, replay: float, is_lower_bound: bool) -> None:
        is_on_gpu, do_sizes_vary = self._gpu is not None, self._do_sizes_vary
        if not (is_on_gpu and do_sizes_vary):  # Then nothing says what a later hit stands for.
            self._record.baseline = Baseline(
                seconds, is_lower_bound, replay, is_on_gpu, do_sizes_vary
            )

    def _end(self) -> None:
        self._record.contest = self._record.eager_seconds = None
