"""Asks the subprocess about one graph, and makes a finding of its crash or hang too."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from magpy_nb.builds.processes import ChildEnded, ChildTimedOut
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.recordings import Recording
from magpy_nb.tools.supervisor import ChildRaised, Supervisor
from magpy_nb.tools.validate.checks import Checker
from magpy_nb.tools.validate.messages import PASS, WRONG, Finding, Request, Stage

# A short time limit is for the graphs, and not for importing torch.
MIN_START_SECONDS = 120


def checker_for(request: Request) -> Supervisor:
    # Strictly, or a compiled backward pass that raises would be made good in silence.
    return Supervisor(partial(Checker, request), {"MAGPY_STRICT": "1"})


def check(checker: Supervisor, request: Request, recording: Recording) -> Finding:
    """Raises `BadInput` if an option names something that isn't there."""
    _wait_until_loaded(checker, request)
    stages = [Stage("starting", Finding())]

    def note(stage: Stage) -> bool:
        stages.append(stage)
        return stage.so_far.verdict == WRONG  # Each step of the search is a graph of its own.

    try:
        finding: Finding = checker.call(
            "check", replace(recording, code=()), seconds=request.timeout, on_report=note
        )
    except (ChildEnded, ChildRaised) as error:
        checker.close()
        return stages[-1].so_far.cut_short(stages[-1].activity, _ending(error, request.timeout))
    is_on_gpu = (request.device or recording.graph.gpu) is not None
    if is_on_gpu and finding.verdict != PASS:  # A failed assertion there is for good.
        checker.close()
    return finding


def _wait_until_loaded(checker: Supervisor, request: Request) -> None:
    limit = max(request.timeout, MIN_START_SECONDS)
    try:
        checker.wait_until_ready(limit)
    except (ChildEnded, ChildRaised) as error:
        names = (one.name for one in (request.generator, request.metric) if one)
        loaded = ", ".join([request.backend_name, *names])
        raise BadInput(loaded, f"while loading, {_ending(error, limit)}") from None


def _ending(error: Exception, limit: float) -> str:
    if isinstance(error, ChildTimedOut):
        return f"the time limit of {limit:g} s ran out"
    return f"the process died: {error}" if isinstance(error, ChildEnded) else str(error)
