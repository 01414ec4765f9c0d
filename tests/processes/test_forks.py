"""A program that may fork as plain Python may fork under the JIT."""

import os
import subprocess
import sys

PROGRAM = """
import os, signal, threading, torch, magpy_nb
torch.set_num_threads(2)

def threads():
    return len(os.listdir("/proc/self/task")) - threading.active_count()

def child_works():
    if not (child := os.fork()):
        signal.alarm(120)
        total = (torch.ones(1_000_000) * 2).sum().item()
        is_right = fast(x).allclose(expected) and total == 2_000_000
        os._exit(0 if is_right and torch.get_num_threads() == 2 else 1)
    return os.waitpid(child, 0)[1] == 0

def smooth(t):
    return (t * 2 + 1).relu() * t - t.abs()

x, before = torch.ones(100, 200), threads()
expected = smooth(x)
assert threads() == before, "eager has started OpenMP's threads, so this shows nothing"
fast = magpy_nb.compile(smooth)
fast(x), fast(x), magpy_nb.wait()
for _ in range(2):
    for _ in range(20):
        assert fast(x).allclose(expected)
    # The uncompiled graph may have been the faster.
    assert magpy_nb.compile(smooth, wait=True)(x).allclose(expected)
    assert child_works()
stats = magpy_nb.stats()
assert stats.hits >= 3 and (stats.graphs, stats.compiles, stats.breaks) == (1, 1, 0)
assert torch.get_num_threads() == 2
"""


def test_a_child_can_use_threads_after_compiled_code_has():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True, timeout=900)
