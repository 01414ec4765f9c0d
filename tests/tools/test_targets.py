"""Finding what the user has named."""

import sys
import types

import pytest
import torch

from magpy_nb.tools.command import BadInput
from magpy_nb.tools.targets import target_named


def find_target(name, variables, folder):
    return target_named(name, variables, folder).load()


def test_a_module_and_a_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert find_target("torch.nn:functional.gelu", {}, tmp_path) is torch.nn.functional.gelu
    assert find_target("model.head", {"model": types.SimpleNamespace(head=3)}, tmp_path) == 3


def test_a_file_sees_its_neighbours_and_hides_no_module(tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/neighbour_of_random.py").write_text("width = 4")
    (tmp_path / "nets/random.py").write_text("from neighbour_of_random import width\nseen = []")
    path, random = sys.path.copy(), sys.modules["random"]
    assert find_target("nets\\random.py:width", {}, tmp_path) == 4
    find_target("nets/random.py:seen", {}, tmp_path).append(1)
    assert find_target("nets/random.py:seen", {}, tmp_path) == []
    assert sys.path == path and sys.modules["random"] is random


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model", "there is no variable 'model'; give package.module:name"),
        ("absent.py:f", "there is no file .*absent.py"),
        ("no_such_package:f", "No module named 'no_such_package'"),
        ("torch:no_such_name", "no attribute 'no_such_name'"),
        ("leaves.py:f", "leaves.py:f: it can't be loaded: SystemExit: 3"),
    ],
)
def test_a_name_that_leads_nowhere(name, cause, tmp_path):
    (tmp_path / "leaves.py").write_text("raise SystemExit(3)")
    with pytest.raises(BadInput, match=cause):
        find_target(name, {}, tmp_path)
