"""A loop's first turn is not captured, under default options and on a made-up clock."""

import collections

import pytest
import torch
from harness import Pair, counts, define, explanations

import magpy_nb
from magpy_nb.policy import quota
from magpy_nb.policy.account import STAKE_SECONDS
from magpy_nb.policy.trials import Trial, Way
from magpy_nb.runtime.points import Points
from magpy_nb.runtime.reviews import Reviewer
from magpy_nb.runtime.session import session

SETUP = """
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.Adam(net.parameters())
def turns(count): return iter([None, *range(count)].pop, None)
def step():
    opt.zero_grad()
    net(x).sum().backward()
    opt.step()
def epoch():
    for _ in turns(40): step()
"""


@pytest.fixture(autouse=True)
def untimed(clock, monkeypatch):
    monkeypatch.setattr(Trial, "choose", lambda *_: Way.JIT)
    monkeypatch.setattr(quota, "HOT_SECONDS", 0)


def test_an_optimisers_first_step_costs_no_capture():
    Pair(SETUP + "run = epoch", wait=False).run(1).expect(hits=38, graphs=1)
    assert explanations() == ["an early turn, which is not captured", "first run"]


@pytest.mark.parametrize("body", ["epoch()", "for _ in turns(40): step()"])
def test_a_hot_loop_is_captured_within_the_first_turn_around_it(body):
    Pair(f"{SETUP}def run():\n for _ in turns(1):\n  {body}", wait=False).run(1)
    assert counts() == {"hits": 40 - quota.HOT_TURNS - 1, "graphs": 1, "breaks": 0}
    assert magpy_nb.stats().misses == quota.HOT_TURNS + 1


def test_what_a_long_first_turn_calls_does_not_wait_for_the_second(clock):
    body = "pause(); step(); step(); step()"
    pair = Pair(f"{SETUP}def run():\n for _ in turns(1): {body}", wait=False)
    for side in pair.plain, pair.jitted:
        side.names["pause"] = lambda: setattr(clock, "now", clock.now + STAKE_SECONDS)
    pair.run(1)
    assert counts()["hits"]


@pytest.mark.parametrize("end", ["break", "1 / 0"])
def test_scouting_ends_with_its_loop(end):
    pair = Pair(f"{SETUP}def run():\n for _ in turns(9): {end}", wait=False)
    pair.run(1, raises=None if end == "break" else ZeroDivisionError)
    pair.change("def run(): return x * 2").run(2).expect(hits=1)


def test_code_around_a_costly_loop_is_not_hot_for_that_loops_time(clock):
    clock.capture_seconds = STAKE_SECONDS / 8
    Pair(f"{SETUP}def run():\n for _ in turns(1): epoch()", wait=False).run(1)
    points = session._driver.points._points.values()
    (outer,) = (one for one in points if one.is_loop and one.log.origin.function == "run")
    for _ in range(100):
        outer.quota.note_plain_run(1, clock.now)
    assert not outer.quota.is_hot


def test_a_training_loop_that_evaluates_at_its_first_step_is_captured(clock, monkeypatch):
    monkeypatch.setattr(Reviewer, "backs_off", lambda *_: False)  # That sleeps by the real clock.
    clock.capture_seconds = STAKE_SECONDS
    source = """
def evaluate():
    for _ in turns(25): net(x).sum().item()
def run():
    for turn in turns(40):
        if turn == 39: evaluate()
        step()
"""
    Pair(SETUP + source, wait=False).run(1)
    assert set(magpy_nb.stats().to_frame("graphs").function) >= {"evaluate", "run"}
    assert counts()["hits"] > 20


def test_sizes_that_have_kept_missing_are_symbolic_at_the_second_capture(monkeypatch):
    pair = Pair("def run(): return x * 2", wait=False).run(1)
    with monkeypatch.context() as in_debt:
        in_debt.setattr(Points, "may_capture", lambda *_: False)
        for length in (5, 6, 7):
            pair.change(f"x = torch.ones({length})").run(1)
    for length in (8, 9, 10):
        pair.change(f"x = torch.ones({length})").run(1)
    pair.expect(hits=2, graphs=2)


@pytest.mark.parametrize(
    ("length", "hits", "graphs", "symbolic"), [("turn + 2", 34, 2, 1), ("turn % 2 + 2", 36, 2, 0)]
)
def test_a_loops_sizes_that_change_before_any_hit_cost_one_more_capture(
    length, hits, graphs, symbolic
):
    source = f"""
batches = [torch.ones({length}) for turn in range(40)]
def run():
    for batch in iter([None, *batches].pop, None): y = batch * 2
"""
    Pair(source, wait=False).run(1).expect(hits=hits, graphs=graphs)
    assert sum(shared.graph.is_dynamic for shared in session.graphs.distinct()) == symbolic


@pytest.mark.parametrize("use", ["x[:, :n].sum()", "torch.ones(n - 1)"])
def test_what_follows_from_a_changing_length_is_symbolic_as_soon_as_that_is(use):
    source = f"""
x = torch.ones(2, 64)
def run():
    n = 40
    for _ in iter([None, *range(12)].pop, None):
        y = torch.zeros(n), {use}
        n += 1
"""
    Pair(source, wait=False).run(1).expect(hits=6, graphs=2)


def test_a_loops_commonest_miss_is_captured_and_not_that_of_its_first_turn(monkeypatch):
    source = """
is_first, batch = False, x
def run():
    global is_first
    for _ in iter([None, *range(9)].pop, None):
        y = x.sin() if is_first else batch.cos()
        is_first = False
"""
    pair = Pair(source, wait=False).run(1)
    with monkeypatch.context() as in_debt:
        in_debt.setattr(Points, "may_capture", lambda *_: False)
        pair.change("is_first, batch = True, x.double()").run(1)
    pair.change("is_first = True").run(1).expect(hits=7 + 6, graphs=2)


def test_a_turn_that_leaves_only_its_last_branch_is_no_wasted_capture(monkeypatch):
    covers = {}
    monkeypatch.setattr(quota.Quota, "end", lambda one, *args: covers.update({one: args[-1]}))
    source = """
def run():
    for _ in iter([None, *range(9)].pop, None):
        if x.sum() > 1e9: break
"""
    Pair(source, wait=False).run(1)
    (loop,) = (one for one in session._driver.points._points.values() if one.is_loop)
    (record,) = loop.records
    assert not record.is_whole and covers[loop.quota] is quota.Cover.WHOLE


def test_a_region_in_debt_is_not_captured_on_what_another_has_saved(clock):
    clock.capture_seconds = 2 * STAKE_SECONDS
    pair = Pair("def run(): return x * 2", wait=False).run(1)
    session._driver.account.saved_seconds += 100
    pair.change("x = x.double()").run(3).expect(hits=0, graphs=1)
    session._driver.account.note_idleness(100, clock.now)
    pair.run(2).expect(hits=1, graphs=2)


def test_a_sweep_over_widths_keeps_the_optimisers_state_at_constant_sizes():
    pair = Pair(SETUP + "run = step")
    for width in range(2, 7):
        pair.change(f"""
            net = nn.Sequential(nn.Linear(4, {width}), nn.Linear({width}, 1))
            opt = torch.optim.Adam(net.parameters())
        """).run(3)
    pair.expect(hits=5, graphs=10)
    assert not any(shared.graph.is_dynamic for shared in session.graphs.distinct())


@pytest.mark.parametrize("capture_seconds", [STAKE_SECONDS / 8, STAKE_SECONDS / 100])
def test_the_set_up_code_of_a_training_loop_is_not_captured(clock, capture_seconds):
    clock.capture_seconds = capture_seconds
    source = "def prepare(): return x.sin()\ndef fit(): prepare(); epoch()"
    Pair(f"{SETUP}{source}\ndef run():\n for _ in turns(5): fit()", wait=False).run(1)
    assert set(magpy_nb.stats().to_frame("graphs").function) == {"epoch"}


@pytest.mark.parametrize("work", ["os.getpid(); y = batch * 2", "os.getpid(); double(batch)"])
def test_what_runs_within_a_costly_loop_does_not_give_way_to_it(clock, work):
    clock.capture_seconds = STAKE_SECONDS / 15
    source = f"""
wide = x.double()
def double(batch): return batch * 2
def run():
    for batch in iter([None, *[wide] * 9, *[x] * 3].pop, None):
        {work}
"""
    Pair(source, wait=False).run(1)
    dtypes = [one.graph.inputs[0].dtype for one in session.graphs.distinct()]
    assert dtypes == [torch.float32, torch.float64]


def test_sizes_that_varied_in_uncaptured_runs_are_symbolic_in_the_first_capture(monkeypatch):
    names = define("def run(batch, *, other): return batch[0] * 2, other.sin()")
    run = magpy_nb.compile(names["run"], backend="eager")
    monkeypatch.setattr(Reviewer, "backs_off", lambda *_: False)
    with monkeypatch.context() as in_debt:
        in_debt.setattr(Points, "may_capture", lambda *_: False)
        for length in (5, 6, 7):
            run([torch.ones(length)], other=names["x"])
    for length in (8, 9, 10):
        assert run([torch.ones(length)], other=names["x"])[0].tolist() == [2] * length
    (shared,) = session.graphs.distinct()
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert [spec.free is not None for spec in shared.graph.inputs] == [True, False]


def test_a_step_is_not_rolled_for_having_more_lengths_than_free_captures(clock):
    source = """
w = nn.Parameter(torch.ones(4))
w.grad = torch.ones(4)
def run():
    h = x
    for _ in range(length): h = (h * w).tanh()
    h.sum().backward()
"""
    pair = Pair(source, wait=False)
    for length in range(1, quota.FREE_CAPTURES + 4):
        pair.change(f"length = {length}").run(2)
        clock.now += 100
    assert counts() == {"hits": length, "graphs": length, "breaks": 0}


def test_a_sweep_whose_records_never_pay_is_soon_left_alone(clock, monkeypatch):
    monkeypatch.setattr(quota.Quota, "may_borrow", lambda *_: False)  # That goes by the clock.
    clock.capture_seconds = STAKE_SECONDS / 50
    source = """
def fit(width):
    net = nn.Linear(4, width)
    opt = torch.optim.Adam(net.parameters())
    for _ in turns(50):
        opt.zero_grad()
        net(x).sum().backward()
        opt.step()
def run():
    for width in turns(12): fit(width + 1)
"""
    Pair(SETUP + source, wait=False).run(1)
    steps = [one for one in session.graphs.distinct() if one.graph.mutated]
    assert len(steps) <= 3 and counts()["hits"] > quota.HITS_PER_CAPTURE


MICRO_BATCHES = """
weight = torch.ones(4, requires_grad=True)
def run():
    weight.grad = None
    for i, batch in enumerate(batches):
        loss = (weight * batch).sum()
        if loss.isnan():
            break
        loss.backward()
    return weight.grad * 2
"""


def test_a_loop_over_one_micro_batch_stays_in_its_steps_graph():
    pair = Pair(f"batches = [x]{MICRO_BATCHES}").run(4).expect(hits=2)
    pair.change("batches = [x, x + 1, x + 2]").run(3)
    assert any(region.kind == "loop" and region.hits for region in session.log.regions)


def test_sizes_that_vary_within_a_loops_item_are_symbolic_in_its_first_capture(monkeypatch):
    monkeypatch.setattr(Points, "defers", lambda _, point, options: point.turns < 5)
    source = """
class Batch:
    def __init__(self, n): self.data = {"ids": torch.ones(n)}
def run():
    for i, batch in enumerate(map(Batch, range(2, 12))):
        y = batch.data["ids"] * 2, os.getpid()
"""
    Pair(source, wait=False).run(1)
    assert [shared.graph.is_dynamic for shared in session.graphs.distinct()][-1:] == [True]
    assert sum(region.records for region in session.log.regions if region.kind == "loop") == 1


@pytest.mark.parametrize(
    "wrap",
    [
        collections.UserDict,
        collections.OrderedDict,
        lambda items: collections.namedtuple("Batch", "ids")(**items),
    ],
)
def test_sizes_are_glimpsed_in_any_kind_of_batch(wrap, monkeypatch):
    source = "def run(batch): return (batch[0] if isinstance(batch, tuple) else batch['ids']) * 2"
    run = magpy_nb.compile(define(source)["run"], backend="eager")
    monkeypatch.setattr(Reviewer, "backs_off", lambda *_: False)
    with monkeypatch.context() as in_debt:
        in_debt.setattr(Points, "may_capture", lambda *_: False)
        for length in (5, 6, 7):
            run(wrap({"ids": torch.ones(length)}))
    for length in (8, 9, 10):
        assert run(wrap({"ids": torch.ones(length)})).tolist() == [2] * length
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}
