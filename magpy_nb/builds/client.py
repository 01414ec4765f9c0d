"""The kernel's end of the compile worker."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch

from magpy_nb.backends import cache_keys
from magpy_nb.backends.declined import MAX_DETAIL, DeclinedError
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.backends.inductor.folders import scratch_folders
from magpy_nb.builds import watchdog
from magpy_nb.builds.messages import encode
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
LIMITS = watchdog.Limits()
# After this many deaths in a row, a graph is not tried again.
MAX_ATTEMPTS = 3
# Before a restart. It doubles with each death in a row.
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 8.0
POLL_SECONDS = 1.0
LAST_WORDS_SECONDS = 5.0

# A process that is forked during a start would keep its pipes open, and `Popen` would wait for it.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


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

    def compile(self, graph: Graph, cuda_graphs: bool) -> Artifact:
        request = encode((graph, cuda_graphs))
        self._closed.wait(self._next_start - time.monotonic())
        try:
            answer = self._running_process().ask(request)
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
                self._process.end()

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
                self._process.end()
            try:
                with _starting:
                    self._process = _Process()
            except OSError as error:
                raise WorkerStoppedError(f"it can't start ({error})") from error
            return self._process


class _Process:
    """A worker, its watchdog, and the folder that it builds in."""

    def __init__(self) -> None:
        self._settings = cache_keys.settings()
        self._is_held = self._is_asked = False
        folder = next(scratch_folders(), None)
        if folder is None:
            raise OSError("no private temporary folder has room")
        self._folder = folder
        with contextlib.ExitStack() as undo:
            undo.callback(watchdog.remove, folder)
            self._log = undo.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            self._connection, far_end = Pipe()
            with far_end:
                self._worker = self._start_worker(far_end)
            undo.callback(self._worker.wait)
            undo.callback(watchdog.kill_group, self._worker.pid)
            self._watchdog = undo.enter_context(self._start_watchdog())
            undo.callback(self._watchdog.kill)
            self.end = weakref.finalize(self, _end, undo.pop_all(), os.getpid())

    def _start_worker(self, far_end: Connection) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", WORKER_SCRIPT, str(far_end.fileno()), self._folder],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[far_end.fileno()],
            env=child_environment(),
            # Out of reach of Jupyter's interrupt. A new session would be too, but Linux
            # shares the CPU equally between sessions, whatever their priority.
            process_group=0,
        )

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        arguments = os.getpid(), self._worker.pid, self._folder, *LIMITS
        return subprocess.Popen(
            [sys.executable, "-P", "-S", watchdog.__file__, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def disown(self) -> None:
        self._connection.close()
        if self._watchdog.stdin is not None:
            self._watchdog.stdin.close()
        # They are not this process's children. Otherwise `Popen` would warn that they still run.
        self._worker.returncode = self._watchdog.returncode = 0

    def is_fit(self) -> bool:
        is_running = self._watchdog.poll() is None and self._worker.poll() is None
        return is_running and self._folder.exists() and self._settings == cache_keys.settings()

    def ask(self, request: bytes) -> Artifact | Cause:
        try:
            os.utime(self._folder)  # or it would be taken for abandoned
            self._is_asked = True
            self._tell_watchdog()
            self._connection.send_bytes(request)
            while not self._connection.poll(POLL_SECONDS):
                if self._watchdog.poll() is not None:
                    raise EOFError
            answer: Artifact | Cause = self._connection.recv()
            self._is_asked = False
            self._tell_watchdog()
        except (EOFError, OSError):
            raise self._post_mortem() from None
        except Exception:
            self.end()  # Its watchdog would take it for stalled.
            raise
        if isinstance(answer, Cause) and answer.reason is Reason.WORKER_DIED:
            self.end()
            raise WorkerStoppedError(answer.detail)
        return answer

    def hold(self, is_held: bool) -> None:
        if is_held != self._is_held and self._worker.returncode is None:
            self._is_held = is_held
            self._tell_watchdog()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker.pid, signal.SIGSTOP if is_held else signal.SIGCONT)

    def _tell_watchdog(self) -> None:
        news = watchdog.BUSY if self._is_asked and not self._is_held else watchdog.IDLE
        assert self._watchdog.stdin is not None
        with contextlib.suppress(ValueError, BrokenPipeError):  # It has ended, which `ask` notices.
            self._watchdog.stdin.write(news)

    def _post_mortem(self) -> WorkerStoppedError:
        verdict = last_words = b""
        with contextlib.suppress(ValueError, OSError, subprocess.TimeoutExpired):  # closed, alive
            self._worker.wait(LAST_WORDS_SECONDS)
            self._log.seek(0)
            last_words = self._log.read().strip().rpartition(b"\n")[2]
            verdict = self._watchdog.communicate(timeout=LAST_WORDS_SECONDS)[0].strip()
        self.end()
        status = self._worker.wait()
        if verdict:
            return WorkerStoppedError(verdict.decode(), self._watchdog.wait() != watchdog.OVERRAN)
        if status < 0:
            return WorkerStoppedError(signal.strsignal(-status) or f"signal {-status}")
        return WorkerStoppedError(last_words.decode(errors="replace") or f"exit status {status}")


def _end(undo: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        undo.close()


def child_environment() -> dict[str, str]:
    return os.environ | {
        # The notebook may have found this package, or torch, through a path that it added.
        "PYTHONPATH": os.pathsep.join(path for path in sys.path if isinstance(path, str) and path),
    }
