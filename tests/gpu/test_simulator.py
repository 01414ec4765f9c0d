"""With no GPU, the tests of on_device/ run on a simulated one. They are skipped otherwise."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu import simulator

pytestmark = pytest.mark.skipif(
    not simulator.is_possible(), reason="needs Triton, and torch for CUDA 13"
)


def test_on_a_simulated_gpu(tmp_path):
    folder = Path(__file__).with_name("on_device")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", folder]
    command += ["-k", "not cudnn"]
    environment = simulator.environment(tmp_path) | {"MAGPY_TEST_DEVICE": "cuda"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert " passed" in run.stdout and " skipped" not in run.stdout


def test_a_slice_of_the_operators_as_cuda_graphs(tmp_path):
    command = [sys.executable, "-m", "ops.schedules", "--device", "cuda", "--slice", "30"]
    command += ["--variants", "float32", "in-place"]
    run = subprocess.run(
        command, env=simulator.environment(tmp_path), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr[-2000:]
    assert int(re.search(r"(\d+) scheduled", run.stdout)[1]) >= 20
