"""Ends OpenMP's idle threads before a fork.

A forked child inherits GNU OpenMP's pool but none of its threads, and waits for them for ever.
Compiled code and its check use the pool at sizes where eager doesn't, so a program that forks
safely as plain Python would hang. The next parallel loop, in parent or child, starts a new pool.
"""

from __future__ import annotations

import contextlib
import ctypes
import os

# A symbol is also found in a library's dependencies. The first leads to torch's runtime, and the
# second is what g++ links kernels to. They are the same unless torch has renamed its copy.
LIBRARIES = ("libtorch_cpu.so", "libgomp.so.1")
OMP_PAUSE_SOFT = 1  # keeps the settings, such as the number of threads


def end_idle_threads() -> None:
    """Those of the calling thread's pool, which is the only one that a child can use."""
    for name in LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):  # not loaded, or without OpenMP 5
            ctypes.CDLL(name, os.RTLD_NOLOAD).omp_pause_resource_all(OMP_PAUSE_SOFT)
