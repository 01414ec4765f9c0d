"""The committed project installs outside its checkout, and runs the quickstart there."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wheel_from_sdist(folder):
    run("git", "clone", ROOT, "clone", cwd=folder)
    # With no flags, `build` makes the sdist, and then the wheel from that.
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_installed_package_runs_the_quickstart(source, tmp_path):
    """A wheel is installed and run with no compiler."""
    has_compiler = source is git_url
    env = {name: value for name, value in os.environ.items() if name not in ("CXX", "PYTHONPATH")}
    env["MAGPY_CACHE_DIR"] = str(tmp_path / "cache")
    env["PATH"] = env["PATH"] if has_compiler else str(tmp_path / "venv/bin")
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", source(tmp_path), cwd=tmp_path, env=env)

    # Borrow torch and the rest. An editable install is a .pth file, which doesn't come along.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = "import magpy_nb._C as c; print(c.__file__)"
    imported = run(python, "-c", where, cwd=tmp_path, env=env)
    assert Path(imported).is_relative_to(packages)

    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    output = run(
        python, "notebooks/execute.py", "notebooks/quickstart.ipynb", cwd=tmp_path, env=env
    )
    assert re.search(r"[\d,]{3} hits", output)
    assert ("inductor  compiled" if has_compiler else "no C++ compiler was found") in output
