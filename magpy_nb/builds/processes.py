"""A process for risky work, whose crash or hang is only an exception in the one that asked."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from magpy_nb.builds import watchdog
from magpy_nb.builds.messages import encode
from magpy_nb.builds.worker import die_before_the_kernel

LIMITS = watchdog.Limits()
POLL_SECONDS = 0.2
EXIT_SECONDS = 5.0
LAST_WORDS_BYTES = 2000

# A process that is forked during a start would keep its pipes open, and `Popen` would wait for it.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class ChildEnded(Exception):
    """The text says how."""


class ChildTimedOut(ChildEnded):
    pass


class Child:
    """Runs `python ARGUMENTS SOCKET_FD [FOLDER]`.

    A watchdog ends it with its parent, and its children with it. Then `folder` is removed.
    One thread talks to it. Any other may call `hold`, `stop` or `close`.
    """

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
    ) -> None:
        self._is_held = self._is_busy = False
        folders = [str(folder)] if folder else []
        with _starting, contextlib.ExitStack() as undo:
            if folder is not None:
                undo.callback(watchdog.remove, folder)
            self._log = undo.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            self._connection, far_end = Pipe()
            with far_end:
                self._popen = self._start(arguments, far_end.fileno(), folders, environment)
            undo.callback(self._popen.wait)
            undo.callback(watchdog.kill_group, self._popen.pid)
            self._watchdog = undo.enter_context(self._start_watchdog(folders))
            undo.callback(self._watchdog.kill)
            self.close = weakref.finalize(self, _close, undo.pop_all(), os.getpid())

    def _start(
        self, arguments: Sequence[str], socket: int, folders: list[str], env: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", *arguments, str(socket), *folders],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            pass_fds=[socket],
            env=env,
            # Out of reach of Jupyter's interrupt. A new session would be too, but Linux
            # shares the CPU equally between sessions, whatever their priority.
            process_group=0,
        )

    def _start_watchdog(self, folders: list[str]) -> subprocess.Popen[bytes]:
        arguments = os.getpid(), self._popen.pid, *LIMITS, *folders
        return subprocess.Popen(
            [sys.executable, "-P", "-S", watchdog.__file__, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    @property
    def is_running(self) -> bool:
        return self._watchdog.poll() is None and self._popen.poll() is None

    def send(self, message: object) -> None:
        content = encode(message)
        with contextlib.suppress(OSError):  # It has ended, as `receive` will say.
            self._connection.send_bytes(content)

    def receive(self, deadline: float = math.inf) -> Any:
        """By the monotonic clock. After `ChildEnded`, it is closed."""
        with contextlib.suppress(EOFError, OSError):
            # The pipe alone can't tell: a process that the child has forked may hold it open.
            while not self._connection.poll(POLL_SECONDS) and self.is_running:
                if time.monotonic() > deadline:
                    self.close()
                    raise ChildTimedOut
            if self._connection.poll():
                return self._connection.recv()
        raise self._post_mortem()

    def ask_within_limits(self, message: object) -> Any:
        """Raises `ChildEnded` if it stalls, and `ChildTimedOut` past another of `LIMITS`."""
        self._is_busy = True
        self._tell_watchdog()
        try:
            self.send(message)
            return self.receive()
        finally:
            self._is_busy = False
            self._tell_watchdog()

    def hold(self, is_held: bool) -> None:
        """Stop it and its children where they are, or let them go on."""
        if is_held != self._is_held and self._popen.returncode is None:
            self._is_held = is_held
            self._tell_watchdog()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGSTOP if is_held else signal.SIGCONT)

    def stop(self) -> None:
        """A `receive` that is under way raises."""
        if self._popen.returncode is None:
            watchdog.kill_group(self._popen.pid)

    def disown(self) -> None:
        """For a forked process: let go of the child, and leave it running."""
        self._connection.close()
        if self._watchdog.stdin is not None:
            self._watchdog.stdin.close()
        # They are not this process's children. Otherwise `Popen` would warn that they still run.
        self._popen.returncode = self._watchdog.returncode = 0

    def account_of_fork(self, status: int) -> str:
        """How a process that it has forked came to end with this status."""
        return _account(status, self._last_words())

    def _tell_watchdog(self) -> None:
        news = watchdog.BUSY if self._is_busy and not self._is_held else watchdog.IDLE
        assert self._watchdog.stdin is not None
        with contextlib.suppress(ValueError, BrokenPipeError):  # `receive` notices its end.
            self._watchdog.stdin.write(news)

    def _post_mortem(self) -> ChildEnded:
        verdict, last_words = b"", ""
        with contextlib.suppress(ValueError, OSError, subprocess.TimeoutExpired):  # closed, alive
            self._popen.wait(EXIT_SECONDS)
            last_words = self._last_words()
            verdict = self._watchdog.communicate(timeout=EXIT_SECONDS)[0].strip()
        self.close()
        if not verdict:
            return ChildEnded(_account(self._popen.wait(), last_words))
        has_overrun = self._watchdog.wait() == watchdog.OVERRAN
        return (ChildTimedOut if has_overrun else ChildEnded)(verdict.decode())

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LAST_WORDS_BYTES))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _close(undo: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        undo.close()


def _account(status: int, last_words: str) -> str:
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{ending}. {last_words}".rstrip(". ")


def child_environment(*, runs_user_code: bool = False) -> dict[str, str]:
    # The notebook may have found this package, or torch, through a path that it added.
    paths = [path for path in sys.path if isinstance(path, str) and path]
    if runs_user_code and "" in sys.path:  # as a notebook's own folder is
        paths.append(os.getcwd())
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def serving(module: str) -> list[str]:
    """The arguments of a child that runs this module's `serve(connection)`."""
    connecting = f"from {__name__} import connect; connection = connect()"
    return ["-c", f"{connecting}; from {module} import serve; serve(connection)"]


def connect() -> Connection:
    """In the child."""
    descriptor = int(sys.argv.pop(1))  # A file of the user's may parse the arguments.
    os.set_inheritable(descriptor, False)
    die_before_the_kernel()
    return Connection(descriptor)
