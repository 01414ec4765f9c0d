"""Torch's other compilers: TorchScript, and the backends of `torch.compile`.

TorchDynamo takes seconds to import, so it is imported late.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from magpy_nb.interrupts import import_slow_module
from magpy_nb.torch_compat.lookup import find, load

script_trace = find("jit.trace")  # Torch 2.16 has none.
script_optimiser: Callable[[bool], AbstractContextManager[None]] = find("jit.optimized_execution")


def registered_backends(*, debugging: bool) -> list[str]:
    hidden = () if debugging else ("debug", "experimental")
    try:
        return list(import_slow_module("torch._dynamo").list_backends(hidden))
    except (ImportError, AttributeError):
        return []


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = load("_dynamo", "lookup_backend")(name)
    return backend
