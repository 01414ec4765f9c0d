"""Times a record against plain Python, where there is doubt that it gains."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING, Any

from magpy_nb import _C
from magpy_nb.trace.frames import Suspended
from magpy_nb.trace.reasons import Cause, Reason

if TYPE_CHECKING:
    from magpy_nb.runtime.driver import Driver
    from magpy_nb.runtime.points import Point
    from magpy_nb.runtime.records import Record

TRIALS = 8
# Replay has to lose by this much. Less is noise, and would make the statistics flicker.
MARGIN = 1.1


class Contest:
    """Replays and plain runs take turns. The fastest of each counts."""

    def __init__(self, point: Point, record: Record) -> None:
        self._point = point
        self._record = record
        self._replays: list[float] = []
        self._plain_runs: list[float] = []

    def is_plains_turn(self, frames: list[Suspended]) -> bool:
        is_behind = len(self._replays) - TRIALS > len(self._plain_runs)
        return is_behind and self._record.program.check(frames)[0] < 0

    def run_plain(self, frames: list[Suspended]) -> Any:
        depth, start = len(frames), perf_counter()
        result = _C.resume(frames, None, False, False)
        seconds = perf_counter() - start
        has_turned = result is _C.LEFT and len(frames) == depth and self._point.holds(frames)
        if has_turned or (result is not _C.LEFT and self._record.returns):
            self._plain_runs.append(seconds)
        elif result is _C.LEFT:  # It stopped at a loop that the record covers: nothing to compare.
            self._end()
        return result

    def note_replay(self, driver: Driver, seconds: float) -> None:
        record = self._record
        self._replays.append(seconds)
        best = min(self._replays)
        assert record.eager_seconds is not None
        # Plain Python runs the same ops, and more besides.
        if best <= record.eager_seconds or not record.is_whole:
            self._end()
        elif len(self._plain_runs) >= TRIALS:
            self._end()
            plain = min(self._plain_runs)
            if best > MARGIN * plain:
                ratio = f"{best * 1e6:.0f} us against {plain * 1e6:.0f} us"
                driver.give_up(self._point, Cause(Reason.NO_GAIN, ratio, record.origin))

    def _end(self) -> None:
        self._record.contest = self._record.eager_seconds = None
