"""Which graphs are worth better code, by the time that each has taken without it.

The clock is that time, of all graphs together. So nothing ages while the kernel is idle.
"""

from __future__ import annotations

import math

# A graph is stale once others have taken this many times as long since its last run as it ever has.
STALE_RATIO = 10
# A graph of fewer ops has little to fuse, and is compiled only if its runs take this long: in all,
# and on average.
MIN_OPERATIONS, MIN_SECONDS, MIN_RUN_SECONDS = 6, 0.02, 1e-4
# What a schedule saves on each op, roughly, and the runs that a graph has first in any case.
OP_SECONDS, MIN_RUNS = 1e-5, 2
# Until that has been measured, a schedule costs what it saves in so many runs. One timing may
# miss a saving, so it is never taken to cost more than the second number.
RUNS_TO_PAY, MAX_RUNS_TO_PAY = 32, 256


class Payback:
    """What one graph's schedules have cost to make, and what each saves on a run."""

    def __init__(self) -> None:
        self.cost_seconds = self._saved_seconds = 0.0
        self.runs: float = RUNS_TO_PAY

    def note_schedule(self, saved_seconds: float) -> None:
        self._saved_seconds += saved_seconds
        is_slight = self._saved_seconds * MAX_RUNS_TO_PAY <= self.cost_seconds
        self.runs = MAX_RUNS_TO_PAY if is_slight else self.cost_seconds / self._saved_seconds


class ScheduleDemand:
    """Making a schedule takes a few runs. So the longer a graph's kernels take, the later.

    Where sizes vary, one set of them may not come again. So it waits for its `payback`.
    """

    def __init__(self, payback: Payback | None = None) -> None:
        self._runs, self.fastest, self._payback = 0, math.inf, payback

    def note_run(self, seconds: float) -> None:
        self._runs, self.fastest = self._runs + 1, min(self.fastest, seconds)

    @property
    def has_run(self) -> bool:
        return self._runs > 0

    def is_due(self, operations: int) -> bool:
        saved = self._runs * operations * OP_SECONDS
        least = max(self._payback.runs if self._payback else 0, MIN_RUNS)
        return self._runs >= least and saved >= self.fastest


class Clock:
    seconds = 0.0


class Demand:
    """For one graph's compiled code."""

    def __init__(self, clock: Clock, operations: int) -> None:
        self._clock, self._operations = clock, operations
        self._seconds, self._last_run, self._runs = 0.0, clock.seconds, 0

    def note_run(self, seconds: float, runs: int = 1) -> None:
        self._runs += runs
        self._seconds += runs * seconds
        self._last_run = self._clock.seconds = self._clock.seconds + runs * seconds

    @property
    def expected_seconds(self) -> float:
        """Of its runs to come: as much again as so far, less the longer it has been out of use."""
        return self._seconds**2 / (self._seconds + self._age) if self._seconds else 0.0

    @property
    def is_stale(self) -> bool:
        """One that has not been timed is not."""
        return 0 < STALE_RATIO * self._seconds < self._age

    @property
    def is_too_small(self) -> bool:
        enough = max(MIN_SECONDS, self._runs * MIN_RUN_SECONDS)
        return self._operations < MIN_OPERATIONS and 0 < self._seconds < enough

    @property
    def _age(self) -> float:
        return self._clock.seconds - self._last_run
