"""An object that lives in a subprocess, so that its crash or hang is only an exception here."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from magpy_nb.backends.declined import summary
from magpy_nb.builds.messages import encode
from magpy_nb.builds.processes import Child, ChildEnded, child_environment, serving
from magpy_nb.tools.command import BadInput


class ChildRaised(Exception):
    """One line about what was raised in the subprocess, which goes on."""


class _Report(NamedTuple):
    content: Any


class Supervisor:
    """Calls the methods of what `create` returns. After `close` or a crash, it starts anew.

    A call raises `BadInput` if the method did, and otherwise `ChildRaised` or `ChildEnded`.
    """

    def __init__(self, create: Callable[[], object], environment: Mapping[str, str]) -> None:
        self._create, self._environment = create, environment
        self._child: Child | None = None
        self._is_ready = False

    def start(self) -> Child:
        """It doesn't wait, so that several processes can start at once."""
        if self._child is None:
            environment = child_environment(runs_user_code=True) | dict(self._environment)
            self._child = Child(serving(__name__), environment)
            self._child.send(self._create)
        return self._child

    def wait_until_ready(self, seconds: float) -> None:
        if not self._is_ready:
            try:
                self._receive(seconds)
            except BaseException:
                self.close()
                raise
            self._is_ready = True

    def call(
        self,
        method: str,
        *arguments: Any,
        seconds: float,
        on_report: Callable[[Any], bool] | None = None,
    ) -> Any:
        """With `on_report`, the method's last argument is a function that sends it a report.

        `on_report` returns whether the time limit starts again.
        """
        self.wait_until_ready(seconds)
        self.start().send((method, arguments, on_report is not None))
        return self._receive(seconds, on_report)

    def close(self) -> None:
        child, self._child, self._is_ready = self._child, None, False
        if child is not None:
            child.close()

    def _receive(self, seconds: float, on_report: Callable[[Any], bool] | None = None) -> Any:
        child, deadline = self.start(), time.monotonic() + seconds
        try:
            while isinstance(answer := child.receive(deadline), _Report):
                if on_report is not None and on_report(answer.content):
                    deadline = time.monotonic() + seconds
        except ChildEnded:
            self.close()
            raise
        if isinstance(answer, BadInput | ChildRaised):
            raise answer
        return answer


def answer_of(function: Callable[[], Any]) -> Any:
    """A failure is an answer too."""
    try:
        return function()
    except BadInput as problem:
        return problem
    except (Exception, SystemExit) as error:
        # `torch.compile` wraps what its backend raises.
        return ChildRaised(summary(getattr(error, "inner_exception", error)))


def serve(connection: Connection) -> None:
    """In the subprocess."""

    def send(message: object) -> None:
        connection.send_bytes(encode(message))

    served = answer_of(connection.recv())
    send(served if isinstance(served, Exception) else None)
    while True:
        method, arguments, has_reports = connection.recv()
        reporter = [lambda content: send(_Report(content))] if has_reports else []
        send(answer_of(partial(getattr(served, method), *arguments, *reporter)))
