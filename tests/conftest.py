"""Every test runs strictly, with an empty session and a cache folder that is not the user's."""

import contextlib
import itertools
import math
import os
import pickle
import sys
import time
from pathlib import Path

import pytest

from magpy_nb.builds.compiler import Build, Compiler
from magpy_nb.capture.state import output
from magpy_nb.capture.tracer.monitor import Monitor
from magpy_nb.ir.reasons import Cause
from magpy_nb.policy import account
from magpy_nb.runtime import driver, graphs
from magpy_nb.runtime.session import session

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def strict_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGPY_STRICT", "1")
        patch.setenv("MAGPY_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield folder
        session.close()


@pytest.fixture(autouse=True)
def empty_session(strict_environment, tmp_path_factory):
    """With an empty disk cache too, so that what is compiled doesn't depend on earlier tests."""
    folder = tmp_path_factory.getbasetemp() / "caches" / str(next(_numbers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGPY_CACHE_DIR", str(folder))
        yield
    session.reset()


@pytest.fixture(autouse=True)
def patient_output(monkeypatch):
    """What is captured would otherwise depend on how long a test's ops take."""
    monkeypatch.setattr(output, "MAX_DELAY_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def ample_stake(request, monkeypatch):
    """What is captured would otherwise depend on how busy the machine is."""
    if "clock" not in request.fixturenames:
        monkeypatch.setattr(account, "STAKE_SECONDS", 3600)
        session.reset()


class Clock:
    """Moves when it is told to, and by these at each capture and each turn of plain Python."""

    now = capture_seconds = plain_seconds = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """In place of the one by which the JIT times itself."""
    made, real = Clock(), time.perf_counter
    for name, module in sys.modules.copy().items():
        is_ours = name == "time" or name.startswith("magpy_nb")
        if is_ours and vars(module).get("perf_counter") is real:
            monkeypatch.setattr(module, "perf_counter", made)

    def slowed(function, seconds):
        def run(*args):
            made.now += getattr(made, seconds)
            return function(*args)

        run.__code__ = run.__code__.replace(co_filename=driver.__file__)  # hidden, as ours are
        return run

    monkeypatch.setattr(driver, "run_plain", slowed(driver.run_plain, "plain_seconds"))
    monkeypatch.setattr(Monitor, "_begin", slowed(Monitor._begin, "capture_seconds"))
    session.reset()
    return made


@pytest.fixture
def slow_graphs(clock, monkeypatch):
    """Takes a function that gives a run's seconds from its inputs. No graph gets a schedule."""
    uncompiled = graphs.uncompiled

    def set_seconds(seconds_for):
        def slowed(graph, *_):
            def run(*inputs):
                clock.now += seconds_for(*inputs)
                return function(*inputs)

            function = uncompiled(graph)
            return run

        monkeypatch.setattr(graphs, "uncompiled", slowed)
        monkeypatch.setattr(graphs.SharedGraph, "eager_tier", None)

    return set_seconds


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
