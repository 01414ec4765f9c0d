"""`bench FILE.yaml`: the same functions on two or more sides, checked and timed against each other.

`reader` makes a plan of the file. Each side is a process with a `Runner`, and a `Measurement` leads
them through one case. Nothing of the user's is imported or run in the process that asked.
"""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magpy_nb.builds.export import capability_of
from magpy_nb.tools.bench import report
from magpy_nb.tools.bench.dump import Dump
from magpy_nb.tools.bench.measurement import DISAGREES, FAILED, Context, Measurement
from magpy_nb.tools.bench.plan import BadCase, Case
from magpy_nb.tools.bench.reader import read_plan
from magpy_nb.tools.bench.runner import Runner
from magpy_nb.tools.bench.tuning import Choice, read_choices, write_choices
from magpy_nb.tools.command import FINE, FOUND, BadInput, Outcome, counted
from magpy_nb.tools.display import progress
from magpy_nb.tools.supervisor import Supervisor


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=_path, metavar="FILE.yaml", help="the sides and the cases")
    parser.add_argument(
        "--dump",
        type=_path,
        nargs="?",
        const=True,
        metavar="DIR",
        help="write the code that ran into this new folder (default: FILE-dump)",
    )
    parser.add_argument(
        "--dump-target",
        metavar="sm_XX",
        help="with --dump, add our graphs' Triton, TTGIR and PTX for this GPU; needs no GPU",
    )
    parser.add_argument(
        "--record-tuning",
        type=_path,
        metavar="FILE",
        help="give all sides the first one's autotuning choices, and write those to FILE",
    )
    parser.add_argument(
        "--replay-tuning",
        type=_path,
        metavar="FILE",
        help="give all sides the autotuning choices in FILE",
    )


def run(arguments: argparse.Namespace, variables: Mapping[str, Any]) -> Outcome:
    plan, choices = read_plan(arguments.file), _first_choices(arguments)
    folder = _dump_folder(arguments)
    problems = [case.problem for case in plan.cases if isinstance(case, BadCase)]
    problems = list({str(problem): problem for problem in problems}.values())
    steps = sum(isinstance(case, Case) for case in plan.cases) * (len(plan.sides) + 1)
    # A target that walks a set must do so in one order on all sides.
    fixed = {"PYTHONHASHSEED": "0"}
    processes = {side.name: Supervisor(Runner, fixed | side.environment) for side in plan.sides}
    tables: list[list[report.Row]] = []
    with progress("bench", steps) as advance, contextlib.ExitStack() as stack:
        dump, target = Dump(folder) if folder else None, arguments.dump_target
        context = Context(plan, processes, variables, problems, choices, dump, target, advance)
        for process in processes.values() if steps else ():
            stack.callback(process.close)
            process.start()
        for case in plan.cases:
            if isinstance(case, BadCase):
                tables.append([report.row_of_bad_case(case)])
            else:
                measurement = Measurement(context, case)
                measurement.run()
                tables.append(report.rows_of(measurement))

    rows = [row for table in tables for row in table]
    closing = [report.verdict(rows)]
    if choices is not None:
        replayed = sum(row["choices_replayed"] or 0 for row in rows)
        made = sum(row["choices_tuned"] or 0 for row in rows)
        closing.append(f"Autotuning: {counted(made, 'new choice')}, {replayed} replayed")
        try:
            # A run in which nothing ran must not cost an earlier one its choices.
            if arguments.record_tuning is not None and any(row["timer"] for row in rows):
                write_choices(arguments.record_tuning, choices)
        except BadInput as problem:
            problems.append(problem)
    if folder is not None:
        is_empty = not any(row["dump"] for row in rows)
        closing.append("No side ran generated code" if is_empty else f"The code is in {folder}")
    text = "\n\n".join([*map(report.table, tables), "\n".join(closing)])
    has_found = any(row["status"] in (DISAGREES, FAILED) for row in rows)
    return Outcome(rows, text, FOUND if has_found else FINE, problems)


def _first_choices(arguments: argparse.Namespace) -> dict[str, Choice] | None:
    record, replay = arguments.record_tuning, arguments.replay_tuning
    if record is not None and os.path.exists(record):
        read_choices(record)  # Only an older recording may be overwritten.
    elif record is not None and not os.path.isdir(record.absolute().parent):
        raise BadInput(record, "its folder does not exist")
    if replay is not None:
        return read_choices(replay)
    return None if record is None else {}


def _dump_folder(arguments: argparse.Namespace) -> Path | None:
    if arguments.dump_target is not None:
        if arguments.dump is None:
            raise BadInput("--dump-target", "it needs --dump")
        try:
            is_gpu = capability_of(arguments.dump_target) is not None
        except ValueError:
            is_gpu = False
        if not is_gpu:
            raise BadInput(
                "--dump-target", "give a GPU's architecture from sm_70 on, such as sm_90"
            )
    folder: Path | None = arguments.dump
    return Path(f"{arguments.file.stem}-dump") if arguments.dump is True else folder
