"""A recorded graph on another device, in float64, or at other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from magpy_nb.backends import settings
from magpy_nb.backends.cuda.retarget import on_gpu
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.ir import sizes, torch_settings
from magpy_nb.ir.graph import Graph, Node, Op, rewritten
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.verify.clones import clones
from magpy_nb.verify.comparison import Comparison
from magpy_nb.verify.observations import Observation, observe

CPU = torch.device("cpu")
_CASTS = {Op("method", name) for name in ("float", "half", "bfloat16")}


def on_device(graph: Graph, device: torch.device) -> Graph:
    if device == (graph.gpu or CPU):
        return graph
    graph = on_gpu(graph)  # Now all that is to move is off the CPU.

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "cuda":
            return device
        if isinstance(value, str) and value.partition(":")[0] == "cuda":
            return str(device) if ":" in value else device.type
        return value

    def moved_node(node: Node) -> Node:
        if node.op == Op("method", "cuda"):
            return replace(node, op=Op("method", "to"), args=(node.args[0], device))
        return _with_constants(node, moved)

    chosen = dict(graph.settings)
    if device == CPU:
        switches = {
            n.replace("cuda", "cpu"): on for n, on in chosen.items() if "cuda autocast" in n
        }
        chosen = {n: on for n, on in (chosen | switches).items() if n in torch_settings.SETTINGS}
    else:
        chosen["current cuda device"] = device.index
    return replace(
        graph,
        inputs=tuple(replace(spec, device=moved(spec.device)) for spec in graph.inputs),
        nodes=rewritten(graph.nodes, moved_node),
        output_specs=tuple(replace(s, device=moved(s.device)) for s in graph.output_specs),
        random_devices=tuple(dict.fromkeys(map(moved, graph.random_devices))),
        gpu=None if device == CPU else device,
        settings=tuple(chosen.items()),
    )


def run_in_float64(comparison: Comparison) -> Observation | None:
    """None if that would be another computation: one that draws numbers, or looks at bits."""
    graph = comparison.graph
    if graph.random_devices or graph.overlapping or any(map(_views_bits, graph.all_nodes)):
        return None
    precise = replace(graph, nodes=rewritten(graph.nodes, _in_float64))
    with torch.enable_grad():
        inputs = [tensor.to(_wide(tensor.dtype)) for tensor in comparison.inputs]
    try:
        with settings.applied((("default dtype", torch.float64),)):
            run = observe(
                graph, uncompiled(precise), clones(graph, inputs), comparison.random_state
            )
    except Exception:  # A branch went the other way, or an op has no such kernel.
        return None
    expected = comparison.expected.results
    is_alike = run.results.keys() == expected.keys()
    return (
        run
        if is_alike and all(run.results[n].shape == t.shape for n, t in expected.items())
        else None
    )


def _in_float64(node: Node) -> Node:
    cast = replace(node, op=Op("method", "double")) if node.op in _CASTS else node
    return _with_constants(cast, _wide)


def _views_bits(node: Node) -> bool:
    arguments = (*node.args, *node.kwargs.values())
    return node.op.name == "view" and any(isinstance(one, torch.dtype) for one in arguments)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value


def _with_constants(node: Node, change: Callable[[Any], Any]) -> Node:
    """Types and devices are never nested in other arguments."""
    kwargs = {name: change(value) for name, value in node.kwargs.items()}
    return replace(node, args=tuple(map(change, node.args)), kwargs=kwargs)


def with_fixed_sizes(graph: Graph) -> Graph:
    inputs, outputs = (
        tuple(replace(spec, free=None) for spec in specs)
        for specs in (graph.inputs, graph.output_specs)
    )
    return replace(graph, inputs=inputs, output_specs=outputs)


def other_sizes(graph: Graph, step: int) -> Iterator[tuple[TensorSpec, ...]]:
    """Guesses at inputs that suit the graph. Equal sizes stay equal, since they may have to."""
    free = [(spec, spec.free) for spec in graph.inputs if spec.free]
    present = sorted({spec.shape[dim] for spec, freedom in free for dim in freedom.sizes})
    # A stride that is free on its own leaves no room to grow.
    shifts = [-step] if any(freedom.strides for _, freedom in free) else [2 * step + 1, -step]
    groups = [present, *([size] for size in present if len(present) > 1)]
    for shift, group in itertools.product(shifts, groups):
        changed = {size: max(size + shift, sizes.SMALLEST) for size in group}
        if any(size != new for size, new in changed.items()):
            yield tuple(_resized(spec, changed) for spec in graph.inputs)


def _resized(spec: TensorSpec, changed: dict[int, int]) -> TensorSpec:
    shape = [changed.get(size, size) for size in spec.shape]
    return spec.filled(iter(spec.free_numbers(shape, spec.stride)))
