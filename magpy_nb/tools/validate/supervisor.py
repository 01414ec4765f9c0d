"""Keeps one subprocess going from graph to graph, and starts another when that has ended."""

from __future__ import annotations

import time
from dataclasses import replace
from multiprocessing.connection import Connection

from magpy_nb.compiler.inductor.messages import encode
from magpy_nb.compiler.processes import Child, ChildEnded, ChildTimedOut
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.recordings import Recording
from magpy_nb.tools.validate.checks import Checker
from magpy_nb.tools.validate.messages import EXCEPTION, PASS, WRONG, Finding, Request, Stage

# A short time limit is for the graphs, and not for importing torch.
MIN_START_SECONDS = 120


class Supervisor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._child: Child | None = None

    def check(self, recording: Recording) -> Finding:
        """Raises `BadInput` if an option names something that isn't there."""
        child = self._child or self._start()
        child.send(replace(recording, code=()))
        stage, limit = Stage("starting", Finding()), self._request.timeout
        deadline = time.monotonic() + limit
        try:
            while isinstance(answer := child.receive(deadline), Stage):
                stage = answer
                if stage.so_far.verdict == WRONG:  # Each step of the search is a graph of its own.
                    deadline = time.monotonic() + limit
        except ChildEnded as error:
            self.close()
            return _cut_short(stage, _ending(error, limit))
        finding: Finding = answer
        is_on_gpu = (self._request.device or recording.graph.gpu) is not None
        if is_on_gpu and finding.verdict != PASS:  # A failed assertion there is for good.
            self.close()
        return finding

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _start(self) -> Child:
        request, limit = self._request, max(self._request.timeout, MIN_START_SECONDS)
        # Strictly, or a compiled backward pass that raises would be made good in silence.
        self._child = child = Child(__name__, {"MAGPY_STRICT": "1"}, runs_user_code=True)
        child.send(request)
        try:
            problem = child.receive(time.monotonic() + limit)
        except ChildEnded as error:
            names = (one.name for one in (request.generator, request.metric) if one)
            loaded = ", ".join([request.backend_name, *names])
            problem = BadInput(loaded, f"while loading, {_ending(error, limit)}")
        if problem is not None:
            raise problem
        return child


def _ending(error: ChildEnded, limit: float) -> str:
    if isinstance(error, ChildTimedOut):
        return f"the time limit of {limit:g} s ran out"
    return f"the process died: {error}"


def _cut_short(stage: Stage, ending: str) -> Finding:
    finding, story = stage.so_far, f"while {stage.activity}, {ending}"
    if finding.verdict == WRONG:
        return replace(finding, first_node=f"unknown: {story}")
    return replace(finding, verdict=EXCEPTION, detail=story)


def serve(connection: Connection) -> None:
    """In the subprocess."""

    def send(message: object) -> None:
        connection.send_bytes(encode(message))

    try:
        checker = Checker(connection.recv(), send)
    except BadInput as problem:
        return send(problem)
    send(None)
    while True:
        send(checker.check(connection.recv()))
