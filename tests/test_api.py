"""`compile`, `stats` and importing the package."""

import copy
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import counts
from torch import nn
from versions import OUR_BACKENDS

import magpy_nb

jit = magpy_nb.compile(backend="eager", wait=True)
x = torch.linspace(-1, 1, 12).reshape(4, 3)


def scale(t: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    """Scale a sine."""
    return t.sin() * by


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.register_buffer("offset", torch.ones(2))
        self.gain = 2.0

    def forward(self, t):
        return self.layer(t) * self.gain + self.offset

    def train(self, mode=True):
        super().train(mode)
        self.layer.eval()
        return self


def python(source, **options):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, **options)


def test_function_misses_then_hits():
    compiled = jit(scale)
    for _ in range(3):
        assert compiled(x, by=3.0).equal(scale(x, by=3.0))
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}


def test_function_keeps_its_name_doc_and_signature():
    compiled = magpy_nb.compile(scale)
    assert (compiled.__name__, compiled.__doc__) == ("scale", "Scale a sine.")
    assert inspect.signature(compiled) == inspect.signature(scale)


def test_method():
    class Scaler:
        by = 3.0

        @jit
        def apply(self, t):
            return t * self.by

    for _ in range(2):
        assert Scaler().apply(x).equal(x * 3)
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_wrappers_share_one_cache():
    jit(scale)(x)
    jit(scale)(x)
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


@torch.no_grad()
def test_nested_compiled_calls_are_one_graph():
    net, inner = jit(Net()), jit(scale)
    outer = jit(lambda t: inner(net(t)).sum())
    first, second = outer(x), outer(x)
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}
    assert first == second == scale(net(x)).sum()


def test_fullgraph():
    def detour(t):
        return torch.from_numpy(t.sin().numpy() + 1).cos()

    with pytest.raises(magpy_nb.GraphBreakError):
        magpy_nb.compile(detour, backend="eager", fullgraph=True)(x)


def test_bad_arguments():
    with pytest.raises(ValueError, match=", ".join(OUR_BACKENDS)):
        magpy_nb.compile(backend="nope")
    with pytest.raises(TypeError, match="got str"):
        magpy_nb.compile("eager")
    with pytest.raises(TypeError, match="Net is a class"):
        magpy_nb.compile(Net)


@torch.no_grad()
def test_module_forwards_attributes_and_leaves_the_original_plain():
    net = Net()
    names = set(vars(net))
    compiled = jit(net)
    assert isinstance(compiled, nn.Module)
    assert compiled.layer is net.layer
    assert inspect.signature(compiled.forward) == inspect.signature(net.forward)
    compiled.gain = 5.0
    assert net.gain == 5.0
    for _ in range(2):
        assert compiled(x).equal(net(x))
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}
    assert (type(net), set(vars(net))) == (Net, names)


def test_module_methods_use_the_originals_overrides_and_stay_compiled():
    compiled = jit(Net())
    assert compiled.double().train() is compiled
    assert (compiled.training, compiled.layer.training) == (True, False)
    assert compiled.offset.dtype == torch.float64


def test_container_is_indexed_and_iterated():
    layers = nn.Sequential(Net(), nn.ReLU())
    compiled = jit(layers)
    assert (len(compiled), compiled[0], list(compiled)) == (2, layers[0], list(layers))
    assert jit(Net())


def test_state_dict_keys_are_the_originals():
    plain, parent = nn.Sequential(Net()), nn.Sequential(jit(Net()))
    assert list(parent[0].state_dict()) == list(plain[0].state_dict())
    assert list(dict(parent.named_parameters())) == list(dict(plain.named_parameters()))
    parent.load_state_dict(plain.state_dict())
    torch.testing.assert_close(parent.state_dict(), plain.state_dict())


def test_module_trains_like_the_original():
    plain = Net()
    compiled = jit(copy.deepcopy(plain))
    for model in (plain, compiled):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@torch.no_grad()
def test_copy_of_a_module_is_independent_and_compiled(clone):
    compiled = jit(Net())
    twin, expected = clone(compiled), compiled(x)
    compiled.layer.weight.zero_()
    assert twin(x).equal(expected)
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_stats_is_a_snapshot():
    compiled = jit(scale)
    compiled(x)
    before = magpy_nb.stats()
    compiled(x)
    assert (before.hits, before.to_frame("regions").hits.sum()) == (0, 0)
    assert magpy_nb.stats().to_frame("regions").hits.sum() == 1
    with pytest.raises(ValueError, match="cells, regions, misses, breaks, graphs"):
        before.to_frame("hits")


def test_one_graph_under_two_backends_counts_once():
    for backend in (lambda graph, inputs: graph, lambda graph, inputs: graph.forward):
        magpy_nb.compile(scale, backend=backend, wait=True)(x)
    assert (magpy_nb.stats().graphs, magpy_nb.stats().compiles) == (1, 2)


def test_public_names():
    assert sorted(magpy_nb.__all__) == "GraphBreakError compile graphs reset stats wait".split()


def test_import_and_load_ext_leave_heavy_packages_alone():
    done = python("""
import sys, magpy_nb
heavy = {"IPython", "ipywidgets", "pandas", "torch._dynamo", "torch._inductor"}
print(heavy & set(sys.modules))
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_line_magic("load_ext", "magpy_nb")
print(heavy & set(sys.modules))
""")
    assert done.stdout == "set()\n{'IPython'}\n", done.stderr


@pytest.mark.parametrize(
    ("pretend", "message"),
    [
        ("sys.version_info = (3, 10, 0)", "needs CPython 3.11 to 3.15, and this is cpython 3.10"),
        (
            "sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu')",
            "needs torch 2.11 or newer, and this is 2.9.1+cpu",
        ),
    ],
)
def test_unsupported_versions_are_named(pretend, message):
    assert (
        f"ImportError: magpy_nb {message}"
        in python(f"import sys, types; {pretend}; import magpy_nb").stderr
    )


def test_unbuilt_checkout_says_how_to_build(tmp_path):
    package = Path(magpy_nb.__file__).parent
    shutil.copytree(package, tmp_path / "magpy_nb", ignore=shutil.ignore_patterns("*.so"))
    assert "native extension is not built" in python("import magpy_nb", cwd=tmp_path).stderr
