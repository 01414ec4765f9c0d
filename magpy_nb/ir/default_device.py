"""`torch.set_default_device("cpu")` is a torch function mode that changes next to nothing.

So it is set aside during a trace or a replay, and the same records serve with it and without. The
few calls that could tell are guarded on `is_aside`, and are left to Python if it holds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from magpy_nb import torch_compat

Result = TypeVar("Result")


class _Aside(threading.local):
    mode: Any = None


_aside = _Aside()


def is_aside() -> bool:
    return _aside.mode is not None


def set_aside() -> bool:
    """Returns whether there was such a mode, and no other."""
    if is_aside() or not torch_compat.has_only_cpu_device_mode():
        return False
    _aside.mode = torch_compat.pop_function_mode()
    return True


def put_back() -> bool:
    mode, _aside.mode = _aside.mode, None
    if mode is not None:
        torch_compat.push_function_mode(mode)
    return mode is not None


def call_without(function: Callable[..., Result], *args: Any) -> Result:
    """For a function that runs no code of the user's."""
    if not set_aside():
        return function(*args)
    try:
        return function(*args)
    finally:
        put_back()
