"""Every private torch API that the compiler uses.

TorchDynamo and Inductor take seconds to import, so they are imported where they are used.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C

set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
autocast_disabled: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def registered_backends(*, debugging: bool) -> list[str]:
    hidden = () if debugging else ("debug", "experimental")
    return list(_module("_dynamo").list_backends(hidden))


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = _module("_dynamo").lookup_backend(name)
    return backend
