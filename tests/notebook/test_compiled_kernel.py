"""A real kernel with Inductor: its worker dies, its data is bad, and it is killed and restarted."""

import ast
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from compiler.processes import children, status, workers
from compiler.stand_ins import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETUP = """
import os, sys, traceback, torch.nn.functional as F
torch.set_num_threads(2)
def reset():
    global table, ids, picks, labels, divisors, matrix, weight, early, late, events
    torch.manual_seed(0)
    table, weight, matrix = torch.randn(8, 8), torch.randn(8, 4), torch.eye(3)
    # Enough elements for several threads.
    ids, picks, labels, divisors = (torch.ones(20_000, dtype=torch.int64) for _ in range(4))
    early, late, events = torch.zeros(2), torch.zeros(2), []
def step():
    early.add_(1)
    events.append("early")
    hidden = F.embedding(ids, table).sin() * torch.rand(8)
    picked = hidden.gather(1, picks[:, None]).mean()
    loss = F.cross_entropy(hidden @ weight, labels)
    shares = (ids // divisors).sum()
    inverse = torch.linalg.inv(matrix)
    late.add_(1)
    events.append("late")
    return picked + loss + shares / 20_000 + inverse.sum()
def effects():
    return early.tolist(), late.tolist(), events, "result" in globals(), torch.rand(1).item()
def frames():
    found = traceback.extract_tb(sys.last_traceback)
    return [(one.name, one.lineno, one.line) for one in found if "magpy_nb" not in one.filename]
reset()
"""
CELL = "%%magpy --wait\nresult = step()"
PLAIN = "# plain\nresult = step()"
BAD_DATA = {
    "embedding": ("ids[-1] = 8", "IndexError"),
    "gather": ("picks[-1] = -1", "RuntimeError"),
    "cross-entropy": ("labels[-1] = 4", "IndexError"),
    "division": ("divisors[-1] = 0", "RuntimeError"),
    "singular": ("matrix[1, 1] = 0", "_LinAlgError"),
    "shape": ("weight = weight.T", "RuntimeError"),
}


def value(kernel, expression):
    return ast.literal_eval(kernel.evaluate(expression))


def line(outputs):
    return outputs["display_data"][-1]["data"]["text/plain"]


def printed(kernel, source):
    return "".join(output["text"] for output in kernel.run(source)["stream"])


def assert_compiled_hit(kernel):
    wanted = value(kernel, "reset(); step().item()")
    kernel.run("reset()")
    assert "1 hit · 0 misses · 0 breaks" in line(kernel.run(CELL))
    assert value(kernel, "result.item()") == pytest.approx(wanted, rel=1e-4)
    assert value(kernel, "magpy_nb.stats()._log.graphs[0].state") == "compiled"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def first(start_kernel, cache):
    """A kernel whose worker is stopped, waited for and killed before its step gets compiled."""
    kernel = start_kernel(MAGPY_CACHE_DIR=str(cache), PYTHONHASHSEED="1")
    kernel.run(SETUP)
    kernel.pid = value(kernel, "os.getpid()")
    for _ in range(2):
        kernel.run("%%magpy\nresult = step()")
    (worker,) = eventually(lambda: workers(kernel.pid))
    os.kill(worker, signal.SIGSTOP)
    kernel.while_stopped = line(kernel.run("%%magpy\nresult = step()"))
    kernel.run("import signal; signal.signal(signal.SIGALRM, signal.default_int_handler)")
    kernel.interrupted = kernel.attempt("signal.setitimer(signal.ITIMER_REAL, 0.5)\n%magpy wait")
    kill = f"_ = os.kill({worker}, signal.SIGKILL)"
    kernel.once_killed = line(kernel.run(f"%%magpy\n{kill}\n%magpy wait"))
    return kernel


def test_the_cell_goes_on_without_the_worker_and_says_why(first):
    assert "1 hit" in first.while_stopped and "1 compile pending" in first.while_stopped
    assert first.interrupted[1]["error"][0]["ename"] == "KeyboardInterrupt"
    why = "tried again: the compile worker stopped: Killed"
    assert why in first.once_killed and why in printed(first, "%magpy_stats --text")
    assert_compiled_hit(first)


def test_the_worker_is_the_first_to_go_when_memory_runs_out(first):
    (worker,) = workers(first.pid)
    assert Path(f"/proc/{worker}/oom_score_adj").read_text() == "1000\n"


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_gets_eagers_error(first, case):
    change, name = BAD_DATA[case]

    def observe(cell):
        first.run(f"reset(); globals().pop('result', None); {change}")
        (error,) = first.attempt(cell)[1]["error"]
        shown = re.sub(
            r"\x1b\[[\d;]*m|In\[\d+\]|# plain|%%magpy --wait", "", "\n".join(error["traceback"])
        )
        places = re.findall(r"^(?:Cell|File) .*", shown, re.MULTILINE)
        return error["ename"], error["evalue"], places, value(first, "frames()[1:], effects()")

    assert_compiled_hit(first)
    wanted = observe(PLAIN)
    assert wanted[0] == name and wanted[3][1][:4] == ([1, 1], [0, 0], ["early"], False)
    assert observe(CELL) == wanted
    assert_compiled_hit(first)
    assert value(first, "magpy_nb.stats().compiles") == 1


def test_another_kernel_loads_the_graph_and_outlives_the_cache(first, start_kernel, cache):
    kernel = start_kernel(MAGPY_CACHE_DIR=str(cache), PYTHONHASHSEED="2", PATH=str(cache))
    kernel.run(SETUP)
    assert "1 graph loaded from disk" in line(kernel.run(CELL))
    assert_compiled_hit(kernel)
    assert not children(value(kernel, "os.getpid()"))
    assert value(kernel, "magpy_nb.stats().compiles, 'torch._inductor' in sys.modules") == (
        0,
        False,
    )
    assert "0 compiles · 1 loaded from disk" in printed(kernel, "%magpy_stats --text")
    shown = printed(kernel, "%magpy cache")
    assert all(part in shown for part in (str(cache), "1 graph,", "1 loaded, 0 compiled"))

    (entry,) = (path for path in cache.rglob("*") if path.is_file())
    entry.write_bytes(b"")
    assert_compiled_hit(kernel)
    assert "Removed 1 graph" in printed(kernel, "%magpy cache clear") and not entry.exists()
    assert_compiled_hit(kernel), assert_compiled_hit(first)


def test_a_stopped_worker_ends_with_a_killed_kernel(start_kernel):
    kernel = start_kernel()
    kernel.run("import ctypes, os; libc = ctypes.PyDLL(None)")
    pid = value(kernel, "os.getpid()")
    for _ in range(2):
        kernel.run("%%magpy\ny = x" + ".sin()" * 10)
    ours = eventually(lambda: len(found := children(pid)) == 2 and found)
    (worker,) = workers(pid)
    folder = Path(f"/proc/{worker}/cmdline").read_text().split("\0")[-2]
    # A fork by native code runs none of our handlers, so it keeps copies of the kernel's pipes.
    fork = value(kernel, "libc.fork() or (libc.sleep(600), libc._exit(0))")
    try:
        os.killpg(worker, signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(map(status, ours)) and not os.path.exists(folder))
    finally:
        os.kill(fork, signal.SIGKILL)
