"""Put a graph's writes to its inputs after everything that can fail.

Generated code gets one call of `commit`, which raises if a check has failed. Before it come all
calls into torch and all allocations. After it come only kernels, which update the inputs in place.
A write whose result torch needs can't wait, so that input is backed up for the length of the call.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.torch_compat.inductor_scheduler import Task

# As generated code spells it.
COMMIT_OP = "torch.ops.magpy_nb.commit.default"

torch.library.define("magpy_nb::commit", "(Tensor[] flags) -> Tensor")


def _fake_commit(flags: list[Tensor]) -> Tensor:
    return torch.empty(0, dtype=torch.bool, device="cpu")


torch.library.register_fake("magpy_nb::commit", _fake_commit)


def add_commit(graph: fx.Graph, flags: slice) -> None:
    """Runs inside Inductor. The op's result becomes the last output, which keeps it alive."""
    output = graph.output_node()
    tested = list(output.args[0][flags])  # type: ignore[index, arg-type]
    with graph.inserting_before(output):
        node = graph.call_function(torch.ops.magpy_nb.commit.default, (tested,))
    any_fake = nodes.value_of((tested or graph.find_nodes(op="placeholder"))[0])
    node.meta["val"] = any_fake.new_empty(0, dtype=torch.bool, device="cpu")
    nodes.append_outputs(graph, [node])


def tasks_after_commit(tasks: Sequence[Task]) -> set[Task]:
    """The writes that can wait, what follows from them, and the arithmetic that only they use."""
    needed = {task for call in tasks if call.calls_torch for task in (call, *call.ancestors)}
    writes = {task for task in tasks if task.written_inputs and task not in needed}
    late = {task for task in tasks if task in writes or not writes.isdisjoint(task.ancestors)}
    # Left behind, that arithmetic would have to store a second copy of each input.
    feeding: set[Task] = set()
    for task in reversed(tasks):
        if task in feeding and task.is_elementwise and task not in needed:
            late.add(task)
        (feeding if task in late else needed).update(task.ancestors)
    return late
