"""A changing number, as a tensor, means what the Python number means."""

import math

import pytest
import torch
from compiler.comparing import build
from versions import needs_script

from magpy_nb.backends.fx_module import to_module, uncompiled
from magpy_nb.backends.inductor.tracing import trace
from magpy_nb.backends.symbols import Symbols
from magpy_nb.ir import numbers, torch_settings
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec

X, Y, MASK, N = Ref(0), Ref(1), Ref(2), Ref(5)
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)
VALUES = (0.1, -2.7, 0.0, 1e5, 1e300, -math.inf, math.nan, 3, 0, -2, 300, 2**40)


def call(name, *args, **kwargs):
    return Node(Op(*name.split(".")), args, kwargs, grad_enabled=False)


CALLS = [
    *(
        call(f"operator.{name}", *operands)
        for name in "add sub mul truediv pow lt le gt ge eq ne".split()
        for operands in ((X, N), (N, X))
    ),
    *(call(f"operator.i{name}", X, N) for name in "add sub mul truediv pow".split()),
    call("method.add_", X, Y, alpha=N),
    call("torch.sub", X, other=N, alpha=2),
    call("torch.mul", Y, N, out=X),
    call("torch.div", X, N, rounding_mode="floor"),
    call("method.addcmul_", X, Y, Y, value=N),
    call("torch.addcdiv", X, X, Y, value=N),
    call("method.lerp_", X, Y, N),
    call("torch.clamp", X, N, 2),
    call("method.clamp_", X, max=N),
    call("torch.clamp_min", X, N),
    call("torch.clamp_max", X, N),
    call("torch.where", MASK, N, X),
    call("torch.where", MASK, N, 0),
    call("method.where", X, MASK, N),
    call("method.fill_", X, N),
    call("method.masked_fill", X, MASK, N),
    call("torch.full", (2,), N),
    call("torch.full", (2,), fill_value=N, dtype=torch.int8),
    call("torch.full_like", X, N),
    call("torch.tensor", N),
    call("torch.tensor", [[N, 1], [2, N]], dtype=torch.float64),
    call("torch._foreach_add_", [X], [Y], alpha=N),
    call("torch._foreach_mul_", [X, Y], N),
    call("torch._foreach_mul_", [X, Y], [2.0, N]),
    call("torch._foreach_div_", [X, Y], [N, 2.0]),
    call("torch._foreach_addcdiv_", [X], [Y], [Y], [N]),
    call("torch._foreach_addcmul_", [X], [Y], [Y], value=N),
    call("torch._foreach_lerp_", [X], [Y], N),
    call("torch._foreach_maximum_", [X], N),
    call("torch._foreach_minimum_", [X], [N]),
]


def inputs_for(dtype, shape, value):
    x, y = torch.tensor([0.1, 2.3, 3.0]), torch.tensor([1.5, 4.2, 1.0])
    tensors = x.to(dtype), y.to(dtype), torch.tensor([True, False, True])
    vector = torch.tensor([value], dtype=torch.float64 if type(value) is float else torch.int64)
    return [*(tensor if shape else tensor[0].clone() for tensor in tensors), vector]


def graph_of(nodes, inputs):
    unpacking = call("method.tolist", Ref(3)), call("operator.getitem", Ref(4), 0)
    results = [Ref(6 + at) for at, node in enumerate(nodes) if not writes(node)]
    specs = tuple(map(TensorSpec.of, inputs))
    parts = specs, (*unpacking, *nodes), tuple(results)
    outputs = uncompiled(Graph(*parts, ()))(*(tensor.clone() for tensor in inputs))
    output_specs = tuple(map(TensorSpec.of, outputs))
    return Graph(*parts, output_specs, mutated=(0, 1), numbers=(3,), settings=torch_settings.read())


def writes(node):
    return numbers.is_in_place(node.op) or "out" in node.kwargs


def outcome(function, inputs):
    inputs = [tensor.clone() for tensor in inputs]
    try:
        with torch.no_grad():
            results = function(*inputs)
    except RuntimeError:
        return None
    return [*results, *inputs, torch.tensor([tensor._version for tensor in inputs])]


def assert_same(got, want, context):
    assert (got is None) == (want is None), context
    for ours, eagers in zip(got or (), want or (), strict=True):
        rtol = 2 * torch.finfo(eagers.dtype).eps if eagers.is_floating_point() else 0
        describe = f"{context}: {{}}".format
        torch.testing.assert_close(ours, eagers, rtol=rtol, atol=0, equal_nan=True, msg=describe)


@pytest.mark.parametrize("node", CALLS, ids=lambda node: node.op.name)
def test_types_values_and_errors_are_eagers(node):
    compared = 0
    for dtype, shape, kind in ((d, s, k) for d in DTYPES for s in (1, 0) for k in (float, int)):
        try:
            graph = graph_of([node], inputs_for(dtype, shape, kind(1)))
        except RuntimeError:
            continue  # eager refuses these types, so no graph has them
        module, eager = to_module(graph), uncompiled(graph)
        for value in (value for value in VALUES if type(value) is kind):
            inputs = inputs_for(dtype, shape, value)
            assert_same(outcome(module, inputs), outcome(eager, inputs), (dtype, shape, value))
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("inductor", torch.float64), ("inductor", torch.bfloat16), ("aot_eager", torch.float32)],
)
def test_no_value_is_compiled_in(compiler, backend, dtype):
    inputs = inputs_for(dtype, True, 0.5)
    graph = graph_of(sorted(CALLS, key=writes), inputs)
    made = build(compiler, graph, inputs, backend)
    assert made.cause is None, made.cause.message
    for value in (0.5, 0.3, 1.7):
        inputs = inputs_for(dtype, True, value)
        got, want = (outcome(f, inputs)[:-1] for f in (made.function, uncompiled(graph)))
        tolerances = {"rtol": 1e-12, "atol": 0} if dtype is torch.float64 else {}
        for ours, eagers in zip(got, want, strict=True):
            torch.testing.assert_close(ours, eagers, **(tolerances if ours.dtype is dtype else {}))
    assert outcome(made.function, inputs_for(dtype, True, 1e300)) is None


@needs_script
def test_script_declines_them(own_compiler):
    inputs = inputs_for(torch.float32, True, 0.5)
    made = build(own_compiler, graph_of(CALLS[:1], inputs), inputs, "script")
    assert made.cause.detail == "TorchScript can't take a number that changes"


def test_the_vector_goes_to_another_device_in_one_copy():
    inputs = inputs_for(torch.float32, True, 0.5)
    graph = graph_of(CALLS[:6], inputs)
    moved = [tensor.to("meta") for tensor in inputs[:3]] + inputs[3:]
    graph = Graph(**vars(graph) | {"inputs": tuple(map(TensorSpec.of, moved))})
    calls = trace(graph, to_module(graph), Symbols(graph)).module.graph.nodes
    assert sum("device" in node.kwargs for node in calls) == 1
