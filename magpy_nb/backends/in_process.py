"""The backends that compile in the kernel's own process, while the caller waits."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.choice import Backend
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend
from magpy_nb.backends.fx_module import (
    GraphFunction,
    autocast_kept,
    switches_grad_mode,
    to_module,
    uncompiled,
)
from magpy_nb.backends.outputs import conforming, copy_with_strides
from magpy_nb.interrupts import open_to_signals, whole_imports
from magpy_nb.ir import generators
from magpy_nb.ir.graph import CHECKPOINT, Graph


def compile_in_process(
    graph: Graph, backend: Backend, example_inputs: Sequence[torch.Tensor]
) -> GraphFunction:
    if backend.is_eager:
        return uncompiled(graph)
    compile_module = _compile_function(graph, backend)
    module = to_module(graph)
    runs = _count_runs(module) if graph.is_dynamic else []
    if graph.has_own_generator:
        _refuse_tracing(module)
    examples = trial_inputs(graph, example_inputs)
    with trying_out(graph), blaming_the_backend(), whole_imports():
        compiled = open_to_signals(compile_module)(module, examples)
    if not callable(compiled):
        raise DeclinedError(f"it returned {type(compiled).__name__}, not a callable")
    if runs:
        raise DeclinedError("it traces a graph at one set of sizes")
    return conforming(open_to_signals(compiled), graph.output_specs, keeps_free_strides=True)


def trial_inputs(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [_stand_in(one) if index in graph.mutated else one for index, one in enumerate(inputs)]


@contextlib.contextmanager
def trying_out(graph: Graph) -> Iterator[None]:
    """A run of the graph within this leaves no mark, even if it fails half way."""
    with (
        torch.set_grad_enabled(torch.is_grad_enabled()),
        autocast_kept(),
        _random_state_kept(graph),
    ):
        yield


def _count_runs(module: fx.GraphModule) -> list[None]:
    """A list that is no longer empty once the module has run."""
    runs: list[None] = []

    def note_run() -> None:
        runs[:] = [None]

    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(note_run)
    module.recompile()
    return runs


def _refuse_tracing(module: fx.GraphModule) -> None:
    """A trace would take a generator's state for a constant."""

    def refuse_tracing() -> None:
        if torch_compat.dispatch_mode_count() or torch_compat.is_script_tracing():
            raise DeclinedError("it draws from a Generator, which can't be traced")

    first, *_ = module.graph.find_nodes(op="call_function", target=generators.resume)
    with module.graph.inserting_before(first):
        module.graph.call_function(refuse_tracing)
    module.recompile()


def _compile_function(graph: Graph, backend: Backend) -> Callable[..., Any]:
    # Another compiler would merge or drop the ops that move the generator's state.
    if any(node.op == CHECKPOINT and node.args[1] for node in graph.nodes):
        raise DeclinedError("a checkpointed block draws random numbers")
    if backend.function is not None:
        return backend.function
    if graph.overlapping:
        raise DeclinedError("it writes to an input that shares memory with another")
    if backend.name != "script":
        return torch_compat.registered_backend(backend.name)
    namespaces = {node.op.namespace for node in graph.nodes}
    if "autograd" in namespaces:
        raise DeclinedError("TorchScript can't trace a backward pass")
    if "function" in namespaces:
        raise DeclinedError("TorchScript can't trace a custom Function")
    if "recomputation" in namespaces:
        raise DeclinedError("TorchScript can't trace a checkpoint")
    if "mode" in namespaces:
        raise DeclinedError("TorchScript can't switch autocast")
    if any(node.op.name.startswith("_fused") for node in graph.nodes):
        raise DeclinedError("TorchScript would leave out a fused update")
    if graph.is_dynamic:
        raise DeclinedError("TorchScript can't take sizes that change")
    if graph.numbers:
        raise DeclinedError("TorchScript can't take a number that changes")
    if switches_grad_mode(graph) and any(spec.requires_grad for spec in graph.inputs):
        raise DeclinedError("TorchScript can't switch grad mode")
    return _script


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that allows the same writes: one of a non-leaf is no leaf either."""
    with torch.set_grad_enabled(not tensor.is_leaf):
        return copy_with_strides(tensor, tensor.stride()).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _random_state_kept(graph: Graph) -> Iterator[None]:
    """A backend may run the graph, or draw numbers of its own."""
    devices = {spec.device for spec in graph.inputs}.union(graph.random_devices)
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in accelerators:
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _script(module: fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
    """TorchScript by tracing, which is exact here: a graph has no control flow."""
    torch_compat.required(torch_compat.script_optimiser)
    for node in list(module.graph.nodes):
        if node.target in (torch.tensor, torch.as_tensor, "new_tensor", "new"):
            _copy_literal(node)
    output = module.graph.output_node()
    outputs: Any = output.args[0]
    # TorchScript drops unused ops, even those that draw random numbers or raise.
    unused = [node for node in module.graph.nodes if node.op.startswith("call") and not node.users]
    output.args = ((*outputs, *unused),)
    module.recompile()

    def tensors_of(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = torch_compat.leaves(module(*inputs))
        # The tracer wants at least one result.
        return (*(leaf for leaf in found if isinstance(leaf, torch.Tensor)), torch.empty(0))

    # A tensor that is passed twice would be traced as one input.
    distinct = [
        tensor.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.clone()
        for tensor in examples
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch_compat.script_trace(tensors_of, tuple(distinct), check_trace=False)
    count = len(outputs)

    def run(*inputs: torch.Tensor) -> Any:
        # The optimiser merges equal results and hoists factories. The casts are in the trace.
        with torch_compat.script_optimiser(False), torch_compat.autocast_disabled():
            return traced(*inputs)[:count]

    return run


def _copy_literal(node: fx.Node) -> None:
    """The tracer keeps a literal as one constant, which every call would share."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(_copy_if_new, (node, node.all_input_nodes))
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def _copy_if_new(result: torch.Tensor, arguments: list[torch.Tensor]) -> torch.Tensor:
    return result if any(result is argument for argument in arguments) else result.clone()
