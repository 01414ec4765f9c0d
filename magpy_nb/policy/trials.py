"""Whether a region is faster under the JIT than as plain Python, with everything in it counted.

A round times a few turns one way, then a few the other, until one way is clearly ahead. The winner
then runs until it has earned what the next round will cost, and twice as long after each repeat.

Stopping to time a turn, and changing ways, slow the turns that follow: caches are cold, and a memo
is stale. So a loop's record that is not clearly ahead or behind is timed in **batches** of turns.
"""

from __future__ import annotations

import enum
import math
import statistics
from typing import NamedTuple

from magpy_nb.policy import account

# A burst is so many turns of one way, or fewer that take this long.
BURST_TURNS, BURST_SECONDS = 4, 0.002
# A round ends when one way has won this many more pairs of bursts, or else after so many pairs.
LEAD, MAX_PAIRS = 3, 15
# So many turns pass before a region's first round, and may be spoilt before a round slows down.
WARM_UP_TURNS = 8
# A round that gives up no more than this is held at once.
FREE_SECONDS = 0.02
# One way is clearly ahead if it is so many times as fast. A record's first hits are its slowest.
CLEAR_GAIN, CLEAR_LOSS = 1.5, 4
# A part of a turn saves at most so many times as long as its replay takes. More is the chance of a
# long turn, such as an epoch.
MAX_GAIN = 4
# Long enough for a record to get its memo.
MAX_BATCH = 16
# The functions that a turn calls can only become hot while it is hooked.
MAX_UNHOOKED_TURNS = 32


class Way(enum.Enum):
    JIT = enum.auto()
    PLAIN = enum.auto()
    TIMED_JIT = enum.auto()
    TIMED_PLAIN = enum.auto()


class Verdict(NamedTuple):
    """The seconds of one turn."""

    jit: float
    plain: float
    is_loss: bool
    # How much of the gap between the two may be chance, as where turns differ in size.
    doubt: float = 0.0


class Round:
    """Also between two tiers of a graph. The lower one then counts as plain."""

    def __init__(self, do_sizes_vary: bool, batch: int = 1) -> None:
        self.batch = batch
        # A pair of turns on other sizes says little, so such a round runs to its end.
        self._lead = MAX_PAIRS if do_sizes_vary else LEAD
        self.way = Way.TIMED_JIT
        # The mean turn of each burst, and the number of turns in all.
        self.means: dict[Way, list[float]] = {Way.TIMED_JIT: [], Way.TIMED_PLAIN: []}
        self.turns = dict.fromkeys(self.means, 0)
        self.claimed_seconds = 0.0  # in the latest burst
        self.claims: list[float] = []  # of each turn under the JIT
        self._burst: list[float] = []

    def add(self, seconds: float, saved: float = 0.0) -> bool:
        """For a batch, by its mean turn. Returns whether it has ended a burst."""
        burst, way, batch = self._burst, self.way, self.batch
        self.claimed_seconds = batch * saved + (self.claimed_seconds if burst else 0.0)
        self.claims += [saved] * (way is Way.TIMED_JIT)
        burst.append(seconds)
        is_short = len(burst) * batch < BURST_TURNS and sum(burst) < BURST_SECONDS
        if is_short or (batch > 1 and len(burst) == 1):
            return False
        self.means[way].append(statistics.fmean(burst[1:] or burst))  # The first finds cold caches.
        self.turns[way] += len(burst) * batch
        self.way, self._burst = Way.TIMED_PLAIN if way is Way.TIMED_JIT else Way.TIMED_JIT, []
        return True

    def verdict(self) -> Verdict | None:
        jit, plain = self.means.values()
        gaps = sorted(theirs - ours for ours, theirs in zip(jit, plain, strict=False))
        lead = sum(1 if gap >= 0 else -1 for gap in gaps)
        if abs(lead) < self._lead and len(plain) < MAX_PAIRS:
            return None
        ours, theirs = statistics.median(jit), statistics.median(plain)
        # The sign test's lower bound for the median gap: two standard deviations below its rank.
        sure_gap = gaps[max(int(len(gaps) / 2 - math.sqrt(len(gaps))), 0)]
        return Verdict(ours, theirs, lead < 0, max(theirs - ours - max(sure_gap, 0.0), 0.0))


class Backoff:
    """For a place with no record, whose turns are hooked only for the sake of what they call.

    While nothing comes of that, no trial is needed to say that it loses, and ever fewer are hooked.
    """

    def __init__(self) -> None:
        # Then only a trial decides. A hooked turn may have no hit since a place inside it has been
        # unhooked, so the back-offs of nested calls would feed each other and starve a winner.
        self.has_held_hits = False
        self._progress: object = None
        self._turns = self._next_hooked = 0

    def skips(self, progress: object) -> bool:
        """`progress` changes with each hit, new graph or piece of news."""
        if progress != self._progress:
            self._progress, self._turns, self._next_hooked = progress, 0, 1
        self._turns += 1
        if self._turns < self._next_hooked:
            return not self.has_held_hits
        self._next_hooked += min(3 * self._next_hooked, MAX_UNHOOKED_TURNS)
        return False


class Trial:
    """For one record, or for the turns that none fits. `turn` counts the region's turns."""

    def __init__(
        self, do_sizes_vary: bool = False, is_of_callees: bool = False, is_of_loop: bool = False
    ) -> None:
        self._do_sizes_vary, self._is_of_callees = do_sizes_vary, is_of_callees
        self._may_batch = is_of_loop and not do_sizes_vary
        self.verdict: Verdict | None = None
        # What a turn saves beyond the claims of the regions inside it, which count by themselves.
        self.saving = 0.0
        # The most steps that the region's records have replayed in a timed turn. One that misses
        # after a cut replays fewer, and is credited with that share of the saving.
        self.steps = 1.0
        self._round = Round(self._do_sizes_vary)
        self._due_turn, self._due_time = 0, 0.0
        self._repeats = self._spoilt_turns = 0
        self._news: int | None = None
        self._last_turn: int | None = None  # the latest timed one with which its loop ended

    @property
    def batch(self) -> int:
        """How many turns in a row the next timing takes."""
        return self._round.batch

    @property
    def lost_until(self) -> float:
        """When its next round is due if it has lost, and otherwise zero."""
        return self._due_time

    def counts_last_turn(self, turn: int) -> bool:
        """A loop's last turn runs on into what follows, so it counts only in a loop of one turn."""
        previous, self._last_turn = self._last_turn, turn
        return previous == turn - 1

    def restart_round(self) -> None:
        self._round = Round(self._do_sizes_vary)

    def note_spoilt_batch(self) -> None:
        """The loop's end, or a turn of another kind, has come within it. Twice is no chance."""
        if self._spoilt_turns > 1:
            self._round, self._spoilt_turns = Round(self._do_sizes_vary, self.batch // 2 or 1), 0
            self._may_batch &= self.batch > 1

    def choose(self, turn: int, news: int, now: float) -> Way:
        """`news` is the session account's. A loser gets another round if there has been any."""
        if turn < self._due_turn:
            return Way.JIT
        if now < self._due_time and news == self._news:
            return Way.PLAIN
        if self._due_time or self._news is None:
            self._due_time, self._news = 0.0, news
        elif news != self._news and self._is_of_callees:  # Its turns so far are out of date.
            self._news, self._round = news, Round(self._do_sizes_vary)
        self._spoilt_turns += 1  # until `note` says otherwise
        if self._spoilt_turns > WARM_UP_TURNS:
            self._due_turn = turn + self._spoilt_turns
        return self._round.way

    def note(self, way: Way, seconds: float, saved: float, turn: int, now: float) -> Verdict | None:
        """For a timed batch's mean turn, and what hits claim in it. Returns a new verdict."""
        self._spoilt_turns, current = 0, self._round
        if way is not current.way or not current.add(seconds, saved):
            return None
        if way is Way.TIMED_JIT:
            # If the claims are true, the plain turns to come would give up this much.
            price = LEAD * current.claimed_seconds - FREE_SECONDS
            earned_at = price / (account.SHARE * current.means[way][-1] or 1)
            if turn < earned_at:
                self._due_turn, self._round = int(earned_at) + 1, Round(self._do_sizes_vary)
        elif (batch := self._better_batch()) > 1:
            self._round = Round(self._do_sizes_vary, batch)
        elif (verdict := current.verdict()) is not None:
            self._accept(verdict, turn, now)
            return verdict
        return None

    def _better_batch(self) -> int:
        """By a round's first pair of bursts, if that was of single turns."""
        (jit, *later), (plain, *_) = self._round.means.values()
        is_close = plain / CLEAR_GAIN < jit < plain * CLEAR_LOSS
        if self._may_batch and is_close and self.batch == 1 and not later:
            return min(int(FREE_SECONDS / jit), MAX_BATCH)
        return 1

    def _accept(self, verdict: Verdict, turn: int, now: float) -> None:
        jit, plain, is_loss, doubt = verdict
        is_repeat = self.verdict is not None and self.verdict.is_loss == is_loss
        self.verdict, self._repeats = verdict, self._repeats + 1 if is_repeat else 0
        inside = max(statistics.median(self._round.claims) - self.saving, 0.0)
        self.saving = 0.0 if is_loss else max(plain - jit - doubt - inside, 0.0)
        turns = self._round.turns[Way.TIMED_JIT if is_loss else Way.TIMED_PLAIN]
        wait = turns * max(abs(jit - plain) / account.SHARE, jit + plain) * 2**self._repeats
        if is_loss:
            self._due_time = now + wait
        else:
            self._due_turn, self._news = turn + int(wait / (jit or 1)), None
        self._round = Round(self._do_sizes_vary)
