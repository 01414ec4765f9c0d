"""Every test runs strictly, with an empty session and a cache folder that is not the user's."""

import itertools
import sys

import pytest

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def strict_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGPY_STRICT", "1")
        patch.setenv("MAGPY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield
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


@pytest.fixture
def unchecked(monkeypatch):
    """Inductor's code is used as it is, for tests that look for its faults themselves."""
    monkeypatch.setattr("magpy_nb.compiler.builds.Compiler.checks_code", False)
