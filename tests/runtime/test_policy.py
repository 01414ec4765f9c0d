"""When the runtime captures, compiles and gives up."""

import itertools
import threading

import pytest
import torch
from harness import Pair, counts

import magpy_nb
from magpy_nb.capture.tracer import instructions
from magpy_nb.errors import InternalError
from magpy_nb.policy.trials import BURST_TURNS, LEAD
from magpy_nb.runtime import points

DOUBLE = "def run():\n return x * 2"


def reasons(kind):
    return [reason for reason in magpy_nb.stats().to_frame(kind)["reason"] if reason]


def test_only_a_record_that_has_hit_is_compiled():
    compiled = []
    pair = Pair(DOUBLE, backend=lambda graph, inputs: compiled.append(graph) or graph, wait=False)
    pair.run(1).change("x = torch.ones(3)").run(1)
    assert compiled == []
    pair.run(1).expect(hits=1, graphs=2)
    assert len(compiled) == 1


def test_each_backend_compiles_a_record_once():
    def double(t):
        return t * 2

    calls = []
    backends = [lambda graph, _, n=n: lambda t: calls.append(n) or graph(t) for n in (0, 1)]
    for backend in backends * 2:
        assert magpy_nb.compile(double, backend=backend, wait=True)(torch.ones(1)) == 2
    assert (calls, magpy_nb.stats().misses, magpy_nb.stats().compiles) == ([1, 0, 1], 1, 2)


def test_guards_that_keep_failing_are_captured_less_and_less(clock):
    clock.capture_seconds = 0.01
    pair = Pair(DOUBLE, dynamic=False)
    for size in range(1, 101):
        pair.change(f"x = torch.ones({size})").run(1)
    stats = magpy_nb.stats()
    assert stats.misses == 100
    assert stats.graphs < points.MAX_RECORDS
    assert reasons("regions")[0].startswith("its guards keep failing: `x.shape[0]` was")


@pytest.mark.parametrize("seconds, burst", [(1, 1), (1e-6, BURST_TURNS)])
def test_slower_compiled_code_is_not_used(clock, seconds, burst):
    runs = []

    def slow(graph, inputs):
        def run(*tensors):
            clock.now += seconds
            runs.append(1)
            return graph(*tensors)

        return run

    Pair(DOUBLE, backend=slow, wait=False).run(200)
    assert len(runs) == 2 * LEAD * burst


def test_compiled_code_that_raises_is_dropped():
    def broken(graph, inputs):
        return lambda *tensors: 1 / 0

    Pair("def run():\n return x.add_(1) * 2", backend=broken).run(4).expect(hits=3)
    assert "raised where eager doesn't" in reasons("graphs")[0]


@pytest.fixture
def faulty_monitor(monkeypatch):
    monkeypatch.setitem(instructions.HANDLERS, "BINARY_OP", lambda *_: 1 / 0)


def test_fault_gives_the_region_up(faulty_monitor, monkeypatch):
    monkeypatch.delenv("MAGPY_STRICT")
    Pair(DOUBLE).run(3).expect(hits=0, graphs=0)
    assert reasons("regions") == ["internal error: ZeroDivisionError: division by zero"]


def test_fault_raises_when_strict(faulty_monitor):
    with pytest.raises(InternalError, match="ZeroDivisionError"):
        Pair(DOUBLE).run(1)


def test_profiler_sees_eager_ops():
    pair = Pair(DOUBLE).run(2)
    with torch.profiler.profile() as profile:
        pair.run(1)
    assert [event.name for event in profile.events()].count("aten::mul") == 2
    assert reasons("regions") == ["the profiler is active"]
    pair.run(1).expect(hits=2)
    assert reasons("regions") == []


def test_threads_share_records():
    compiled = magpy_nb.compile(lambda t: (t * 2).sum(), backend="eager", wait=True)
    compiled(torch.ones(3))
    totals = {}

    def work(number):
        totals[number] = {compiled(torch.full((3,), float(number))).item() for _ in range(50)}

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: {6.0 * number} for number in range(4)}
    assert counts() == {"hits": 200, "graphs": 1, "breaks": 0}


def test_frames_stop_less_often_where_nothing_ever_fits():
    @magpy_nb.compile(backend="eager")
    def grow():
        values = torch.zeros(0)
        for _ in itertools.repeat(None, 5000):
            values = torch.cat([values, torch.ones(1)])
        return values

    assert grow().equal(torch.ones(5000))
    stats = magpy_nb.stats()
    assert stats.misses < 100
    assert stats.graphs < 10


def test_new_lists_of_a_subclass_are_not_held_against_each_other():
    Pair("""
        class Stack(list): pass
        log = []
        def run():
            log.append(len(Stack()) + len(Stack([x])))
            return x * 2
    """).run().expect(hits=2)
