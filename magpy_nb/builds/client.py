"""The kernel's end of the compile worker."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path

import torch

from magpy_nb.backends import cache_keys
from magpy_nb.backends.declined import MAX_DETAIL, DeclinedError
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.backends.inductor.folders import scratch_folders
from magpy_nb.builds.processes import Child, ChildEnded, ChildTimedOut, child_environment
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
# After this many deaths in a row, a graph is not tried again.
MAX_ATTEMPTS = 3
# Before a restart. It doubles with each death in a row.
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 8.0


class WorkerStoppedError(DeclinedError):
    def __init__(self, detail: str, may_retry: bool = True) -> None:
        super().__init__(detail[:MAX_DETAIL], Reason.WORKER_DIED)
        # Whether the same graph might fare better with the next worker.
        self.may_retry = may_retry


class Worker:
    """Starts a process on first need, and after a pause another, if that one has died.

    One thread calls `compile`. Any other may call `hold`, or `close`, which is final.
    """

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._deaths = 0
        self._pause = self._next_start = 0.0

    def compile(self, graph: Graph) -> Artifact:
        self._closed.wait(self._next_start - time.monotonic())
        try:
            answer = self._running_process().compile(graph)
        except WorkerStoppedError as error:
            self._deaths += 1
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
            self._next_start = time.monotonic() + self._pause
            error.may_retry &= self._deaths < MAX_ATTEMPTS
            raise
        self._deaths, self._pause = 0, 0.0
        if isinstance(answer, Cause):
            raise DeclinedError(answer.detail, answer.reason)
        if answer.torch_version != torch.__version__:  # Its library could crash this process.
            raise DeclinedError(f"torch is now {answer.torch_version}; restart the kernel")
        return answer

    def hold(self, is_held: bool) -> None:
        """Stop the process and its compilers where they are, or let them go on."""
        with self._lock:
            if self._process is not None:
                self._process.hold(is_held)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._process is not None:
                self._process.close()

    def disown(self) -> None:
        """For a forked child: let go of the process, and leave it running."""
        if self._process is not None:
            self._process.disown()

    def _running_process(self) -> _Process:
        with self._lock:
            if self._closed.is_set():
                raise WorkerStoppedError("it was closed", may_retry=False)
            if self._process is not None and self._process.is_fit():
                return self._process
            if self._process is not None:
                self._process.close()
            try:
                self._process = _Process()
            except OSError as error:
                raise WorkerStoppedError(f"it can't start ({error})") from error
            return self._process


class _Process(Child):
    """A worker, with the settings and the folder that it builds with."""

    def __init__(self) -> None:
        self._settings = cache_keys.settings()
        folder = next(scratch_folders(), None)
        if folder is None:
            raise OSError("no private temporary folder has room")
        self._folder = folder
        super().__init__([str(WORKER_SCRIPT)], child_environment(), folder)

    def is_fit(self) -> bool:
        return self.is_running and self._folder.exists() and self._settings == cache_keys.settings()

    def compile(self, graph: Graph) -> Artifact | Cause:
        try:
            os.utime(self._folder)  # or it would be taken for abandoned
            answer: Artifact | Cause = self.ask_within_limits(graph)
        except (ChildEnded, OSError) as ending:
            raise WorkerStoppedError(str(ending), type(ending) is not ChildTimedOut) from None
        if isinstance(answer, Cause) and answer.reason is Reason.WORKER_DIED:
            self.close()
            raise WorkerStoppedError(answer.detail)
        return answer
