"""The tensor work of a trace, as plain data.

A graph holds no tensor and no user object. It can be pickled, and two graphs that compute the
same thing have the same `key`, in any process.
"""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.ir import branches, functions, generators, gradients, recomputation, sizes
from magpy_nb.ir.quick import quick_to_make
from magpy_nb.ir.reasons import Origin
from magpy_nb.ir.specs import TensorSpec

# Where operators are looked up by name. "method" and "attribute" apply to their first argument.
NAMESPACES: dict[str, Any] = {
    **torch_compat.NATIVE_NAMESPACES,
    "method": torch_compat.TensorBase,
    "attribute": torch_compat.TensorBase,
    "operator": operator,
    "autograd": gradients,
    "function": functions,
    "recomputation": recomputation,
    "generator": generators,
    "branch": branches,
    "size": sizes,
    "mode": torch,  # the switches of autocast
    "aten": torch.ops.aten,  # with an overload, as in "add.Tensor"
}


@quick_to_make
@dataclass(frozen=True, slots=True)
class Op:
    """A native torch callable, such as `Op("nn", "linear")` or `Op("method", "add_")`."""

    namespace: str
    name: str

    def resolve(self) -> Callable[..., Any]:
        found = operator.attrgetter(self.name)(NAMESPACES[self.namespace])
        function: Callable[..., Any] = found.__get__ if self.namespace == "attribute" else found
        return function


# Picks one of a call's several results.
PART = Op("operator", "getitem")
ATTACH, DEFINE = Op("function", "attach"), Op("function", "define")
CHECKPOINT = Op("recomputation", "checkpoint")
WITH_SUBGRAPH = DEFINE, CHECKPOINT
RESUME, STATE_OF = Op("generator", "resume"), Op("generator", "state_of")
GETITEM = Op("method", "__getitem__")
# Their results depend on how tensors lie in storage, which a backend is free to change.
STORAGE_OPS = frozenset(
    {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_", "resize_"}
)
# Whole recurrent layers. On a GPU they are cuDNN's.
RECURRENT_OPS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})


@quick_to_make
@dataclass(frozen=True, slots=True)
class Ref:
    """A value in a graph. Inputs are numbered first, then the nodes' results."""

    index: int


# The calls that an op lies in, from the outermost: each one's name, and a number of its own.
Scope = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True)
class History:
    """What shows of autograd's state on a result."""

    name: str | None  # of its `grad_fn`
    version: int


@quick_to_make
@dataclass(frozen=True, slots=True)
class Node:
    """One call, as the user wrote it. It may write to its arguments, so order matters.

    Arguments are `Ref`s and constants, nested in tuples, lists and slices. A call that returns
    several tensors is followed by one `PART` for each that is used.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    origin: Origin | None = field(default=None, repr=False, compare=False)
    # These are only shown.
    scope: Scope = field(default=(), repr=False, compare=False)
    shape: tuple[int, ...] | None = field(default=None, repr=False, compare=False)


# Runs a subgraph's node, given its arguments, its keywords, and the changing numbers among them.
Caller = Callable[[Node, tuple[Any, ...], dict[str, Any], list[Any]], Any]


def _call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: list[Any]) -> Any:
    return node.op.resolve()(*args, **kwargs)


@dataclass(frozen=True)
class Subgraph:
    """Nodes that an op takes as its first argument, and calls.

    Its values are numbered apart: its parameters, and then its nodes' results. A parameter is a
    tensor, None or a changing number, and a checkpointed block's may be a size. The nodes write
    only to their own results.
    """

    parameters: int
    nodes: tuple[Node, ...]
    outputs: tuple[Ref | None, ...]

    def __call__(self, *arguments: Any, caller: Caller = _call) -> tuple[Any, ...]:
        values = dict(enumerate(arguments))
        numbers = {at for at, one in values.items() if not isinstance(one, torch.Tensor | None)}
        grad_enabled = torch.is_grad_enabled()
        try:
            for index, (node, used, dying) in enumerate(self._uses, self.parameters):
                torch_compat.set_grad_enabled(node.grad_enabled)
                given = [values[at] for at in used if at in numbers]
                args, kwargs = resolved((node.args, node.kwargs), values)
                values[index] = caller(node, args, kwargs, given)
                for at in dying:
                    del values[at]
        finally:
            torch_compat.set_grad_enabled(grad_enabled)
        outputs: tuple[Any, ...] = resolved(self.outputs, values)
        return outputs

    @cached_property
    def _uses(self) -> list[tuple[Node, list[int], set[int]]]:
        """Each node, the values that it uses, and those that nothing uses after it."""
        needed, uses = {ref.index for ref in refs_in(self.outputs)}, []
        for index, node in reversed(list(enumerate(self.nodes, self.parameters))):
            used = [ref.index for ref in refs_in((node.args, node.kwargs))]
            uses.append((node, used, {index, *used} - needed))
            needed.update(used)
        return uses[::-1]


@dataclass(frozen=True)
class Graph:
    """Tensors in, tensors out.

    Whoever runs a graph does so under the torch settings it was captured in, with grad mode set
    to `grad_enabled`, on inputs that match `inputs`. If it raises, the caller restores the
    mutated inputs and the random state, and plain Python produces the user's exception.

    Unless they require grad, outputs share memory with no input and no other output: views that
    leave a region are taken again after the graph has run.

    If a spec has free sizes, the graph `is_dynamic`, and works as `sizes` describes.
    """

    inputs: tuple[TensorSpec, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    output_specs: tuple[TensorSpec, ...]
    # One for each output, if any has a `grad_fn`.
    histories: tuple[History, ...] = ()
    # Indices of the inputs that are written to, directly or through a view.
    mutated: tuple[int, ...] = ()
    # A mutated input shares memory with another input, which only eager execution gets right.
    overlapping: bool = False
    # Devices whose default generator the graph may draw from.
    random_devices: tuple[torch.device, ...] = ()
    # Indices of the inputs that are vectors of changing numbers, as `numbers` describes.
    numbers: tuple[int, ...] = ()
    # Whether the size of some result depends on the values in a tensor.
    has_sizes_from_data: bool = False
    # The first device that it uses besides the CPU.
    gpu: torch.device | None = None
    # What `torch_settings.read()` gave during capture.
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def grad_enabled(self) -> bool:
        return self.nodes[0].grad_enabled

    @property
    def all_nodes(self) -> list[Node]:
        """With those of its subgraphs."""
        inner = (node.args[0].nodes for node in self.nodes if node.op in WITH_SUBGRAPH)
        return [*self.nodes, *itertools.chain.from_iterable(inner)]

    @property
    def is_deterministic(self) -> bool:
        return bool(dict(self.settings).get("deterministic algorithms"))

    @property
    def has_backward(self) -> bool:
        return any(node.op.namespace == "autograd" for node in self.nodes)

    @property
    def has_own_generator(self) -> bool:
        return any(node.op == RESUME for node in self.nodes)

    @cached_property
    def is_dynamic(self) -> bool:
        return self.has_sizes_from_data or any(spec.free for spec in self.inputs)

    @cached_property
    def key(self) -> str:
        """The sizes that it happened to be captured at are no part of this."""
        inputs, outputs = (_filled(specs, itertools.repeat(1)) for specs in self._specs)
        content = replace(self, inputs=inputs, output_specs=outputs) if self.is_dynamic else self
        return hashlib.sha256(repr(content).encode()).hexdigest()

    @cached_property
    def example(self) -> tuple[int, ...]:
        """The free numbers of its inputs, as its specs have them."""
        return tuple(n for spec in self.inputs for n in spec.free_numbers(spec.shape, spec.stride))

    @cached_property
    def free_numbers(self) -> tuple[tuple[int, str, int], ...]:
        """Where each is found: an input's index, "size" or "stride", and a dimension."""
        return tuple(
            (index, method, dim)
            for index, spec in enumerate(self.inputs)
            if spec.free is not None
            for method, dims in (("size", spec.free.sizes), ("stride", spec.free.strides))
            for dim in dims
        )

    def at(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Graph:
        """With the sizes of one run as its example."""
        given, made = (
            tuple(
                replace(TensorSpec.of(tensor), free=spec.free)
                for spec, tensor in zip(specs, tensors, strict=True)
            )
            for specs, tensors in zip(self._specs, (inputs, outputs), strict=True)
        )
        return replace(self, inputs=given, output_specs=made)

    @property
    def _specs(self) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
        return self.inputs, self.output_specs


def refs_in(arguments: Any) -> Iterator[Ref]:
    if type(arguments) is Ref:
        yield arguments
    elif type(arguments) is slice:
        yield from refs_in((arguments.start, arguments.stop, arguments.step))
    elif isinstance(arguments, dict):
        yield from refs_in(tuple(arguments.values()))
    elif isinstance(arguments, tuple | list):
        for argument in arguments:
            yield from refs_in(argument)


def resolved(value: Any, values: Mapping[int, Any]) -> Any:
    """Arguments, with values in place of their `Ref`s."""
    kind = type(value)
    if kind is Ref:
        return values[value.index]
    if kind is tuple or kind is list:
        return kind([resolved(item, values) for item in value])
    if kind is dict:
        return {name: resolved(item, values) for name, item in value.items()}
    if kind is slice:
        return slice(*resolved((value.start, value.stop, value.step), values))
    return value


def rewritten(nodes: Iterable[Node], rewrite: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Those of their subgraphs too."""

    def within(node: Node) -> Node:
        if node.op not in WITH_SUBGRAPH:
            return node
        subgraph, *others = node.args
        subgraph = replace(subgraph, nodes=rewritten(subgraph.nodes, rewrite))
        return replace(node, args=(subgraph, *others))

    return tuple(rewrite(within(node)) for node in nodes)


def _filled(specs: Sequence[TensorSpec], numbers: Iterator[int]) -> tuple[TensorSpec, ...]:
    return tuple(spec.filled(numbers) for spec in specs)
