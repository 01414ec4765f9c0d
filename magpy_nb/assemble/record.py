"""A trace as a program: guards, backups, the graph, late guards, builds, and then effects."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.assemble.passes.branches import fold_branches, keep_gradients_for_exits
from magpy_nb.assemble.passes.graphs import Extracted, extract_graph
from magpy_nb.assemble.passes.guards import merge_guards
from magpy_nb.assemble.passes.updates import reread_totals
from magpy_nb.assemble.program import ProgramWriter
from magpy_nb.ir import default_device, torch_settings
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.sizes import WrongSizeError
from magpy_nb.ir.steps import Kind, Step, TensorStep, Trace, extent_of, gpu_of

_DATA = _C.class_entry(torch_compat.TensorBase, "data")


@dataclass(frozen=True, slots=True)
class Assembled:
    program: _C.Program
    # What each of the program's steps was, to explain a failure with.
    steps: list[Step]
    # Steps from here on come after the graph has started.
    guards_end: int
    graph: Graph | None
    graph_step: int | None
    # The same without copies of what the graph writes to, if nothing can fail after the graph.
    # It is for a function that, when it raises, has written nothing.
    without_backups: _C.Program | None
    example_inputs: list[torch.Tensor]
    # The free numbers at which the graph's checks are known to fail. A guard consults this.
    wrong_sizes: set[tuple[int, ...]] = field(default_factory=set)


def assemble(trace: Trace, tensors: dict[Step, torch.Tensor]) -> Assembled:
    writer = ProgramWriter(trace.frames)
    may_skip_backups = _writes_inputs(trace) and not trace.can_fail_late
    # On a GPU, an op past a wrong branch might assert, and that can't be taken back.
    must_stop = gpu_of((*tensors, *trace.steps)) is not None
    folded = fold_branches(trace.steps) if may_skip_backups or must_stop else None
    may_skip_backups &= folded is not None
    trace = replace(trace, steps=folded or trace.steps)
    keep_gradients_for_exits(trace.steps, are_branches_folded=may_skip_backups)
    steps = [step for step in merge_guards(trace.steps) if type(step) is not TensorStep]
    late = [step for step in steps if step.late]
    has_graph = any(
        type(step) is TensorStep and step.function.namespace != "mode" for step in trace.steps
    )
    extracted = extract_graph(trace, tensors) if has_graph else None
    if extracted is not None:
        trace = replace(trace, effects=reread_totals(trace.effects, trace.steps))
    if extracted is not None and extracted.graph.numbers:
        torch_compat.NUMBERS.require()

    _check_settings(writer, trace)
    if _may_make_nodes(trace, tensors):
        for name, is_off in torch_settings.AUTOGRAD_INTERCEPTORS.items():
            writer.check(_C.is_equal, Step(Kind.HOST, is_off, (), name), True)
    writer.add_all([step for step in steps if not step.late])
    result = Step(Kind.HOST, None, (trace.result,))
    for step in (*late, *trace.builds, *trace.effects, result):
        writer.prepare(step, late=False)
    wrong_sizes: set[tuple[int, ...]] = set()
    if extracted is not None:
        _check_memory(writer, extracted)
        _check_version_counters(writer, trace, tensors)
        _check_sizes(writer, extracted, wrong_sizes)
    guards_end, backups = len(writer.steps), []

    if extracted is not None:
        backups = _back_up(writer, extracted, tensors)
        for function, *arguments in trace.restores:
            writer.on_failure(function, *arguments)
        _run_graph(writer, extracted, trace.grad_enabled)
    writer.add_all((*late, *trace.builds))
    for step in (*trace.effects, result):
        writer.prepare(step, late=True)
    commit = len(writer.steps)
    writer.add_all(trace.effects)

    program = writer.finish(guards_end, commit, trace.result)
    if extracted is None:
        return Assembled(program, writer.steps, guards_end, None, None, None, [])
    examples = [tensors[step] for step in extracted.inputs]
    functions = [step.function for step in writer.steps]
    graph_step = next(at for at, called in enumerate(functions) if called is writer.graph_function)
    lean = None
    if may_skip_backups:
        lean = writer.finish(guards_end, commit, trace.result, without=backups)
    return Assembled(
        program, writer.steps, guards_end, extracted.graph, graph_step, lean, examples, wrong_sizes
    )


def assemble_guards(trace: Trace) -> _C.Program:
    """A program that only says whether the trace applies."""
    writer = ProgramWriter(trace.frames)
    # A mode would see the guards' own reads of tensors.
    writer.check(_C.is_falsy, Step(Kind.HOST, torch_compat.function_mode_count, ()))
    _check_default_device(writer, trace)
    writer.add_all([step for step in merge_guards(trace.steps) if not step.late])
    return writer.finish(len(writer.steps), len(writer.steps), None)


def _writes_inputs(trace: Trace) -> bool:
    nodes = (step for step in trace.steps if type(step) is TensorStep)
    return any(owner.kind is not Kind.TENSOR for node in nodes for owner in node.writes)


def _check_settings(writer: ProgramWriter, trace: Trace) -> None:
    for name, is_on in torch_settings.INTERCEPTORS.items():
        writer.check(_C.is_falsy, Step(Kind.HOST, is_on, (), name))
    _check_default_device(writer, trace)
    getters = torch_settings.getters(uses_cuda=True)
    settings = [(name, getters[name], value) for name, value in trace.settings]
    if not _may_autocast(trace):  # Asking for its dtype takes as long as several other guards.
        settings = [setting for setting in settings if not setting[0].endswith("autocast dtype")]
    for name, getter, value in [
        ("grad mode", torch.is_grad_enabled, trace.grad_enabled),
        *settings,
    ]:
        writer.check(_C.is_equal, Step(Kind.HOST, getter, (), name), value)


def _check_default_device(writer: ProgramWriter, trace: Trace) -> None:
    device = Step(Kind.HOST, default_device.aside, (), "default device")
    writer.check(_C.is_equal, device, trace.default_device)


def _may_make_nodes(trace: Trace, inputs: Iterable[Step]) -> bool:
    nodes = [step for step in trace.steps if type(step) is TensorStep]
    specs = (step.spec for step in (*inputs, *nodes) if step.spec is not None)
    return any(node.grad_enabled for node in nodes) and any(spec.requires_grad for spec in specs)


def _may_autocast(trace: Trace) -> bool:
    nodes = (step for step in trace.steps if type(step) is TensorStep)
    has_switch = any(node.function.namespace == "mode" for node in nodes)
    return has_switch or torch_settings.has_autocast(trace.settings)


def _check_memory(writer: ProgramWriter, extracted: Extracted) -> None:
    """Compiled code assumes that what it writes to is no part of another input."""
    graph, inputs, _ = extracted
    writer.add_all(inputs)
    if not graph.mutated or graph.overlapping or len(inputs) == 1:
        return
    ranges: list[Any] = []
    written = set(graph.mutated)
    for index in sorted(range(len(inputs)), key=lambda index: index not in written):
        address = Step(Kind.HOST, torch_compat.TensorBase.data_ptr, (inputs[index],))
        ranges += address, extent_of(inputs[index])
    writer.check(_C.are_disjoint, len(graph.mutated), *ranges)


def _check_version_counters(
    writer: ProgramWriter, trace: Trace, tensors: dict[Step, torch.Tensor]
) -> None:
    """Views of one tensor share a counter, so a write to one fails a pass that saved another.

    An input that fills its storage has no such neighbour, as it overlaps no other input.
    """
    nodes = [step for step in trace.steps if type(step) is TensorStep]
    passes = (at for at, node in enumerate(nodes) if node.function.namespace == "autograd")
    written = (owner for node in nodes[: max(passes, default=0)] for owner in node.writes)
    for step in dict.fromkeys(owner for owner in written if owner in tensors and not owner.varies):
        if (size := tensors[step].untyped_storage().nbytes()) == extent_of(step):
            storage = Step(Kind.HOST, torch_compat.TensorBase.untyped_storage, (step,))
            writer.check(
                _C.is_equal, Step(Kind.HOST, torch.UntypedStorage.nbytes, (storage,)), size
            )


def _check_sizes(writer: ProgramWriter, extracted: Extracted, wrong: set[Any]) -> None:
    graph, inputs, _ = extracted
    if graph.free_numbers:
        numbers = tuple(
            Step(Kind.HOST, getattr(torch_compat.TensorBase, method), (inputs[index], dim))
            for index, method, dim in graph.free_numbers
        )
        is_wrong = Step(
            Kind.HOST, operator.contains, (wrong, Step(Kind.HOST, _C.make_tuple, numbers))
        )
        writer.check(_C.is_falsy, is_wrong, note=WrongSizeError)


def _back_up(
    writer: ProgramWriter, extracted: Extracted, tensors: dict[Step, torch.Tensor]
) -> list[Step]:
    """Return the steps that are there for the inputs' sake."""
    graph, inputs, _ = extracted
    first = len(writer.steps)
    for step in (inputs[index] for index in graph.mutated):
        values = _copy(writer, step, tensors[step])
        version = (
            None
            if tensors[step].is_inference()
            else writer.call(_C.field, step, torch_compat.VERSION_FIELD)
        )
        writer.on_failure(_restore, step, values, version)
    backups = writer.steps[first:]
    for device in graph.random_devices:
        generator = torch_settings.default_generator(device)
        writer.on_failure(generator.set_state, writer.call(generator.get_state))
    return backups


def _copy(writer: ProgramWriter, step: Step, tensor: torch.Tensor) -> Step:
    """As bytes if it can be, since an optimiser has hundreds of tensors and a clone is slow."""
    if tensor.is_cpu and not step.varies and tensor.numel() and tensor.is_contiguous():
        address = writer.call(torch_compat.TensorBase.data_ptr, step)
        return writer.call(_C.bytes_at, address, extent_of(step))
    return writer.call(torch_compat.TensorBase.clone, writer.call(_C.field, step, _DATA))


def _restore(tensor: torch.Tensor, values: torch.Tensor | bytes, version: int | None) -> None:
    if isinstance(values, bytes):
        ctypes.memmove(tensor.data_ptr(), values, len(values))
    else:
        # An expanded dimension has one element in memory, and `copy_` refuses to write it twice.
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor.data[once] = values[once]
    if version is not None:
        torch_compat.set_version_counters((tensor,), (version,))


def _run_graph(writer: ProgramWriter, extracted: Extracted, grad_enabled: bool) -> None:
    graph, inputs, outputs = extracted
    switches = graph.grad_enabled != grad_enabled
    if switches:
        writer.on_failure(torch_compat.set_grad_enabled, grad_enabled)
        writer.call(torch_compat.set_grad_enabled, graph.grad_enabled)
    results = writer.call(writer.graph_function, *inputs)
    if switches:
        writer.call(torch_compat.set_grad_enabled, grad_enabled)
    for position, step in enumerate(outputs):
        writer.alias(step, writer.call(_C.item_at, results, position))
