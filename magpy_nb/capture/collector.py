"""Pauses the garbage collector. Its switch is the process's, and threads may capture at once."""

from __future__ import annotations

import gc
import os

_pausers: set[object] = set()


def pause(pauser: object) -> None:
    if _pausers or gc.isenabled():  # Otherwise the user has switched it off, and it stays so.
        _pausers.add(pauser)
        gc.disable()


def resume(pauser: object) -> None:
    if pauser in _pausers:
        _pausers.discard(pauser)
        if not _pausers:
            gc.enable()


def _resume_in_child() -> None:
    """The threads that would have ended their pauses are gone."""
    for pauser in list(_pausers):
        resume(pauser)


os.register_at_fork(after_in_child=_resume_in_child)
