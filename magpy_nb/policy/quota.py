"""When one place may be captured, so that it can't spend what all the others earn."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Hashable
from typing import Protocol

from magpy_nb.policy import account
from magpy_nb.policy.weight import WINDOW_RUNS, Weight

FREE_CAPTURES = 8
# A capture costs roughly what so many hits save.
HITS_PER_CAPTURE = 64
# Whatever their share of the time, so many runs would have paid for a capture.
LIGHT_RUNS = 4 * HITS_PER_CAPTURE
# A place is hot once it has gone without a capture so often, and for so long in all.
HOT_RUNS, HOT_SECONDS = 4, 0.002
# A loop that has turned so often is more than one over a few layers or options.
HOT_TURNS = 16


class Cover(enum.Enum):
    """How much of a turn a capture has made into graphs."""

    WHOLE = enum.auto()
    UNBROKEN = enum.auto()  # up to an inner loop
    LESS = enum.auto()


class Loop(Protocol):
    turns: int
    quota: Quota

    @property
    def is_asleep(self) -> bool:
        """Whether its turns pass uncounted."""


class Quota:
    """Past its free captures, a place has to earn each one, at a price that doubles."""

    def __init__(self) -> None:
        self.captures, self.has_been_steady = 0, False
        self._not_before = 0.0
        self._renewals: int | None = None
        self.latest_run_seconds: float | None = None  # of those that no record has fitted
        # Of its latest capture: when it ended, and what that says about the next.
        self._ended: float | None = None
        self._is_promising = self._was_wasteful = False
        self._costly_captures = 0  # since there was new code
        self._repaid = 0.0  # when the account's share of the time will have paid for it
        # Since then, or since there was new code.
        self._plain_runs, self._plain_seconds = 0, 0.0
        self._misses_by_cause: Counter[Hashable] = Counter()
        self.weight = Weight()
        # A hot loop that runs within this place. Its time is no reason to capture the place.
        self._inner_loop: Loop | None = None
        self._inner_turns = self._runs_with_loop = self._runs_without_loop = 0
        # For a loop: whether a frame that has begun it is still running.
        self.is_turning = False
        # Whether its code is an installed package's, or was first called by such code.
        self.is_in_library = False

    @property
    def holds_hot_loop(self) -> bool:
        return self._inner_loop is not None

    @property
    def is_outside_hot_loop(self) -> bool:
        """Whether it holds one, and is now running other code."""
        return (loop := self._inner_loop) is not None and not loop.quota.is_turning

    def note_inner_loop(self, loop: Loop) -> None:
        self._inner_loop, self._runs_without_loop = loop, 0

    def is_rare(self, cause: Hashable) -> bool:
        """Whether another cause of misses is the better one to spend on.

        A loop is often hooked anew at its first turn, which is seldom like the rest.
        """
        counts = self._misses_by_cause
        unexplained = min(self._plain_runs - counts.total(), HOT_TURNS)  # as a trial leaves them
        return cause is not None and 2 * counts[cause] < max(unexplained, *counts.values())

    def is_new(self, cause: Hashable) -> bool:
        return cause is not None and self._misses_by_cause[cause] == 1

    def note_miss(self, cause: Hashable = None) -> None:
        self._misses_by_cause[cause] += 1
        self._watch_inner_loop()

    def _watch_inner_loop(self) -> None:
        """An inner loop that seldom runs, as an evaluation does, soon stops counting."""
        if (loop := self._inner_loop) is None or self._runs_with_loop >= HOT_RUNS:
            return
        self._runs_with_loop += loop.turns >= self._inner_turns + HOT_TURNS
        has_run = loop.turns != self._inner_turns or loop.is_asleep or self._has_time_for(loop)
        self._inner_turns = loop.turns
        self._runs_without_loop = 0 if has_run else self._runs_without_loop + 1
        if self._runs_without_loop >= HOT_RUNS:
            self._inner_loop = None

    def _has_time_for(self, loop: Loop) -> bool:
        """A loop's turns also pass uncounted under a caller that runs as plain Python."""
        run, turn = self.latest_run_seconds, loop.quota.latest_run_seconds
        return run is not None and turn is not None and run > HOT_TURNS * turn

    def note_plain_run(self, seconds: float, now: float) -> None:
        """For one that no record has fitted."""
        self.weight.note_run(seconds, now)
        self._plain_runs += 1
        self._plain_seconds += seconds
        self.latest_run_seconds = seconds

    @property
    def is_hot(self) -> bool:
        is_busy = self._plain_runs >= HOT_RUNS and self._plain_seconds >= HOT_SECONDS
        return is_busy and not self.holds_hot_loop

    def is_too_light(self, is_call: bool) -> bool:
        """The user's own code is captured on trust, but for the rare turns of a costly loop."""
        costly, runs = self._costly_captures, self._plain_runs
        if not (self.is_in_library or (costly and not is_call)):
            return False
        # Each costly capture but the first makes the next wait four times as long.
        is_early = costly > 1 and runs < WINDOW_RUNS * 4 ** (costly - 1)
        return is_early or not (self.weight.is_heavy or runs >= LIGHT_RUNS)

    @property
    def is_being_weighed(self) -> bool:
        """For the first time."""
        return self.is_in_library and not self.weight.is_known and self._ended is None

    @property
    def has_turned_often(self) -> bool:
        """A loop that has been captured before counts too, though its count starts again."""
        return self._ended is not None or (self.is_hot and self._plain_runs >= HOT_TURNS)

    @property
    def has_run_for_long(self) -> bool:
        """Whether so many runs have gone uncaptured that a capture would have paid by now."""
        return self._plain_runs >= HITS_PER_CAPTURE

    def may_borrow(self, is_loop: bool, now: float) -> bool:
        """Whether a region may be captured in debt.

        A hot loop gets one try, since the code around it may have spent the stake. A promising
        capture earns another, since a first turn is seldom like the rest.
        """
        if self._ended is None:
            return is_loop and self.has_turned_often
        return self._is_promising and self._would_have_paid(now)

    def may_overdraw(self, now: float) -> bool:
        """Whether a capture may begin with an empty account. Waste is not repeated on credit."""
        is_owing = self._was_wasteful and not self.has_been_steady and now < self._repaid
        return self.is_hot and not is_owing

    def gives_way(self, now: float) -> bool:
        """Whether it leaves the account to others, such as the loops inside it."""
        return self._was_wasteful and not self._would_have_paid(now)

    def _would_have_paid(self, now: float) -> bool:
        """By the clock, since the turns that pass a sleeping probe are not counted."""
        assert self._ended is not None
        runs: int = HITS_PER_CAPTURE * 2 ** max(self.captures - 1, 0)
        return self.is_hot and (now - self._ended) * self._plain_runs >= runs * self._plain_seconds

    def allows(self, renewals: int, now: float) -> bool:
        """`renewals` is the session account's. Each gives the free captures back."""
        known, self._renewals = self._renewals, renewals
        if known is not None and known != renewals:
            self.captures, self._not_before = 0, 0.0
            self._was_wasteful, self._costly_captures = False, 0
            self._count_anew()
        return now >= self._not_before

    def _count_anew(self) -> None:
        self._plain_runs, self._plain_seconds, self.weight = 0, 0.0, Weight()
        self._misses_by_cause.clear()

    def begin(self, weight: int = 1) -> None:
        self.captures += weight
        self._count_anew()
        if self.is_used_up:
            self._not_before = math.inf

    def end(self, seconds: float, now: float, cover: Cover = Cover.LESS) -> None:
        self._ended, self._repaid = now, now + seconds / account.SHARE
        is_costly = seconds > account.STAKE_SECONDS / 4
        self._costly_captures += is_costly
        self._was_wasteful = is_costly and cover is not Cover.WHOLE
        self._is_promising = cover is not Cover.LESS and not self._was_wasteful
        if self.is_used_up:
            self.postpone(seconds, self.captures - FREE_CAPTURES, now)

    def postpone(self, seconds: float, doublings: int, now: float) -> None:
        self._not_before = now + seconds / account.SHARE * 2**doublings

    def note_steadiness(self) -> None:
        """A record has served often. If that has not paid for it, no other is made in debt."""
        self.has_been_steady, self._is_promising = True, False
        self.refund()

    def refund(self) -> None:
        """For a capture that has been of use, or was lost for a passing reason."""
        self.captures = max(self.captures - 1, 0)
        if not self.is_used_up:
            self._not_before = 0.0

    @property
    def is_used_up(self) -> bool:
        return self.captures >= FREE_CAPTURES
