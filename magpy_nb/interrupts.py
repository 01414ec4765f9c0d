"""Keeps an interrupt from leaving work of ours half done. `_C/signals.c` has the mechanism."""

from __future__ import annotations

import contextlib
import importlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from magpy_nb import _C

# A signal may be handled on another thread, which wakes no lock. So waits are cut into slices.
WAIT_SLICE_SECONDS = 0.1

_imported: dict[str, ModuleType] = {}


class UndisturbedStack(contextlib.ExitStack):
    """What it enters is entered whole, and always left."""

    enter_context = _C.undisturbed(contextlib.ExitStack.enter_context)

    @_C.undisturbed
    def __exit__(self, *error: Any) -> None:
        """The error is not passed on: `contextmanager` writes to it, and it may be frozen."""
        super().__exit__(None, None, None)


def open_to_signals(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend's code, which never polls. What a handler raises in it, the user still gets."""
    interruptible = _C.interruptible(function)

    def call(*args: Any) -> Any:
        try:
            return interruptible(*args)
        except BaseException as error:
            raised = _raised_by_a_handler(error)
            if raised is None or not _C.postpone(raised.with_traceback(None)):
                raise
        raise _C.Abandoned

    return call


def _raised_by_a_handler(error: BaseException | None) -> BaseException | None:
    """The error, or the one that a backend has wrapped in it."""
    codes = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    while error is not None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, KeyboardInterrupt) or any(frame.f_code in codes for frame in frames):
            return error
        error = error.__cause__
    return None


def _code_of(handler: Any) -> object:
    """Of a function, a method, a partial call or an object that can be called."""
    function = getattr(handler, "func", handler)
    candidates = function, type(function).__call__
    return next((one.__code__ for one in candidates if hasattr(one, "__code__")), None)


def import_slow_module(name: str) -> Any:
    """An interrupt ends the wait, and not the import, whose half would stay broken."""
    if name not in _imported:
        done = threading.Event()
        thread = threading.Thread(target=_import, args=(name, done), daemon=True)
        _C.undisturbed(thread.start)()
        while not _C.undisturbed(done.wait)(WAIT_SLICE_SECONDS):
            _C.poll_signals()
        _imported[name] = importlib.import_module(name)
    return _imported[name]


def _import(name: str, done: threading.Event) -> None:
    try:
        with contextlib.suppress(Exception):  # The caller's own import will raise it.
            importlib.import_module(name)
    finally:
        done.set()


@contextlib.contextmanager
def whole_imports() -> Iterator[None]:
    """For a backend, which may import anything. An interrupt waits for each import's end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    machinery = vars(importlib.import_module("importlib._bootstrap"))
    load = machinery["_find_and_load"]
    machinery["_find_and_load"] = _C.undisturbed(load)
    try:
        yield
    finally:
        machinery["_find_and_load"] = load
