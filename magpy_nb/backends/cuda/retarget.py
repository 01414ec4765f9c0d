"""A graph as it would have been captured if the user's tensors had been on a GPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from magpy_nb.ir import sizes
from magpy_nb.ir.graph import Graph, Node, Op, rewritten
from magpy_nb.ir.specs import TensorSpec

GPU = torch.device("cuda", 0)
_FACTORIES = frozenset(
    (
        "arange as_tensor asarray bartlett_window blackman_window empty empty_strided eye "
        "fft_fftfreq fft_rfftfreq full hamming_window hann_window kaiser_window linspace logspace "
        "ones rand randint randn randperm scalar_tensor tensor tril_indices triu_indices zeros"
    ).split()
)


def on_gpu(graph: Graph) -> Graph:
    """Changing numbers and sizes stay on the host, as they always do."""
    if graph.gpu is not None:
        settings = (pair for pair in graph.settings if pair[0] != "current cuda device")
        return replace(graph, settings=tuple(settings))
    inputs = tuple(
        spec if index in graph.numbers else _moved(spec) for index, spec in enumerate(graph.inputs)
    )
    return replace(
        graph,
        inputs=inputs,
        nodes=rewritten(graph.nodes, _node_on_gpu),
        output_specs=tuple(map(_moved, graph.output_specs)),
        random_devices=(GPU,) if graph.random_devices else (),
        gpu=GPU,
        settings=tuple((name.replace("cpu ", "cuda "), value) for name, value in graph.settings),
    )


def _moved(spec: TensorSpec) -> TensorSpec:
    is_carrier = len(spec.shape) == 1 and spec == sizes.carrier_spec(spec.shape[0])
    return spec if is_carrier else replace(spec, device=GPU)


def _node_on_gpu(node: Node) -> Node:
    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return GPU
        return "cuda" if isinstance(value, str) and value == "cpu" else value

    if node.op == Op("method", "cpu"):
        return replace(node, op=Op("method", "to"), args=(node.args[0], GPU))
    kwargs = {name: moved(value) for name, value in node.kwargs.items()}
    is_draw = node.op == Op("torch", "normal") and (len(node.args) > 2 or "size" in kwargs)
    if is_draw or (node.op.namespace != "method" and node.op.name in _FACTORIES):
        kwargs["device"] = GPU
    return replace(node, args=tuple(map(moved, node.args)), kwargs=kwargs)
