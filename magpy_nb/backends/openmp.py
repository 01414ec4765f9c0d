"""Torch's pool of OpenMP threads, which its own API doesn't reach."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

# A symbol is also found in a library's dependencies. The first leads to torch's runtime, and the
# second is what g++ links kernels to. They are the same unless torch has renamed its copy.
LIBRARIES = ("libtorch_cpu.so", "libgomp.so.1")
OMP_PAUSE_SOFT = 1  # keeps the settings, such as the number of threads


def end_idle_threads() -> None:
    """Before a fork: those of the calling thread's pool, which is the only one a child can use.

    A child inherits GNU OpenMP's pool but none of its threads, and waits for them for ever. Our
    code uses the pool at sizes where eager doesn't, so a program that forks safely as plain Python
    would hang. The next parallel loop, in parent or child, starts a new pool.
    """
    for name in LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):  # not loaded, or without OpenMP 5
            ctypes.CDLL(name, os.RTLD_NOLOAD).omp_pause_resource_all(OMP_PAUSE_SOFT)


def call_with_a_thread_less(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """An idle thread spins for longer than a small step takes, so it never leaves its core.

    `torch.set_num_threads` would also empty oneDNN's caches, and change other threads' numbers.
    """
    threads = torch.get_num_threads()
    set_openmp, set_mkl = _setter("omp_set_num_threads"), _setter("MKL_Set_Num_Threads_Local")
    mkls_threads = set_mkl(threads - 1)
    try:
        set_openmp(threads - 1)
        return function(*args)
    finally:
        set_openmp(threads)
        set_mkl(mkls_threads)


def team_address() -> int:
    """Of the function that runs C code on each of the pool's threads, or 0 if there is none."""
    return address_of("GOMP_parallel")


@functools.cache
def address_of(symbol: str) -> int:
    with contextlib.suppress(OSError, AttributeError):
        function = ctypes.CDLL(LIBRARIES[0], os.RTLD_NOLOAD)[symbol]
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


@functools.cache
def _setter(symbol: str) -> Callable[[int], int]:
    """It holds for the calling thread alone. In a torch without that library, it does nothing."""
    try:
        return ctypes.PyDLL(LIBRARIES[0], os.RTLD_NOLOAD)[symbol]
    except (OSError, AttributeError):
        return int
