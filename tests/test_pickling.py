"""What `compile` returns is pickled and copied as the original is, and stays compiled."""

import copy
import functools
import inspect
import io
import os
import pickle
import subprocess
import sys
import weakref

import cloudpickle
import pytest
import torch
from harness import counts
from torch import nn

import magpy_nb

x = torch.linspace(-1, 1, 3)

SOURCE = """
import functools, os, torch, magpy_nb
from torch import nn
jit = magpy_nb.compile(backend="eager", wait=True, fullgraph=True)

def scale(t, by=2.0):
    if by is None:
        return (t.sin(), os.getpid(), t.cos())
    return t.sin() * by

@jit
def decorated(t, by=2.0): return scale(t, by)

def rebound(t, by=2.0, again=True): return rebound(t, by, False) if again else scale(t, by)
rebound = jit(rebound)

def recursive(t, by=2.0, again=True): return renamed(t, by, False) if again else scale(t, by)
renamed = jit(recursive)

class Scaler:
    def __call__(self, t, by=2.0): return scale(t, by)
    def plain(self, t, by=2.0): return scale(t, by)
    @jit
    def decorated(self, t, by=2.0): return scale(t, by)
    def patched(self, t, by=2.0): return scale(t, by)
    @staticmethod
    def static(t, by=2.0): return scale(t, by)
Scaler.patched = jit(Scaler.patched)

class Net(nn.Module):
    def forward(self, t, by=2.0): return scale(t, by)

holder = Net()
holder.forward = jit(holder.forward)
"""
TARGETS = [
    *"jit(scale) decorated rebound renamed jit(jit(scale)) jit(decorated)".split(),
    *"jit(Scaler()) jit(Scaler().plain) jit(Scaler.static) jit(functools.partial(scale))".split(),
    *"Scaler().decorated Scaler().patched jit(Net()) jit(Net()).forward holder.forward".split(),
]
# Each must give the right value, hit, and still refuse a break.
CHECK = """
import pytest
x = torch.linspace(-1, 1, 3)
def check(function):
    magpy_nb.reset()
    for _ in range(3):
        assert function(x).equal(x.sin() * 2)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.graphs, stats.breaks) == (2, 1, 0)
    assert stats.to_frame("graphs").backend.tolist() == ["eager"]
    with pytest.raises(magpy_nb.GraphBreakError):
        function(x, None)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "pickled.py").write_text(SOURCE + CHECK)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("pickled")
    del sys.modules["pickled"]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def cloudpickled(value):
    return pickle.loads(cloudpickle.dumps(value))


def python(source, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", source], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("clone", [pickled, cloudpickled, saved, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("target", TARGETS)
def test_a_clone_is_compiled_with_the_same_options(module, target, clone):
    original = eval(target, vars(module))
    module.check(original)
    module.check(clone(original))


@pytest.mark.parametrize("clone", [pickled, cloudpickled, copy.copy, copy.deepcopy])
def test_a_function_that_has_its_name_is_its_own_clone(module, clone):
    assert clone(module.decorated) is module.decorated
    assert clone(module.rebound) is module.rebound


def test_cloudpickle_sends_those_of_a_notebook_to_a_process_that_has_none(tmp_path):
    targets = ", ".join([*TARGETS, "jit(lambda t, by=2.0: scale(t, by))"])
    send = f"""
import cloudpickle
targets = [{targets}]
for target in targets: check(target)
open("sent", "wb").write(cloudpickle.dumps([cloudpickle.dumps(target) for target in targets]))
"""
    python(SOURCE + CHECK + send, tmp_path)
    receive = 'for sent in pickle.load(open("sent", "rb")): check(pickle.loads(sent))'
    python("import pickle, torch, magpy_nb" + CHECK + receive, tmp_path)


def test_a_rebound_name_is_compiled_where_the_module_leaves_it_plain(module):
    plain = module.scale
    module.scale = module.jit(plain)
    sent = pickle.dumps(module.scale)
    module.scale = plain
    module.check(pickle.loads(sent))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.by = torch.tensor(2.0)
        self.forward = magpy_nb.compile(self.forward)

    def forward(self, t):
        return t * self.by


def test_a_compiled_method_goes_with_its_object():
    original = Gain()
    original.forward.note = "kept"
    model, method = copy.deepcopy(original), copy.deepcopy(original.forward)
    model.by.fill_(3)
    original.by.fill_(4)
    assert model(x).equal(x * 3) and method(x).equal(x * 2) and original(x).equal(x * 4)
    assert model.forward.note == "kept"
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}


def test_a_shallow_copy_of_a_module_shares_its_parameters_alone():
    compiled = magpy_nb.compile(nn.Linear(3, 3))
    other = copy.copy(compiled).eval()
    assert other.weight is compiled.weight and compiled.training and not other.training


def test_attributes_that_were_set_on_it_are_pickled(module):
    module.scale.unpicklable = lambda: None
    compiled = module.jit(module.scale)
    compiled.note = "kept"
    assert pickled(compiled).note == "kept"


@pytest.mark.parametrize("target", TARGETS)
def test_called_from_a_region_it_is_part_of_its_graph(module, target):
    inner = eval(target, vars(module))
    module.check(module.jit(lambda t, by=2.0: inner(t * 1, by)))


@pytest.mark.parametrize("call", ["net.forward(t * 1, by)", "scaler.patched(t * 1, by)"])
def test_looked_up_in_a_region_it_is_part_of_its_graph(module, call):
    names = {"net": module.jit(module.Net()), "scaler": module.Scaler()}
    module.check(module.jit(eval(f"lambda t, by=2.0: {call}", names)))


def test_it_passes_for_the_original_and_keeps_no_cycle(module):
    assert inspect.isfunction(module.decorated)
    compiled = module.jit(module.scale)
    assert inspect.getsource(compiled) == inspect.getsource(module.scale)
    assert inspect.getfullargspec(compiled) == inspect.getfullargspec(module.scale)
    assert not hasattr(module.jit(torch.sin), "__signature__")
    assert functools.wraps(compiled)(lambda: None).__qualname__ == "scale"
    scaler = module.Scaler()
    compiled, alive = module.jit(scaler.plain), weakref.ref(scaler)
    del compiled, scaler
    assert alive() is None
