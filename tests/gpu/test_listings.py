"""Graphs that were captured on the CPU become code for GPUs, on a machine that has none."""

import importlib.util
import re
import subprocess
import sys

import pytest
import torch
from gpu import programs
from torch import nn

import magpy_nb
from magpy_nb.backends.cuda import engine

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
CPU = torch.device("cpu")


def last_graph(step, **options):
    step = magpy_nb.compile(step, backend="eager", wait=True, **options)
    for call in range(3):
        step(call)
    assert magpy_nb.stats().hits and not magpy_nb.stats().breaks
    return magpy_nb.graphs()[-1]


@needs_triton
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_every_kernel_compiles_to_a_cubin(name, target):
    graph = last_graph(programs.PROGRAMS[name](CPU), dynamic=name == "dynamic batch")
    ptx, source = graph.ptx(target), graph.source(target=target)
    kernels = graph._listings[target].kernels
    assert set(kernels) == set(re.findall(r"(\w+)\.run\(", source)) != set()
    assert (
        source.count("@triton.jit\ndef triton_") == ptx.count(f".target {target}") == len(kernels)
    )
    assert all(kernel.cubin.startswith(b"\x7fELF") for kernel in kernels.values())
    assert "device_assert" not in source and "__assertfail" not in ptx
    assert bool(re.search(r"\bs\d+\b", source)) == (name == "dynamic batch")
    if name in ("training", "rollback"):
        updates = source.partition("= commit(")[2]
        assert ".run(" in updates and "empty_strided" not in updates


@needs_triton
def test_a_graph_with_a_history_literals_and_autocast():
    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.Tanh())

    def step(call):
        x = torch.tensor([1.0, 2, 3, 4]).to("cpu") + torch.ones(2, 4, device=CPU).cpu()
        with torch.autocast("cpu", torch.bfloat16):
            return net(x).softmax(-1)

    source = last_graph(step).source("sm_90")
    assert "@triton.jit" in source and "bf16" in source


@needs_triton
def test_a_recurrent_layer_and_a_draw_with_no_tensor():
    lstm = nn.LSTM(4, 4)
    step = torch.no_grad()(lambda call: lstm(torch.normal(0.0, 1.0, (2, 1, 4)))[0].exp())
    assert "@triton.jit" in last_graph(step).source("sm_90")


def test_the_default_target_is_the_graphs_own_device():
    graph = last_graph(lambda call: torch.arange(9.0).sin().cumsum(0))
    assert 'extern "C"' in graph.source() and "def call(" in graph.source()
    assert graph.key in magpy_nb.stats().to_frame("graphs")["key"].tolist()
    assert re.fullmatch(r"<graph \w{8}: 3 operations, at .*py, line \d+, in <lambda>>", repr(graph))


def test_each_graph_is_listed_once_until_a_reset():
    assert magpy_nb.graphs() == []
    for backend in ("eager", lambda module, _: module):
        for function in (lambda x: x.sin(), lambda x: x.cos()):
            step = magpy_nb.compile(function, backend=backend, wait=True)
            step(torch.ones(2)), step(torch.ones(2))
    assert len(magpy_nb.graphs()) == 2
    magpy_nb.reset()
    assert magpy_nb.graphs() == []


def test_bad_requests(monkeypatch):
    graph = last_graph(lambda call: torch.ones(4).as_strided((2,), (2,)) * 2)
    for target in ("sm90", "cuda", "sm_35", 90, "sm_90\n"):
        with pytest.raises(ValueError, match="unknown target"):
            graph.source(target)
    with pytest.raises(ValueError, match="PTX is for a GPU"):
        graph.ptx("cpu")
    with pytest.raises(RuntimeError, match=r"no code for cpu: .*as_strided"):
        graph.source()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="pip install triton"):
        graph.source("sm_90")


@needs_triton
def test_the_callers_process_is_left_as_it_was():
    script = """if True:
        import sys, torch, magpy_nb
        before = torch.cuda.get_device_properties, torch.cuda.current_device
        magpy_nb.compile(lambda x: x.sin() * 2, backend="eager")(torch.ones(3))
        assert "@triton.jit" in magpy_nb.graphs()[0].source("sm_90")
        assert before == (torch.cuda.get_device_properties, torch.cuda.current_device)
        assert not {"triton", "torch._inductor"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_our_walk_of_autograds_graph_gives_torchs_gradients(monkeypatch, create_graph):
    x, bias, unused = (torch.randn(size, requires_grad=True) for size in ((3, 4), 4, 2))

    def gradients():
        h = (x + bias.double()).tanh()
        first, second = h.chunk(2, 1)
        loss = (first * h.softmax(1)[:, :2]).sum() + x.max(1).values.sum()
        options = {"create_graph": create_graph, "allow_unused": True}
        found = torch.autograd.grad(loss, (x, bias, h, second, unused), **options)
        return found, create_graph and torch.autograd.grad(found[0].square().sum(), bias)

    wanted = gradients()
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", engine.run_backward)
    torch.testing.assert_close(gradients(), wanted)
