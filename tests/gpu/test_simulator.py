"""With no GPU, the tests of on_device/ run on a simulated one. They are skipped otherwise."""

import subprocess
import sys
from pathlib import Path

import pytest
from gpu import simulator


@pytest.mark.skipif(not simulator.is_possible(), reason="needs Triton, and torch for CUDA 13")
def test_on_a_simulated_gpu(tmp_path):
    folder = Path(__file__).with_name("on_device")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", folder]
    command += ["-k", "not cudnn"]
    environment = simulator.environment(tmp_path) | {"MAGPY_TEST_DEVICE": "cuda"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert " passed" in run.stdout and " skipped" not in run.stdout
