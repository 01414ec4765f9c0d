"""Small notebooks behave the same with and without the magic. `check_cases.py` has the format."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def check(*arguments):
    command = [sys.executable, FOLDER / "check_cases.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("cases", sorted(FOLDER.glob("*.cases")), ids=lambda path: path.stem)
def test_cases(cases):
    check(cases)


def test_inductors_code_is_right_without_the_check_before_use():
    check(FOLDER / "numerics.cases", "--backend", "inductor", "--unchecked", "--joined")
