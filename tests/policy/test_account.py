"""What is spent on captures, on a made-up clock."""

import functools
from itertools import pairwise
from types import SimpleNamespace

import pytest

from magpy_nb.policy.account import (
    SAVINGS_SHARE,
    SHARE,
    STAKE_SECONDS,
    Account,
    RegionAccount,
    SessionAccount,
)
from magpy_nb.policy.captures import is_worth_capturing
from magpy_nb.policy.nesting import Nesting
from magpy_nb.policy.quota import (
    FREE_CAPTURES,
    HITS_PER_CAPTURE,
    HOT_RUNS,
    LIGHT_RUNS,
    Cover,
    Quota,
)
from magpy_nb.policy.weight import WINDOW_RUNS, Presence


class Sitting:
    def __init__(self):
        self.now = self.work = 0.0
        self.account, self.nesting = SessionAccount(self.now), Nesting()
        self.account_of = functools.cache(lambda _: RegionAccount(self.account, self.now))

    def miss(self, quota, seconds, capture_seconds, cover=Cover.LESS, is_loop=False):
        """A run that no record fits. Returns whether it was captured."""
        own = self.account_of(quota)
        place = SimpleNamespace(quota=quota, account=own, is_loop=is_loop, starts_region=True)
        quota.note_miss()
        is_captured = quota.allows(self.account.renewals, self.now)
        is_captured &= is_worth_capturing(place, self.nesting, self.now)
        self.work += seconds
        self.now += seconds
        if is_captured:
            quota.begin()
            self.now += capture_seconds
            quota.end(capture_seconds, self.now, cover)
            self.account.charge(capture_seconds, self.now)
            own.add(-capture_seconds, self.now)
        else:
            quota.note_plain_run(seconds, self.now)
        return is_captured

    @property
    def speed(self):
        return self.work / self.now


def test_a_line_search_that_never_repeats_is_captured_ever_less():
    sitting, quota = Sitting(), Quota()
    assert sum(sitting.miss(quota, 0.03, 0.1) for _ in range(1000)) <= FREE_CAPTURES + 2
    assert sitting.speed > 0.96
    assert sum(sitting.miss(quota, 0.03, 0.1) for _ in range(100_000)) < 10


@pytest.mark.parametrize(("has_served", "captures"), [(False, 1), (True, 2)])
def test_a_costly_capture_of_part_of_a_turn_is_repeated_on_credit_only_if_it_has_served(
    has_served, captures
):
    sitting, quota = Sitting(), Quota()
    sitting.account.charge(0.15, sitting.now)
    count = sitting.miss(quota, 0.005, 0.4)
    if has_served:
        quota.note_steadiness()
    assert count + sum(sitting.miss(quota, 0.005, 0.4) for _ in range(6000)) == captures
    assert any(sitting.miss(quota, 0.005, 0.4) for _ in range(6000))


def test_a_part_of_a_turn_that_never_fits_does_not_use_up_the_stake():
    sitting, quota = Sitting(), Quota()
    sitting.account.charge(0.1, sitting.now)
    assert sum(sitting.miss(quota, 0.008, 0.2) for _ in range(2000)) == 1


def test_new_code_has_a_librarys_function_weighed_anew():
    sitting, quota = Sitting(), Quota()
    quota.is_in_library = True
    for _ in range(2):
        for _ in range(LIGHT_RUNS - 1):
            assert not sitting.miss(quota, 0.002, 0.1)
            sitting.now += 0.1
        sitting.account.renew(sitting.now)


def test_it_does_not_spend_what_its_neighbours_save():
    sitting, quota, captures = Sitting(), Quota(), 0
    for _ in range(1000):
        sitting.account.saved_seconds += 1
        captures += sitting.miss(quota, 0.03, 0.1)
    assert captures <= FREE_CAPTURES + 2


def rerun_after_pauses(saved):
    """The captures in each run of a cell that has more models than a place keeps records."""
    sitting, quota, captures = Sitting(), Quota(), []
    for _ in range(40):
        sitting.now += 30
        sitting.account.note_idleness(30, sitting.now)
        sitting.account_of(quota).saved_seconds += saved
        for _ in range(3):  # The records that it keeps go on hitting.
            quota.note_steadiness()
        captures.append(sum(sitting.miss(quota, 0.001, 0.05) for _ in range(3)))
    return captures


def test_pauses_do_not_pay_for_ever_for_captures_that_lose():
    captures = rerun_after_pauses(saved=0)
    assert captures[:3] == [3, 3, 3] and sum(captures[20:]) <= 1


def test_pauses_go_on_paying_for_a_region_that_gains():
    assert rerun_after_pauses(saved=0.16) == [3] * 40


def test_a_trainers_many_small_regions_share_one_stake():
    sitting, quotas = Sitting(), [Quota() for _ in range(500)]
    for _ in range(600):
        for quota in quotas:
            sitting.miss(quota, 0.0001, 0.02)
    assert sitting.work == pytest.approx(30) and sitting.speed > 0.96


def test_set_up_code_leaves_enough_for_the_loop_after_it():
    sitting, loop = Sitting(), Quota()
    assert sum(sitting.miss(Quota(), 0.001, 0.02) for _ in range(100)) < 20
    assert sum(sitting.miss(loop, 0.001, 0.08) for _ in range(3 * (HOT_RUNS + 1))) == 3


def test_set_up_code_that_comes_again_gets_none_of_the_share():
    sitting = Sitting()
    for _ in range(10_000):
        sitting.miss(Quota(), 0.01, 0.02)
    assert sitting.now - sitting.work <= STAKE_SECONDS / 2 + 0.021


@pytest.mark.parametrize("cover, captures", [(Cover.WHOLE, 3), (Cover.LESS, 1)])
def test_a_large_models_step_is_captured_again_long_before_its_debt_is_repaid(cover, captures):
    sitting, quota = Sitting(), Quota()
    assert sum(sitting.miss(quota, 0.02, 1.5, cover) for _ in range(400)) == captures


def test_the_costly_code_around_a_loop_does_not_spend_what_the_loop_saves():
    sitting, quota, captures = Sitting(), Quota(), 0
    for _ in range(HITS_PER_CAPTURE):
        sitting.account.saved_seconds += 1
        captures += sitting.miss(quota, 0.1, 0.6, Cover.UNBROKEN)
    assert captures == 1


@pytest.mark.parametrize("is_loop", [True, False])
def test_a_hot_loop_gets_one_try_though_its_caller_has_left_a_debt(is_loop):
    sitting, inner = Sitting(), Quota()
    sitting.miss(Quota(), 0.1, 2)
    assert sum(sitting.miss(inner, 0.002, 0.1, is_loop=is_loop) for _ in range(5000)) == is_loop


@pytest.mark.parametrize(
    "every, is_asleep, turn_seconds, captures",
    [(1, False, 0.003, 0), (100, True, 0.003, 0), (100, False, 0.0003, 0), (100, False, 0.003, 1)],
    ids=["counted", "asleep", "short enough to pass unseen", "seldom"],
)
def test_a_loop_gives_way_to_an_inner_one_only_while_that_may_run(
    every, is_asleep, turn_seconds, captures
):
    sitting, training = Sitting(), Quota()
    evaluation = SimpleNamespace(turns=0, is_asleep=is_asleep, quota=Quota())
    evaluation.quota.note_plain_run(turn_seconds, 0.0)
    sitting.nesting.begin_turn(training, True, sitting.now)
    sitting.nesting.note_loop(evaluation)
    sitting.nesting.end_turn(training)
    sitting.account.charge(2 * STAKE_SECONDS, sitting.now)
    captured = 0
    for step in range(30):
        evaluation.turns += 25 * (step % every == 0)
        captured += sitting.miss(training, 0.01, 0.1, Cover.WHOLE, is_loop=True)
    assert captured == captures


def around_a_hot_loop():
    sitting, outer = Sitting(), Quota()
    loop = SimpleNamespace(turns=0, is_asleep=False, quota=Quota())
    outer.note_inner_loop(loop)
    return sitting, outer, loop


def test_code_around_a_loop_is_captured_early_only_from_savings():
    sitting, outer, _ = around_a_hot_loop()
    sitting.account.charge(0.01, sitting.now)
    assert not sitting.miss(outer, 0.01, 0.1, is_loop=True)
    sitting.account.saved_seconds += 0.02
    assert sitting.miss(outer, 0.01, 0.1, is_loop=True)


@pytest.mark.parametrize(("runs", "is_kept"), [(1, False), (HOT_RUNS, True)])
def test_a_loop_that_runs_every_time_is_not_forgotten_when_it_passes_unseen(runs, is_kept):
    _, outer, loop = around_a_hot_loop()
    for run in range(20):
        loop.turns += 30 * (run < runs)
        outer.note_miss()
    assert outer.holds_hot_loop is is_kept


def test_a_whole_step_that_never_fits_borrows_ever_less():
    sitting, quota = Sitting(), Quota()
    assert sum(sitting.miss(quota, 0.01, 0.2, Cover.WHOLE) for _ in range(3000)) <= FREE_CAPTURES
    assert sitting.speed > 0.95


def test_a_sweep_costs_little_and_the_run_after_it_is_captured_at_once():
    sitting, quota = Sitting(), Quota()
    for _ in range(200 * 100):
        sitting.miss(quota, 0.0005, 0.05)
    assert sitting.speed > 1 / 1.15 and not sitting.miss(quota, 0.0005, 0.05)
    sitting.account.renew(sitting.now)
    assert all(sitting.miss(quota, 0.0005, 0.05) for _ in range(3))


@pytest.mark.parametrize("saved, captures", [(0.03, range(1, 4)), (0.2, range(59, 61))])
def test_a_sweep_is_captured_for_as_long_as_each_width_repays_its_capture(saved, captures):
    now, count = 0.0, 0
    region = RegionAccount(SessionAccount(now), now)
    for _ in range(60):
        now += 0.06
        if region.is_solvent(now):
            count += 1
            region.add(-0.06, now)
            region.return_stake(now)
            region.saved_seconds += saved
    assert count in captures


@pytest.mark.parametrize(("saved", "is_solvent"), [(0.01, False), (0.1, True)])
def test_a_region_that_returns_its_stake_owes_what_it_has_lost(saved, is_solvent):
    region = RegionAccount(SessionAccount(0), 0)
    region.add(-0.03, 0)
    region.saved_seconds += saved
    region.return_stake(0)
    assert region.is_solvent(0) is is_solvent


def test_a_place_whose_record_has_served_borrows_no_more():
    sitting, quota = Sitting(), Quota()
    sitting.miss(quota, 0.02, 1.5, Cover.WHOLE)
    quota.note_steadiness()
    assert not any(sitting.miss(quota, 0.02, 1.5, Cover.WHOLE) for _ in range(400))


def test_hits_earn_captures_back():
    sitting, quota = Sitting(), Quota()
    for _ in range(100):
        assert sitting.miss(quota, 0.001, 0.05)
        for account in sitting.account, sitting.account_of(quota):
            account.saved_seconds += HITS_PER_CAPTURE * 0.002
        quota.refund()


@pytest.mark.parametrize("income", ["time", "idleness", "savings"])
def test_a_debt_is_repaid(income):
    account = SessionAccount(0)
    account.charge(STAKE_SECONDS + 3, 0)
    assert not account.affords_capture(True, 0)
    now = 3.01 / SHARE if income == "time" else 0
    account.note_idleness(3.01 * (income == "idleness"), now)
    account.saved_seconds += 3.01 / SAVINGS_SHARE * (income == "savings")
    assert account.affords_capture(True, now) and account.balance(now) < 0.1


def test_nothing_is_hoarded():
    account = SessionAccount(0)
    account.saved_seconds += 100
    account.note_idleness(100, 1e6)
    assert account.balance(1e6) == STAKE_SECONDS


def test_only_a_pause_in_which_a_user_could_act_is_news():
    account = SessionAccount(0)
    account.note_idleness(0.003, 0)
    assert account.news == 0
    account.note_idleness(5, 0)
    assert account.news == 1


def test_a_debt_lasts_until_the_share_has_repaid_it():
    account = Account(stake=1, share=0.1, now=0)
    account.add(-3, 0)
    assert account.seconds_in_debt(0) == 20 and account.seconds_in_debt(21) == 0


def test_a_region_can_not_spend_what_the_one_inside_it_saves():
    session = SessionAccount(0)
    outer, inner = RegionAccount(session, 0), RegionAccount(session, 0)
    for account in session, outer, inner:
        account.add(-2 * STAKE_SECONDS, 0)
    session.saved_seconds = inner.saved_seconds = 10
    assert [account.is_solvent(1) for account in (session, outer, inner)] == [True, False, True]


@pytest.mark.parametrize("gift", [lambda one: one.note_idleness(5, 1), lambda one: one.renew(1)])
def test_idleness_and_new_code_fill_each_regions_account(gift):
    session = SessionAccount(0)
    region = RegionAccount(session, 0)
    region.add(-2 * STAKE_SECONDS, 0)
    gift(session)
    assert region.balance(1) == STAKE_SECONDS


@pytest.mark.parametrize(
    ("gap", "waits"), [(0.001, WINDOW_RUNS), (0.1, LIGHT_RUNS)], ids=["a step", "a helper"]
)
def test_a_librarys_function_is_captured_once_it_takes_much_of_the_time(gap, waits):
    sitting, quota, runs = Sitting(), Quota(), 0
    quota.is_in_library = True
    while not sitting.miss(quota, 0.002, 0.1, Cover.WHOLE):
        sitting.now, runs = sitting.now + gap, runs + 1
    assert runs == waits


def test_a_librarys_long_call_is_captured_the_second_time():
    sitting, quota = Sitting(), Quota()
    quota.is_in_library = True
    assert [sitting.miss(quota, 1.0, 0.1) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("capture_seconds", "captures"), [(0.02, 2), (0.2, 1)])
def test_a_rare_turn_gets_a_record_early_only_if_that_is_cheap(capture_seconds, captures):
    sitting, quota, captured = Sitting(), Quota(), 0
    for _ in range(LIGHT_RUNS):
        captured += captured < 2 and sitting.miss(quota, 0.002, capture_seconds, is_loop=True)
        sitting.now += 0.1
    assert captured == captures


def test_costly_records_that_never_fit_are_made_ever_more_rarely():
    sitting, quota, turns = Sitting(), Quota(), []
    for turn in range(1500):
        sitting.account.saved_seconds += 1
        sitting.account_of(quota).saved_seconds += 1
        turns += [turn] * sitting.miss(quota, 0.005, 0.2, Cover.WHOLE, is_loop=True)
    assert [later - earlier - 1 for earlier, later in pairwise(turns)] == [16, 64, 256, 1024]


@pytest.mark.parametrize(("seconds", "least", "most"), [(1e-5, 0, 0.1), (5e-4, 1, 1)])
def test_a_librarys_slight_functions_share_what_their_stops_cost(seconds, least, most):
    presence, wakes_at, stops = Presence(), 0.0, 0
    for call in range(10_000):
        if (now := call * 0.002) >= wakes_at:
            stops += 1
            wakes_at = now + presence.sleep_after(seconds, now + seconds, places=500)
    assert least <= stops / 10_000 <= most


def test_credit_ends_one_stake_into_debt():
    account = SessionAccount(now=0.0)
    account.charge(1.9 * STAKE_SECONDS, now=0.0)
    assert account.has_credit(0.0) and not account.is_solvent(0.0)
    account.charge(0.2 * STAKE_SECONDS, now=0.0)
    assert not account.has_credit(0.0)
