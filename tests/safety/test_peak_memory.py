"""A slice of the memory benchmark: real cells, default flags, and the process's own peak."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "memory.py"


@pytest.mark.inductor
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "cell", ["unrolled loop", "rebinding", "zero_grad after forward", "checkpointed"]
)
def test_each_stage_is_within_the_promise(cell):
    command = sys.executable, BENCHMARK, "-k", cell, "--megabytes", "100"
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " hits" in run.stdout and " 0 hits" not in run.stdout and " 0 of " not in run.stdout
