"""Measurements as rows, and rows as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from magpy_nb.tools.bench.measurement import (
    BAD_INPUT,
    DISAGREES,
    FAILED,
    OK,
    Measurement,
    quartiles,
)
from magpy_nb.tools.bench.plan import BadCase
from magpy_nb.tools.command import counted, printable
from magpy_nb.tools.display import coloured, duration

Row = dict[str, Any]

COLUMNS = (
    "case shapes dtype device side status ran_as seconds seconds_low seconds_high "
    "baseline speed_up speed_up_low speed_up_high largest_difference warm_up_seconds "
    "rounds calls timer fallback choices_replayed choices_tuned dump notes"
).split()
# Between the quartiles of a ratio. Beyond this, it says little.
NOISY_SPREAD = 1.5
_HEADINGS = ("side", "per call", "speed-up", "middle half", "ran as", "result")


def row_of_bad_case(case: BadCase) -> Row:
    known = {"case": case.name, "status": BAD_INPUT, "notes": [case.problem.cause]}
    return dict.fromkeys(COLUMNS) | known


def rows_of(measurement: Measurement) -> list[Row]:
    """The baseline is the first side that ran."""
    case, rows = measurement.case, []
    for score in measurement.scores:
        row: Row = dict.fromkeys(COLUMNS)
        row.update(case=case.name, shapes=measurement.shapes, dtype=case.dtype, device=case.device)
        row.update(side=score.side.name, status=score.status, ran_as=score.ran_as)
        row.update(largest_difference=score.largest_difference, notes=score.notes)
        row.update(warm_up_seconds=score.warm_up_seconds)
        row.update(dump=score.dumped_to and str(score.dumped_to))
        if score.tuning is not None:
            row.update(choices_replayed=len(score.tuning.replayed))
            row.update(choices_tuned=len(score.tuning.new))
        if score.is_running:
            baseline = measurement.running[0]
            # Within a round, the sides have met the same machine.
            ratios = [a / b for a, b in zip(baseline.seconds, score.seconds, strict=True)]
            for name, values in (("seconds", score.seconds), ("speed_up", ratios)):
                row[f"{name}_low"], row[name], row[f"{name}_high"] = quartiles(values)
            if row["speed_up_high"] > NOISY_SPREAD * row["speed_up_low"]:
                row["notes"] = [*score.notes, "its rounds differ widely; is the machine busy?"]
            row.update(baseline=baseline.side.name, rounds=len(ratios), calls=measurement.calls)
            row.update(timer=measurement.timer, fallback=measurement.fallback or None)
        rows.append(row)
    return rows


def table(rows: Sequence[Row]) -> str:
    """For one measurement."""
    first = next((row for row in rows if row["timer"]), rows[0])
    title = " ".join(filter(None, (first[key] for key in ("case", "shapes", "dtype"))))
    if all(row["status"] == BAD_INPUT for row in rows):
        return f"{coloured(printable(title), 'bold')}: {coloured(BAD_INPUT, 'red')}"
    lines = [f"{coloured(printable(title), 'bold')} on {first['device']}"]
    if first["timer"]:
        lines[0] += f": {first['rounds']} rounds of {counted(first['calls'], 'call')}"
        lines[0] += f", timer: {first['timer']}"
    if first["fallback"]:
        lines.append(coloured(f"  Fell back to events: {printable(first['fallback'])}", "yellow"))
    cells = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, line in zip((None, *rows), cells, strict=True):
        text = "  ".join(map(str.ljust, line, widths)).rstrip()
        lines.append(f"  {text if row is None or row['status'] == OK else coloured(text, 'red')}")
    notes = (f"{row['side']}: {note}" for row in rows for note in row["notes"])
    return "\n".join([*lines, *(coloured(f"  {printable(note)}", "yellow") for note in notes)])


def _cells(row: Row) -> tuple[str, ...]:
    side, status = printable(row["side"]), row["status"]
    if row["seconds"] is None:
        return side, "", "", "", "", status
    if row["side"] == row["baseline"]:
        return side, duration(row["seconds"]), "", "", row["ran_as"], "baseline"
    spread = f"{row['speed_up_low']:.2f} to {row['speed_up_high']:.2f}"
    result = "agrees" if status == OK else status
    return side, duration(row["seconds"]), f"{row['speed_up']:.2f}x", spread, row["ran_as"], result


def verdict(rows: Sequence[Row]) -> str:
    statuses = [row["status"] for row in rows]
    counts = ((statuses.count(status), status) for status in (OK, DISAGREES, FAILED, BAD_INPUT))
    parts = ", ".join(f"{count} {status}" for count, status in counts if count)
    return f"{counted(len(rows), 'row')}: {parts}"
