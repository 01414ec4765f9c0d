"""What is used of Inductor's private parts, and the hooks into its scheduler."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx

from magpy_nb.torch_compat import torch_module
from magpy_nb.trace.specs import TensorSpec

PRODUCT_CALLS = ("extern_kernels.mm", "extern_kernels.addmm", "extern_kernels.bmm")


@dataclass(frozen=True, slots=True)
class GeneratedCode:
    """A Python module that defines `call`, with its kernels' sources in strings."""

    source: str
    constants: dict[str, torch.Tensor]
    inputs: int
    outputs: int
    # The inputs that are written to only by the tasks that were put last.
    written_last: frozenset[int]
    # For each of `PRODUCT_CALLS`, by the name of its `out`: the operands, then the result.
    # A size or stride that is symbolic is text.
    products: dict[str, tuple[TensorSpec, ...]]
    # The inputs that are 0-d tensors on the CPU, which a Triton kernel takes as numbers.
    host_scalars: frozenset[str]


@dataclass(slots=True, eq=False)
class Task:
    """A loop or a call that Inductor is about to schedule."""

    calls_torch: bool
    is_elementwise: bool
    written_inputs: frozenset[int]
    # Every task that has to come first, directly or not.
    ancestors: set[Task]


# Given the tasks in order, chooses those that go last. That must include all that depend on them.
ChooseLast = Callable[[Sequence[Task]], set[Task]]


class _Generated(BaseException):
    """Stops Inductor before it builds anything. Inductor would wrap an `Exception`."""


def generate_code(
    module: fx.GraphModule, fakes: Sequence[torch.Tensor], choose_last: ChooseLast, divider: Any
) -> GeneratedCode:
    """Functionalise and decompose `module`, and run Inductor as far as source code.

    A call of the op `divider` goes between the tasks that `choose_last` picks and the others.
    """
    written_last: set[int] = set()

    def stop_at_source(lowering: Any) -> None:
        source = lowering.codegen()[0].value
        counts = len(lowering.graph_input_names), len(lowering.graph_outputs)
        raise _Generated(
            GeneratedCode(
                source,
                dict(lowering.constants),
                *counts,
                frozenset(written_last),
                _products(lowering),
                frozenset(filter(lowering.is_unspec_arg, _tensor_inputs(lowering))),
            )
        )

    lowering_class = torch_module("_inductor.graph").GraphLowering
    # Without this, a graph that computes nothing would never reach code generation.
    calls_something = mock.patch.object(torch_module("_dynamo.utils"), "count_calls", lambda _: 1)
    stops = mock.patch.object(lowering_class, "compile_to_module", stop_at_source)
    try:
        with (
            calls_something,
            stops,
            _second_writes_unfused(),
            _host_scalars_kept(),
            _divided(choose_last, divider, written_last),
        ):
            torch_module("_inductor.compile_fx").compile_fx(module, list(fakes))
    except _Generated as generated:
        code: GeneratedCode = generated.args[0]
        return code
    raise RuntimeError("Inductor generated no code")


def _tensor_inputs(lowering: Any) -> list[str]:
    tensor_class = torch_module("_inductor.ir").TensorBox
    return [name for name, one in lowering.graph_inputs.items() if isinstance(one, tensor_class)]


def _products(lowering: Any) -> dict[str, tuple[TensorSpec, ...]]:
    def number(size: Any) -> Any:
        simple = lowering.sizevars.simplify(size)
        return int(simple) if getattr(simple, "is_number", True) else str(simple)

    def spec(buffer: Any) -> TensorSpec:
        shape, stride = (
            tuple(map(number, one)) for one in (buffer.get_size(), buffer.get_stride())
        )
        return TensorSpec(shape, stride, buffer.get_dtype(), buffer.get_device(), False)

    return {
        call.get_name(): tuple(map(spec, (*call.inputs, call)))
        for call in lowering.operations
        if getattr(call, "python_kernel_name", "") in PRODUCT_CALLS
    }


@contextlib.contextmanager
def _divided(choose_last: ChooseLast, divider: Any, written_last: set[int]) -> Iterator[None]:
    scheduler_class = torch_module("_inductor.scheduler").Scheduler
    fuse, can_fuse = scheduler_class.fuse_nodes, scheduler_class.can_fuse
    finish_order = scheduler_class.process_grouped_nodes
    last_names: set[str] = set()

    def is_last(node: Any) -> bool:
        return node.get_first_name() in last_names

    def choose_and_fuse(scheduler: Any, nodes: list[Any]) -> Any:
        tasks = _tasks(scheduler, nodes)
        last = choose_last(list(tasks))
        last_names.update(name for task in last for name in tasks[task].get_operation_names())
        written_last.update(*(task.written_inputs for task in last))
        written_last.difference_update(*(task.written_inputs for task in tasks.keys() - last))
        return fuse(scheduler, nodes)

    def can_fuse_on_one_side(scheduler: Any, one: Any, other: Any, *args: Any, **kw: Any) -> bool:
        return is_last(one) == is_last(other) and bool(can_fuse(scheduler, one, other, *args, **kw))

    def rank(node: Any) -> int:
        if is_last(node):
            return 2
        operation = node.node
        # A call's result is picked out of it by a node of its own.
        calls = [operation, *getattr(operation, "inputs", ())]
        return any(getattr(call, "op_overload", None) is divider for call in calls)

    def finish_divided_order(scheduler: Any) -> None:
        finish_order(scheduler)
        scheduler.nodes.sort(key=rank)
        if torch_module("_inductor.config").graph_partition:
            scheduler.nodes = _host_work_outermost(scheduler.nodes, is_last)

    with mock.patch.multiple(
        scheduler_class,
        fuse_nodes=choose_and_fuse,
        can_fuse=can_fuse_on_one_side,
        process_grouped_nodes=finish_divided_order,
    ):
        yield


def _host_work_outermost(nodes: list[Any], is_last: Callable[[Any], bool]) -> list[Any]:
    """Between kernels it would split a CUDA graph. Copies from the host count as such work."""
    on_gpu = [node for node in nodes if node.is_gpu()]
    copy_class = torch_module("_inductor.ir").DeviceCopy
    kernels = [node for node in on_gpu if not isinstance(node.node, copy_class)]
    launched = {name for node in kernels for name in node.get_operation_names()}
    needed = {name for node in on_gpu for name in node.ancestors}

    def place(node: Any) -> int:
        names = set(node.get_operation_names())
        if is_last(node):
            return int(not node.is_gpu() and needed.isdisjoint(names))
        return -int(launched.isdisjoint(names | set(node.ancestors)))

    return sorted(nodes, key=place)


def _tasks(scheduler: Any, nodes: list[Any]) -> dict[Task, Any]:
    lowering = torch_module("_inductor.virtualized").V.graph
    inputs = {name: index for index, name in enumerate(lowering.graph_input_names)}
    loop_class = torch_module("_inductor.scheduler").SchedulerNode
    by_name: dict[str, Task] = {}
    groups: set[Task] = set()
    tasks = {}
    for node in nodes:
        parts = node.get_nodes()
        changed = (name for p in parts for out in p.get_outputs() for name in out.get_mutations())
        written = (scheduler.mutation_real_name.get(name, name) for name in changed)
        task = Task(
            calls_torch=any(part.is_extern() or part.is_template() for part in parts),
            is_elementwise=all(type(p) is loop_class and not p.is_reduction() for p in parts),
            written_inputs=frozenset(inputs[name] for name in written if name in inputs),
            ancestors={by_name[name] for name in node.ancestors if name in by_name},
        )
        # To wait for one part of a `_foreach` op is to wait for all that its other parts need.
        task.ancestors.update(*(group.ancestors for group in groups & task.ancestors))
        if len(parts) > 1:
            groups.add(task)
        by_name |= dict.fromkeys(node.get_operation_names(), task)
        tasks[task] = node
    return tasks


def stored_contiguously(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, which Inductor has to keep in memory, and in this order."""
    tensor = tensor.contiguous()
    force = torch_module("_inductor.inductor_prims").force_stride_order
    result: torch.Tensor = force(tensor, tensor.stride())
    return result


def lower_to_buffer(op: Any) -> None:
    """Make `op` mean its argument, computed into memory and not inlined."""

    def realized(value: Any) -> Any:
        value.realize()
        return value

    torch_module("_inductor.lowering").lowerings[op] = realized


def _second_writes_unfused() -> AbstractContextManager[Any]:
    """Inductor fuses a read of a buffer with a write to it if both visit the same elements.

    It renames a buffer at each write, and then overlooks the reads that use a later name. So
    `x[i] = y; x += x.flip(0)` would read elements that it has just written.
    """
    scheduler_class = torch_module("_inductor.scheduler").Scheduler
    may_fuse = scheduler_class.fusable_weak_dep

    def may_safely_fuse(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
        first_names = scheduler.mutation_real_name
        written = first_names.get(dependency.mutating_buf)
        renamed = {first_names.get(read.name) for read in reader.read_writes.reads}
        return written not in renamed and bool(may_fuse(scheduler, dependency, reader, writer))

    return mock.patch.object(scheduler_class, "fusable_weak_dep", may_safely_fuse)


def _host_scalars_kept() -> AbstractContextManager[Any]:
    """For CUDA graphs, Inductor would move 0-d inputs and results from the CPU to the GPU."""
    post_grad = torch_module("_inductor.fx_passes.post_grad")
    move = post_grad.move_constructors_to_gpu

    def move_only_constructors(graph: fx.Graph) -> None:
        with inductor_options({"triton.cudagraphs": False}):
            move(graph)

    return mock.patch.object(post_grad, "move_constructors_to_gpu", move_only_constructors)


def inductor_options(options: dict[str, Any]) -> AbstractContextManager[None]:
    patch: AbstractContextManager[None] = torch_module("_inductor.config").patch(options)
    return patch


def extern_kernel(name: str) -> object:
    """What generated code means by `extern_kernels.name`."""
    return getattr(torch_module("_inductor.select_algorithm").extern_kernels, name)


def loaded_libraries(name: str) -> list[str]:
    """The paths of this process's shared libraries whose file names start so."""
    lines = Path("/proc/self/maps").read_text().splitlines() if sys.platform == "linux" else []
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    return sorted(path for path in paths if Path(path).name.startswith(name))


def header_folder() -> Path:
    """Where Inductor keeps precompiled headers, whatever its cache folder is."""
    return Path(torch_module("_inductor.codecache")._HEADER_DIR)


def build_extension(source: str) -> str:
    """Build C++ with the flags that Inductor's kernels need. It defines a module, `kernel`."""
    # GCC 12.2, as in Debian 12, makes wrong code of a branch that sets two values (its bug 106590).
    is_gcc = torch_module("_inductor.cpp_builder").is_gcc()
    flags: tuple[str, ...] = ("--param=max-rtl-if-conversion-insns=1",) if is_gcc else ()
    # conda-forge's torch has its vector maths in a library of its own, which Inductor doesn't link.
    for library in loaded_libraries("libsleef.so"):
        flags += ("-Wl,--no-as-needed", library)
    cache = torch_module("_inductor.codecache").CppPythonBindingsCodeCache
    return str(cache.load_async(source, extra_flags=flags)().__file__)
