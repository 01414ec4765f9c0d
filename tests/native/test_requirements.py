"""An unsupported interpreter is refused in plain words, and an untested torch is mentioned."""

import sysconfig

import pytest
import torch

import magpy_nb
from magpy_nb.requirements import check_requirements, mention_untested_torch


def test_free_threaded_build_is_refused(monkeypatch):
    check_requirements()
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: name == "Py_GIL_DISABLED")
    with pytest.raises(ImportError, match="with the GIL, and this one is free-threaded"):
        check_requirements()


def test_windows_is_pointed_to_wsl(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="Install it in WSL"):
        patch.setattr("sys.platform", "win32")
        check_requirements()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("version", "lines"), [("2.16.1+cpu", 0), ("2.17.0a0", 1), ("3.0.0", 1)])
def test_an_untested_torch_is_mentioned_once(version, lines, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", version)
    mention_untested_torch.cache_clear()
    check_requirements()
    for _ in range(2):
        magpy_nb.compile(torch.sin)
    printed = capsys.readouterr().err
    assert printed.count("\n") == printed.count(f"and this is {version}.") == lines
