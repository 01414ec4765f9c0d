"""Every test runs strictly, with an empty session and a cache folder that is not the user's."""

import contextlib
import itertools
import math
import os
import pickle
import sys
from pathlib import Path

import pytest

from magpy_nb.builds.compiler import Build, Compiler
from magpy_nb.capture.state import output
from magpy_nb.ir.reasons import Cause

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def strict_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGPY_STRICT", "1")
        patch.setenv("MAGPY_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield folder
        if module := sys.modules.get("magpy_nb.runtime.session"):
            module.session.close()


@pytest.fixture(autouse=True)
def empty_session(strict_environment, tmp_path_factory):
    """With an empty disk cache too, so that what is compiled doesn't depend on earlier tests."""
    folder = tmp_path_factory.getbasetemp() / "caches" / str(next(_numbers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGPY_CACHE_DIR", str(folder))
        yield
    if module := sys.modules.get("magpy_nb.runtime.session"):
        module.session.reset()


@pytest.fixture(autouse=True)
def patient_output(monkeypatch):
    """What is captured would otherwise depend on how long a test's ops take."""
    monkeypatch.setattr(output, "MAX_DELAY_SECONDS", math.inf)


@pytest.fixture
def unchecked(monkeypatch):
    """Inductor's code is used as it is, for tests that look for its faults themselves."""
    monkeypatch.setattr(Compiler, "checks_code", False)


@pytest.fixture(autouse=True)
def dropped(strict_environment, empty_session):
    """Why the check has dropped code. That hides a miscompile, so it fails the test.

    A test that expects some takes them out of this list.
    """
    causes, seen, note_verdict = [], set(), Build.note_verdict

    def note(build, entry, cause):
        if cause is not None:
            causes.append(cause)
            seen.add(cause)
        note_verdict(build, entry, cause)

    # Kernels and other subprocesses leave their verdicts in these.
    folders = Path(os.environ["MAGPY_CACHE_DIR"]), strict_environment
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Build, "note_verdict", note)
        yield causes
    causes += [cause for folder in folders for cause in _take_verdicts(folder) if cause not in seen]
    assert not causes, f"compiled code was dropped: {[cause.message for cause in causes]}"


def _take_verdicts(folder):
    for path in folder.glob("code-*/*.graph"):
        with contextlib.suppress(Exception):  # Some tests damage entries.
            content = pickle.loads(path.read_bytes()[32:]) if path.is_file() else None
            if isinstance(content, Cause):
                path.unlink()
                yield content
