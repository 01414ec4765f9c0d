"""Choosing a backend, and those that compile in the kernel's process."""

import pytest
import torch
from compiler.comparing import build, cause, check, compiled
from compiler.programs import PROGRAMS
from compiler.recording import record
from versions import OUR_BACKENDS, SCRIPT, needs_script

from magpy_nb.backends.choice import backend_names, resolve_backend
from magpy_nb.ir.reasons import Reason


def as_it_is(module, example_inputs):
    return module


def runs_it_first(module, example_inputs):
    module(*example_inputs)
    return module.forward


@pytest.mark.parametrize("backend", ["eager", SCRIPT, as_it_is])
@pytest.mark.parametrize("name", PROGRAMS)
def test_same_as_eager(own_compiler, name, backend):
    check(own_compiler, *PROGRAMS[name](), backend=backend)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_backend_of_torch_compile(own_compiler, name):
    # By how much version counters move is up to that backend.
    exact = "strides", "requires_grad", "random state"
    check(own_compiler, *PROGRAMS[name](), backend="aot_eager", exact=exact)


@pytest.mark.parametrize("backend", ["eager", SCRIPT, "aot_eager", as_it_is])
def test_gradients_flow(own_compiler, backend):
    x = torch.randn(4, requires_grad=True)
    (y,) = compiled(own_compiler, lambda x: x.sin().sum(), x, backend=backend)(x)
    y.backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_names_start_with_ours():
    names = backend_names()
    assert names[: len(OUR_BACKENDS)] == OUR_BACKENDS
    assert len(set(names)) == len(names)
    assert "cudagraphs" in names


def test_a_name_registered_later_is_found(own_compiler):
    modules = []

    @torch._dynamo.register_backend(name="registered_by_a_test")
    def backend(module, example_inputs):
        modules.append(module)
        return module

    check(own_compiler, torch.sin, torch.randn(3), backend="registered_by_a_test")
    assert [node.target for node in modules[0].graph.nodes][1:-1] == [torch.sin]


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=f"'inducter'; choose from {', '.join(OUR_BACKENDS)}"):
        resolve_backend("inducter")


def test_neither_name_nor_callable():
    with pytest.raises(TypeError, match="not int"):
        resolve_backend(3)


def test_callables_are_told_apart_by_identity():
    class Tool:
        __hash__ = None

        def __call__(self, module, example_inputs):
            return module

    def eager(module, example_inputs):
        return module

    tool = Tool()
    choices = [tool, tool, tool.__call__, tool.__call__, Tool(), eager, "eager", "eager"]
    assert len(set(map(resolve_backend, choices))) == 5


@pytest.mark.parametrize("backend", [SCRIPT, runs_it_first])
def test_compiling_leaves_no_mark(own_compiler, backend):
    x = torch.ones(3)
    graph, inputs = record(lambda x: x.add_(torch.rand(3)).sum(), x)
    state, version = torch.get_rng_state(), x._version
    assert build(own_compiler, graph, inputs, backend).function is not None
    assert (x.tolist(), x._version) == ([1, 1, 1], version)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_backend_that_raises_is_declined(own_compiler):
    def broken(module, example_inputs):
        torch.set_grad_enabled(False)
        raise NotImplementedError("no sines here\nand more")

    why = cause(own_compiler, torch.sin, torch.randn(3), backend=broken)
    assert (why.reason, why.detail) == (Reason.NOT_COMPILABLE, "NotImplementedError: no sines here")
    assert torch.is_grad_enabled()


def test_a_backend_that_returns_nothing_is_declined(own_compiler):
    why = cause(own_compiler, torch.sin, torch.randn(3), backend=lambda module, inputs: None)
    assert why.message == "the backend can't compile it: it returned NoneType, not a callable"


def test_a_result_of_the_wrong_type_raises(own_compiler):
    x = torch.randn(3)
    function = compiled(own_compiler, torch.sin, x, backend=lambda *_: lambda x: (x.double(),))
    with pytest.raises(TypeError, match=r"output 0 is float64\[3\] on cpu .*, not float32\[3\]"):
        function(x)


def test_shared_and_misplaced_results_are_copied(own_compiler):
    def careless(module, example_inputs):
        return lambda x: (x, x.T.contiguous().T, torch.cat([x, x])[2:])

    check(own_compiler, lambda x: (x * 1, x + 0, x - 0), torch.randn(2, 3), backend=careless)


@needs_script
def test_script_declines_a_switch_of_grad_mode(own_compiler):
    def run(x):
        with torch.no_grad():
            scale = x.norm()
        return x / scale

    why = cause(own_compiler, run, torch.randn(3, requires_grad=True), backend="script")
    assert why.detail == "TorchScript can't switch grad mode"
