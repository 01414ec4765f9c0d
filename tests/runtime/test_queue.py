"""What the worker is given, and in which order. It declines each graph, which takes no time."""

import threading
import time

import pytest
import torch

import magpy_nb
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.builds import compiler
from magpy_nb.builds.client import Worker
from magpy_nb.runtime import graphs
from magpy_nb.runtime.session import session


@pytest.fixture
def given(monkeypatch):
    """The sizes of the graphs' inputs, in the order of their compiles."""
    sizes = []

    def decline(worker, graph):
        sizes.append(graph.inputs[0].shape[0])
        raise DeclinedError("by the test")

    monkeypatch.setattr(Worker, "compile", decline)
    monkeypatch.setattr(compiler, "HEAD_START_SECONDS", 3600)
    monkeypatch.setattr(compiler.Pacer, "admits", lambda *_: True)  # as an idle kernel's does
    return sizes


def queue(*seconds):
    """One graph after another, each of which has then taken so long. Returns what runs them."""
    fast = magpy_nb.compile(lambda x: x.sin() + 1, dynamic=False)
    for size, time_taken in enumerate(seconds, 2):
        for _ in range(2):
            fast(torch.ones(size))
        session.graphs.distinct()[-1].note_uncompiled_run(time_taken)
    assert magpy_nb.stats().hits == len(seconds)
    until(lambda: all(job.entry for _, job in session.graphs.compiler._pending()))
    return fast


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def states():
    return [graph.state for graph in session.log.graphs]


def test_what_has_taken_longest_goes_first_and_a_wait_gets_the_stale_too(given):
    queue(100, 9000, 3000)
    magpy_nb.wait()
    assert given == [3, 4, 2] and states() == ["uncompiled"] * 3


def test_on_busy_cores_only_savings_start_a_compile(given, monkeypatch):
    refusals = []
    monkeypatch.setattr(compiler.Pacer, "admits", lambda *_: refusals.append(None))
    queue(100)
    session.note_idleness()
    until(lambda: len(refusals) > 1)
    assert given == []
    session.graphs.account.saved_seconds += 100
    until(lambda: given == [2])


def test_a_stale_graph_is_compiled_only_if_it_runs_again(given):
    fast = queue(100, 9000)
    session.note_idleness()
    until(lambda: "compiling" not in states())
    assert given == [3] and states() == ["captured", "uncompiled"]
    fast(torch.ones(2))
    until(lambda: "compiling" not in states())
    assert given == [3, 2] and states() == ["uncompiled"] * 2


def test_a_graph_that_is_too_small_to_pay_is_compiled_only_for_a_wait(given, clock):
    fast = queue(0.001, 100)
    fast(torch.ones(2))
    session.note_idleness()
    until(lambda: "compiling" not in states())
    assert given == [3] and states() == ["captured", "uncompiled"]
    magpy_nb.wait()
    assert given == [3, 2]


def test_a_dropped_graph_is_compiled_only_if_it_runs_again(given):
    fast = queue(100, 100)
    session.drop_queue()
    magpy_nb.wait()
    assert given == [] and states() == ["captured"] * 2
    fast(torch.ones(3))
    magpy_nb.wait()
    assert given == [3] and states() == ["captured", "uncompiled"]


def test_a_wait_tells_how_far_it_is(given):
    queue(100, 100)
    left = []
    session.wait(left.append)
    assert left[0] == 2 and left == sorted(left, reverse=True) and len(given) == 2


def test_a_graph_leaves_the_worker_a_core_and_the_account_hears_of_the_loss(monkeypatch, clock):
    """The graph takes twice as long on a thread less."""
    threads, before, may_end = [], torch.get_num_threads(), threading.Event()

    def compile_slowly(*_):
        may_end.wait(120)
        raise DeclinedError("by the test")

    def as_written(graph, original=graphs.uncompiled):
        def run(*inputs):
            threads.append(torch.get_num_threads())
            clock.now += 2 / threads[-1]
            return original(graph)(*inputs)

        return run

    monkeypatch.setattr(Worker, "compile", compile_slowly)
    monkeypatch.setattr(compiler, "count_cores", lambda: 2)
    monkeypatch.setattr(compiler.Pacer, "admits", lambda *_: True)
    monkeypatch.setattr(compiler.Pacer, "holds", lambda *_: False)
    monkeypatch.setattr(graphs, "uncompiled", as_written)
    monkeypatch.setattr(graphs.SharedGraph, "eager_tier", None)
    session.close()
    torch.set_num_threads(2)
    try:
        fast, queue = magpy_nb.compile(lambda x: x.sin() + 1), session.graphs.compiler
        fast(torch.ones(3)), fast(torch.ones(3))
        until(lambda: queue.needs_core)
        lost = queue.lost_seconds
        assert fast(torch.ones(3)).equal(torch.ones(3).sin() + 1)
        assert threads == [2, 1] and torch.get_num_threads() == 2
        assert queue.lost_seconds - lost == 1 and magpy_nb.stats().hits == 2
    finally:
        may_end.set()
        session.close()
        torch.set_num_threads(before)


def test_one_slow_run_does_not_hide_what_a_lent_core_costs(given, slow_graphs, monkeypatch):
    times = iter([0.01] * 5 + [1.0] + [0.015] * 4)
    slow_graphs(lambda *_: next(times))
    fast = magpy_nb.compile(lambda x: x.sin() + 1)
    for _ in range(7):
        fast(torch.ones(2))
    monkeypatch.setattr(compiler.Compiler, "needs_core", True)
    monkeypatch.setattr(graphs, "call_with_a_thread_less", lambda run, inputs: run(*inputs))
    before = session.graphs.compiler.lost_seconds
    fast(torch.ones(2))
    assert magpy_nb.stats().hits == 7
    assert session.graphs.compiler.lost_seconds - before == pytest.approx(0.005)
