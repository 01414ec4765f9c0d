"""How much of the time a place's uncaptured runs take.

A library has hundreds of functions that set something up, or do a little at each step. Each would
cost as much to capture as hundreds of its hits save.
"""

from __future__ import annotations

from magpy_nb.policy import account

# The share is judged over so many runs that span this long, or over fewer that take a stake's time.
WINDOW_RUNS, WINDOW_SECONDS = 16, 0.02
HEAVY_SHARE = 0.25
# Roughly what it costs to stop at a call.
STOP_SECONDS = 3e-5


class Window:
    def __init__(self, min_runs: int) -> None:
        self._min_runs, self._runs = min_runs, 0
        self._start = self._seconds = 0.0

    def add(self, seconds: float, now: float) -> float | None:
        """If this run fills the window: the share of its span that its runs have taken."""
        if not self._runs:
            self._start, self._seconds = now - seconds, 0.0
        self._runs += 1
        self._seconds += seconds
        span = now - self._start
        is_full = self._runs >= self._min_runs and span >= WINDOW_SECONDS
        if not is_full and self._seconds < account.STAKE_SECONDS:
            return None
        self._runs = 0
        return self._seconds / max(span, self._seconds)

    def looks_heavy(self, now: float) -> bool:
        """By its runs so far, which don't fill it yet."""
        is_telling = self._runs > 1 and self._seconds >= WINDOW_SECONDS
        return is_telling and self._seconds >= HEAVY_SHARE * (now - self._start)

    def note_sleep(self, seconds: float) -> None:
        """Its runs go uncounted for so long."""
        self._start += seconds


class Weight:
    """Whether a capture is likely to pay."""

    def __init__(self) -> None:
        self.is_heavy = self.is_known = False
        self.window = Window(WINDOW_RUNS)

    def note_run(self, seconds: float, now: float) -> None:
        if (share := self.window.add(seconds, now)) is not None:
            self.is_heavy, self.is_known = self.is_heavy or share >= HEAVY_SHARE, True


class Presence:
    """Whether a library's function takes so little of the time that stopping at it is a waste.

    Hundreds of them may run, so they have to share what their stops may cost.
    """

    def __init__(self) -> None:
        self._window = Window(min_runs=2)

    def sleep_after(self, seconds: float, now: float, places: int) -> float:
        """After a call that took so long: how long the next ones are to pass unseen."""
        share = self._window.add(seconds, now)
        is_slight = share is not None and share * WINDOW_RUNS < 1
        return is_slight * places * STOP_SECONDS / account.SHARE
