"""What hits have saved against plain Python, by the account's trials, and what that has cost."""

from __future__ import annotations

from typing import NamedTuple

# A share of a cell's time that is too small to count: as a gain, as a loss, or as untimed.
TOLERANCE = 0.05
# A capture also slows the run that it watches and the next turns, by up to this share of its time.
CAPTURE_AFTERMATH = 0.5
# Where sizes vary, a hit that is this much shorter or longer is other work than was timed.
MAX_DRIFT = 3


class Gain(NamedTuple):
    """Seconds, over some stretch of the session."""

    # By the hits that have been timed, if plain Python takes what it took then.
    saved: float = 0.0
    # The same, if the machine or the sizes have changed plain Python's time as they have the hits'.
    scaled: float = 0.0
    doubt: float = 0.0  # how much of either may be chance
    delay: float = 0.0  # in hits that took longer than when they were timed, and off `saved`
    timed_hits: int = 0
    untimed: float = 0.0  # in the other hits
    capturing: float = 0.0
    waiting: float = 0.0
    missing: float = 0.0
    preparing: float = 0.0  # the account's other charges
    worker: float = 0.0  # the most that compiles are thought to have taken from the kernel

    def plus(self, other: Gain) -> Gain:
        return Gain._make(own + more for own, more in zip(self, other, strict=True))

    @property
    def cost(self) -> float:
        return self.capturing + self.waiting + self.missing + self._other_charges

    @property
    def _other_charges(self) -> float:
        """Most fall within hits. Those in timed ones are in the delay already."""
        return max(self.preparing - self.delay, 0.0)

    @property
    def net(self) -> float:
        return self.saved - self.cost

    @property
    def largest_cost(self) -> tuple[float, str]:
        return max(
            (self.capturing, "capturing"),
            (self.waiting, "waiting for the compiler"),
            (self.missing, "guards that failed"),
            (self.preparing, "preparing and checking code"),
            (-self.saved, "replays that lost to plain Python"),
        )

    def speed_up(self, seconds: float) -> float | None:
        """Of a stretch that took this long. None if costs that nothing has timed may spoil it."""
        plain, aftermath = seconds + self.net, CAPTURE_AFTERMATH * self.capturing
        if not self._is_sound(seconds) or aftermath > 2 * TOLERANCE * plain:
            return None
        unseen = self.doubt + aftermath + max(self.worker - self.delay, 0.0)
        if self.net > TOLERANCE * seconds and min(self.saved, self.scaled) - self.cost <= unseen:
            return None
        return plain / seconds

    def is_loss(self, seconds: float) -> bool:
        """That needs no figure, since the costs that nothing has timed only add to it."""
        has_no_hit = not (self.timed_hits or self.untimed)
        return self.net < -TOLERANCE * seconds and (has_no_hit or self._is_sound(seconds))

    def _is_sound(self, seconds: float) -> bool:
        """Whether enough was timed, and well enough to tell a loss."""
        margin = TOLERANCE * seconds
        if not self.timed_hits or seconds <= 0 or self.untimed - self._other_charges > margin:
            return False
        is_disputed = self.net < -margin <= self.scaled - self.cost
        return self.doubt <= max(abs(self.net), margin) and not is_disputed

    def hits_to_break_even(self) -> int | None:
        """How many more, at the average saving so far. None if there is no saving."""
        if self.saved <= 0:
            return None
        return max(int(-(self.net * self.timed_hits // self.saved)), 0)


class Timing(NamedTuple):
    """A trial's verdict on the turns that start with one record, in seconds for one turn."""

    gap: float  # plain Python's time, less the JIT's
    doubt: float
    hit: float  # the record's part of the JIT's time
    do_sizes_vary: bool = False
    is_on_gpu: bool = False

    def gain(self, hits: int, seconds: float, is_compiling: bool = False) -> Gain:
        """For hits that took so long in all. If a compile ran, it is to blame for slow ones."""
        saved = scaled = hits * self.gap
        delay, expected = 0.0, hits * self.hit
        if self.do_sizes_vary and not expected / MAX_DRIFT <= seconds <= expected * MAX_DRIFT:
            return Gain(untimed=seconds)
        if not self.is_on_gpu:  # There, a hit's time on the host says nothing.
            if is_compiling or not self.do_sizes_vary:
                delay = max(seconds - expected, 0.0)
            if seconds < expected:
                scaled *= seconds / expected
                saved = scaled if self.do_sizes_vary else saved + expected - seconds
        return Gain(saved - delay, scaled - delay * is_compiling, hits * self.doubt, delay, hits)
