"""The choice between the JIT and plain Python, on a made-up clock."""

import collections
import random
import statistics

import pytest

from magpy_nb.policy.trials import BURST_TURNS, LEAD, MAX_PAIRS, Backoff, Trial, Way


class Region:
    def __init__(self, noise=0.0):
        self.trial, self.now, self.turn, self.news = Trial(), 0.0, 0, 0
        self.ways = collections.Counter()
        self._noise, self._random = noise, random.Random(0)

    def run(self, turns, jit, plain, claimed=0.0, trial=None):
        """Returns the speed-up over plain Python. A JIT turn's hits claim to save `claimed`."""
        trial, start, work = trial or self.trial, self.now, 0.0
        for _ in range(turns):
            self.turn += 1
            way = trial.choose(self.turn, self.news, self.now)
            is_jit = way in (Way.JIT, Way.TIMED_JIT)
            size = self._random.lognormvariate(0, self._noise)
            seconds = size * (jit if is_jit else plain)
            self.now, work = self.now + seconds, work + size * plain
            self.ways[way] += 1
            if way in (Way.TIMED_JIT, Way.TIMED_PLAIN):
                trial.note(way, seconds, claimed * is_jit, self.turn, self.now)
        return work / (self.now - start)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize(
    ("jit", "plain", "claimed"),
    [
        pytest.param(15e-6, 5e-6, 0, id="a tally, whose hits cost more than its ops"),
        pytest.param(6e-3, 2e-3, 0, id="a trainer's step, slowed by the hook alone"),
        pytest.param(2e-3, 1e-3, 5e-4, id="small graphs that gain, and cost more in backward"),
        pytest.param(7.5e-4, 6e-4, 0, id="a graph that waits for its code"),
    ],
)
def test_a_loser_costs_little(jit, plain, claimed, noise):
    region = Region(noise)
    assert region.run(10_000, jit, plain, claimed) > 0.97 and region.trial.verdict.is_loss


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("plain", [1e-5, 1e-3, 1])
def test_a_winner_keeps_its_gain(plain, noise):
    assert Region(noise).run(10_000, plain / 3, plain, claimed=plain * 2 / 3) > 0.98 * 3


def test_no_epoch_runs_as_plain_python_while_its_steps_gain():
    assert Region().run(300, jit=10, plain=30, claimed=20) == 3


def test_a_short_winner_is_timed_at_once():
    region = Region()
    region.run(2 * LEAD * BURST_TURNS, jit=1e-4, plain=3e-4, claimed=2e-4)
    assert region.trial.verdict == pytest.approx((1e-4, 3e-4, False, 0))


@pytest.mark.parametrize(
    ("jit", "plain", "cold_jit", "stop"),
    [
        pytest.param(1.7e-3, 2e-3, 1e-3, 0, id="a trainer's step, whose memo goes stale"),
        pytest.param(1.2e-4, 1e-4, 0, 3e-5, id="a small loser, which the stops would flatter"),
    ],
)
def test_timing_does_not_decide_a_close_race(jit, plain, cold_jit, stop):
    """The first four hits after a plain turn are slow, and so is a plain turn after a stop."""
    trial, turn, warmth = Trial(is_of_loop=True), 0, 0
    while trial.verdict is None:
        way, batch = trial.choose(turn, 0, 0.0), trial.batch
        if way is Way.TIMED_JIT:
            seconds = jit + cold_jit * min(max(4 - warmth, 0), batch) / batch
        else:
            seconds = plain + stop / batch
        turn, warmth = turn + batch, (warmth + batch) * (way is Way.TIMED_JIT)
        trial.note(way, seconds, 0.0, turn, 0.0)
    assert trial.verdict.is_loss == (jit > plain)


def test_a_loss_on_small_tensors_does_not_condemn_large_ones():
    region, large = Region(), Trial()
    region.run(100_000, jit=8e-6, plain=4e-6)
    assert region.run(1000, jit=1e-4, plain=3e-4, trial=large) > 2.9


def test_a_loser_is_tried_again_as_soon_as_there_is_news():
    region = Region()
    region.run(100_000, jit=7.5e-4, plain=6e-4)
    region.news += 1
    assert region.run(1000, jit=2e-4, plain=6e-4) > 2.9


def test_news_in_the_middle_of_a_round_is_not_missed():
    region = Region()
    region.run(2 * LEAD - 1, jit=20, plain=10)
    region.news += 1
    assert region.run(100, jit=2, plain=10) > 4


def test_a_loser_that_has_come_to_gain_is_found_without_news():
    region = Region()
    region.run(10_000, jit=2e-3, plain=1e-3)
    region.run(20_000, jit=5e-4, plain=1e-3)
    assert not region.trial.verdict.is_loss


def test_one_pause_does_not_decide():
    region = Region()
    region.run(1, jit=0.3, plain=0.01)
    region.run(20, jit=0.005, plain=0.01)
    assert not region.trial.verdict.is_loss


def test_turns_that_cannot_be_timed_are_mostly_left_to_the_jit():
    trial = Trial()
    trial.note(trial.choose(0, 0, 0), 1, 0, 0, 1)
    ways = collections.Counter(trial.choose(turn, 0, turn) for turn in range(1, 100_000))
    assert 0 < ways[Way.TIMED_PLAIN] < 500


def test_news_voids_the_turns_so_far_of_a_round_on_callees():
    region = Region()
    region.trial = Trial(is_of_callees=True)
    region.run(2 * LEAD - 2, jit=0.05, plain=0.03)
    region.news += 1
    region.run(2 * LEAD, jit=0.02, plain=0.03)
    assert region.trial.verdict[:3] == (0.02, 0.03, False)


def test_a_librarys_own_code_is_hooked_ever_less_until_something_hits():
    backoff = Backoff()
    assert [turn for turn in range(1, 100) if not backoff.skips(0)] == [1, 4, 16, 48, 80]
    assert not any(backoff.skips(hits) for hits in range(1, 100))


@pytest.mark.parametrize(("speed", "least", "most"), [(1, 0, 0.005), (2, 0.2, 0.5)])
def test_turns_of_many_sizes_claim_no_saving_by_chance(speed, least, most):
    region, shares = Region(noise=0.4), []
    for _ in range(200):
        trial = Trial(do_sizes_vary=True)
        region.run(3 * MAX_PAIRS, jit=0.01 / speed, plain=0.01, trial=trial)
        assert trial.verdict is not None
        shares.append(trial.saving / 0.01)
    assert least <= statistics.fmean(shares) <= most


def test_a_turn_claims_only_what_the_regions_inside_it_have_not():
    trial, savings = Trial(), []
    for turn in range(10_000, 200_000, 100):
        way = trial.choose(turn, 0, 0.0)
        if way is Way.TIMED_JIT:
            trial.note(way, 0.006, 0.003 + trial.saving, turn, 0.0)
        elif way is Way.TIMED_PLAIN and trial.note(way, 0.010, 0.0, turn, 0.0):
            savings.append(round(trial.saving, 6))
    assert len(savings) > 1 and set(savings) == {0.001}
