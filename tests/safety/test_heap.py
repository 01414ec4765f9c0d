"""A step's temporaries stay in the heap once there is a graph."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, resource, torch, magpy_nb
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
SIZE = 100_000
def step():
    blocks = [ctypes.memset(libc.malloc(SIZE), 1, SIZE) for _ in range(100)]
    for block in blocks:
        libc.free(block)
def faults():
    step()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    step()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
plain = faults()
magpy_nb.compile(lambda t: t * 2, backend="eager")(torch.ones(2))
print(plain, faults(), len(magpy_nb.graphs()))
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="of glibc's allocator"
)
def test_freed_temporaries_are_not_faulted_in_again():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    plain, with_graph, graphs = map(int, run.stdout.split())
    assert graphs == 1 and plain > 100 and with_graph < plain / 10
