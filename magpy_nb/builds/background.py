"""A background thread that lives for as long as there is work.

A `KeyboardInterrupt` may land between any two instructions of the main thread. So waking one
takes no lock there, and doesn't call `Thread.start`, which takes several.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Work = TypeVar("Work")


class BackgroundLoop(Generic[Work]):
    """Calls `run` on what `find` gives, one at a time, until that is None."""

    def __init__(
        self, name: str, find: Callable[[], Work | None], run: Callable[[Work], None]
    ) -> None:
        self._name, self._find, self._run = name, find, run
        self._busy = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._busy.locked()

    def wake(self) -> None:
        """Raises `RuntimeError` if the process can have no more threads."""
        if not self.is_running and self._find() is not None:
            _thread.start_new_thread(self._start, ())

    def _start(self) -> None:
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:
            self._serve()

    def _serve(self) -> None:
        # Work that comes just before the release has woken nobody, so it is looked for again.
        while self._find() is not None and self._busy.acquire(blocking=False):
            try:
                while (work := self._find()) is not None:
                    self._run(work)
            finally:
                self._busy.release()
