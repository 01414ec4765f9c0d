"""Every notebook runs, and shows what its text says it will."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"
SHOWN = {
    "quickstart": [
        r"(?s)epoch 7: .*epoch 7: .*[\d,]{3} hits.*A training step",
        r"(?s)(eager [\d.]+ ms, magpy [\d.]+ ms.*){4}",
        r"inductor +compiled",
    ],
    "training": [r"with 0 breaks", r"x eager's speed", r"inductor +compiled"],
    "breaks_and_misses": [
        r"\.item\(\)",
        r"breaks: 0",
        r"`x.dtype` was torch.float32, now torch.float64",
        r"(?s)graphs: 3.*graphs: 1",
    ],
    "pretrained": [r"4 shapes, 1 compile, 0 breaks", r"The cat sleeps. +A kitten"],
    "inside": [
        r"3 calls, 2 hits",
        r"training` was True, now False",
        r"tl\.load",
        r"\.target sm_90",
    ],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    if path.stem == "inside":
        pytest.importorskip("triton")
    command = [sys.executable, NOTEBOOKS / "execute.py", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for pattern in SHOWN[path.stem]:
        assert re.search(pattern, done.stdout), (pattern, done.stdout)
    assert "No graph runs uncompiled." in done.stdout and "uncompiled:" not in done.stdout


def test_binder_follows_repo2dockers_conventions():
    yaml = pytest.importorskip("yaml")
    binder = ROOT / "binder"
    packages = yaml.safe_load((binder / "environment.yml").read_text())["dependencies"]
    assert any(re.fullmatch(r"pytorch=.*=cpu.*", package) for package in packages)
    assert "g++" in (binder / "apt.txt").read_text().split()
    for script in ("postBuild", "start"):
        assert os.access(binder / script, os.X_OK)
        subprocess.run(["bash", "-n", binder / script], check=True)
    started = subprocess.run([binder / "start", "printenv", "OMP_NUM_THREADS"], capture_output=True)
    assert started.stdout == b"1\n"
