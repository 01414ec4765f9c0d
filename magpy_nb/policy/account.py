"""What the JIT may spend on things that have not paid yet, such as captures.

It starts with a stake. It earns half of what it saves, and all the time in which the kernel is
idle, but never holds more than the stake, so one cell's gains can't pay for a long loss in another.
A share of the time that passes repays its debts.
"""

from __future__ import annotations

from collections.abc import Callable

STAKE_SECONDS = 0.5
SHARE = 0.01
# What hits claim to save leaves out the costs around them, and the user should keep some of it.
SAVINGS_SHARE = 0.5


class Account:
    def __init__(self, stake: float, share: float, now: float) -> None:
        self._stake, self._share = stake, share
        self._balance, self._updated = stake, now

    def balance(self, now: float) -> float:
        repaid = min(self._share * max(now - self._updated, 0.0), max(-self._balance, 0.0))
        self._balance, self._updated = min(self._balance + repaid, self._stake), now
        return self._balance

    def add(self, seconds: float, now: float) -> None:
        """A cost is negative."""
        self._balance = self.balance(now) + seconds

    def is_solvent(self, now: float) -> bool:
        return self.balance(now) >= 0.0

    def seconds_in_debt(self, now: float) -> float:
        """How long its share of the time takes to repay what it owes."""
        return max(-self.balance(now), 0.0) / self._share


class SessionAccount(Account):
    """The one that all regions spend from."""

    def __init__(self, now: float, on_debt: Callable[[float], None] = lambda _: None) -> None:
        """`on_debt` is told how long the debt will last, when that may have changed."""
        super().__init__(STAKE_SECONDS, SHARE, now)
        self._on_debt = on_debt
        on_debt(0.0)
        # Running totals. A hit only adds to the first two, and the balance catches up later.
        self.saved_seconds = self.hit_seconds = self.one_off_seconds = self.idle_seconds = 0.0
        self.worker_seconds = 0.0  # that compiles may have taken from the kernel, charged or not
        # How often something has happened after which a loser may win, and how often that was new
        # code of the user's.
        self.news = self.renewals = 0
        self._counted_savings = 0.0

    def balance(self, now: float) -> float:
        saved = self.saved_seconds
        self._balance += SAVINGS_SHARE * (saved - self._counted_savings)
        self._counted_savings = saved
        return super().balance(now)

    def add(self, seconds: float, now: float) -> None:
        super().add(seconds, now)
        self._on_debt(self.seconds_in_debt(now))

    def charge(self, seconds: float, now: float) -> None:
        self.one_off_seconds += seconds
        self.add(-seconds, now)

    def charge_since(self, start: float, now: float) -> None:
        self.charge(now - start, now)

    def has_spare(self, now: float) -> bool:
        """Half of the stake is kept for code that has proved hot, since set-up code comes first."""
        return self.balance(now) >= self._stake / 2

    def has_credit(self, now: float) -> bool:
        """For what would have paid by now, and without which a capture may never pay."""
        return self.balance(now) >= -self._stake

    def has_surplus(self, now: float) -> bool:
        """Whether savings have paid for everything so far, and so may go on a long shot."""
        return self.saved_seconds > self.one_off_seconds and self.has_spare(now)

    def affords_capture(self, is_hot: bool, now: float) -> bool:
        return self.is_solvent(now) if is_hot else self.has_spare(now)

    def note_idleness(self, seconds: float, now: float) -> None:
        self.idle_seconds += seconds
        self.add(seconds, now)
        if seconds >= self._stake:  # The user has had time to change something.
            self.note_news()

    def note_news(self) -> None:
        self.news += 1

    def renew(self, now: float) -> None:
        """A cell or a compiled function that runs for the first time gets a whole stake."""
        self.add(self._stake - self.balance(now), now)
        self.renewals += 1
        self.note_news()


class RegionAccount(Account):
    """Pays for one region's captures a second time, so that no other's savings go on them.

    A pause refills it, since the user may have changed something. But each refill that is spent
    while the region has lost more than it has saved makes later pauses count half as much.
    """

    def __init__(self, session: SessionAccount, now: float) -> None:
        super().__init__(STAKE_SECONDS, SHARE, now - session.idle_seconds)
        self.saved_seconds = self._counted_savings = 0.0
        self._session = session
        self._counted_idleness, self._renewals = session.idle_seconds, session.renewals
        self._returned_at: int | None = None
        # Its savings less its costs since there was new code, and whether it had any since a pause.
        self._profit, self._has_spent = 0.0, False
        self._pause_weight = 1.0
        # The steps (guards, reads and effects) that its records have replayed, which stand for the
        # Python that they replace. Then, for the turn that is under way, what each saves, and how
        # much of the turn's saving has not been credited yet.
        self.replayed_steps, self.saving_per_step, self.saving_left = 0, 0.0, 0.0

    def add(self, seconds: float, now: float) -> None:
        super().add(seconds, now)
        self._profit, self._has_spent = self._profit + seconds, True

    def affords_capture(self, is_hot: bool, now: float) -> bool:
        return self._session.affords_capture(is_hot, now) and self.is_solvent(now)

    def busy_time(self, now: float) -> float:
        """By a clock that stops while the kernel is idle."""
        return now - self._session.idle_seconds

    def has_surplus(self, now: float) -> bool:
        return self._session.has_surplus(now)

    def return_stake(self, now: float) -> None:
        """Its records have served. Until there is new code, its savings pay for all captures."""
        if self._returned_at != self._session.renewals:
            self._balance = min(self.balance(now), self._profit, 0.0)
            self._returned_at = self._session.renewals

    def balance(self, now: float) -> float:
        session = self._session
        saved, self._counted_savings = (
            self.saved_seconds - self._counted_savings,
            self.saved_seconds,
        )
        self._balance += SAVINGS_SHARE * saved
        self._profit += saved
        if idle := session.idle_seconds - self._counted_idleness:
            self._counted_idleness = session.idle_seconds
            self._note_pause(idle)
        if session.renewals != self._renewals:
            self._balance, self._renewals = self._stake, session.renewals
            self._profit, self._pause_weight = 0.0, 1.0
        return super().balance(self.busy_time(now))

    def _note_pause(self, seconds: float) -> None:
        if self._profit >= 0:
            self._pause_weight = 1.0
        self._balance += self._pause_weight * seconds
        if self._has_spent:
            self._pause_weight, self._has_spent = self._pause_weight / 2, False
