"""A graph as something that runs in eager: an FX module for backends, or a plain function."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from magpy_nb import _C, torch_compat
from magpy_nb.backends import number_ops
from magpy_nb.ir.graph import CHECKPOINT, DEFINE, Graph, Node, Op, Ref, Subgraph

GraphFunction = Callable[..., tuple[torch.Tensor, ...]]

_PUBLIC_MODULES = {"torch": torch, "operator": operator}


class _Speller:
    """Writes calls as source. Value number 3 is `v3`, and constants are names in `scope`."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {
            "set_grad": torch_compat.set_grad_enabled,
            "poll": _C.poll_interrupt,
        }
        # For each value, the last call that uses it.
        self.last_use: dict[int, int] = {}

    def bind(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], user: int) -> str:
        arguments = [self.spell(argument, user) for argument in args]
        arguments += [f"{keyword}={self.spell(value, user)}" for keyword, value in kwargs.items()]
        return f"{name}({','.join(arguments)})"

    def spell(self, value: Any, user: int) -> str:
        kind = type(value)
        if kind is Ref:
            self.last_use[value.index] = user
            return f"v{value.index}"
        if kind is int or kind is bool or value is None:
            return repr(value)
        if isinstance(value, tuple | list) and _holds_ref(value):
            items = "".join([f"{self.spell(item, user)}," for item in value])
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice and _holds_ref(value):
            return f"slice({','.join(self.spell(part, user) for part in _parts(value))})"
        return self.bind(value)

    def define(self, inputs: int, body: list[str]) -> Callable[..., Any]:
        header = f"def graph({','.join(f'v{index}' for index in range(inputs))}):"
        exec(compile("\n ".join([header, *body]), "<magpy graph>", "exec"), self.scope)
        function: Callable[..., Any] = self.scope.pop("graph")
        return function


def bound_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], inputs: int
) -> Callable[..., Any]:
    """A function of the values that the `Ref`s among the arguments number."""
    speller = _Speller()
    call = speller.call(speller.bind(function), args, kwargs, user=0)
    return speller.define(inputs, [f"return {call}"])


class Part(NamedTuple):
    """Nodes whose results nothing later uses, and what may do their work from earlier values."""

    nodes: range
    operands: tuple[int, ...]
    # Returns whether it has. If not, the nodes run as they were written.
    attempt: Callable[..., bool]


def uncompiled(
    graph: Graph, part: Part | None = None, stand_ins: Mapping[Op, Any] | None = None
) -> GraphFunction:
    """Straight-line Python that calls each op and drops each value after its last use."""
    speller = _Speller()
    names = {op: speller.bind(function) for op, function in (stand_ins or {}).items()}
    last_use = speller.last_use
    first = len(graph.inputs)
    calls = []
    for index, node in enumerate(graph.nodes, first):
        if node.op not in names:
            names[node.op] = speller.bind(node.op.resolve())
        calls.append(speller.call(names[node.op], node.args, node.kwargs, index))
    results = "".join(f"{speller.spell(output, -1)}," for output in graph.outputs)

    dead_after: dict[int, list[str]] = {}
    for value, user in last_use.items():
        if part is not None and user in part.nodes and value not in part.nodes:
            user = part.nodes.stop  # It dies whether the nodes have run or not.
        if value >= first:
            dead_after.setdefault(user, []).append(f"v{value}")

    entry_mode = mode = _entry_mode(graph)
    body = []
    for index, (node, call) in enumerate(zip(graph.nodes, calls, strict=True), first):
        if node.grad_enabled != mode:
            mode = node.grad_enabled
            body.append(f"set_grad({mode})")
        lines = ["poll()"] if index > first else []
        lines.append(f"v{index}={call}" if index in last_use else call)
        if index in dead_after:
            lines.append(f"del {','.join(dead_after[index])}")
        if part is not None and index == part.nodes.start:
            operands = ",".join(f"v{value}" for value in part.operands)
            body.append(f"if not {speller.bind(part.attempt)}({operands}):")
        is_in_part = part is not None and index in part.nodes
        body += [f" {line}" for line in lines] if is_in_part else lines
    body.append(f"return ({results})")
    if switches_grad_mode(graph):
        body = ["try:", *(f" {line}" for line in body), f"finally: set_grad({entry_mode})"]
    return speller.define(first, body)


def free_numbers_reader(graph: Graph) -> Callable[..., tuple[int, ...]]:
    """A function of the graph's inputs."""
    reads = "".join(f"v{index}.{method}({dim})," for index, method, dim in graph.free_numbers)
    return _Speller().define(len(graph.inputs), [f"return ({reads})"])


def to_module(graph: Graph) -> fx.GraphModule:
    """The ops as they were recorded, in a module that returns a tuple.

    Changing numbers stay tensors, so that the module can be traced.
    """
    whole = Subgraph(len(graph.inputs), graph.nodes, graph.outputs)
    return _module(whole, _entry_mode(graph), vector_inputs=graph.numbers)


def _module(
    graph: Subgraph,
    entry_mode: bool,
    vector_inputs: Sequence[int] = (),
    number_inputs: Sequence[int] = (),
) -> fx.GraphModule:
    target, root = fx.Graph(), torch.nn.Module()
    values = [target.placeholder(f"input_{index}") for index in range(graph.parameters)]

    def convert(value: Any) -> Any:
        kind = type(value)
        if kind is Ref:
            return values[value.index]
        if kind is tuple or kind is list:
            return kind(map(convert, value))
        if kind is slice:
            return slice(*map(convert, _parts(value)))
        return value

    vectors = [values[index] for index in vector_inputs]
    lists = target.call_function(number_ops.unpack, tuple(vectors)) if vectors else None
    unpacked: set[fx.Node] = set()
    numbers = {values[index] for index in number_inputs}
    mode = entry_mode
    for node in graph.nodes:
        if node.grad_enabled != mode:
            mode = node.grad_enabled
            target.call_function(torch_compat.set_grad_enabled, (mode,))
        kwargs = {name: convert(value) for name, value in node.kwargs.items()}
        args = convert(node.args)
        operands: set[fx.Node] = set()
        fx.map_arg((args, kwargs), operands.add)
        if not operands.isdisjoint(vectors):
            call = target.call_function(operator.getitem, (lists, vectors.index(args[0])))
            unpacked.add(call)
        elif node.op == DEFINE:
            call = target.call_function(_definer(node.args[0]), args[1:])
        elif node.op == CHECKPOINT:
            changing = [at for at, operand in enumerate(args[2]) if operand in numbers]
            name = f"block_{len(values)}"
            root.add_module(name, _module(node.args[0], True, number_inputs=changing))
            call = target.call_function(node.op.resolve(), (target.get_attr(name), *args[1:]))
        elif operands & numbers:
            call = target.call_function(number_ops.taking_numbers(node.op), args, kwargs)
        else:
            call = _add_call(target, node, args, kwargs)
            if operands & unpacked:
                numbers.add(call)
        values.append(call)
    if mode != entry_mode:
        target.call_function(torch_compat.set_grad_enabled, (entry_mode,))
    target.output(convert(graph.outputs))
    return fx.GraphModule(root, target)


def switches_grad_mode(graph: Graph) -> bool:
    return len({node.grad_enabled for node in graph.nodes}) > 1


@contextlib.contextmanager
def autocast_kept() -> Iterator[None]:
    """A graph that fails half way would leave autocast as it had switched it."""

    def depth() -> int:
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting()

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        before = depth()
        try:
            yield
        finally:
            for _ in range(depth() - before):
                torch.autocast_decrement_nesting()
            for _ in range(before - depth()):
                torch.autocast_increment_nesting()
            if not before:
                torch.clear_autocast_cache()


def _entry_mode(graph: Graph) -> bool:
    return bool(graph.nodes) and graph.grad_enabled


def _parts(value: slice) -> tuple[Any, Any, Any]:
    return value.start, value.stop, value.step


def _holds_ref(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, tuple | list):
        return any(map(_holds_ref, value))
    return _holds_ref(_parts(value)) if kind is slice else kind is Ref


def _add_call(
    target: fx.Graph, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> fx.Node:
    """Spell the call as TorchDynamo would, since that is what backends expect."""
    op = node.op
    if op.namespace == "attribute":
        return target.call_function(getattr, (args[0], op.name))
    if op.namespace == "method" and op.name in ("__getitem__", "__setitem__"):
        return target.call_function(getattr(operator, op.name), args)
    if op == Op("method", "new"):
        # FX turns a `torch.Size` into a tuple, which this one op would take for data.
        args = tuple(
            target.call_function(torch.Size, (list(arg),)) if type(arg) is torch.Size else arg
            for arg in args
        )
    if op.namespace == "method" and getattr(torch.Tensor, op.name) is op.resolve():
        return target.call_method(op.name, args, kwargs)
    if op == Op("operator", "pow") and not isinstance(args[0], fx.Node):
        # FX would print `(-2) ** x` as `-2 ** x`.
        return target.call_method("__rpow__", args[::-1])
    return target.call_function(_printable(op), args, kwargs)


def _definer(subgraph: Subgraph) -> Callable[..., None]:
    """FX takes no function as an argument, so this one holds the subgraph."""

    def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: list[Any]) -> Any:
        function = number_ops.taking_numbers(node.op) if numbers else node.op.resolve()
        return function(*args, **kwargs)

    def define_backward(*args: Any) -> None:
        DEFINE.resolve()(functools.partial(subgraph, caller=call), *args)

    return define_backward


@functools.cache
def _printable(op: Op) -> Callable[..., Any]:
    """The op's function, wrapped if the name that FX would print for it means something else.

    `torch.split`, for one, is a Python function with other parameters than the native one.
    """
    function = op.resolve()
    public = _PUBLIC_MODULES.get(op.namespace)
    if op.namespace != "method" and (not public or getattr(public, op.name, None) is function):
        return function

    def native(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    native.__name__ = native.__qualname__ = f"native_{op.name}"
    return native
