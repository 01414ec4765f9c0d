"""Workers that die or hang. A script without torch stands in for the real one."""

import os
import signal
import sys
import time
import types

import pytest
import torch
from compiler.comparing import build
from compiler.processes import children, status, workers
from compiler.stand_ins import eventually, sine, sine_artifact

from magpy_nb.backends.choice import Backend
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend, cause_in_worker
from magpy_nb.builds import client, processes, watchdog
from magpy_nb.builds.messages import encode
from magpy_nb.builds.watchdog import Activity, Limits
from magpy_nb.ir.reasons import Cause, Reason

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT = """
import os, signal, subprocess, sys, time
from multiprocessing.connection import Connection
from pathlib import Path

here, connection = Path(__file__).parent, Connection(int(sys.argv[1]))
with open(here / "starts", "a") as starts:
    print(sys.argv[2], file=starts)
def answer(name="artifact"):
    while connection.recv_bytes():
        connection.send_bytes((here / name).read_bytes())
def compiler(source):
    process = subprocess.Popen([sys.executable, "-S", "-c", source])
    (here / "compiler").write_text(str(process.pid))
    return process
lives = {lives!r}
exec(lives[min(len((here / "starts").read_text().splitlines()), len(lives)) - 1])
"""
ANSWER, DIE = "answer()", "os.kill(os.getpid(), signal.SIGKILL)"
SLEEP = "import time; time.sleep(600)"


@pytest.fixture
def lives(monkeypatch, tmp_path):
    """Takes what each worker in turn does. The last holds for all later ones."""

    def arrange(*lives, **limits):
        (tmp_path / "worker.py").write_text(SCRIPT.format(lives=lives))
        (tmp_path / "artifact").write_bytes(encode(sine_artifact()))
        monkeypatch.setattr(client, "WORKER_SCRIPT", tmp_path / "worker.py")
        monkeypatch.setattr(processes, "LIMITS", Limits(**limits))

    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.05)
    return arrange


def starts(tmp_path):
    """The folder of each worker so far."""
    return (tmp_path / "starts").read_text().splitlines()


def outcome(compiler, size=3):
    """Its setbacks, and why it is uncompiled."""
    made = compiler.request(sine(size), Backend("inductor"), [], lambda _: None)
    eventually(lambda: made.job is None)
    return [cause.detail for cause in made.setbacks], made.cause and made.cause.detail


def test_a_graph_gets_three_attempts(lives, own_compiler, tmp_path):
    lives(DIE, DIE, "sys.exit('broken')", DIE, ANSWER)
    assert outcome(own_compiler) == (["Killed", "Killed"], "exit status 1. broken")
    assert outcome(own_compiler, 4) == ([], "Killed")
    assert outcome(own_compiler, 5) == ([], None)
    own_compiler.close()
    assert [os.path.exists(folder) for folder in starts(tmp_path)] == [False] * 5


def test_the_pause_before_a_restart_doubles_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(client, "time", types.SimpleNamespace(monotonic=lambda: 0))
    worker, pauses = client.Worker(), []
    monkeypatch.setattr(worker._closed, "wait", pauses.append)
    for _ in range(7):
        with pytest.raises(DeclinedError, match="can't start"):
            worker.compile(sine())
    assert pauses == [0, 0.5, 1, 2, 4, 8, 8]


def test_an_answer_ends_the_run_of_deaths(lives, own_compiler):
    lives(DIE, DIE, f"connection.recv_bytes(); {DIE}", ANSWER)
    assert outcome(own_compiler) == (["Killed"] * 2, "Killed")
    before = workers(os.getpid())
    assert outcome(own_compiler, 4) == ([], None)
    (pid,) = workers(os.getpid()) - before
    lives(DIE, DIE, DIE, DIE, DIE, ANSWER)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: status(pid) is None)
    setbacks, cause = outcome(own_compiler, 5)
    assert setbacks and cause is None


@pytest.mark.parametrize("hang", ["os.killpg(0, signal.SIGSTOP)", SLEEP], ids=["stop", "sleep"])
def test_one_that_does_nothing_is_replaced(hang, lives, own_compiler):
    lives(hang, ANSWER, stalled=1)
    assert outcome(own_compiler) == (["it did nothing for 1 s"], None)


def test_its_compilers_cpu_time_counts_and_is_not_spent_twice(lives, own_compiler, tmp_path):
    lives("compiler('while True: pass').wait()", cpu=0.5)
    assert outcome(own_compiler) == ([], "one graph took over 0.5 s of CPU time")
    eventually(lambda: status((tmp_path / "compiler").read_text()) is None)


def test_an_idle_one_is_left_alone(lives, own_compiler, tmp_path):
    lives(ANSWER, stalled=1)
    outcome(own_compiler)
    time.sleep(2)
    assert outcome(own_compiler, 4) == ([], None) and len(starts(tmp_path)) == 1


def test_a_starved_one_has_until_the_last_limit():
    starved = Activity(cpu_seconds=5, is_runnable=True)
    account = watchdog.Compile(Limits(stalled=2, cpu=3, wall=10), starved)
    verdicts = [account.verdict(1, starved) for _ in range(10)]
    assert verdicts == [None] * 9 + [(watchdog.OVERRAN, "one graph took over 10 s")]


def test_its_compiler_does_not_outlive_it(lives, own_compiler, tmp_path):
    lives(f"compiler({SLEEP!r}); {DIE}", ANSWER)
    assert outcome(own_compiler) == (["Killed"], None)
    eventually(lambda: status((tmp_path / "compiler").read_text()) is None)


def test_it_is_not_left_without_a_watchdog(lives, own_compiler, monkeypatch, tmp_path):
    lives(SLEEP, ANSWER)
    monkeypatch.setattr(processes, "EXIT_SECONDS", 0.1)
    before = children(os.getpid(), "watchdog.py")
    own_compiler.request(sine(), Backend("inductor"), [], lambda _: None)
    (pid,) = eventually(lambda: children(os.getpid(), "watchdog.py") - before)
    eventually(lambda: (tmp_path / "starts").exists() and starts(tmp_path))
    os.kill(pid, signal.SIGKILL)
    assert outcome(own_compiler) == (["Killed"], None)


def test_one_that_ran_out_of_memory_is_replaced(lives, own_compiler, tmp_path):
    lives("answer('cause')", ANSWER)
    (tmp_path / "cause").write_bytes(encode(cause_in_worker(MemoryError())))
    assert outcome(own_compiler) == (["it ran out of memory"], None)


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        ("g++: fatal error: Killed signal terminated program cc1plus", "compiler was killed"),
        ("cc1plus: out of memory allocating 65536 bytes", "out of memory"),
        ("error writing to a.s: No space left on device", "disk is full"),
    ],
)
def test_what_the_machine_lacks_is_not_blamed_on_the_graph(text, detail):
    with pytest.raises(DeclinedError) as caught, blaming_the_backend():
        raise RuntimeError(f"C++ compile error\n\n{text}")
    cause = cause_in_worker(caught.value)
    assert cause.reason is Reason.WORKER_DIED and detail in cause.detail


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_fork_waits_for_a_start_whose_pipes_it_would_keep(lives, own_compiler, monkeypatch):
    lives(ANSWER)
    steps, start = [], processes.Child._start

    def start_slowly(*arguments):
        steps.append("starting")
        time.sleep(0.3)
        return (start(*arguments), steps.append("started"))[0]

    monkeypatch.setattr(processes.Child, "_start", start_slowly)
    own_compiler.request(sine(), Backend("inductor"), [], lambda _: None)
    eventually(lambda: steps)
    pid = os.fork() or os._exit(len(steps))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2
    assert outcome(own_compiler) == ([], None)


def test_new_settings_get_a_new_one(lives, own_compiler, monkeypatch, tmp_path):
    lives(ANSWER)
    outcome(own_compiler)
    monkeypatch.setenv("TORCHINDUCTOR_CPP_MIN_CHUNK_SIZE", "7")
    assert outcome(own_compiler, 4) == ([], None) and len(starts(tmp_path)) == 2


def test_code_for_an_upgraded_torch_is_not_loaded(lives, own_compiler, monkeypatch):
    lives(ANSWER)
    monkeypatch.setattr(torch, "__version__", "1.0")
    assert "restart the kernel" in outcome(own_compiler)[1]


def test_with_no_thread_to_be_had_a_wait_returns(own_compiler, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    cause = Cause(Reason.WORKER_DIED, "it can't start (no thread)")
    assert build(own_compiler, sine(), []).cause == cause
