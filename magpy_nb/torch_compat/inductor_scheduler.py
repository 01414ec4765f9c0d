"""The hooks in Inductor's scheduler that put a graph's writes last, and keep them apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from magpy_nb.torch_compat.lookup import load, replaced

_OWNING_LAYOUTS = ("FixedLayout", "FlexibleLayout")


@dataclass(slots=True, eq=False)
class Task:
    """A loop or a call that Inductor is about to schedule."""

    calls_torch: bool
    is_elementwise: bool
    written_inputs: frozenset[int]
    # Every task that has to come first, directly or not.
    ancestors: set[Task]
    # Of its results: a number, or a formula of symbolic sizes.
    allocated_bytes: Any = 0


# Given the tasks in order, chooses those that go last. That must include all that depend on them.
ChooseLast = Callable[[Sequence[Task]], set[Task]]
# Given the other tasks in order, numbers them. Each number's tasks run, and free what they can,
# before the next's allocate anything.
ChoosePhases = Callable[[Sequence[Task]], Sequence[int]]


def _around(method: str, hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """`hook` gets the scheduler, the method that it stands in for, and that one's arguments."""
    path = f"Scheduler.{method}"
    return replaced("_inductor.scheduler", path, lambda original: partialmethod(hook, original))


@contextlib.contextmanager
def divided(
    choose_last: ChooseLast, divider: Any, choose_phases: ChoosePhases | None = None
) -> Iterator[None]:
    last_names: set[str] = set()
    phases: dict[str, int] = {}
    current_phase = 0

    def phase(node: Any) -> int:
        return phases.get(node.get_first_name(), 0)

    def is_last(node: Any) -> bool:
        return node.get_first_name() in last_names

    def choose_and_fuse(scheduler: Any, fuse: Any, nodes: list[Any]) -> Any:
        tasks = _tasks(scheduler, nodes)
        last = choose_last(list(tasks))
        last_names.update(name for task in last for name in tasks[task].get_operation_names())
        if choose_phases is not None:
            early = [task for task in tasks if task not in last]
            for task, number in zip(early, choose_phases(early), strict=True):
                phases.update(dict.fromkeys(tasks[task].get_operation_names(), number))
        return fuse(scheduler, nodes)

    def on_one_side(scheduler: Any, can_fuse: Any, a: Any, b: Any, *args: Any, **kw: Any) -> bool:
        is_together = is_last(a) == is_last(b) and phase(a) == phase(b)
        return is_together and bool(can_fuse(scheduler, a, b, *args, **kw))

    def end_earlier_phase(scheduler: Any, enter_context: Any, node: Any) -> None:
        nonlocal current_phase
        if phase(node) != current_phase:
            current_phase = phase(node)
            scheduler.flush()
        enter_context(scheduler, node)

    def rank(node: Any) -> int:
        if is_last(node):
            return 2
        operation = node.node
        # A call's result is picked out of it by a node of its own.
        calls = [operation, *getattr(operation, "inputs", ())]
        return any(getattr(call, "op_overload", None) is divider for call in calls)

    def finish_divided_order(scheduler: Any, finish_order: Any) -> None:
        finish_order(scheduler)
        scheduler.nodes.sort(key=lambda node: (rank(node), phase(node)))
        if load("_inductor.config", "graph_partition"):
            scheduler.nodes = _host_work_outermost(scheduler.nodes, is_last)

    with (
        _around("fuse_nodes", choose_and_fuse),
        _around("can_fuse", on_one_side),
        _around("process_grouped_nodes", finish_divided_order),
        _around("enter_context", end_earlier_phase) if choose_phases else contextlib.nullcontext(),
    ):
        yield


def written_last(lowering: Any) -> frozenset[int]:
    """The inputs that generated code writes to only after its last call into torch.

    This is read from the order that the code has. So if a hook has had no effect, the inputs
    count as written early, and are backed up.
    """
    scheduler = lowering.scheduler
    last = list(itertools.takewhile(lambda node: not _calls_torch(node), scheduler.nodes[::-1]))
    early, late = (
        frozenset().union(*(_written_inputs(scheduler, lowering, node) for node in nodes))
        for nodes in (scheduler.nodes[: len(scheduler.nodes) - len(last)], last)
    )
    return late - early


def buffer_bytes(buffer: Any) -> Any:
    """Nothing for one that is a view of another, or stands for a write or for several results."""
    layout = getattr(buffer, "layout", None)
    if type(layout) not in (load("_inductor.ir", name) for name in _OWNING_LAYOUTS):
        return 0
    return layout.storage_size() * layout.dtype.itemsize  # type: ignore[union-attr]


def _calls_torch(node: Any) -> bool:
    return any(part.is_extern() or part.is_template() for part in node.get_nodes())


def _written_inputs(scheduler: Any, lowering: Any, node: Any) -> frozenset[int]:
    outputs = (output for part in node.get_nodes() for output in part.get_outputs())
    changed = (name for output in outputs for name in output.get_mutations())
    written = {scheduler.mutation_real_name.get(name, name) for name in changed}
    names = lowering.graph_input_names
    return frozenset(names.index(name) for name in written if name in lowering.graph_inputs)


def _host_work_outermost(nodes: list[Any], is_last: Callable[[Any], bool]) -> list[Any]:
    """Between kernels it would split a CUDA graph. Copies from the host count as such work."""
    on_gpu = [node for node in nodes if node.is_gpu()]
    copy_class = load("_inductor.ir", "DeviceCopy")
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
    lowering = load("_inductor.virtualized", "V.graph")
    loop_class = load("_inductor.scheduler", "SchedulerNode")
    by_name: dict[str, Task] = {}
    groups: set[Task] = set()
    tasks = {}
    for node in nodes:
        parts = node.get_nodes()
        task = Task(
            calls_torch=_calls_torch(node),
            is_elementwise=all(type(p) is loop_class and not p.is_reduction() for p in parts),
            written_inputs=_written_inputs(scheduler, lowering, node),
            ancestors={by_name[name] for name in node.ancestors if name in by_name},
            allocated_bytes=sum(buffer_bytes(one.node) for one in node.get_outputs()),
        )
        # To wait for one part of a `_foreach` op is to wait for all that its other parts need.
        task.ancestors.update(*(group.ancestors for group in groups & task.ancestors))
        if len(parts) > 1:
            groups.add(task)
        by_name |= dict.fromkeys(node.get_operation_names(), task)
        tasks[task] = node
    return tasks


def second_writes_unfused() -> AbstractContextManager[Any]:
    """Inductor fuses a read of a buffer with a write to it if both visit the same elements.

    It renames a buffer at each write, and then overlooks the reads that use a later name. So
    `x[i] = y; x += x.flip(0)` would read elements that it has just written.
    """

    def is_safe(scheduler: Any, may_fuse: Any, dependency: Any, reader: Any, writer: Any) -> bool:
        first_names = scheduler.mutation_real_name
        written = first_names.get(dependency.mutating_buf)
        renamed = {first_names.get(read.name) for read in reader.read_writes.reads}
        return written not in renamed and bool(may_fuse(scheduler, dependency, reader, writer))

    return _around("fusable_weak_dep", is_safe)
