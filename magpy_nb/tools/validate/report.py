"""The findings, as rows and as text."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from magpy_nb.tools.command import FINE, FOUND, BadInput, Outcome, counted, printable
from magpy_nb.tools.display import coloured, duration
from magpy_nb.tools.recordings import Recording
from magpy_nb.tools.validate.messages import (
    EXCEPTION,
    PASS,
    SKIPPED,
    VERDICTS,
    WRONG,
    Finding,
    Request,
)

_COLOURS = {PASS: "green", WRONG: "red", EXCEPTION: "red", SKIPPED: "yellow"}
_COLUMNS = "{:<8}  {}  {:>5}  {:>9}  {:>9}  {}"
_WIDTH = max(map(len, VERDICTS))


def outcome(
    request: Request,
    findings: Sequence[tuple[Recording, Finding]],
    left_out: int,
    problems: Sequence[BadInput],
) -> Outcome:
    counts = Counter(finding.verdict for _, finding in findings)
    header = _COLUMNS.format(
        "graph", "verdict".ljust(_WIDTH), "nodes", "eager", "compiled", "origin"
    )
    lines = [line for pair in findings for line in _lines(request, *pair)]
    tally = ", ".join(f"{verdict} {counts[verdict]}" for verdict in VERDICTS)
    title = f"{counted(len(findings), 'graph')}, {request.backend_name} against {request.baseline}"
    rest = f"; --top-k left out {left_out}" if left_out else ""
    lines.append(f"{printable(title)}: {tally}{rest}")
    if counts[SKIPPED] == len(findings):
        lines.append(coloured("Every graph was skipped, so nothing was validated.", "yellow"))
    return Outcome(
        [_row(*pair) for pair in findings],
        "\n".join([header, *lines]) if findings else "",
        FOUND if counts[WRONG] or counts[EXCEPTION] else FINE,
        problems,
    )


def _row(recording: Recording, finding: Finding) -> dict[str, Any]:
    found = {name: value for name, value in vars(finding).items() if name != "problem"}
    facts = {"nodes": len(recording.graph.nodes), "recorded_seconds": recording.seconds}
    return {"graph": recording.name, "origin": recording.place} | found | facts


def _lines(request: Request, recording: Recording, finding: Finding) -> Iterator[str]:
    verdict = coloured(finding.verdict.ljust(_WIDTH), _COLOURS[finding.verdict])
    both = finding.eager_seconds, finding.compiled_seconds
    times = ("-" if seconds is None else duration(seconds, ".1f") for seconds in both)
    yield _COLUMNS.format(
        recording.name, verdict, len(recording.graph.nodes), *times, recording.place
    )
    is_short = finding.verdict == PASS and finding.checks < request.repeats
    notes = [
        finding.detail,
        finding.first_node and f"first to diverge: {finding.first_node}",
        finding.script and f"to reproduce it: python {shlex.quote(finding.script)}",
        is_short and f"only {counted(finding.checks, 'set')} of inputs could be used",
        finding.baseline not in (None, request.baseline)
        and "against eager, since it would be another computation in float64",
    ]
    yield from (f"    {printable(note)}" for note in notes if note)
