import types

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from magpy_nb.backends.autograd import backward, tails
from magpy_nb.backends.autograd.split import split
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.backends.inductor.lowering import traceable_module
from magpy_nb.builds.client import Worker
from magpy_nb.builds.compiler import Compiler


@pytest.fixture(scope="session")
def compiler():
    """Shared, so that Inductor's worker starts once."""
    shared = Compiler()
    yield shared
    shared.close()


@pytest.fixture
def own_compiler():
    own = Compiler()
    yield own
    own.close()


@pytest.fixture(autouse=True)
def seeded(unchecked):
    """These tests compare compiled code with eager themselves."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def plans(plans_with_tails, monkeypatch):
    monkeypatch.setattr(tails, "MAX_CALLS", 0)
    return plans_with_tails


@pytest.fixture
def plans_with_tails(monkeypatch):
    """Plans are made in this process, and their graphs run uncompiled. That is much quicker."""
    made = []
    # With no GPU, torch 2.11 keeps a pointer into the first thread that uses fake tensors.
    with FakeTensorMode():
        pass

    def compile_here(worker, graph):
        plan = split(graph, traceable_module(graph)) if graph.histories else None
        made.extend([plan] if plan else [])
        return types.SimpleNamespace(
            plan=plan,
            load=lambda g, on_error: torch.no_grad()(uncompiled(g)),
            size_test=lambda: lambda sizes: True,
        )

    monkeypatch.setattr(Worker, "compile", compile_here)
    return made


@pytest.fixture
def rebuilds(monkeypatch):
    calls, rebuild = [], backward.rebuild
    monkeypatch.setattr(backward, "rebuild", lambda *args: calls.append(1) or rebuild(*args))
    return calls
