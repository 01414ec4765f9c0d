#!/usr/bin/env python3
"""Hold the speed-up that the line under a cell reports against the one that is measured.

Each workload runs from empty caches, in two processes that take turns: plainly, and under %%magpy.
The compile worker is stopped during the plain runs, which it would slow. After a third of the time,
compiling is waited for, so that compiled code is covered too.

One run's time is noisy, so the runs are held against eager in groups: the first one, and then those
of each second. It fails unless nine figures in ten are within 20%, or if one claims a gain on runs
that lost by over 5%. Runs with no figure are counted, and are no failure.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from time_workloads import Engine

CLOSE, SHARE_CLOSE, LOSS = 1.2, 0.9, 0.95
GROUP_SECONDS = 1.0
REPORTED = "result = magpy_nb.stats().to_frame('cells').speed_up.iloc[-1] or float('nan')"


class Run(NamedTuple):
    eager: float
    magpy: float
    reported: float  # NaN where the line has no figure


class Figure(NamedTuple):
    reported: float
    measured: float

    @property
    def is_close(self) -> bool:
        return 1 / CLOSE <= self.reported / self.measured <= CLOSE

    @property
    def is_false_gain(self) -> bool:
        """The line rounds to one decimal."""
        return round(self.reported, 1) > 1 and self.measured < LOSS

    def __str__(self) -> str:
        mark = "!!" if self.is_false_gain else "" if self.is_close else "!"
        return f"{self.reported:.2f}/{self.measured:.2f}{mark}"


@contextlib.contextmanager
def without_worker(engine: Engine) -> Iterator[None]:
    running = []
    for child in psutil.Process(engine.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_STOPPED:
                child.suspend()
                running.append(child)
    try:
        yield
    finally:
        for child in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()


def sit(cells: dict[str, str], seconds: float, waits: bool) -> list[Run]:
    with contextlib.ExitStack() as stack:
        engines = []
        for name in ("eager", "magpy"):
            engine = Engine(name, cells, stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(engine.close)
            engine.run(engine.setup)
            engines.append(engine)
        eager, magpy = engines
        magpy.run("import pandas")
        runs: list[Run] = []
        while (spent := sum(run.eager + run.magpy for run in runs)) < seconds:
            if waits and spent > seconds / 3:
                magpy.run(magpy.settle)
                waits = False
            with without_worker(magpy):
                plain = eager.run(eager.work)
            jitted = magpy.run(magpy.work)
            magpy.run(REPORTED)
            runs.append(Run(plain, jitted, float(magpy.result)))
        return runs


def groups(runs: list[Run]) -> Iterator[list[Run]]:
    """Of the runs that have a figure."""
    first, later = runs[0], [run for run in runs[1:] if not math.isnan(run.reported)]
    if not math.isnan(first.reported):
        yield [first]
    count = max(int(sum(run.eager + run.magpy for run in later) / GROUP_SECONDS), 1)
    count = min(count, len(later))
    for at in range(count):
        yield later[at * len(later) // count : (at + 1) * len(later) // count]


def figure(group: list[Run]) -> Figure:
    seconds = sum(run.magpy for run in group)
    claimed = sum(run.reported * run.magpy for run in group)
    return Figure(claimed / seconds, sum(run.eager for run in group) / seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=12, help="of runs, for each workload")
    parser.add_argument("--no-wait", action="store_true", help="never wait for the compiler")
    options = parser.parse_args()
    print("Workload, runs with a figure, and reported/measured (! is off, !! is a false gain)")
    start, figures, shares, has_failed = time.monotonic(), [], [], False
    for path in options.files:
        parts = re.split(r"^# %% ([\w-]+)\n", path.read_text(), flags=re.MULTILINE)
        cells = dict(zip(parts[1::2], parts[2::2], strict=True))
        try:
            runs = sit(cells, options.seconds, not options.no_wait)
        except (RuntimeError, EOFError) as error:
            print(f"{path.stem:30}failed: {str(error) or 'a process died'}", flush=True)
            has_failed = True
            continue
        own, shown = list(map(figure, groups(runs))), sum(not math.isnan(r.reported) for r in runs)
        figures += own
        shares.append(shown / len(runs))
        whole = sum(run.eager for run in runs) / sum(run.magpy for run in runs)
        listed = " ".join(map(str, own)) or f"-/{whole:.2f}"
        print(f"{path.stem:30}{f'{shown}/{len(runs)}':>8}  {listed}", flush=True)
    close, false = sum(f.is_close for f in figures), sum(f.is_false_gain for f in figures)
    print(
        f"{close} of {len(figures)} figures are within 20%, and {false} claim a false gain. "
        f"{statistics.fmean(shares or [0]):.0%} of a workload's runs have a figure. "
        f"It took {time.monotonic() - start:.0f} s."
    )
    return int(has_failed or false > 0 or not figures or close < SHARE_CLOSE * len(figures))


if __name__ == "__main__":
    sys.exit(main())
