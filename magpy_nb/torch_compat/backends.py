"""Torch's other compilers: TorchScript, and the backends of `torch.compile`.

TorchDynamo takes seconds to import, so it is imported late.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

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


def module_under_dynamo(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile` was given, if this is what it returned."""
    return dict(module.named_children()).get("_orig_mod")


def is_dynamo_wrapper(function: Any) -> bool:
    return bool(function.__globals__.get("__name__") == "torch._dynamo.eval_frame")


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = load("_dynamo", "lookup_backend")(name)
    return backend
