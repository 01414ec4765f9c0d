"""What a step asks of the host, with Triton's own compiler and launcher over a stub driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gpu import simulator

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not simulator.is_possible(), reason="needs Triton, and torch for CUDA 13")
def test_a_step_is_one_launch_with_one_wait_and_no_build(tmp_path):
    script, figures = ROOT / "benchmarks/gpu/host.py", tmp_path / "figures.json"
    command = [sys.executable, script, "--untimed", "--json", figures]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-4000:]
    # In come the batch, its labels and the changing numbers, and out goes the loss. One kernel
    # copies the results out.
    counts = {"graph_launches": 1, "kernel_launches": 1, "copies": 4, "waits": 1, "allocations": 11}
    assert json.loads(figures.read_text()) == counts | {"builds": 0, "compiles": 2}
