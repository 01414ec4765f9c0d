"""What other threads, or the code itself, do while a region runs."""

import contextlib
import gc
import os
import sys
import threading
import types

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb import _C, collector
from magpy_nb.capture.state.op_observer import OpObserver
from magpy_nb.policy.account import SessionAccount
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.points import Points


@contextlib.contextmanager
def racing(change, monkeypatch, body="(x * value).sum() + value", value="1"):
    """The other thread has its turn during each tensor op that is captured."""
    names, start = define(f"value = {value}\ndef run(): return {body}"), OpObserver.start

    def let_it_run(observer):
        thread = threading.Thread(target=exec, args=(change, names))
        thread.start()
        thread.join()
        start(observer)

    with monkeypatch.context() as patch:
        patch.setattr(OpObserver, "start", let_it_run)
        yield names


@pytest.mark.parametrize(
    ("value", "change", "body"),
    [
        ("1", "value = 5", "x * value + value"),
        ("x", "value = torch.ones(2, 4)", "value.sum() + value"),
        ("[1]", "value.clear()", "(x * len(value)).sum() + (x if value else -x)"),
        ("types.SimpleNamespace(on=True)", "value.on = False", "x * value.on * value.on"),
    ],
)
def test_capture_that_saw_two_values_is_dropped_and_is_no_fault(value, change, body, monkeypatch):
    with racing(change, monkeypatch, body, value) as names:
        run = magpy_nb.compile(names["run"], backend="eager", wait=True)
        run()
    assert counts() == {"hits": 0, "graphs": 0, "breaks": 0}
    exec(f"value = {value}", names)
    for _ in range(2):
        torch.testing.assert_close(run(), names["run"]())
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_a_plain_thread_recurses_deeply_while_another_is_under_the_hook():
    names = define("""
        def descend(depth): return depth and 1 + descend(depth - 1)
        def run(entered, done):
            y = x * 2
            # One native call, since the hook is off while the driver runs between two.
            list(map(operator.call, [entered.release, done.acquire]))
            return y
    """)
    run, limit = magpy_nb.compile(names["run"], backend="eager", wait=True), sys.getrecursionlimit()
    entered, done = threading.Lock(), threading.Lock()
    entered.acquire(), done.acquire()
    thread = threading.Thread(target=run, args=(entered, done))
    thread.start()
    entered.acquire()
    sys.setrecursionlimit(200_000)
    try:
        assert _C.is_installed() and names["descend"](100_000) == 100_000 and _C.is_installed()
    finally:
        sys.setrecursionlimit(limit)
        done.release()
        thread.join()
    assert counts()["graphs"] == 1


def test_reset_while_a_loop_is_being_replayed():
    pair = Pair("""
        import magpy_nb as _jit
        def run():
            for turn in range(200):
                y = x * 2 if turn < 20 else x is None
                if turn == 10: _jit.reset()
            return y
    """)
    pair.run(1).change("def run(): return x * 3").run(2)
    assert counts()["hits"] == 1


THRESHOLDS = gc.get_threshold()


@pytest.mark.parametrize("setting", [gc.disable, lambda: gc.set_threshold(0)])
def test_what_another_thread_does_to_the_collector_during_a_capture_stays(monkeypatch, setting):
    seen, start = [], OpObserver.start

    def meddle():
        seen.append(gc.isenabled())
        setting()
        seen.append((gc.isenabled(), gc.get_threshold()[0] > 0))

    def with_another_thread(observer):
        thread = threading.Thread(target=meddle)
        thread.start()
        thread.join()
        start(observer)

    monkeypatch.setattr(OpObserver, "start", with_another_thread)
    try:
        Pair("def run(): return x * 2").run().expect(hits=2)
        assert seen == [True, (gc.isenabled(), gc.get_threshold()[0] > 0)]
    finally:
        gc.enable()
        gc.set_threshold(*THRESHOLDS)


@pytest.mark.parametrize("was_on", [True, False])
def test_overlapping_pauses_leave_the_collector_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        collector.pause("first"), collector.pause("second")
        collector.resume("first"), collector.resume("first")
        assert gc.get_threshold() > THRESHOLDS
        collector.resume("second")
        assert (gc.isenabled(), gc.get_threshold()) == (was_on, THRESHOLDS)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="its collector has other generations")
@pytest.mark.parametrize("is_on", [True, False])
def test_a_pause_brings_on_no_full_collection(is_on):
    gc.collect()
    (gc.enable if is_on else gc.disable)()
    before, kept = [one["collections"] for one in gc.get_stats()], []
    try:
        for _ in range(200):
            with collector.paused():
                kept.append([[] for _ in range(10 * THRESHOLDS[0])])
        after = [one["collections"] for one in gc.get_stats()]
    finally:
        gc.enable()
    assert [new > old for old, new in zip(before, after, strict=True)] == [is_on, is_on, False]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_capture_collects_its_garbage():
    collector.pause("another thread")
    try:
        if not (child := os.fork()):
            os._exit(gc.get_threshold() == THRESHOLDS)
    finally:
        collector.resume("another thread")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_place_may_be_registered_while_others_are_swept():
    points, place = Points(EventLog(), SessionAccount(0)), types.SimpleNamespace(records=[None])
    points._points = dict.fromkeys(range(10_000), place)

    def register(*_):  # as another thread would, when a finalizer lets it run
        points._points[object()] = place

    gc.callbacks.append(register)
    try:
        points._sweep()
    finally:
        gc.callbacks.remove(register)
    assert points._next_sweep >= 20_000


@pytest.mark.parametrize("total", ["total", "stats['n']", "box.n", "slotted.n", "n"])
def test_a_sum_keeps_what_another_thread_adds_while_the_graph_runs(total):
    names = define(f"""
        class Slotted: __slots__ = ["n"]
        total, stats, box, slotted = 0, {{"n": 0}}, types.SimpleNamespace(n=0), Slotted()
        slotted.n = 0
        def make(n=0):
            def add(amount):
                global total
                nonlocal n
                {total} += amount
                return {total}
            return add
        add = make()
        def run():
            y = x.sin()
            add(2), add(-1)
            return y
    """)

    def backend(module, examples):
        def function(*inputs):
            thread = threading.Thread(target=names["add"], args=[100 * is_meddling])
            thread.start()
            thread.join()
            return module(*inputs)

        return function

    run, is_meddling = magpy_nb.compile(names["run"], backend=backend, wait=True), False
    run(), run()
    is_meddling = True
    run(), run()
    assert names["add"](0) == 204
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}
