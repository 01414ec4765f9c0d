"""A graph as JSON, and back."""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.ir.graph import WITH_SUBGRAPH, Graph, History, Node, Ref, Scope, Subgraph
from magpy_nb.ir.reasons import Origin
from magpy_nb.ir.specs import Freedom, TensorSpec
from magpy_nb.tools.recordings import fields, operators, values
from magpy_nb.tools.recordings.fields import FormatError, between, each, field, flag, optional

MAX_RANK = 64
MAX_THREADS = 4096

_precision = fields.matching("none|ieee|tf32|bf16", "a precision")
# Each name in a recording, which is for ever; its name in `ir.torch_settings`; and what it may be.
SETTINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "inference_mode": ("inference mode", flag),
    "default_dtype": ("default dtype", values.dtype),
    "threads": ("number of threads", between(1, MAX_THREADS)),
    "deterministic": ("deterministic algorithms", flag),
    "mkldnn": ("mkldnn", flag),
    "mkldnn_matmul_precision": ("mkldnn matmul precision", _precision),
    "cpu_autocast": ("cpu autocast", flag),
    "cpu_autocast_dtype": ("cpu autocast dtype", values.dtype),
    "cuda_autocast": ("cuda autocast", flag),
    "cuda_autocast_dtype": ("cuda autocast dtype", values.dtype),
    "cuda_matmul_precision": ("cuda matmul precision", _precision),
    "cuda_conv_precision": ("cuda conv precision", _precision),
    "cudnn": ("cudnn", flag),
    "flash_attention": ("flash attention", flag),
    "efficient_attention": ("efficient attention", flag),
    "cudnn_attention": ("cudnn attention", flag),
    "math_attention": ("math attention", flag),
    "cuda_device": ("current cuda device", between(0, values.MAX_DEVICE)),
}
_SETTING_NAMES = {ours: name for name, (ours, _) in SETTINGS.items()}

_identifier = fields.matching(r"[A-Za-z]\w{0,63}", "the name of an argument")
_node_name = fields.matching(r"[\w:<>, ]{1,200}", "the name of an autograd node")


def encode(graph: Graph) -> dict[str, Any]:
    """What decides its key."""
    return {
        "inputs": list(map(encode_spec, graph.inputs)),
        "nodes": list(map(_encode_node, graph.nodes)),
        "outputs": [output.index for output in graph.outputs],
        "output_specs": list(map(encode_spec, graph.output_specs)),
        "histories": [{"grad_fn": h.name, "version": h.version} for h in graph.histories],
        "mutated": list(graph.mutated),
        "overlapping": graph.overlapping,
        "random_devices": list(map(str, graph.random_devices)),
        "numbers": list(graph.numbers),
        "sizes_from_data": graph.has_sizes_from_data,
        "gpu": graph.gpu and str(graph.gpu),
        "torch_settings": [
            [_SETTING_NAMES[name], values.torch_name(on) if type(on) is torch.dtype else on]
            for name, on in graph.settings
        ],
    }


def encode_notes(graph: Graph, place: Callable[[Origin], Origin]) -> dict[str, Any]:
    """What is only shown. Many nodes share a place or a scope, so those are numbered."""
    places: dict[Origin, int] = {}
    scopes: dict[Scope, int] = {}
    nodes = [
        [
            node.origin and places.setdefault(node.origin, len(places)),
            scopes.setdefault(node.scope, len(scopes)),
            node.shape,
        ]
        for node in graph.nodes
    ]
    return {
        "places": [encode_origin(place(o)) for o in places],
        "scopes": [*scopes],
        "nodes": nodes,
    }


def decode(content: Any, notes: Any = None) -> Graph:
    inputs = field(content, "inputs", each(decode_spec))
    calls = field(content, "nodes", each(fields.mapping))
    if not calls:
        raise FormatError("it has no nodes")
    with fields.within("notes"):
        shown = [()] * len(calls) if notes is None else _decode_notes(notes, len(calls))
    nodes = []
    for position, call in enumerate(calls):
        with fields.within(f"node {position}"):
            nodes.append(_decode_node(call, len(inputs) + position, shown[position]))
    outputs = field(content, "outputs", each(between(0, len(inputs) + len(nodes) - 1)))
    histories = field(content, "histories", each(_decode_history))
    if len(histories) not in (0, len(outputs)):
        raise FormatError("histories: there must be one for each output, or none")
    input_indices = each(between(0, len(inputs) - 1))
    return Graph(
        inputs=inputs,
        nodes=tuple(nodes),
        outputs=tuple(map(Ref, outputs)),
        output_specs=field(content, "output_specs", each(decode_spec, len(outputs))),
        histories=histories,
        mutated=field(content, "mutated", input_indices),
        overlapping=field(content, "overlapping", flag),
        random_devices=field(content, "random_devices", each(values.device)),
        numbers=field(content, "numbers", input_indices),
        has_sizes_from_data=field(content, "sizes_from_data", flag),
        gpu=optional(content, "gpu", values.device),
        settings=field(content, "torch_settings", each(_decode_setting)),
    )


def encode_spec(spec: TensorSpec) -> dict[str, Any]:
    content: dict[str, Any] = {
        "shape": list(spec.shape),
        "stride": list(spec.stride),
        "dtype": values.torch_name(spec.dtype),
        "device": str(spec.device),
    }
    flags = {"requires_grad": spec.requires_grad, "conj": spec.is_conj, "neg": spec.is_neg}
    content |= {name: True for name, is_set in flags.items() if is_set}
    if (free := spec.free) is not None:
        links = list(map(list, free.links))
        content["free"] = {"sizes": [*free.sizes], "strides": [*free.strides], "links": links}
    return content


def decode_spec(content: Any) -> TensorSpec:
    shape = field(content, "shape", each(fields.count))
    if len(shape) > MAX_RANK:
        raise FormatError(f"a tensor has more than {MAX_RANK} dimensions")
    dimension = between(0, len(shape) - 1)

    def freedom(free: Any) -> Freedom:
        links = field(free, "links", each(each(dimension, 2)))
        sizes, strides = (field(free, name, each(dimension)) for name in ("sizes", "strides"))
        # Each link multiplies a stride, so repeated ones would make numbers of any length.
        for dimensions in (sizes, (*strides, *(outer for outer, _ in links))):
            if len(set(dimensions)) < len(dimensions):
                raise FormatError("it has a dimension twice")
        return Freedom(sizes, strides, tuple((outer, inner) for outer, inner in links))

    return TensorSpec(
        shape,
        field(content, "stride", each(fields.count, len(shape))),
        field(content, "dtype", values.dtype),
        field(content, "device", values.device),
        requires_grad=bool(optional(content, "requires_grad", flag)),
        is_conj=bool(optional(content, "conj", flag)),
        is_neg=bool(optional(content, "neg", flag)),
        free=optional(content, "free", freedom),
    )


def encode_origin(origin: Origin) -> dict[str, Any]:
    return {"file": origin.filename, "line": origin.line, "function": origin.function}


def decode_origin(content: Any) -> Origin:
    return Origin(
        field(content, "file", fields.line_of_text),
        optional(content, "line", fields.whole) or 0,
        field(content, "function", fields.line_of_text),
    )


def _encode_node(node: Node) -> dict[str, Any]:
    content: dict[str, Any] = {"op": operators.name_of(node.op)}
    args = list(node.args)
    if node.op in WITH_SUBGRAPH:
        subgraph = args.pop(0)
        content["subgraph"] = {
            "parameters": subgraph.parameters,
            "nodes": list(map(_encode_node, subgraph.nodes)),
            "outputs": [output and output.index for output in subgraph.outputs],
        }
    content["args"] = values.encode(args)
    if node.kwargs:
        content["kwargs"] = {name: values.encode(value) for name, value in node.kwargs.items()}
    return content | {"grad": node.grad_enabled}


def _decode_node(content: Any, known_values: int, shown: tuple[Any, ...] = ()) -> Node:
    argument, op = values.decoder(known_values), operators.named(field(content, "op", fields.text))
    named = optional(content, "kwargs", fields.mapping) or {}
    first = (field(content, "subgraph", _decode_subgraph),) if op in WITH_SUBGRAPH else ()
    return Node(
        op,
        (*first, *field(content, "args", each(argument))),
        {_keyword(name): argument(value) for name, value in named.items()},
        field(content, "grad", flag),
        *shown,
    )


def _decode_subgraph(content: Any) -> Subgraph:
    parameters, nodes = field(content, "parameters", fields.count), list[Node]()
    for position, call in enumerate(field(content, "nodes", each(fields.mapping))):
        with fields.within(f"node {position}"):
            if "subgraph" in call:
                raise FormatError("a subgraph can't hold another")
            nodes.append(_decode_node(call, parameters + position))

    def output(index: Any) -> Ref | None:
        return None if index is None else Ref(between(0, parameters + len(nodes) - 1)(index))

    return Subgraph(parameters, tuple(nodes), field(content, "outputs", each(output)))


def _keyword(name: str) -> str:
    if keyword.iskeyword(_identifier(name)):
        raise fields.unexpected("the name of an argument", name)
    return name


def _decode_history(content: Any) -> History:
    return History(
        optional(content, "grad_fn", _node_name), field(content, "version", fields.count)
    )


def _decode_setting(content: Any) -> tuple[str, Any]:
    name, value = _items(content, 2)
    if fields.text(name) not in SETTINGS:
        raise fields.unexpected("a setting of torch", name)
    ours, read = SETTINGS[name]
    with fields.within(name):
        return ours, read(value)


def _decode_notes(notes: Any, nodes: int) -> list[tuple[Any, ...]]:
    def call(content: Any) -> tuple[str, int]:
        name, number = _items(content, 2)
        return fields.line_of_text(name), fields.whole(number)

    def note(content: Any) -> tuple[Any, ...]:
        place, scope, shape = _items(content, 3)
        return (
            None if place is None else places[between(0, len(places) - 1)(place)],
            scopes[between(0, len(scopes) - 1)(scope)],
            None if shape is None else each(fields.count)(shape),
        )

    places = field(notes, "places", each(decode_origin))
    scopes = field(notes, "scopes", each(each(call)))
    return list(field(notes, "nodes", each(note, nodes)))


def _items(content: Any, length: int) -> tuple[Any, ...]:
    return each(lambda item: item, length)(content)
