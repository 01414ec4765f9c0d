"""How often one place may be captured, so that it can't spend what all the others earn."""

from __future__ import annotations

import math

from magpy_nb.policy import account

FREE_CAPTURES = 8
# A capture costs roughly what so many hits save.
HITS_PER_CAPTURE = 64
# A place is hot once it has gone without a capture so often, and for so long in all.
HOT_RUNS, HOT_SECONDS = 4, 0.002


class Quota:
    """Past its free captures, a place has to earn each one, at a price that doubles."""

    def __init__(self) -> None:
        self.captures = 0
        self._not_before = 0.0
        self._renewals = 0
        self._plain_runs, self._plain_seconds = 0, 0.0
        # When its latest capture ended, if that covered a whole turn.
        self._whole_since = math.inf

    def note_plain_run(self, seconds: float) -> None:
        """For one that no record has fitted."""
        self._plain_runs += 1
        self._plain_seconds += seconds

    @property
    def is_hot(self) -> bool:
        return self._plain_runs >= HOT_RUNS and self._plain_seconds >= HOT_SECONDS

    def is_overdue(self, now: float) -> bool:
        """Whether it may be captured in debt: a record that fitted would have paid by now.

        A first turn is seldom like the rest, and a large model's capture takes the whole stake.
        """
        runs: int = HITS_PER_CAPTURE * 4 ** max(self.captures - 1, 0)
        seconds = now - self._whole_since
        return self.is_hot and seconds * self._plain_runs >= runs * self._plain_seconds

    def allows(self, renewals: int, now: float) -> bool:
        """`renewals` is the session account's. Each gives the free captures back."""
        if renewals != self._renewals:
            self.captures, self._not_before, self._renewals = 0, 0.0, renewals
        return now >= self._not_before

    def begin(self, weight: int = 1) -> None:
        self.captures += weight
        self._plain_runs, self._plain_seconds, self._whole_since = 0, 0.0, math.inf
        if self.is_used_up:
            self._not_before = math.inf

    def end(self, seconds: float, now: float, is_whole: bool = False) -> None:
        self._whole_since = now if is_whole else math.inf
        if self.is_used_up:
            self.postpone(seconds, self.captures - FREE_CAPTURES, now)

    def postpone(self, seconds: float, doublings: int, now: float) -> None:
        self._not_before = now + seconds / account.SHARE * 2**doublings

    def refund(self) -> None:
        """For a record that has served often, or a capture that was lost for a passing reason."""
        self.captures = max(self.captures - 1, 0)
        if not self.is_used_up:
            self._not_before = 0.0

    @property
    def is_used_up(self) -> bool:
        return self.captures >= FREE_CAPTURES
