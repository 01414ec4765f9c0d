"""The one cache that all cells and compiled functions of a process share."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from time import perf_counter
from types import CodeType
from typing import Any

from magpy_nb import _C
from magpy_nb.backends.openmp import end_idle_threads
from magpy_nb.builds.compiler import Compiler
from magpy_nb.builds.pools import is_child_process, is_loader_worker
from magpy_nb.capture.code.routines import reset_routines
from magpy_nb.ir.frames import Suspended
from magpy_nb.report.events import EventLog
from magpy_nb.runtime.driver import Driver
from magpy_nb.runtime.entry import Entry
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.options import Options


class Session(Entry):
    log: EventLog
    graphs: Graphs

    def __init__(self) -> None:
        self._compiler = Compiler()
        self._is_child = is_child_process()
        self._idle_since = perf_counter()
        self.reset()

    def __reduce__(self) -> str:
        """A compiled function that is pickled by value uses the session of its new process."""
        return "session"

    @contextlib.contextmanager
    def watching(self, code: CodeType, options: Options) -> Iterator[None]:
        """Within this, running `code` is a region. Whatever leads up to it is left alone."""
        self.reconsider(options)
        site = _C.site_of(code)
        site.armed = self.drive, options, options.mask
        was_armed = _C.set_armed(True)
        try:
            yield
        finally:
            site.armed = None
            _C.set_armed(was_armed)

    @contextlib.contextmanager
    def ignoring_monitors(self) -> Iterator[None]:
        """For a debugger that has stopped work, and still holds its place in `sys.monitoring`."""
        previous = _C.ignore_monitors(True)
        try:
            yield
        finally:
            _C.ignore_monitors(previous)

    @property
    def is_debugged(self) -> bool:
        return _C.is_debugged()

    def wait(self, on_progress: Callable[[int], None] | None = None) -> None:
        self._compiler.wait(None, on_progress)

    def drop_queue(self) -> None:
        self._compiler.drop_queue()

    def begin_cell(self) -> None:
        """Of one under the magic. The time since the last counts as idle."""
        now, driver = perf_counter(), self._driver
        driver.account.note_idleness(now - self._idle_since, now)
        driver.points.begin_cell()

    def note_idleness(self) -> None:
        self._idle_since = perf_counter()
        self._compiler.hurry()

    def reset(self) -> None:
        self._compiler.reset()
        reset_routines()
        driver = self._driver = Driver(self._compiler)
        self.drive = self._drive_in_child if self._is_child else driver.drive
        self.log, self.graphs = driver.log, driver.graphs
        self.reconsider = driver.reconsider

    def close(self) -> None:
        """End the compile worker. It starts again when it is needed."""
        self._compiler.close()

    def note_fork(self) -> None:
        self._is_child, self.drive = True, self._drive_in_child

    def _drive_in_child(self, frames: list[Suspended], options: Options) -> Any:
        """A `DataLoader`'s workers are new in each epoch, too often to capture and compile in."""
        if is_loader_worker():
            return _C.resume(frames, None, None, False)
        return self._driver.drive(frames, options)


session = Session()
atexit.register(session.close)
os.register_at_fork(before=end_idle_threads, after_in_child=session.note_fork)
