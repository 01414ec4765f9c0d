"""The committed project installs outside its checkout, and runs the quickstart there."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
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
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", source(tmp_path), cwd=tmp_path)

    # Borrow torch and the rest. An editable install is a .pth file, which doesn't come along.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    imported = run(python, "-c", "import magpy_nb._C as c; print(c.__file__)", cwd=tmp_path)
    assert Path(imported).is_relative_to(packages)

    notebooks = ROOT / "notebooks"
    output = run(python, notebooks / "execute.py", notebooks / "quickstart.ipynb", cwd=tmp_path)
    assert "inductor  compiled" in output
