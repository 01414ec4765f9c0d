"""What runs within what, which decides who is captured first.

A loop's first turn is not captured, but **scouted**. It is seldom like the rest: it makes
gradients, an optimiser's state or a cache, so its record would never fit again. And it may hold a
hot loop, which is the better thing to spend on.

A library's loop is then **weighed** for some turns. It may yet be captured with all that it calls,
so no other callee than one that loops is worth a layout meanwhile.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from magpy_nb.policy import account
from magpy_nb.policy.quota import HOT_TURNS, Loop, Quota
from magpy_nb.policy.weight import HEAVY_SHARE


class Nesting:
    def __init__(self) -> None:
        # The calls with no record that are under way.
        self.calls: set[Quota] = set()
        # The places with no record that are under way and hold trials, with their turns so far.
        self.on_trial: dict[Quota, int] = {}
        # Each loop that is being scouted, and a deadline, so that a long turn's callees don't wait.
        self._scouted: dict[Quota, float] = {}
        self._weighed: dict[Quota, float] = {}
        # Of the latest place that looked heavy: its callers, its run's time, and when it is due.
        self._candidate: tuple[set[Quota], float, float] = set(), math.inf, 0.0

    @property
    def is_in_library(self) -> bool:
        return any(call.is_in_library for call in self.calls.copy())

    def is_tried_from_outside(self, quota: Quota, turns: int) -> bool:
        """Whether a place around this one has about as many turns, and so can decide for both.

        A trainer may be ten calls deep. If each could give up by itself, its step would starve.
        """
        around = self.on_trial.copy()
        return any(turns <= 2 * theirs for other, theirs in around.items() if other is not quota)

    def begin_turn(self, loop: Quota, is_first: bool, now: float) -> bool:
        """Returns whether it is scouted or weighed, and so needs `end_turn`."""
        if is_watched := is_first or loop.is_being_weighed:
            (self._scouted if is_first else self._weighed)[loop] = now + account.STAKE_SECONDS
        return is_watched

    def end_turn(self, loop: Quota) -> None:
        self._scouted.pop(loop, None)
        self._weighed.pop(loop, None)

    def seconds_without_layouts(self, now: float) -> float:
        return max([now + self.scouting_seconds(now), *self._weighed.copy().values()]) - now

    def scouting_seconds(self, now: float) -> float:
        return max([now, *self._scouted.copy().values()]) - now

    def defers(self, quota: Quota, is_loop: bool, now: float) -> bool:
        """Whether a place is left to the next turn of the scouted loop, whose trace covers it."""
        return self.scouting_seconds(now) > 0 and not (is_loop and quota.has_turned_often)

    def is_undecided(self, quota: Quota, is_loop: bool, now: float) -> bool:
        """Whether a place may be captured in a few turns, and so is not to be given up yet."""
        return quota in self._weighed or self.defers(quota, is_loop, now)

    def may_hold_candidate(self, quota: Quota, now: float) -> bool:
        callers, seconds, due = self._candidate
        return now < due and (quota in callers or (quota.latest_run_seconds or 0.0) >= seconds)

    def note_candidate(self, seconds: float, now: float) -> None:
        """A run of a place that looks heavy. Its callers stay hooked until it has been weighed."""
        self._candidate = self.calls.copy(), seconds, now + seconds / HEAVY_SHARE

    def gives_way(self, quota: Quota, is_loop: bool) -> bool:
        """The code around a hot loop runs far less often, and so does what that code calls."""
        is_beside = not is_loop and any(call.is_outside_hot_loop for call in self.calls.copy())
        return (quota.holds_hot_loop or is_beside) and not quota.has_run_for_long

    def note_loop(self, loop: Loop, around: Iterable[Quota] = ()) -> None:
        """For one that stays rolled. The code around it gives way to it."""
        for quota in (*self.calls.copy(), *self._scouted.copy(), *around):
            quota.note_inner_loop(loop)


def stays_rolled(capture_seconds: float, has_backward: bool) -> bool:
    """No trace unrolls a loop of backward passes, or can afford one whose turns cost so much."""
    return has_backward or capture_seconds * HOT_TURNS > account.STAKE_SECONDS
