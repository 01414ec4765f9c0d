"""Whether a place's uncaptured runs take enough of the time for a capture to be likely to pay.

A library has hundreds of functions that set something up, or do a little at each step. Each would
cost as much to capture as hundreds of its hits save.
"""

from __future__ import annotations

import math

from magpy_nb.policy import account

# The share is judged over so many runs that span this long, or over fewer that take a stake's time.
WINDOW_RUNS, WINDOW_SECONDS = 16, 0.02
HEAVY_SHARE = 0.25
# Whatever its share, a capture would have paid by now.
RUNS_TO_PAY = 256
# Roughly what it costs to stop at a call.
STOP_SECONDS = 3e-5


class Weight:
    def __init__(self, costly_captures: int = 0) -> None:
        """Each such capture but the first makes the next wait four times as long."""
        self._min_runs = WINDOW_RUNS * 4 ** (costly_captures - 1) if costly_captures > 1 else 0
        self._has_weight = self.is_known = False
        self._runs = self._window_runs = 0
        self._window_start = self._window_seconds = 0.0

    @property
    def is_heavy(self) -> bool:
        return self._has_weight and self._runs >= self._min_runs

    def note_run(self, seconds: float, now: float) -> None:
        if not self._window_runs:
            self._window_start, self._window_seconds = now - seconds, 0.0
        self._runs += 1
        self._window_runs += 1
        self._window_seconds += seconds
        span = now - self._window_start
        is_full = self._window_runs >= WINDOW_RUNS and span >= WINDOW_SECONDS
        if is_full or self._window_seconds >= account.STAKE_SECONDS:
            self._has_weight |= self._window_seconds >= HEAVY_SHARE * span
            self._window_runs, self.is_known = 0, True
        self._has_weight |= self._runs >= RUNS_TO_PAY

    def note_sleep(self, seconds: float) -> None:
        """Its runs go uncounted for so long."""
        self._window_start += seconds


class Presence:
    """Whether a library's function takes so little of the time that stopping at it is a waste.

    Hundreds of them may run, so they have to share what their stops may cost.
    """

    def __init__(self) -> None:
        self._start, self._seconds = math.inf, 0.0

    def sleep_after(self, seconds: float, now: float, places: int) -> float:
        """After a call that took so long: how long the next ones are to pass unseen."""
        self._start, self._seconds = min(self._start, now - seconds), self._seconds + seconds
        span = now - self._start
        if span < WINDOW_SECONDS or span <= seconds:
            return 0.0
        is_slight = self._seconds * WINDOW_RUNS < span
        self._start, self._seconds = math.inf, 0.0
        return is_slight * places * STOP_SECONDS / account.SHARE
