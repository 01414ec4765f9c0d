"""Triton source in, a kernel that can be launched out."""

from __future__ import annotations

from typing import Any

from magpy_nb.torch_compat import torch_module
from magpy_nb.torch_compat.inductor import configured


def load_kernel(name: str, source: str) -> Any:
    """The worker does this first, so that the kernel's process finds the binary in the cache."""
    async_compile = torch_module("_inductor.async_compile")
    # With more threads, Inductor would start a pool of processes beside the user's.
    with configured({"compile_threads": 1}):
        return async_compile.AsyncCompile().triton(name, source)
