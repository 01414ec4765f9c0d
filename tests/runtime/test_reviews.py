"""The account at work under default options, on a made-up clock."""

import functools
import gc
import itertools

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb import _C
from magpy_nb.builds.compiler import Compiler
from magpy_nb.policy.account import SHARE, STAKE_SECONDS
from magpy_nb.policy.nesting import Nesting
from magpy_nb.policy.quota import Quota
from magpy_nb.policy.trials import LEAD, MAX_GAIN, Trial, Way
from magpy_nb.runtime import points
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.reviews import Reviewer
from magpy_nb.runtime.session import session

DOUBLE = "def run():\n return x * 2"
SLOW, FAST = 0.03, 0.003


@pytest.fixture
def costs(clock, slow_graphs):
    """The seconds of a graph, by the length of its first input. Plain Python takes 10 ms."""
    seconds = {}
    clock.plain_seconds = 0.01
    slow_graphs(lambda first, *_: seconds[len(first)])
    return seconds


@pytest.fixture
def drowsy(monkeypatch):
    """A probe's first futile stop is its last."""
    monkeypatch.setattr(Point, "note_futile_stop", lambda point, *_, **__: point.probe.sleep(3600))


def reasons():
    return [reason for reason in magpy_nb.stats().to_frame("regions")["reason"] if reason]


def shown_saving():
    return magpy_nb.stats().to_frame("regions").saved_seconds.sum()


def new_hits(pair, runs):
    hits = counts()["hits"]
    pair.run(runs)
    return counts()["hits"] - hits


def test_a_record_that_loses_goes_back_to_python_and_says_so(costs):
    costs[4] = SLOW
    pair = Pair(DOUBLE, wait=False).run(60)
    assert counts()["hits"] and new_hits(pair, 20) == 0
    assert reasons() == ["replay was no faster than plain Python (30000 us against 10000 us)"]
    pair.jitted.wrap = magpy_nb.compile(backend="eager", wait=True)
    assert new_hits(pair, 5) == 5 and reasons() == []


def test_other_options_give_a_loser_another_try(costs):
    costs[4] = SLOW
    pair = Pair(DOUBLE, wait=False).run(60)
    magpy_nb.compile(lambda: None, backend="aot_eager")
    assert new_hits(pair, 60) == LEAD and len(reasons()) == 1


def test_a_loss_on_four_elements_does_not_condemn_a_larger_tensor(costs):
    costs.update({4: SLOW, 32: FAST})
    pair = Pair(DOUBLE, wait=False).run(60).change("small, x = x, torch.ones(32, 32)")
    assert new_hits(pair, 100) == 99 - LEAD
    for _ in range(20):
        pair.change("small, x = x, small").run(2).change("small, x = x, small")
        assert new_hits(pair, 1) == 1
    assert counts()["graphs"] == 2


UNROLLED_IN_A_CALL = """
def run():
    y = x
    for _ in range(5):
        y = y * 0.5 + 1
    return y
"""
UNROLLED_IN_A_LOOP = """
def run():
    turns = [None, *range(100)]
    for _ in iter(turns.pop, None):
        y = x
        for _ in range(5):
            y = y * 0.5 + 1
    return y
"""


@pytest.mark.parametrize("source, runs", [(UNROLLED_IN_A_CALL, 100), (UNROLLED_IN_A_LOOP, 1)])
def test_timing_plain_python_leaves_unrolled_loops_alone(costs, source, runs):
    costs[4] = 0.004
    Pair(source, wait=False).run(runs)
    (region,) = (region for region in magpy_nb.stats()._log.regions if region.hits)
    assert region.timing_runs == LEAD and region.baseline_seconds == pytest.approx(0.01)
    assert counts() == {"hits": 99 - LEAD - (runs == 1), "graphs": 1, "breaks": 0}


def test_a_frozen_exception_passes_through_a_timed_turn(costs):
    costs[4] = 0.004
    names = define("""
        @dataclasses.dataclass(frozen=True)
        class Diverged(Exception):
            step: int
        class Log:
            steps = 0
        def run():
            y = x * 2
            if Log.steps < 0: raise Diverged(0)
            return y
    """)
    run = magpy_nb.compile(names["run"], backend="eager")
    for _ in range(100):
        run()
        names["Log"].steps = -1
        with pytest.raises(names["Diverged"]):
            run()
        names["Log"].steps = 0
    assert magpy_nb.stats()._log.regions[0].timing_runs == LEAD


@pytest.mark.parametrize(
    "header, end",
    [
        ("for _ in iter(turns.pop, None):", "pass"),
        ("while turns.pop() is not None and os.getpid():", "pass"),
        ("while os.getpid():", "if turns.pop() is None: break"),
    ],
)
@pytest.mark.parametrize("sleeps", [False, True])
def test_a_loop_that_loses_runs_unhooked_and_what_follows_it_does_not(
    costs, request, header, end, sleeps
):
    costs.update({4: SLOW, 5: FAST})
    if sleeps:
        request.getfixturevalue("drowsy")
    names = define(f"""
        wide = torch.ones(5)
        def after(): return wide.sin()
        def run(is_installed, hooked):
            turns = [None, *range(100)]
            {header}
                y = x * 2
                hooked.append(is_installed())
                {end}
            hooked.append(is_installed())
            os.getpid()
            return y.sum() + after().sum()
    """)
    hooked = []
    result = magpy_nb.compile(names["run"], backend="eager")(_C.is_installed, hooked)
    assert result.equal(names["run"](_C.is_installed, []))
    assert hooked[0] and not any(hooked[60:-1]) and hooked[-1] and not _C.is_installed()
    assert "after" in set(magpy_nb.stats().to_frame("graphs").function)


def test_a_call_whose_probe_sleeps_runs_unhooked_unless_the_user_waits(costs, drowsy):
    costs[4] = SLOW
    names = define("def run(ask): return x * 2, ask()")
    run = magpy_nb.compile(names["run"], backend="eager")
    hooked = [run(_C.is_installed)[1] for _ in range(60)]
    assert hooked[1] and not any(hooked[40:])
    hits = counts()["hits"]
    assert magpy_nb.compile(names["run"], backend="eager", wait=True)(_C.is_installed)[1]
    assert counts()["hits"] == hits + 1


@pytest.mark.parametrize(("least", "saved"), [(0.01, 0.001), (0.009, 0)])
def test_a_hit_earns_only_the_gap_that_every_pair_has_shown(costs, clock, least, saved):
    costs[4], account = 0.009, session._driver.account
    pair = Pair(DOUBLE, wait=False).run(1)
    (region,) = session.log.regions
    while not session.log.records[0].timing:
        assert clock.now < 1, "no trial has ended"
        clock.plain_seconds = 0.011 if region.timing_runs else least + 1e-9
        clock.now += 1e-3  # Otherwise only the JIT moves it.
        pair.run(1)
    earned, shown = account.saved_seconds, shown_saving()
    assert new_hits(pair, 1) == 1
    assert account.saved_seconds - earned == pytest.approx(saved, abs=1e-6)
    assert shown_saving() - shown == pytest.approx(saved, abs=1e-6)


def test_a_turn_that_is_mostly_hits_is_left_to_their_trials(costs, monkeypatch):
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: at.log.origin.function == "inner")
    costs[4] = FAST
    names = define("def inner(): return x * 2\ndef run(): return inner()")
    run = magpy_nb.compile(names["run"], backend="eager")
    for _ in range(100):
        run()
    (outer,) = (one for one in session._driver.points._points.values() if not one.records)
    assert outer.trial.verdict is None and counts()["hits"] > 80


def test_a_place_is_not_judged_by_the_few_turns_that_miss(costs, clock, monkeypatch):
    is_first_inner = lambda at: at.log.origin.function == "inner" and not at.records
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: is_first_inner(at))
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    monkeypatch.setattr(Reviewer, "backs_off", lambda *_: False)
    costs[4] = FAST
    names = define("def inner(t): return t * 2\ndef run(t, wait): return inner(t), wait()")
    run = magpy_nb.compile(names["run"], backend="eager")
    for turn in range(300):
        is_rare = turn % 10 == 9
        wait = functools.partial(setattr, clock, "now", clock.now + SLOW) if is_rare else int
        run(names["x"].double() if is_rare else names["x"], wait)
    (outer,) = (one for one in session._driver.points._points.values() if not one.records)
    assert outer.trial.verdict is None and counts()["hits"] > 240


def test_a_place_is_not_judged_by_the_plain_turns_of_a_trial_inside_it(costs, monkeypatch):
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: at.log.origin.function == "inner")
    costs[4] = FAST
    names = define("def inner(): return x * 2\ndef run(): return inner()")
    run = magpy_nb.compile(names["run"], backend="eager")
    run(), run()
    outer, inner = sorted(session._driver.points._points.values(), key=lambda at: len(at.records))
    monkeypatch.setattr(inner.records[0].runner.trial, "choose", lambda *_: Way.TIMED_PLAIN)
    for _ in range(100):
        run()
    assert inner.log.timing_runs > 80 and outer.trial.verdict is None


@pytest.mark.parametrize(("seconds", "is_loss"), [(SLOW, True), (FAST, False)])
def test_a_loop_of_one_turn_has_a_trial(costs, monkeypatch, seconds, is_loss):
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: at.is_loop)
    monkeypatch.setattr(Reviewer, "review", on_loops_only(Reviewer.review))
    costs[4] = seconds
    Pair("def run():\n for batch in [x]: y = batch * 2\n return y", wait=False).run(60)
    (loop,) = (one for one in session._driver.points._points.values() if one.records)
    assert [record.runner.trial.verdict.is_loss for record in loop.records] == [is_loss]


def on_loops_only(review):
    return lambda reviewer, point, *args: point.is_loop and review(reviewer, point, *args)


def test_a_librarys_inner_loop_is_captured_though_the_outer_one_is_light(clock, monkeypatch):
    monkeypatch.setattr(points, "is_installed", lambda _: True)
    monkeypatch.setattr(Trial, "choose", lambda *_: Way.JIT)
    names = define("""
        def run(spend, work):
            spend()
            for _ in iter([None, *range(30)].pop, None):
                for batch in [x]:
                    y = batch * 2
                    work()
    """)
    spend = functools.partial(session._driver.account.add, -0.6 * STAKE_SECONDS, 0)
    ticks = map(functools.partial(setattr, clock, "now"), itertools.count(0.005, 0.005))
    magpy_nb.compile(names["run"], backend="eager")(spend, ticks.__next__)
    assert counts()["hits"] >= 10


def test_a_winners_slow_hit_leaves_no_debt(costs):
    costs[4], account = FAST, session._driver.account
    pair = Pair(DOUBLE, wait=False).run(30)
    earned, shown, costs[4] = account.saved_seconds, shown_saving(), SLOW
    assert earned > 0 and new_hits(pair, 1) == 1
    assert account.saved_seconds == earned and shown_saving() < shown


def test_a_capture_stops_where_the_account_runs_out_and_goes_on_once_it_can(clock, monkeypatch):
    clock.capture_seconds = STAKE_SECONDS / 5
    steps = "".join(f" y = y * {number}\n os.getpid()\n" for number in range(2, 12))
    pair = Pair(f"def run():\n y = x\n{steps} return y", wait=False).run(1)
    assert counts()["graphs"] == 3
    assert pair.run(2) and counts()["graphs"] < 10
    assert reasons() == ["a capture would not pay for itself yet"]
    monkeypatch.setattr(Quota, "is_hot", True)
    monkeypatch.setattr(Trial, "choose", lambda *_: Way.JIT)
    for _ in range(7):
        clock.now += STAKE_SECONDS / SHARE
        pair.run(1)
    assert counts()["graphs"] == 10 and reasons() == []


def test_a_capture_that_runs_out_before_any_tensor_work_is_repeated_ever_less(clock, monkeypatch):
    monkeypatch.setattr(Quota, "is_hot", True)
    monkeypatch.setattr(Trial, "choose", lambda *_: Way.JIT)
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    clock.capture_seconds = STAKE_SECONDS / 5
    pair = Pair("def run():\n" + " os.getpid()\n" * 10 + " return x * 2", wait=False)
    for _ in range(200):
        clock.now += 1
        pair.run(1)
    assert counts()["graphs"] == 0
    assert STAKE_SECONDS < session._driver.account.one_off_seconds < STAKE_SECONDS + SHARE * 100


def test_a_function_that_runs_for_the_first_time_has_a_stake_of_its_own(clock):
    clock.capture_seconds = 10 * STAKE_SECONDS
    Pair(DOUBLE, wait=False).run(2).change("x = torch.ones(3)").run(2).expect(hits=1)
    Pair("def run():\n return x * 3", wait=False).run(2).expect(hits=2, graphs=2)


def test_a_call_in_which_nothing_hits_is_hooked_ever_less_while_in_debt(clock, monkeypatch):
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    clock.capture_seconds = 2 * STAKE_SECONDS
    names = define("def run(ask): return os.getpid(), ask() if x.dim() else None")
    run = magpy_nb.compile(names["run"], backend="eager")
    hooked = [run(_C.is_installed)[1] for _ in range(5)]
    assert hooked == [True, True, False, False, True]
    session._driver.account.note_idleness(10, clock.now)
    assert run(_C.is_installed)[1]


@pytest.mark.parametrize("unhooked", ["run", "middle"])
@pytest.mark.parametrize("header", ["if True:", "for _ in iter([None, 0, 0].pop, None):"])
def test_plain_turns_of_the_code_around_a_winner_do_not_starve_it(
    costs, monkeypatch, unhooked, header
):
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: at.log.origin.function == "inner")
    monkeypatch.setattr(Points, "defers", lambda *_: False)
    monkeypatch.setattr(_C, "set_scouting", lambda _: None)
    monkeypatch.setattr(Nesting, "is_tried_from_outside", lambda *_: False)
    costs[4] = FAST
    names = define(f"""
        def inner(): return x * 2
        def middle(): return inner()
        def run():
            {header} middle()
    """)
    run = magpy_nb.compile(names["run"], backend="eager")
    run(), run()
    monkeypatch.setattr(session._driver.account, "has_spare", lambda now: False)
    plain_turns, hits = iter(range(3)), []

    def review(reviewer, point, *_):
        return point.log.origin.function == unhooked and next(plain_turns, None) is not None

    monkeypatch.setattr(Reviewer, "review", review)
    for point in session._driver.points._points.values():
        point.next_review = 0
    for _ in range(12):
        before = counts()["hits"]
        run()
        hits.append(counts()["hits"] - before)
    assert hits[0] == 0 and all(hits[3:])


def test_code_whose_points_have_been_swept_gets_no_second_stake(clock):
    source = "def run(): return 1"
    for _ in range(2):
        magpy_nb.compile(define(source)["run"], backend="eager")()
        gc.collect()
        session._driver.points._sweep()
    assert session._driver.account.renewals == 1


def test_the_worker_is_paused_for_each_timed_turn(costs, monkeypatch):
    costs[4], pauses = FAST, []
    monkeypatch.setattr(Compiler, "pause_worker", lambda _: pauses.append(counts()["hits"]))
    monkeypatch.setattr(Compiler, "unpause_worker", lambda _: pauses.append(None))
    Pair(DOUBLE, wait=False).run(60)
    assert pauses[1::2] == [None] * 2 * LEAD and len(set(pauses[::2])) == LEAD + 1


def test_code_with_no_tensor_work_is_not_watched_again_for_each_new_object(clock):
    clock.capture_seconds = 0.001
    names = define("def run(thing): return thing.size if thing.size else x * 2")
    run = magpy_nb.compile(names["run"], backend="eager")
    make = lambda size: type("Thing", (), {"size": size, f"field{size}": 0})()
    assert [run(make(size)) for size in range(1, 7)] == [*range(1, 7)]
    assert clock.now == clock.capture_seconds
    clock.now += 1
    assert all(run(make(0)).equal(torch.arange(4.0) * 2) for _ in range(2))
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_a_stop_at_code_with_no_tensor_is_charged_in_full(clock, monkeypatch):
    def find(*args):
        clock.now += points.PROBE_STAKE_SECONDS / 2
        return real(*args)

    real = Points.find
    monkeypatch.setattr(Points, "find", find)
    run = magpy_nb.compile(define("def run(): return 1")["run"], backend="eager")
    for _ in range(4):
        run()
    (point,) = session._driver.points._points.values()
    assert point.is_asleep


def test_a_loop_within_a_capture_does_not_spend_its_time_again(clock):
    clock.capture_seconds = 2 * STAKE_SECONDS
    source = """
        def inner():
            for _ in range(5):
                y = x * 2
                os.getpid()
        def run(): return x * 3, inner()
    """
    Pair(source, wait=False).run(1)
    assert list(magpy_nb.stats().to_frame("graphs").function) == ["run"]


def test_each_compiled_module_has_a_stake_of_its_own(clock):
    clock.capture_seconds = 10 * STAKE_SECONDS
    for module in (torch.nn.Tanh(), torch.nn.Sigmoid()):
        magpy_nb.compile(module, backend="eager")(torch.ones(3))
    assert counts()["graphs"] == 2


def test_a_hot_loop_that_starts_with_a_cut_is_captured_in_debt(clock, monkeypatch):
    monkeypatch.setattr(Quota, "is_hot", property(lambda quota: quota._plain_runs > 0))
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    names = define("""
        def run(spend):
            spend()
            for _ in iter([None, *range(60)].pop, None):
                os.getpid()
                y = x * 2
    """)
    spend = functools.partial(session._driver.account.add, -10, 0)
    magpy_nb.compile(names["run"], backend="eager")(spend)
    assert counts()["graphs"] == 1 and counts()["hits"]


def test_a_chain_of_calls_around_a_winner_has_one_trial(costs, monkeypatch):
    monkeypatch.setattr(Point, "note_futile_stop", lambda *_, **__: None)
    monkeypatch.setattr(Points, "may_capture", lambda _, at, __: at.log.origin.function == "step")
    monkeypatch.setattr(Points, "defers", lambda *_: False)
    monkeypatch.setattr(_C, "set_scouting", lambda _: None)
    costs[4], reviewed = FAST, set()
    names = define("""
        def step(): return x * 2
        def often(): return step()
        def fit(): return often(), often(), often()
        def wrapper(): return fit()
        def run(): return wrapper()
    """)
    monkeypatch.setattr(Reviewer, "review", lambda _, at, *__: reviewed.add(at.log.origin.function))
    run = magpy_nb.compile(names["run"], backend="eager")
    for _ in range(30):
        run()
    assert reviewed == {"run", "often", "step"} and counts()["hits"] > 80


def test_a_turn_that_misses_after_a_cut_is_not_credited_with_the_whole_saving(costs, monkeypatch):
    costs[4] = FAST / 2
    body = "def run():\n y = x * 2\n time.time()\n for _ in range(20): y = y.sin() * z\n return y"
    pair = Pair(f"import time\nz = torch.ones(4)\n{body}", wait=False).run(60)
    account = session.graphs.account

    def credit():
        before = account.saved_seconds
        assert new_hits(pair, 1) == 1
        return account.saved_seconds - before

    assert (whole := credit()) == pytest.approx(0.01 - FAST)
    monkeypatch.setattr(Points, "may_capture", lambda *_: False)
    pair.change("z = z.double()")
    assert 0 < credit() < whole / 2


def test_a_record_that_starts_after_a_cut_can_lose_too(costs):
    costs[4] = SLOW
    pair = Pair("import time\ndef run():\n time.time()\n return x * 2", wait=False).run(60)
    assert counts()["hits"] and new_hits(pair, 20) == 0


def test_the_callers_of_a_librarys_heavy_function_stay_hooked_until_it_is_weighed(
    clock, monkeypatch
):
    monkeypatch.setattr(points, "is_installed", lambda _: True)
    monkeypatch.setattr(
        Trial, "choose", lambda trial, *_: Way.PLAIN if is_outer(trial) else Way.JIT
    )
    names = define("""
        def model(work):
            work()
            return x * 2
        def outer(work): return model(work)
        def run(work):
            os.getpid()
            return [*map(outer, [work] * 24)]
    """)

    def is_outer(trial):
        found = session._driver.points._points.values()
        return any(one.trial is trial and one.log.origin.function == "outer" for one in found)

    def only_model(self, point, options, may_capture=Points.may_capture):
        return point.log.origin.function == "model" and may_capture(self, point, options)

    monkeypatch.setattr(Points, "may_capture", only_model)
    ticks = map(functools.partial(setattr, clock, "now"), itertools.count(0.02, 0.02))
    magpy_nb.compile(names["run"], backend="eager")(ticks.__next__)
    assert counts()["graphs"] == 1


def test_a_longer_way_after_a_cut_is_credited_with_no_more_than_was_measured(costs):
    costs[4] = FAST / 2
    body = "y = x * 2\n time.time()\n return sum([y, *extra]) + 1"
    pair = Pair(f"import time\nextra = []\ndef run():\n {body}", wait=False).run(60)
    pair.change("extra = [torch.ones(4) for _ in range(40)]").run(2)
    before = session.graphs.account.saved_seconds
    assert new_hits(pair, 1) == 1
    assert session.graphs.account.saved_seconds - before == pytest.approx(0.01 - FAST)


def test_a_short_replay_is_not_credited_with_what_chance_gives_a_long_turn(costs):
    costs[4] = FAST / 100
    pair = Pair("import time\ndef run():\n y = x * 2\n time.time()\n return y", wait=False).run(60)
    before = session.graphs.account.saved_seconds
    assert new_hits(pair, 1) == 1
    assert session.graphs.account.saved_seconds - before == pytest.approx(MAX_GAIN * costs[4])
