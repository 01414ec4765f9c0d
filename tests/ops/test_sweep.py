"""A seeded slice of `make test-ops`."""

import re
import subprocess
import sys
from pathlib import Path


def test_a_slice_of_the_operators_in_every_variant():
    command = [sys.executable, "-m", "ops.sweep", "--slice", "12", "--verbose"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls, compiled = map(int, re.search(r"(\d+) calls: (\d+) compiled", done.stdout).groups())
    assert calls > 100 and compiled > calls / 4, done.stdout


def test_a_slice_of_the_operators_from_schedules():
    command = [sys.executable, "-m", "ops.schedules", "--slice", "12"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls, scheduled = map(int, re.search(r"(\d+) calls: (\d+) scheduled", done.stdout).groups())
    assert calls > 100 and scheduled > calls / 2, done.stdout
