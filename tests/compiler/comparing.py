"""Compile a function's graph, and hold the result against the function itself."""

import torch
from compiler.recording import record, version

from magpy_nb.backends.choice import resolve_backend

EXACT = ("strides", "requires_grad", "random state", "bumps")


def build(compiler, graph, inputs, backend="inductor"):
    with torch.set_grad_enabled(graph.grad_enabled):
        made = compiler.request(graph, resolve_backend(backend), inputs, lambda _: None)
    compiler.wait(made)
    return made


def compiled(compiler, function, *arguments, backend="inductor"):
    """The graph's function, which takes the arguments and then the other tensors that are used."""
    made = build(compiler, *record(function, *arguments), backend)
    assert made.cause is None, made.cause.message
    return made.function


def cause(compiler, function, *arguments, backend="inductor"):
    made = build(compiler, *record(function, *arguments), backend)
    assert made.function is None
    return made.cause


def check(compiler, function, *arguments, backend="inductor", exact=EXACT, **tolerances):
    """Run twice each way, since a compiled function does more on its first call."""
    graph, inputs = record(function, *arguments)
    made = build(compiler, graph, inputs, backend)
    assert made.cause is None, made.cause.message
    for seed in (1, 2):
        want = observe(lambda: function(*arguments), graph, inputs, seed)
        with torch.set_grad_enabled(graph.grad_enabled):
            got = observe(lambda: made.function(*inputs), graph, inputs, seed)
        for name in exact:
            assert got[name] == want[name], name
        for name in ("outputs", "inputs"):
            torch.testing.assert_close(got[name], want[name], equal_nan=True, **tolerances)
        own = [out for out in got["outputs"] if not out.requires_grad]
        assert len(storages(*own, *inputs)) == len(own) + len(storages(*inputs))
        for output in own:  # the next call must not see this
            output.zero_()
    return made.function


def observe(run, graph, inputs, seed):
    """All that a call changes. The inputs get their values back."""
    saved = {index: inputs[index].detach().clone() for index in graph.mutated}
    versions = list(map(version, inputs))
    torch.manual_seed(seed)
    result = run()
    outputs = [] if result is None else [result] if torch.is_tensor(result) else list(result)
    seen = {
        "outputs": outputs,
        "strides": [output.stride() for output in outputs],
        "requires_grad": [output.requires_grad for output in outputs],
        "inputs": [tensor.detach().clone() for tensor in inputs],
        "bumps": [version(tensor) - old for tensor, old in zip(inputs, versions, strict=True)],
        "random state": torch.get_rng_state().tolist(),
    }
    for index, value in saved.items():
        inputs[index].data.copy_(value)
    return seen


def torch_calls(function, inputs, suffix):
    """The ops whose names end so, among those that a call leaves to torch."""
    with torch.profiler.profile() as profiler:
        function(*inputs)
    return [event.name for event in profiler.events() if event.name.endswith(suffix)]


def storages(*tensors):
    return {tensor.untyped_storage()._cdata for tensor in tensors}
