"""Takes the tensor ops out of a trace, as a graph."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from magpy_nb import _C
from magpy_nb.assemble.passes.blocks import fold_blocks
from magpy_nb.assemble.passes.sizes import check_views, drop_unused_sizes
from magpy_nb.assemble.passes.windows import settle_windows
from magpy_nb.ir.graph import PART, Graph, History, Op, Ref
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep, Trace, as_node, gpu_of, steps_in


class Extracted(NamedTuple):
    graph: Graph
    inputs: list[Step]
    outputs: list[Step]


def extract_graph(trace: Trace, tensors: dict[Step, torch.Tensor]) -> Extracted:
    """`tensors` has the real one for each input."""
    outputs = _results_used(trace)
    nodes = [step for step in trace.steps if type(step) is TensorStep]
    nodes = check_views(drop_unused_sizes(nodes, outputs))
    used = (step for node in nodes for step in steps_in((node.args, node.kwargs)))
    outside = list(dict.fromkeys(step for step in used if not isinstance(step, TensorStep)))
    inputs = [step for step in outside if step.spec is not None]
    first_vector, unpacked = len(inputs), {}
    for kind, dtype in ((float, torch.float64), (int, torch.int64)):
        numbers = [step for step in outside if step.spec is None and step.function is kind]
        if numbers:
            inputs.append(_vector(numbers, dtype, tensors))
            whole = TensorStep(
                Op("method", "tolist"), (inputs[-1],), {}, nodes[0].grad_enabled, None
            )
            for position, number in enumerate(numbers):
                arguments = whole, position
                unpacked[number] = TensorStep(PART, arguments, {}, whole.grad_enabled, None)
            nodes = [whole, *(unpacked[number] for number in numbers), *nodes]
    written = {owner for node in nodes for owner in node.writes}
    mutated = [index for index, step in enumerate(inputs) if step in written]
    overlapping = _overlap([tensors[step] for step in inputs], mutated)
    # Such a result may be the view itself, or have saved it and so notice later writes to its base.
    is_tracked = any(spec.requires_grad for spec in _specs(outputs))
    nodes, copies = settle_windows(nodes, written, may_copy=not (overlapping or is_tracked))
    folded, parts = fold_blocks(nodes, outputs)
    refs = {step: Ref(index) for index, step in enumerate([*inputs, *folded])}
    refs |= {step: refs[stand_in] for step, stand_in in (unpacked | copies | parts).items()}
    graph = Graph(
        inputs=_specs(inputs),
        nodes=tuple(as_node(node, refs) for node in folded),
        outputs=tuple(refs[step] for step in outputs),
        output_specs=tuple(map(_freed, outputs, _specs(outputs))),
        histories=_histories(outputs),
        mutated=tuple(mutated),
        overlapping=overlapping,
        random_devices=tuple(dict.fromkeys(filter(None, (node.random_device for node in nodes)))),
        numbers=tuple(range(first_vector, len(inputs))),
        has_sizes_from_data=any(node.sized_at for node in nodes),
        gpu=gpu_of([*inputs, *nodes]),
        settings=trace.settings,
    )
    return Extracted(graph, inputs, outputs)


def _vector(numbers: list[Step], dtype: torch.dtype, tensors: dict[Step, torch.Tensor]) -> Step:
    """`torch.tensor` would take four times as long."""
    code = "d" if dtype is torch.float64 else "q"
    values = Step(Kind.HOST, array, (code, Step(Kind.HOST, _C.make_list, tuple(numbers))))
    step = Step(Kind.HOST, _C.call_with_keywords, (torch.frombuffer, ("dtype",), values, dtype))
    tensors[step] = torch.ones(len(numbers), dtype=dtype)
    step.spec = TensorSpec.of(tensors[step])
    return step


def _specs(steps: Iterable[Step]) -> tuple[TensorSpec, ...]:
    specs = tuple(step.spec for step in steps)
    assert None not in specs
    return specs  # type: ignore[return-value]


def _freed(output: Step, spec: TensorSpec) -> TensorSpec:
    dims = range(len(spec.shape))
    return (
        spec.freed(dims, [dim for dim in dims if spec.stride[dim] > 1]) if output.varies else spec
    )


def _histories(outputs: list[Any]) -> tuple[History, ...]:
    if not any(step.grad_fn_name for step in outputs):
        return ()
    return tuple(History(step.grad_fn_name, getattr(step.owner, "version", 0)) for step in outputs)


def _results_used(trace: Trace) -> list[Step]:
    results: dict[Step, None] = {}
    seen: set[Step] = set()
    users = [step for step in trace.steps if step.late and type(step) is not TensorStep]
    pending = [*users, *trace.builds, *trace.effects, *steps_in(trace.result)][::-1]
    while pending:
        step = pending.pop()
        if isinstance(step, TensorStep):
            results[step] = None
        elif step.late and step not in seen:
            seen.add(step)
            pending += [arg for arg in step.args if isinstance(arg, Step)][::-1]
    # In the graph's own order, so that it is the same graph however its results are used.
    return [step for step in trace.steps if step in results]


def _overlap(tensors: list[torch.Tensor], mutated: list[int]) -> bool:
    if not mutated:
        return False
    written = set(mutated)
    order = sorted(range(len(tensors)), key=lambda index: index not in written)
    spans = ((tensors[at].data_ptr(), TensorSpec.of(tensors[at]).extent) for at in order)
    return not _C.are_disjoint(len(written), *(part for span in spans for part in span))
