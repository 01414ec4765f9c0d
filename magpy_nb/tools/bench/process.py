"""A `Runner` in a process of its own.

So a side has its own JIT, caches and random state, its crash is a row of the table, and nothing
that it does reaches a notebook.
"""

from __future__ import annotations

import time
from multiprocessing.connection import Connection
from typing import Any

from magpy_nb.compiler.declined import summary
from magpy_nb.compiler.inductor.messages import encode
from magpy_nb.compiler.processes import Child, ChildEnded, ChildTimedOut
from magpy_nb.tools.bench.plan import Side
from magpy_nb.tools.bench.runner import Runner
from magpy_nb.tools.command import BadInput


class SideFailed(Exception):
    """It raised, crashed or ran out of time."""


class SideRaised(SideFailed):
    pass


def answer_of(runner: Runner, method: str, arguments: tuple[Any, ...]) -> Any:
    """A failure is an answer too."""
    try:
        return getattr(runner, method)(*arguments)
    except BadInput as problem:
        return problem
    except (Exception, SystemExit) as error:
        return SideRaised(summary(getattr(error, "inner_exception", error)))


def serve(connection: Connection) -> None:
    runner = Runner()
    while True:
        connection.send_bytes(encode(answer_of(runner, *connection.recv())))


class SideProcess:
    """Starts again when it is next asked after `close`."""

    def __init__(self, side: Side, timeout: float) -> None:
        self._side = side
        self._timeout = timeout
        self._child: Child | None = None

    def start(self) -> Child:
        if self._child is None:
            # A target that walks a set must do so in one order on all sides.
            variables = {"PYTHONHASHSEED": "0"} | self._side.environment
            self._child = Child(__name__, variables, runs_user_code=True)
        return self._child

    def ask(self, method: str, *arguments: Any) -> Any:
        """Raises `SideFailed` or `BadInput`."""
        answer = self._exchange(method, arguments)
        if isinstance(answer, BadInput | SideFailed):
            raise answer
        return answer

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> Any:
        child = self.start()
        child.send((method, arguments))
        try:
            return child.receive(time.monotonic() + self._timeout)
        except ChildEnded as error:
            self.close()
            if isinstance(error, ChildTimedOut):
                return SideFailed(f"it took over {self._timeout:g} s; `timeout` sets that")
            return SideFailed(f"its process ended: {error}")
