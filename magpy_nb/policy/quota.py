"""How often one place may be captured, so that it can't spend what all the others earn."""

from __future__ import annotations

import math

from magpy_nb.policy import account

FREE_CAPTURES = 8
HITS_PER_CAPTURE = 64


class Quota:
    """Past its free captures, a place has to earn each one, at a price that doubles."""

    def __init__(self) -> None:
        self.captures = 0
        self._not_before = 0.0
        self._renewals = 0

    def allows(self, renewals: int, now: float) -> bool:
        """`renewals` is the session account's. Each gives the free captures back."""
        if renewals != self._renewals:
            self.captures, self._not_before, self._renewals = 0, 0.0, renewals
        return now >= self._not_before

    def begin(self, weight: int = 1) -> None:
        self.captures += weight
        if self.is_used_up:
            self._not_before = math.inf

    def end(self, seconds: float, now: float) -> None:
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
