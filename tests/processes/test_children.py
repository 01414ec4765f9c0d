"""Which child processes start a compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

METHODS = ("fork", "spawn", "forkserver")


def outcomes(*cases):
    """For each case of children.py: hits, the graphs' states, and compilers."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("children.py"), *cases]
    output = subprocess.check_output(command, env=environment, timeout=900)
    return list(json.loads(output).values())


def test_a_loaders_workers_are_plain_python():
    cases = [*(f"loader {method}" for method in METHODS), "loader fork wait"]
    *cold, warm = outcomes(*cases, "loader fork warm")
    assert cold == [[0, [], 0]] * 4
    assert (warm[0], warm[2]) == (0, 0)


def test_a_pools_workers_replay_and_start_no_compiler():
    cases = [*(f"pool {method}" for method in METHODS), "executor fork", "parallel loky"]
    *cold, warm = outcomes(*cases, "pool fork warm")
    assert cold == [[3, ["compiling"], 0]] * 5
    assert (warm[0], warm[2]) == (4, 0)


def test_a_pools_worker_compiles_what_it_waits_for_and_the_next_loads_it():
    assert outcomes("pool fork wait", "pool fork") == [[3, ["compiled"], 1], [3, ["compiled"], 0]]


def test_a_rank_starts_its_compiler():
    for hits, _, started in outcomes("rank fork", "rank spawn"):
        assert (hits, started) == (3, 1)
