"""`torch.set_default_device` is a torch function mode, which gives constructors a `device`.

It is set aside during a trace and a replay. A graph's constructors name their device, and each
record is guarded on the device that has been set aside.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from magpy_nb import torch_compat

Result = TypeVar("Result")


class _Aside(threading.local):
    mode: Any = None
    device: torch.device | None = None


_aside = _Aside()
# Native, since every hit asks.
aside: Callable[[], torch.device | None] = functools.partial(getattr, _aside, "device")


def set_aside() -> bool:
    """Returns whether there was such a mode, and no other."""
    if _aside.mode is not None or not torch_compat.has_only_device_mode():
        return False
    _aside.mode = torch_compat.pop_function_mode()
    _aside.device = _aside.mode.device
    return True


def take() -> Any:
    """The mode that was set aside, if any. The caller has to put it back."""
    mode, _aside.mode, _aside.device = _aside.mode, None, None
    return mode


def put_back() -> None:
    if (mode := take()) is not None:
        torch_compat.push_function_mode(mode)


def call_without(function: Callable[..., Result], *args: Any) -> Result:
    """For a function that runs no code of the user's."""
    if not set_aside():
        return function(*args)
    try:
        return function(*args)
    finally:
        put_back()
