"""`validate DIR`: run each recorded graph compiled and uncompiled, and compare the two.

    here: options, `client`, `report`
    in a subprocess: `checks`, which draws `inputs`, and after a wrong answer finds the first node
    that diverges (`divergence`) and writes a script that shows it (`scripts`)

No graph and no function of the user's runs in the process that asked.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from magpy_nb.tools.command import BadInput, Outcome, whole_number
from magpy_nb.tools.display import progress
from magpy_nb.tools.recordings import Recording, read_folder
from magpy_nb.tools.targets import FORMS, backend_named, target_named
from magpy_nb.tools.validate import client, report
from magpy_nb.tools.validate.messages import Request

SCRIPTS_FOLDER = "wrong-answers"
MAX_SEED = 2**32 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a folder of recordings, or one of its files")
    add(
        "--backend",
        default="inductor",
        help=f"the backend to check (default: inductor): its name, or {FORMS}",
    )
    add(
        "--baseline",
        choices=("eager", "float64"),
        default="eager",
        help="what gives the right answers (default: eager)",
    )
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: as each was recorded)")
    add(
        "--top-k",
        type=whole_number(1),
        metavar="K",
        help="only the K graphs that took the most time",
    )
    add(
        "--repeats",
        type=whole_number(1),
        default=Request.repeats,
        metavar="N",
        help="sets of inputs for each graph (default: %(default)s)",
    )
    add(
        "--seed",
        type=whole_number(0, MAX_SEED),
        default=0,
        help="of the inputs and the random state (default: 0)",
    )
    tolerance = "tolerance; with either one, nothing more is allowed for rounding"
    add("--rtol", type=_number(may_be_zero=True), help=f"relative {tolerance}")
    add("--atol", type=_number(may_be_zero=True), help=f"absolute {tolerance}")
    add(
        "--generator",
        metavar="FUNCTION",
        help=f"(specs, seed) -> a tensor or None for each input, as {FORMS}",
    )
    add(
        "--metric",
        metavar="FUNCTION",
        help="(expected, actual) -> whether two tensors agree, in place of the tolerances",
    )
    add(
        "--timeout",
        type=_number(may_be_zero=False),
        default=Request.timeout,
        metavar="SECONDS",
        help="for each graph, compiling included (default: %(default)g)",
    )
    add(
        "--scripts",
        metavar="DIR",
        help=f"for the scripts that reproduce wrong answers (default: DIR/{SCRIPTS_FOLDER})",
    )


def run(arguments: argparse.Namespace, variables: Mapping[str, Any]) -> Outcome:
    read = list(read_folder(arguments.folder))
    request = request_for(arguments, variables)
    problems = [one for one in read if isinstance(one, BadInput)]
    recordings = [one for one in read if isinstance(one, Recording)]
    recordings.sort(key=lambda one: (one.seconds or 0.0, one.runs), reverse=True)
    chosen = recordings[: arguments.top_k]

    findings = []
    with (
        contextlib.closing(client.checker_for(request)) as checker,
        progress("validate", len(chosen)) as advance,
    ):
        for recording in chosen:
            finding = client.check(checker, request, recording)
            findings.append((recording, finding))
            problems += filter(None, [finding.problem])
            advance(f"{recording.name} {finding.verdict}")
    return report.outcome(request, findings, len(recordings) - len(chosen), problems)


def request_for(arguments: argparse.Namespace, variables: Mapping[str, Any]) -> Request:
    if arguments.metric is not None and (arguments.rtol, arguments.atol) != (None, None):
        raise BadInput("--metric", "it takes the place of --rtol and --atol; give one or the other")
    folder = Path(os.path.expanduser(arguments.folder))
    usual = (folder.parent if folder.is_file() else folder) / SCRIPTS_FOLDER
    generator, metric = (
        None if text is None else target_named(text, variables, Path.cwd())
        for text in (arguments.generator, arguments.metric)
    )
    return Request(
        scripts=Path(os.path.expanduser(arguments.scripts or usual)),
        backend=backend_named(arguments.backend, variables, Path.cwd()),
        baseline=arguments.baseline,
        device=arguments.device,
        repeats=arguments.repeats,
        seed=arguments.seed,
        rtol=arguments.rtol,
        atol=arguments.atol,
        generator=generator,
        metric=metric,
        timeout=arguments.timeout,
    )


def _device(word: str) -> torch.device:
    kind, colon, index = word.partition(":")
    if word == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not (index.isdecimal() and len(index) < 3)):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {word}")
    return torch.device("cuda", int(index or 0))


def _number(may_be_zero: bool) -> Callable[[str], float]:
    def number(word: str) -> float:
        if not 0 <= float(word) < math.inf or not (may_be_zero or float(word)):
            kind = "finite and not negative" if may_be_zero else "finite and positive"
            raise argparse.ArgumentTypeError(f"must be {kind}, not {word}")
        return float(word)

    return number
