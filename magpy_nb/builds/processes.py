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
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from magpy_nb.builds.client import child_environment
from magpy_nb.builds.messages import encode
from magpy_nb.builds.watchdog import kill_group
from magpy_nb.builds.worker import die_before_the_kernel

POLL_SECONDS = 0.2
EXIT_SECONDS = 5
LAST_WORDS_BYTES = 2000


class ChildEnded(Exception):
    """The text says how."""


class ChildTimedOut(ChildEnded):
    pass


class Child:
    """Runs a module's `serve(connection)`. It ends with its parent, and its children with it."""

    def __init__(self, module: str, variables: Mapping[str, str], *, runs_user_code: bool) -> None:
        environment = child_environment() | dict(variables)
        if runs_user_code and "" in sys.path:  # as a notebook's own folder is
            environment["PYTHONPATH"] += os.pathsep + os.getcwd()
        script = (
            f"from {__name__} import connect; connection = connect(); "
            f"from {module} import serve; serve(connection)"
        )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._connection, far_end = Pipe()
        with far_end:
            self._popen = subprocess.Popen(
                [sys.executable, "-Pc", script, str(far_end.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env=environment,
                process_group=0,
            )

    @property
    def is_running(self) -> bool:
        return self._popen.poll() is None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has ended, as `receive` will say.
            self._connection.send_bytes(encode(message))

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
        raise ChildEnded(self._post_mortem())

    def account_of_fork(self, status: int) -> str:
        """How a process that it has forked came to end with this status."""
        return _account(status, self._last_words())

    def stop(self) -> None:
        """Any thread may call this. A `receive` that is under way raises."""
        if self._popen.returncode is None:
            kill_group(self._popen.pid)

    def close(self) -> None:
        if not self._log.closed:
            kill_group(self._popen.pid)
            self._popen.wait()
            self._connection.close()
            self._log.close()

    def _post_mortem(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(EXIT_SECONDS)
        last_words = self._last_words()
        self.close()
        return _account(self._popen.returncode, last_words)

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LAST_WORDS_BYTES))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _account(status: int, last_words: str) -> str:
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{ending}. {last_words}".rstrip(". ")


def connect() -> Connection:
    """In the child."""
    descriptor, parent = map(int, sys.argv[1:])
    del sys.argv[1:]  # A file of the user's may parse them.
    os.set_inheritable(descriptor, False)
    die_before_the_kernel()
    threading.Thread(target=_outlive_no_parent, args=(parent,), daemon=True).start()
    return Connection(descriptor)


def _outlive_no_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)
