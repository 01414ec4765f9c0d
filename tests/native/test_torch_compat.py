"""Every private name of torch's is found in `torch_compat`, and we can do without each."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import Pair

import magpy_nb
from magpy_nb import torch_compat
from magpy_nb.ir import torch_settings

PACKAGE = Path(magpy_nb.__file__).parent
PATHS = list(dict.fromkeys(torch_compat.PATHS))
WHOLE = {"hits": 2, "graphs": 1, "breaks": 0}
PLAIN = {"hits": 0, "graphs": 0, "breaks": 0}
# The features that each of the script's programs needs, besides those that all do.
NEEDS = {"inference": ["FUNCTIONS"], "training": ["BACKWARD", "NUMBERS"], "history": ["HISTORY"]}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = Path(__file__).with_name("without_a_name.py")
    folders = os.pathsep.join(map(str, (PACKAGE.parent, script.parents[1])))
    command = [sys.executable, script, tmp_path_factory.mktemp("bytecode"), *PATHS]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": folders}
    )
    assert done.returncode == 0, done.stderr
    return {found.pop("path"): found for found in map(json.loads, done.stdout.splitlines())}


def test_this_torch_has_all_that_any_feature_needs():
    features = [one for one in vars(torch_compat).values() if type(one) is torch_compat.Feature]
    assert features and not [name for feature in features for name in feature.missing]


@pytest.mark.parametrize("path", PATHS)
def test_a_missing_name_costs_only_its_features(path, outcomes):
    """The script has compared each program with eager, under MAGPY_STRICT=1."""
    outcome = outcomes[path]
    assert "error" not in outcome, outcome["error"]
    features = set(outcome.pop("features"))
    for program, counts in outcome.items():
        reasons = counts.pop("reasons")
        is_named = any(f"has no torch.{path}" in reason for reason in reasons)
        lost = features & {"REPLAY", "COMPILING", "INDUCTOR", *NEEDS[program]}
        if lost & {"REPLAY", "NUMBERS"}:
            assert counts == PLAIN and is_named
        elif lost & {"BACKWARD", "FUNCTIONS"}:
            assert counts["hits"] and counts["breaks"] and is_named
        elif lost:
            assert counts == WHOLE and is_named
        elif features:
            assert counts == WHOLE and not reasons
        else:
            assert counts == WHOLE or (counts["hits"] and counts["breaks"] and reasons)


def test_a_setting_that_cannot_be_read_leaves_no_record(monkeypatch):
    gone = torch_compat.Missing("torch._C._get_flash_sdp_enabled")
    monkeypatch.setitem(torch_settings.ATTENTION_SETTINGS, "flash attention", gone)
    attention = "def run(): return F.scaled_dot_product_attention(x[None], x[None], x[None])"
    Pair(attention).run().expect(**PLAIN)
    (reason,) = magpy_nb.stats().to_frame("regions").reason
    assert reason == "this version of torch has no torch._C._get_flash_sdp_enabled"
    Pair("def run(): return x.sin()").run().expect(**WHOLE)


def test_a_name_in_a_slow_module_is_missing_in_the_same_way():
    for module, path in (("_no_such_module", "name"), ("nn", "Linear._no_such_name")):
        with pytest.raises(torch_compat.MissingError, match=f"torch.{module}"):
            torch_compat.load(module, path)


def test_guards_call_torchs_natives_directly():
    assert torch_settings.SETTINGS["mkldnn"] is torch._C._get_mkldnn_enabled
    assert (
        torch_settings.INTERCEPTORS["a torch dispatch mode"] is torch._C._len_torch_dispatch_stack
    )


LOOKUP = re.compile(
    r"(torch_compat\.)?torch_module\(|torch_compat\.(find|load)\("
    r"|(getattr\(torch[\w.]*, |vars\(torch[\w.]*\)\[)'_[^_]"
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_attributes():
    """Of the objects of torch's that pass through our code."""
    leaf = torch.ones(1, requires_grad=True)
    samples = [leaf, leaf.untyped_storage(), leaf.exp().grad_fn, torch.ops.aten.add.Tensor]
    samples += [torch.autograd.Function, torch.nn.Module()]
    return {name for sample in samples for name in dir(sample) if is_private(name)} | {"_orig_mod"}


def private_uses(tree, attributes):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node).partition(".")[0]
            if root in ("torch", "aten") or (node.attr in attributes and root != "self"):
                yield node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*filter(None, [getattr(node, "module", None)]), alias.name]
                first, *rest = ".".join(parts).split(".")
                if first == "torch" and any(map(is_private, rest)):
                    yield node
        elif isinstance(node, ast.Call | ast.Subscript) and LOOKUP.match(ast.unparse(node)):
            yield node


def test_no_private_name_is_used_anywhere_else():
    attributes = private_attributes()
    sources = [path for path in PACKAGE.rglob("*.py") if "torch_compat" not in path.parts]
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {ast.unparse(node)}"
        for path in sources
        for node in private_uses(ast.parse(path.read_text()), attributes)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._x",
        "t._version",
        "from torch.utils import _pytree",
        "vars(torch)['_C']",
        "torch_module('a')",
    ],
)
def test_such_a_use_would_be_seen(source):
    assert list(private_uses(ast.parse(source), private_attributes()))
