"""What the JIT has gained and cost, over the session or over one stretch of it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from magpy_nb.report.events import EventLog, SpeedUp, Times


class Totals(NamedTuple):
    times: Times = Times()
    waited_seconds: float = 0.0
    timed_hits: int = 0
    timed_seconds: float = 0.0
    bounded_hits: int = 0
    timing_runs: int = 0

    @classmethod
    def of(cls, log: EventLog) -> Totals:
        regions = list(log.regions)
        return cls(
            functools.reduce(Times.plus, (region.times for region in regions), Times()),
            log.waited_seconds,
            sum(region.timed_hits for region in regions),
            sum(region.timed_seconds for region in regions),
            sum(region.bounded_hits for region in regions),
            sum(region.timing_runs for region in regions),
        )

    def since(self, start: Totals) -> Totals:
        return Totals(
            self.times.plus(start.times, -1),
            self.waited_seconds - start.waited_seconds,
            self.timed_hits - start.timed_hits,
            self.timed_seconds - start.timed_seconds,
            self.bounded_hits - start.bounded_hits,
            self.timing_runs - start.timing_runs,
        )

    @property
    def replay_seconds(self) -> float:
        return self.times.guards + self.times.graph + self.times.effects

    @property
    def cost_seconds(self) -> float:
        """What the user has waited for. Compiling in the background is no part of it."""
        return self.times.capture + self.waited_seconds

    @property
    def is_lower_bound(self) -> bool:
        return 2 * self.bounded_hits > self.timed_hits

    def speed_up(self, seconds: float, is_net: bool) -> SpeedUp | None:
        """Of a stretch that took this long. None if plain Python was timed for none of it."""
        if not self.timed_hits or seconds <= 0:
            return None
        plain = seconds + self.times.saved - (self.cost_seconds if is_net else 0)
        found = SpeedUp(max(plain, 0) / seconds, self.is_lower_bound)
        # "At least half as fast" says nothing.
        return None if found.is_lower_bound and found.ratio < 1 else found

    def hits_to_break_even(self) -> int | None:
        """At the average saving so far, from the first hit. None if there is no saving."""
        if not self.timed_hits or self.times.saved <= 0:
            return None
        return int(-(-self.cost_seconds * self.timed_hits // self.times.saved))
