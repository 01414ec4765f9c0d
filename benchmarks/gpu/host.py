#!/usr/bin/env python3
"""What a steady step of mlp_train costs the host, over a driver whose kernels do nothing.

It needs no GPU. Eager's host time is that of the same step on tiny tensors on the CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import cells
import torch
from gpu import simulator

import magpy_nb
from magpy_nb.builds.compiler import Compiler
from magpy_nb.verify.rehearsal import Rehearsal

COUNTERS = ("graph_launches", "kernel_launches", "copies", "waits")
LIMITS = {"graph_launches": 1, "waits": 1, "builds": 0, "share_of_eager": 1 / 6}
# Step 0 prints, and so waits more often. Each run of the cell has that step once.
STEPS, ROUNDS = 100, 15
WARM_RUNS = 10  # That step has a graph of its own, which needs as many calls for its launch.
TINY = "X, y, bs, model = X[:, :2], y, 2, MLP(2, 2)\nopt = torch.optim.Adam(model.parameters())\n"
TINY += "sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=n_steps, eta_min=1e-5)"


def counts() -> dict[str, int]:
    driver = ctypes.CDLL(os.environ["LD_PRELOAD"])
    found = {name: ctypes.c_long.in_dll(driver, name).value for name in COUNTERS}
    return found | {"allocations": torch.cuda.memory_stats()["allocation.all.allocated"]}


def counts_of(run: Any, steps: int) -> dict[str, int]:
    run.__wrapped__.__globals__["n_steps"], before = steps, counts()
    run()
    return {name: count - before[name] for name, count in counts().items()}


def measure(is_timed: bool) -> dict[str, float]:
    import triton

    Compiler.checks_code, builds = False, []  # No result means anything here.
    Rehearsal.difference = lambda *_, **__: None
    triton.knobs.compilation.listener = lambda **event: builds.append(event)
    ours = cells.training_run("mlp_train", torch.device("cuda"), magpy_nb.compile(wait=True))
    with mock.patch.object(subprocess, "check_call", lambda *_, **__: builds.append("gcc")):
        for _ in range(WARM_RUNS):
            counts_of(ours, STEPS)
    short, long = (counts_of(ours, steps) for steps in (STEPS // 2, STEPS))
    found = {name: (long[name] - short[name]) / (STEPS // 2) for name in long}
    found |= {"builds": len(builds), "compiles": magpy_nb.stats().compiles}
    if not is_timed:
        return found
    eager: Any = cells.training_run("mlp_train", torch.device("cpu"), cells.ENGINES[cells.EAGER])
    exec(f"{TINY}\nn_steps = {STEPS}", eager.__globals__)
    rounds = [[seconds_of(run) for run in (eager, ours)] for _ in range(ROUNDS)]
    plain, jitted = (statistics.median(side) * 1e6 / STEPS for side in zip(*rounds, strict=True))
    share = statistics.median(second / first for first, second in rounds)
    return found | {"eager_us": plain, "magpy_us": jitted, "share_of_eager": share}


def seconds_of(run: cells.Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--untimed", action="store_true", help="only count")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if not simulator.is_possible():
        parser.error("this needs Triton, and torch for CUDA 13")
    if "TRITON_LIBCUDA_PATH" not in os.environ or "LD_PRELOAD" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            environment = simulator.stub_environment(Path(folder))
            return subprocess.run([sys.executable, *sys.argv], env=environment).returncode
    with contextlib.redirect_stdout(io.StringIO()):
        found = measure(is_timed=not options.untimed)
    missed = [name for name in LIMITS.keys() & found.keys() if found[name] > LIMITS[name]]
    missed += ["graph_launches"] * (not found["graph_launches"])
    for name, value in found.items():
        note = f"   missed: the goal is {LIMITS[name]:.3g}" if name in missed else ""
        print(f"{name.replace('_', ' '):20}{value:10.4g}{note}")
    if options.json:
        options.json.write_text(json.dumps(found))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
