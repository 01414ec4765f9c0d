"""A graph's state, under interrupts and when its code raises. A stand-in plays Inductor."""

import dataclasses
import itertools
import sys

import pytest
import torch
from compiler.stand_ins import eventually, sine, sine_artifact

import magpy_nb
from magpy_nb.backends.autograd.split import split
from magpy_nb.backends.choice import Backend
from magpy_nb.backends.inductor.lowering import traceable_module
from magpy_nb.builds.client import Worker
from magpy_nb.builds.compiler import Compiler
from magpy_nb.errors import InternalError
from magpy_nb.ir.reasons import Origin
from magpy_nb.policy.account import SessionAccount
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.graphs import Graphs

# With `threading`, whose locks are written in Python.
INTERRUPTED = ("builds/compiler.py", "background.py", "runtime/graphs.py", "threading.py")


def is_interrupted(action, at):
    """Raise KeyboardInterrupt before that instruction, if the action has so many."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(INTERRUPTED):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == at:
            raise KeyboardInterrupt
        return trace

    before, sys._getframe().f_trace_opcodes = sys.gettrace(), True  # Python 3.12 asks for this.
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_an_interrupt_may_land_on_any_instruction(backend, monkeypatch):
    monkeypatch.setattr(Worker, "compile", lambda *_: sine_artifact())
    with torch.no_grad():
        graph = sine()
    for at in itertools.count():
        graphs = Graphs(Compiler(), EventLog(), SessionAccount(0))

        def request():
            shared = graphs.share(graph, Backend(backend), Origin("cell", 1, "f"))
            shared.request([torch.ones(3)])
            return shared

        if not is_interrupted(lambda: request().wait(), at):
            break
        assert torch.is_grad_enabled()
        eventually(lambda: all(log.state != "compiling" for log in graphs.log.graphs))
        shared = request()
        eventually(lambda: shared.compiled)
        shared.wait()
        assert graphs.log.compiles + graphs.log.loads == 1
    assert at > 100


def test_a_graph_that_another_has_asked_for_still_settles(monkeypatch):
    monkeypatch.setattr(Worker, "compile", lambda *_: eventually(lambda: asked) and sine_artifact())
    compiler, asked = Compiler(), []
    compiler.request(sine(), Backend("inductor"), [], lambda _: None)
    shared = Graphs(compiler, EventLog(), SessionAccount(0)).share(
        sine(), Backend("inductor"), Origin("", 1, "")
    )
    asked.append(shared.request([]))
    shared.wait()
    assert shared.log.state == "compiled"


NO_MEMORY = [
    "torch.OutOfMemoryError('CUDA out of memory')",
    "torch.empty(1 << 60, dtype=torch.uint8)",  # The CPU's allocator has a class of its own.
]


@pytest.mark.parametrize("error", [*NO_MEMORY, "ValueError"])
@pytest.mark.parametrize("kind", ["plain", "history", "variant"])
def test_running_out_of_memory_is_no_fault(kind, error, monkeypatch):
    def compile_here(worker, graph):
        if kind == "variant" and graph.example == (3,):
            return sine_artifact(condition="n[0] == 3")
        failing = sine_artifact(source=f"import torch\ndef call(inputs): raise {error}")
        plan = split(graph, traceable_module(graph)) if graph.histories else None
        return dataclasses.replace(failing, plan=plan)

    def run():
        for size in (3, 3, 5, 5) if kind == "variant" else (3, 3):
            x = torch.ones(size, requires_grad=kind == "history")
            assert function(x).equal(x.sin())

    monkeypatch.setattr(Worker, "compile", compile_here)
    function = magpy_nb.compile(lambda x: x.sin(), wait=True, dynamic=kind == "variant")
    if error in NO_MEMORY:
        run()
        assert magpy_nb.stats()._log.graphs[0].cause.detail == "its code ran out of memory"
    else:
        with pytest.raises(InternalError):
            run()
