"""The compiler's table and queue, with a stand-in for the worker that the test controls."""

import queue
import threading
import types

import pytest
import torch
from compiler.recording import record
from compiler.stand_ins import eventually

from magpy_nb.backends.choice import resolve_backend
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.builds import compiler as builds
from magpy_nb.ir.reasons import Reason

PATIENCE = 30


class ScriptedWorker:
    def __init__(self):
        self.asked = queue.Queue()
        self.answers = queue.Queue()

    def compile(self, graph):
        self.asked.put(graph)
        answer = self.answers.get(timeout=PATIENCE)
        if isinstance(answer, Exception):
            raise answer
        return types.SimpleNamespace(plan=None, load=lambda *_: answer, size_test=lambda: all)

    def hold(self, is_held):
        pass

    def close(self):
        pass


@pytest.fixture
def worker(monkeypatch):
    scripted = ScriptedWorker()
    monkeypatch.setattr(builds, "Worker", lambda: scripted)
    return scripted


@pytest.fixture
def compiler(worker, monkeypatch):
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 0)
    return builds.Compiler()


def request(compiler, function, done, backend="inductor"):
    graph, inputs = record(function, torch.randn(3))
    return compiler.request(graph, resolve_backend(backend), inputs, done.append)


def test_a_request_returns_before_the_build_is_done(compiler, worker):
    done = []
    build = request(compiler, torch.sin, done)
    assert (build.function, build.cause, done) == (None, None, [])
    worker.answers.put(print)
    compiler.wait()
    assert (build.function, build.cause, done) == (print, None, [build])
    assert build.seconds > 0


@pytest.mark.parametrize("release", ["hurry", "wait"])
def test_the_running_code_has_a_head_start(compiler, worker, monkeypatch, release):
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 3600)
    worker.answers.put(print)
    request(compiler, torch.sin, [])
    with pytest.raises(queue.Empty):
        worker.asked.get(timeout=0.5)
    getattr(compiler, release)()
    assert worker.asked.get(timeout=PATIENCE)


def test_a_head_start_ends_by_itself(compiler, worker, monkeypatch):
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 0.2)
    worker.answers.put(print)
    request(compiler, torch.sin, [])
    assert worker.asked.get(timeout=PATIENCE)


def test_equal_graphs_share_a_build(compiler, worker):
    done = []
    worker.answers.put(print)
    first = request(compiler, lambda x: x + 1, done)
    assert request(compiler, lambda y: y + 1, done) is first
    compiler.wait()
    assert (done, worker.asked.qsize()) == ([first], 1)


def test_constants_and_backends_tell_builds_apart(compiler):
    done = []
    for function in (lambda x: x + 1, lambda x: x + 1.0, lambda x: x + True):
        for backend in ("eager", lambda module, _: module):
            request(compiler, function, done, backend)
    assert len(set(done)) == 6


def test_waiting_for_one_build_ignores_later_ones(compiler, worker):
    first, second = request(compiler, torch.sin, []), request(compiler, torch.cos, [])
    worker.answers.put(print)
    compiler.wait(first)
    assert (first.function, second.function) == (print, None)
    worker.answers.put(repr)
    compiler.wait()
    assert second.function is repr


@pytest.mark.parametrize(
    ("error", "reason"),
    [(DeclinedError("no"), Reason.NOT_COMPILABLE), (KeyError("oops"), Reason.FAULT)],
)
def test_a_failure_becomes_a_cause_and_the_queue_goes_on(compiler, worker, error, reason):
    done = []
    failed, next_one = request(compiler, torch.sin, done), request(compiler, torch.cos, done)
    worker.answers.put(error)
    worker.answers.put(print)
    compiler.wait()
    assert (failed.function, failed.cause.reason) == (None, reason)
    assert (done, next_one.function) == ([failed, next_one], print)


def test_reset_drops_a_compile_that_is_under_way(compiler, worker):
    done = []
    dropped = request(compiler, torch.sin, done)
    worker.asked.get(timeout=PATIENCE)
    compiler.reset()
    compiler.wait()
    again = request(compiler, torch.sin, done)
    worker.answers.put(print)
    worker.answers.put(repr)
    compiler.wait()
    assert (dropped.function, again.function, done) == (None, repr, [again])


def test_no_thread_stays_behind(compiler, worker):
    before = set(threading.enumerate())
    request(compiler, torch.sin, [])
    worker.asked.get(timeout=PATIENCE)
    threads = set(threading.enumerate()) - before
    worker.answers.put(print)
    assert threads and eventually(lambda: before.issuperset(threading.enumerate()))
