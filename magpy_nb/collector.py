"""Pauses the garbage collector, and spares it work.

Its settings are the process's, and threads may capture at once. A pause is a threshold that is
never reached. So `gc.disable` and `gc.enable` are the user's alone, and a threshold that another
thread sets meanwhile is told from ours, and stays.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections import deque
from collections.abc import Iterator

from magpy_nb import _C

_NEVER = 2**31 - 7

_pausers: set[object] = set()
_users_threshold = gc.get_threshold()[0]


def pause(pauser: object) -> None:
    global _users_threshold
    _pausers.add(pauser)
    if (threshold := gc.get_threshold()[0]) != _NEVER:
        _users_threshold = threshold
        gc.set_threshold(_NEVER)


def resume(pauser: object) -> None:
    _pausers.discard(pauser)
    if not _pausers and gc.get_threshold()[0] == _NEVER:
        _collect_young()
        if not _pausers and gc.get_threshold()[0] == _NEVER:  # A finalizer may have run.
            gc.set_threshold(_users_threshold)


def _collect_young() -> None:
    """Left to itself, the collector might make a full pass, which takes longer than a capture."""
    young, middle, _ = gc.get_count()
    if gc.isenabled() and young > _users_threshold > 0:
        gc.collect(int(middle > gc.get_threshold()[1]))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that makes many objects."""
    pause(pauser := object())
    try:
        yield
    finally:
        resume(pauser)


def leave_out(*objects: object) -> None:
    """Of all collections, with the sets and lists that they hold. None may ever be in a cycle.

    We keep thousands for a library's functions, and a trainer may collect at each run.
    """
    parts = (one for one in gc.get_referents(*objects) if type(one) in (set, list, deque))
    _C.untrack(*objects, *parts)


def _resume_in_child() -> None:
    """The threads that would have ended their pauses are gone."""
    for pauser in list(_pausers):
        resume(pauser)


os.register_at_fork(after_in_child=_resume_in_child)
