"""`replay`: lower saved graphs again, and show how their code has changed."""

from __future__ import annotations

import argparse
import difflib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from magpy_nb.tools import generating, recordings
from magpy_nb.tools.command import (
    FINE,
    FOUND,
    BadInput,
    Outcome,
    counted,
    printable,
    shortened,
    whole_number,
)
from magpy_nb.tools.display import coloured, progress
from magpy_nb.tools.generating import Crashed, Generators, NotGenerated
from magpy_nb.tools.recordings import Recording

SAME, CHANGED, FAILED, SKIPPED, NOT_RUN = "same", "changed", "failed", "skipped", "not run"

CONTEXT_LINES = 2
MAX_WIDTH = 200
# Among few graphs, any change is a large share, and finishing costs little.
FEWEST_TO_STOP = 3
_LINE_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@dataclass(frozen=True)
class Comparison:
    recording: Recording
    result: str
    note: str = ""
    first_pass: str | None = None
    diff: list[str] = field(default_factory=list)

    def lines_with(self, sign: str) -> int:
        return sum(line.startswith(sign) for line in self.diff)

    def row(self) -> dict[str, Any]:
        return {
            "graph": self.recording.name,
            "origin": self.recording.place,
            "result": self.result,
            "first_pass": self.first_pass,
            "added": self.lines_with("+"),
            "removed": self.lines_with("-"),
            "note": self.note,
            "file": str(self.recording.path),
            "diff": "\n".join(self.diff),
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder of recordings, or one of them")
    parser.add_argument(
        "--assert-same",
        action="store_true",
        help="fail unless every graph is found to give the code that was saved",
    )
    parser.add_argument(
        "--max-changed",
        type=_share,
        default=0.2,
        metavar="SHARE",
        help=f"stop once more than this share of the graphs, and at least {FEWEST_TO_STOP}, have "
        "changed; 1 never stops (default: %(default)s)",
    )
    parser.add_argument(
        "--max-lines",
        type=whole_number(0),
        default=60,
        metavar="N",
        help="show this much of each graph's diff; 0 shows all (default: %(default)s)",
    )
    generating.add_arguments(parser)


def _share(word: str) -> float:
    try:
        share = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, as 0.2 or 20% is, not {word!r}")
    return share


def run(arguments: argparse.Namespace, variables: Mapping[str, Any]) -> Outcome:
    found = list(recordings.read_folder(arguments.folder))
    problems = [one for one in found if isinstance(one, BadInput)]
    comparisons = _compare_all([one for one in found if isinstance(one, Recording)], arguments)
    counts = Counter(comparison.result for comparison in comparisons)
    summary = _summary(counts, len(problems))
    blocks = ["\n".join(_report(comparison, arguments.max_lines)) for comparison in comparisons]
    blocks += [*_other_environments(comparisons), _early_stop(counts), summary]
    fails = arguments.assert_same and (counts[SAME] < len(comparisons) or bool(problems))
    return Outcome(
        [comparison.row() for comparison in comparisons],
        "\n\n".join(filter(None, blocks)),
        FOUND if fails or counts[FAILED] else FINE,
        problems,
        failure=f"--assert-same: {summary}" if fails else None,
    )


def _compare_all(saved: Sequence[Recording], arguments: argparse.Namespace) -> list[Comparison]:
    lowered = [recording for recording in saved if recording.was_lowered]
    done: dict[int, Comparison] = {}
    changed = 0
    with (
        progress("replay", len(lowered)) as advance,
        Generators(arguments.jobs, arguments.timeout) as generators,
    ):
        # In order, so that it stops at the same graph however the processes are scheduled.
        for old, new in zip(lowered, generators.lower(lowered), strict=True):
            done[id(old)] = compare(old, new)
            changed += done[id(old)].result == CHANGED
            advance(f"{changed} changed")
            if changed >= FEWEST_TO_STOP and changed > arguments.max_changed * len(lowered):
                break
    return [
        done.get(id(recording), Comparison(recording, NOT_RUN))
        if recording.was_lowered
        else Comparison(recording, SKIPPED, "it was saved without its code")
        for recording in saved
    ]


def compare(old: Recording, new: Recording | NotGenerated) -> Comparison:
    if isinstance(new, NotGenerated):
        return Comparison(old, FAILED if isinstance(new, Crashed) else SKIPPED, str(new))
    if not old.code and not new.code:
        return Comparison(old, SAME, f"still no code: {new.no_code}")
    if not new.code:
        return Comparison(old, CHANGED, f"it now has no code: {new.no_code}")
    diff = list(_diff(old, new))
    if not old.code:
        return Comparison(old, CHANGED, f"it had no code: {old.no_code}", None, diff)
    if not diff:
        return Comparison(old, SAME)
    return Comparison(old, CHANGED, "", _first_pass(old.passes, new.passes), diff)


def _diff(old: Recording, new: Recording) -> Iterator[str]:
    before, after = ({p.name: p.text.split("\n") for p in one.code} for one in (old, new))
    for name in before | after:
        lines = difflib.unified_diff(
            before.get(name, []), after.get(name, []), n=CONTEXT_LINES, lineterm=""
        )
        for line in itertools.islice(lines, 2, None):  # The first two would name files.
            yield f"{line} {name}" if line.startswith("@@") else line


def _first_pass(old: Sequence[tuple[str, str]], new: Sequence[tuple[str, str]]) -> str | None:
    """A pass that changes nothing is not listed, so one may also have come or gone."""
    if not old:
        return None
    for at, (before, after) in enumerate(zip(old, new, strict=False)):
        if before == after:
            continue
        if before[0] == after[0]:
            return after[0]
        has_gone = after[0] in (name for name, _ in old[at + 1 : at + 2])
        has_come = before[0] in (name for name, _ in new[at + 1 : at + 2])
        if has_gone != has_come:
            return before[0] if has_gone else after[0]
        return f"{before[0]} or {after[0]}"
    return new[-1][0]  # The graph is the same, so it is how code is made from it.


def _report(comparison: Comparison, max_lines: int) -> Iterator[str]:
    if comparison.result in (SAME, NOT_RUN):
        return
    recording, diff = comparison.recording, comparison.diff
    yield coloured(f"{comparison.result}: graph {recording.name} at {recording.place}", "bold")
    if recording.source:
        yield f"  {shortened(recording.source, MAX_WIDTH)}"
    if comparison.note:
        yield f"  {printable(comparison.note)}"
    if comparison.first_pass:
        yield f"  first differs after: {coloured(comparison.first_pass, 'yellow')}"
    for line in diff[: max_lines or None]:
        text = printable(line.expandtabs())
        text = shortened(text, MAX_WIDTH) if max_lines else text
        yield coloured(text, _LINE_COLOURS[line[0]]) if line[0] in _LINE_COLOURS else text
    if max_lines and len(diff) > max_lines:
        sizes = f"+{comparison.lines_with('+')} -{comparison.lines_with('-')} in all"
        yield f"... {len(diff) - max_lines} more ({sizes}); --max-lines 0 shows every line"


def _other_environments(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Another torch or processor changes the code too, through no fault of a pass."""
    today = generating.environment()
    differences = {
        f"{name} {value} (now {today[name]})": None
        for comparison in comparisons
        if comparison.result == CHANGED
        for name, value in comparison.recording.environment.items()
        if today.get(name, value) != value
    }
    if differences:
        yield f"The code was saved with {', '.join(differences)}."


def _early_stop(counts: Counter[str]) -> str:
    if not counts[NOT_RUN]:
        return ""
    return f"Stopped early, after {counts[CHANGED]} changed graphs; --max-changed 1 goes on."


def _summary(counts: Counter[str], unreadable: int) -> str:
    results = (SAME, CHANGED, FAILED, SKIPPED, NOT_RUN)
    parts = [f"{counts[one]} {one}" for one in results if counts[one] or one in (SAME, CHANGED)]
    rest = f"; {counted(unreadable, 'file')} could not be read" if unreadable else ""
    return f"{counted(counts.total(), 'graph')}: {', '.join(parts)}{rest}"
