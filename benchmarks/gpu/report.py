#!/usr/bin/env python3
"""Test and time magpy_nb on this machine's GPU, and write a report in Markdown as results come.

It needs no network and no IPython. `make gpu-report` puts tests/ on the path, for the models.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import sittings
import steady
import torch
from cells import EAGER, ENGINES, PEERS, TRAINING
from models.families import FULL_SIZE

TESTS = Path(__file__).parents[2] / "tests/gpu/on_device"
CORES = len(os.sched_getaffinity(0))
PARTS = ("tests", "sittings", "steady")
# Of the whole time: the most that the tests may take, each sitting's work, and the steady timings.
TESTS_SHARE, SITTING_SHARE, TIMING_SHARE = 0.25, 1 / 44, 0.13
LOST = "it died, or ran out of time"


class Child:
    def __init__(self, serve: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=serve, args=(*arguments, far_end))
        self._process.start()
        far_end.close()

    def answer(self, until: float) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll(max(until - time.time(), 0)):
                return self._pipe.recv()
        self.close()
        return LOST

    def ask(self, question: Any, until: float) -> Any:
        with contextlib.suppress(OSError):
            self._pipe.send(question)
        return self.answer(until)

    def close(self) -> None:
        self._process.kill()


class Report:
    def __init__(self, file: TextIO, device: torch.device, seconds: float) -> None:
        self.has_failed = False
        self._file, self._device, self._seconds = file, device, seconds
        self._deadline = time.time() + seconds

    def write(self, *lines: str) -> None:
        for file in self._file, sys.stdout:
            print(*lines, sep="\n", file=file, flush=True)

    def write_row(self, *cells: object) -> None:
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        self.write(f"| {' | '.join(texts)} |")

    def write_header(self, title: str, *columns: str) -> None:
        self.write("", f"### {title}", "")
        self.write_row(*columns)
        self.write("|---" * len(columns) + "|")

    def run_tests(self) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        if importlib.util.find_spec("xdist"):  # Each of its processes has a compile worker.
            command += ["--numprocesses", str(max(min(CORES, 16) * 3 // 4, 1))]
        settings = {
            "MAGPY_TEST_DEVICE": str(self._device),
            "OMP_NUM_THREADS": "1",
            "COLUMNS": "200",
        }
        log = Path(self._file.name).with_suffix(".log")
        with log.open("w", encoding="utf-8") as file:
            tests = subprocess.Popen([*command, TESTS], env=os.environ | settings, stdout=file)
            # After an interrupt, pytest reports on the tests that have run.
            for ending, seconds in (
                (signal.SIGINT, TESTS_SHARE * self._seconds),
                (signal.SIGKILL, 10),
            ):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    tests.wait(seconds)
                tests.send_signal(ending)
        lines = log.read_text(encoding="utf-8").splitlines() or ["none has run"]
        lines[-1] += ", and no time for the rest" * (tests.wait() not in (0, 1))
        failures = [f"- {line}" for line in lines if line.startswith(("FAILED", "ERROR"))]
        self.write("", f"Tests: {lines[-1]}.", *failures)
        self.has_failed |= bool(failures) or tests.returncode not in (0, 2)

    def time_sittings(self, names: Sequence[str]) -> None:
        seconds, until = SITTING_SHARE * self._seconds, self._deadline
        title = f"A sitting of {seconds:.0f} s of eager's work"
        self.write_header(title, "Workload", "first run", "third", "whole", "last fifth")
        pairs = {
            name: [Child(sittings.serve, name, self._device, is_ours) for is_ours in (False, True)]
            for name in names
        }
        for child in (child for pair in pairs.values() for child in pair):
            child.answer(until)
        for name, (plain, jitted) in pairs.items():
            eager = plain.ask(seconds, until)
            ours = jitted.ask(len(eager), until) if eager != LOST else LOST
            self.write_row(name, *[LOST] if ours == LOST else sittings.gains(eager, ours))
            self.has_failed |= ours == LOST
            plain.close(), jitted.close()

    def time_steady_runs(self, names: Sequence[str]) -> None:
        ready_by = self._deadline - TIMING_SHARE * self._seconds
        tuning = multiprocessing.get_context("spawn").RLock()
        children = {
            name: Child(steady.serve, name, self._device, ready_by, tuning) for name in names
        }
        for child in children.values():  # One that is out of time needs a moment to say so.
            child.answer(ready_by + TIMING_SHARE * self._seconds / 5)
        self.write_header("Steady speed", "", "eager, ms", *list(ENGINES)[1:])
        rows: dict[str, steady.Row] = {}
        remarks: dict[str, list[str]] = {}
        for name, child in children.items():
            answer = child.ask(None, self._deadline)
            while answer is not None:
                row, times, notes = (name, {EAGER: LOST}, {}) if answer == LOST else answer
                for engine, note in notes.items():
                    remarks.setdefault(note, []).append(f"{row} ({engine})")
                rows[row], eager = times, times[EAGER]
                gains = [_gain(times, engine) or "" for engine in list(ENGINES)[1:]]
                self.write_row(row, 1000 * eager if isinstance(eager, float) else "", *gains)
                answer = None if answer == LOST else child.answer(self._deadline)
            child.close()
        self._write_means(rows)
        self._write_remarks(rows, remarks)

    def _write_means(self, rows: dict[str, steady.Row]) -> None:
        """Over the rows that every engine has, so that they compare."""
        for label, is_training in ("training", True), ("models", False):
            group = [times for row, times in rows.items() if (row in TRAINING) is is_training]
            whole = [times for times in group if all(_gain(times, one) for one in ENGINES)]
            if whole:
                gains = ([_gain(times, one) for times in whole] for one in list(ENGINES)[1:])
                title = f"**Geometric mean, {label}** ({len(whole)} full rows)"
                self.write_row(title, "", *map(statistics.geometric_mean, gains))

    def _write_remarks(self, rows: dict[str, steady.Row], remarks: dict[str, list[str]]) -> None:
        for row, times in rows.items():
            for engine, why in times.items():
                if isinstance(why, str):
                    remarks.setdefault(why, []).append(f"{row} ({engine})")
                    self.has_failed |= engine not in PEERS and why != steady.NO_TIME
        self.write("", *(f"- {why}: {', '.join(places)}" for why, places in remarks.items()))


def _gain(times: steady.Row, engine: str) -> float:
    eager, seconds = times[EAGER], times.get(engine)
    return eager / seconds if isinstance(eager, float) and isinstance(seconds, float) else 0.0


def main() -> int:
    choices = [*TRAINING, *FULL_SIZE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=440, help="the limit for the whole run")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-report.md"))
    options = parser.parse_args()
    is_gpu = options.device.type == "cuda"
    if is_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU. To try this script without one, give --device cpu")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with (
        options.output.open("w", encoding="utf-8") as file,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
    ):
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, MAGPY_CACHE_DIR=cache, MAGPY_STRICT="1")
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")
        report = Report(file, options.device, options.seconds)
        card = torch.cuda.get_device_name(options.device) if is_gpu else "No GPU"
        versions = f"torch {torch.__version__} and Python {platform.python_version()}"
        report.write(f"{card}, with {CORES} CPU cores, {versions}.")
        if "tests" in options.parts:
            report.run_tests()
        if "sittings" in options.parts and (names := [n for n in options.only if n in TRAINING]):
            report.time_sittings(names)
        if "steady" in options.parts:
            report.time_steady_runs(options.only)
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
