"""Imports go one way, type-only ones included."""

import ast
import graphlib
from pathlib import Path

import magpy_nb

ROOT = Path(magpy_nb.__file__).parent
# Each may import those before it.
LAYERS = """
    _C collector errors requirements interrupts policy torch_compat ir
    capture.code capture.state capture.autograd capture.values capture.tensors capture.natives
    capture.objects capture.models capture.tracer
    assemble backends verify builds report runtime wrappers api tools notebook __main__
""".split()
# A trace is all that passes from capture to these.
COMPILER = ("assemble", "backends", "verify", "builds")


def modules():
    for path in ROOT.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        yield ".".join(part for part in parts if part != "__init__"), path


def imports():
    """By module. The package itself, whose names are the public ones, is left out."""
    paths = dict(modules())
    found = {name: set() for name in paths if name}
    for name, imported in found.items():
        for node in ast.walk(ast.parse(paths[name].read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("magpy_nb"):
                source = node.module.removeprefix("magpy_nb").lstrip(".")
                for alias in node.names:
                    inner = f"{source}.{alias.name}".lstrip(".")
                    imported.add(inner if inner in paths else source)
        imported -= {"", name}
    return found


def layer(module):
    return next((one for one in LAYERS if f"{module}.".startswith(f"{one}.")), None)


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert len(order) > 300


def test_a_layer_imports_only_earlier_ones():
    edges = [(user, used) for user, all_used in imports().items() for used in all_used]
    upward = [edge for edge in edges if LAYERS.index(layer(edge[1])) > LAYERS.index(layer(edge[0]))]
    assert edges and not upward


def test_the_compiler_knows_nothing_of_capture():
    for user, all_used in imports().items():
        if layer(user) in COMPILER:
            assert not [used for used in all_used if used.startswith("capture")], user
