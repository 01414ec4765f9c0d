"""A loop's turns that are replayed in a row, and those that are timed in batches."""

import _thread

import pytest
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.policy.trials import MAX_BATCH, Trial, Way
from magpy_nb.runtime.driver import Driver
from magpy_nb.runtime.session import session

TURNS = 2000
LOOP = f"""
table, log = torch.arange(5.0), []
def run():
    total = torch.zeros(4)
    for i in range({TURNS}):
        {{}}
        total = total * 0.5 + x
    return total, i
"""


@pytest.fixture
def served(monkeypatch, clock):
    """The turns that the driver has looked at. On this clock no streak runs out of time."""
    calls, serve = [], Driver._serve
    monkeypatch.setattr(Driver, "_serve", lambda *args: (calls.append(None), serve(*args))[1])
    return calls


def loop_log():
    return next(region for region in session.log.regions if region.kind == "loop")


def test_most_turns_pass_the_driver_by_and_all_are_counted(served):
    pair = Pair(LOOP.format("pass")).run(1)
    hits = loop_log().hits
    served.clear()
    pair.run(1)
    assert loop_log().hits == hits + TURNS and len(served) < TURNS / 10


@pytest.mark.parametrize(
    "line",
    [
        "if i % 300 == 299: total = total.sin()",
        "if (x * (i % 900 - 898.5)).sum() * x.sum() > 0: total = total.sin()",
        "total.add_(torch.rand(4)); log.append(i)",
        "total.add_(1); log.append(os.getpid() + i)",
        "if i == 1500: break",
        "if i == 1500: return total",
        "torch.set_grad_enabled(i % 500 != 250)",
    ],
)
def test_a_turn_of_another_kind_is_eagers(line, served):
    pair = Pair(LOOP.format(line)).run(2)
    hits = loop_log().hits
    pair.run(1)
    assert loop_log().hits - hits >= 1500 and counts()["graphs"]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("total += table[torch.tensor([0]) + i // 1777 * 9]", IndexError),
        ("total.add_(1); log.append(os.getpid() // (1777 - i))", ZeroDivisionError),
    ],
)
def test_an_error_leaves_the_earlier_turns_done_and_counted(line, error, served):
    pair = Pair(LOOP.format(line)).run(2, raises=error)
    hits = loop_log().hits
    pair.run(1, raises=error)
    assert loop_log().hits - hits in (1777, 1778)


def test_an_interrupt_ends_a_streak(served):
    source = LOOP.format("total.add_(1); log.append(i); (signals.get(i) or os.getpid)()")
    names = define(source)
    names["signals"] = {1777: _thread.interrupt_main}
    with pytest.raises(KeyboardInterrupt):
        magpy_nb.compile(names["run"], backend="eager", wait=True)()
    assert names["log"] == list(range(1778)) and loop_log().hits > 1000


@pytest.mark.parametrize("length", [TURNS, 7])
def test_a_close_race_is_timed_in_batches_that_lose_no_turn(length, clock, monkeypatch):
    timings, note = [], Trial.note

    def noted(trial, way, _, *rest):
        timings.append((way, trial.batch))
        return note(trial, way, 1e-4 if way is Way.TIMED_JIT else 1.2e-4, *rest)

    monkeypatch.setattr(Trial, "note", noted)
    source = f"items = range({length})\n" + LOOP.format("total.add_(1); log.append(i); os.getpid()")
    Pair(source.replace(f"in range({TURNS})", "in items"), wait=False).run(TURNS // length)
    batch = MAX_BATCH if length == TURNS else 4
    assert {(Way.TIMED_JIT, batch), (Way.TIMED_PLAIN, batch)} <= set(timings)
    assert loop_log().hits > TURNS / 2 and loop_log().gave_up is None
