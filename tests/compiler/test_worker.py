"""The life of the compile worker, as the operating system shows it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from compiler.comparing import check
from compiler.processes import status, workers
from compiler.recording import record
from compiler.stand_ins import PATIENCE, eventually

from magpy_nb.backends.choice import resolve_backend
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.policy.pacing import Reading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

KERNEL = """
import os, sys, torch
from compiler.comparing import check
from compiler.recording import record
from magpy_nb.backends.choice import resolve_backend
from magpy_nb.builds.compiler import Compiler
compiler = Compiler()
"""


def start(compiler, function=torch.sin):
    """Request a build. Returns it, and the worker that this started."""
    before = workers(os.getpid())
    graph, inputs = record(function, torch.randn(3))
    build = compiler.request(graph, resolve_backend("inductor"), inputs, lambda _: None)
    (pid,) = eventually(lambda: workers(os.getpid()) - before)
    return build, pid


@contextlib.contextmanager
def kernel(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", KERNEL + script]
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_starts_on_first_need_at_low_priority_and_ends_on_close(own_compiler):
    before = workers(os.getpid())
    check(own_compiler, torch.sin, torch.randn(3), backend="eager")
    assert workers(os.getpid()) == before
    _, pid = start(own_compiler)
    lowered = min(os.getpriority(os.PRIO_PROCESS, 0) + 10, 19)
    eventually(lambda: os.getpriority(os.PRIO_PROCESS, pid) == lowered)
    assert status(pid)[2] != os.getpgrp()  # Jupyter interrupts the kernel's whole group
    own_compiler.close()
    assert status(pid) is None


def test_it_is_held_while_it_slows_the_kernel_and_goes_on_for_a_wait(own_compiler, monkeypatch):
    def contended(*_):
        return Reading(*[time.perf_counter()] * 3)

    monkeypatch.setattr("magpy_nb.builds.compiler.read_load", contended)
    own_compiler.account.saved_seconds += 1  # On busy cores, only savings start a compile.
    build, pid = start(own_compiler)
    own_compiler.account.charge(1e6, time.perf_counter())
    eventually(lambda: status(pid)[0] == "T")
    own_compiler.wait()
    assert build.function(torch.zeros(3))[0].tolist() == [0, 0, 0] and not build.setbacks


def test_a_graph_that_it_died_with_goes_to_a_new_one(own_compiler):
    build, pid = start(own_compiler)
    os.kill(pid, signal.SIGKILL)
    own_compiler.wait()
    assert build.setbacks == (Cause(Reason.WORKER_DIED, "Killed"),)
    assert build.function(torch.zeros(3))[0].tolist() == [0, 0, 0]


def test_a_build_that_close_cut_short_goes_on_when_it_is_waited_for(own_compiler):
    build, _ = start(own_compiler)
    own_compiler.close()
    assert (build.function, build.cause) == (None, None)
    own_compiler.wait(build)
    assert build.function(torch.zeros(3))[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("killed", [False, True])
def test_it_ends_with_the_kernel(killed):
    script = """
graph, inputs = record(torch.sin, torch.randn(3))
compiler.request(graph, resolve_backend("inductor"), inputs, lambda _: None)
sys.stdin.read()
"""
    with kernel(script) as process:
        (pid,) = eventually(lambda: workers(process.pid))
        if killed:
            process.kill()
        assert process.communicate(timeout=PATIENCE) == ("", "")
        eventually(lambda: status(pid) is None)


def test_the_kernel_builds_nothing_and_its_forks_leave_the_worker_alone():
    script = """
started = []
def audit(event, args):
    if event in ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"):
        started.append(str(args[1]))
sys.addaudithook(audit)

x = torch.randn(3, 3)
function = check(compiler, lambda x: (x @ x).relu(), x)
if os.fork() == 0:
    compiler.wait()
    torch.testing.assert_close(function(x)[0], (x @ x).relu())
    compiler.close()
    sys.exit(7)  # with the handlers that run at exit
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
check(compiler, torch.cos, x)

assert len(started) == 2 and "worker.py" in started[0] and "watchdog.py" in started[1], started
assert "torch._inductor.compile_fx" not in sys.modules
assert "torch._inductor.codecache" not in sys.modules
print("fine")
"""
    with kernel(script) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert output == "fine\n", errors


def test_a_fork_during_a_compile_does_not_disturb_it(compiler):
    graph, inputs = record(torch.erf, torch.zeros(3))
    build = compiler.request(graph, resolve_backend("inductor"), inputs, lambda _: None)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert [int(number) for number in loader] == [0, 1, 2, 3]
    compiler.wait()
    assert build.function(*inputs)[0].tolist() == [0, 0, 0]
