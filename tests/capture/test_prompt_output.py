"""Output is an effect only if little work follows it. The clock is made up: each op takes 1 s."""

import itertools

import pytest
from harness import Pair, check, explanations

import magpy_nb
from magpy_nb.capture.state import output
from magpy_nb.capture.state.op_observer import OpObserver
from magpy_nb.ir.reasons import Reason

SHOWING = {
    "print": "print('step')",
    "value": "print(f'{y.sum().item()}')",
    "bar": "_bar.update(1)",
    "warning": "warnings.warn('step')",
}
SETUP = "import io, tqdm, warnings\n_bar = tqdm.tqdm(file=io.StringIO())\n"
each_way = pytest.mark.parametrize("show", SHOWING.values(), ids=SHOWING)
pytestmark = pytest.mark.filterwarnings("ignore:step")


@pytest.fixture(autouse=True)
def slow_ops(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(OpObserver, "clock", lambda self: next(ticks) * self.is_timing)
    monkeypatch.setattr(output, "MAX_DELAY_SECONDS", 2.5)


def most_operations():
    return max(len(graph._graph.nodes) for graph in magpy_nb.graphs())


@each_way
def test_little_work_may_follow(show):
    check(f"{SETUP}def run():\n y = x.sin().cos().exp()\n {show}\n return y * 2 + 1")


@each_way
def test_more_starts_a_new_trace(show):
    pair = Pair(f"{SETUP}def run():\n y = x * 2\n {show}\n return y.sin().cos().exp()")
    pair.run(4).expect(hits=2, graphs=2, breaks=1)
    assert Reason.OUTPUT.message in explanations()


@each_way
def test_a_loop_shows_each_turn_from_its_first_run(show):
    body = f"\n  y = y * 2\n  {show}"
    Pair(f"{SETUP}def run():\n y = x\n for i in range(30):{body}\n return y").run(1)
    stats = magpy_nb.stats()
    assert stats.hits > 20 and (stats.graphs, stats.breaks) == (1, 0) and most_operations() < 5


def test_one_more_capture_finds_every_place():
    body = "\n print(1)\n y = y.sin().cos().exp()" * 5
    Pair(f"def run():\n y = x * 2{body}\n return y").run(4)
    assert magpy_nb.stats().hits == 2 and most_operations() == 3


def test_a_backward_pass_is_work():
    pair = Pair("""
        w = torch.ones(4, requires_grad=True)
        def run():
            w.grad = None
            loss = (w * x).sum()
            print("backward")
            loss.backward()
            w.grad.mul_(2)
    """).run(4)
    assert pair.jitted.names["w"].grad is not None and Reason.OUTPUT.message in explanations()


def test_the_work_may_not_grow_for_ever():
    pair = Pair("def run():\n print('start')\n return x * 2", dynamic=True).run(2).expect(hits=1)
    pair.change("x = torch.ones(5)").run(1).expect(hits=2)
    pair.change("x = torch.ones(50)").run(1).expect(hits=2)
    assert any("`x` has grown past" in text for text in explanations())


def test_work_of_a_size_from_data_may_be_long(monkeypatch):
    monkeypatch.setattr(OpObserver, "clock", lambda self: 0.0)
    monkeypatch.setattr(output, "MAX_DELAY_SECONDS", 0.1)
    Pair("def run():\n y = x * 2\n print('start')\n return y[y > 1]").run(4).expect(2, 2, 1)


def test_a_trace_after_a_break_learns_too():
    body = "y = x * 2\n os.getcwd()\n y = y + 1\n print(1)\n return y.sin().cos().exp()"
    Pair(f"def run():\n {body}").run(4).expect(hits=3, graphs=3, breaks=2)
