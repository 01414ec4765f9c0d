"""Hide from Inductor the ops that it is not trusted with, and the random and fallible ones.

Each becomes a call of one opaque op that takes a token and returns the next. The last token is an
output, so Inductor can't drop, merge, reorder or decompose any of them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.eager_call import OWN_OPS, EagerCall, new_token
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.passes.checks import INDICES_CHECKED
from magpy_nb.backends.inductor.passes.generators import choose_generators
from magpy_nb.backends.inductor.trusted import is_trusted
from magpy_nb.backends.outputs import empty_like_spec
from magpy_nb.ir.graph import Ref
from magpy_nb.ir.recomputation import SWAP, swap_random_state
from magpy_nb.ir.specs import TensorSpec

# As generated code spells it.
OPAQUE_OP = "torch.ops.magpy_nb.eager_call.default"

# ATen's names for arguments that hold positions in another tensor.
POSITIONS = frozenset(
    {"index", "indices", "target", "targets", "offsets", "sorter", "repeats", "LU_pivots"}
)
# Other ops that raise for some values. So do most of those with "linalg" in their name.
FALLIBLE = frozenset(
    {"cholesky", "cholesky_inverse", "histc", "histogram", "masked_scatter", "segment_reduce"}
)
INFALLIBLE_LINALG = frozenset({"linalg_vector_norm", "linalg_cross"})

NUMBER_TYPES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

# The calls of the graph that is being compiled, which the opaque op refers to by number.
_calls: list[EagerCall] = []


def _fake_eager_call(
    number: int, tensors: list[Tensor], sizes: list[Any], token: Tensor
) -> list[Tensor]:
    return [torch.empty_like(token), *map(empty_like_spec, _calls[number].specs_at(sizes)[1])]


torch.library.define(
    "magpy_nb::eager_call",
    "(int number, Tensor[] tensors, SymInt[] sizes, Tensor token) -> Tensor[]",
)
torch.library.register_fake("magpy_nb::eager_call", _fake_eager_call)

_STATE_BYTES = len(swap_random_state(None))
torch.library.register_fake(SWAP, lambda state: torch.empty(_STATE_BYTES, dtype=torch.uint8))


def leave_ops_to_eager(graph: fx.Graph, gpu: torch.device | None) -> tuple[EagerCall, ...]:
    """If there are any such ops, this appends the last token to the outputs."""
    _calls.clear()
    token, draws = None, choose_generators(graph)
    for node in nodes.aten_calls(graph):
        is_ours = str(node.target) in OWN_OPS
        if is_ours or _is_random(node) or can_fail(node) or not _is_for_inductor(node):
            token = token or nodes.call(graph, new_token, gpu or torch.device("cpu"))
            opaque, sizes = _opaque_version(node, draws.get(node))
            pair = nodes.call(graph, opaque, token, sizes, *_tensor_operands(node))
            token = nodes.call(graph, operator.getitem, pair, 0)
            nodes.replace(node, nodes.call(graph, operator.getitem, pair, 1, like=node))
    if token is not None:
        nodes.append_outputs(graph, [token])
    return tuple(_calls)


def _is_random(node: fx.Node) -> bool:
    op: Any = node.target
    # Attention is tagged as random whether or not it has dropout.
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    return is_tagged and nodes.arguments(node).get("dropout_p") != 0


def _is_for_inductor(node: fx.Node) -> bool:
    op: Any = node.target
    given = fx.node.map_arg(tuple(nodes.arguments(node).items()), nodes.value_of)
    if is_trusted(op, dict(given), _used_result(node)):
        return True
    if op.is_view or torch.Tag.inplace_view in op.tags:
        raise DeclinedError(f"{op} makes a view that we don't know")
    # Inductor has no code for an op that makes a number, or a size from data. It calls eager's.
    return "unbacked_bindings" in node.meta or isinstance(nodes.value_of(node), NUMBER_TYPES)


def _used_result(node: fx.Node) -> Any:
    """With None for the parts that nothing reads. Fake tensors mispredict many of those."""
    result = nodes.value_of(node)
    if not isinstance(result, tuple | list):
        return result
    used = {part.args[1] for part in node.users if part.users and part.target is operator.getitem}
    is_taken_whole = any(user.target is not operator.getitem for user in node.users)
    return [one if is_taken_whole or at in used else None for at, one in enumerate(result)]


def can_fail(node: fx.Node) -> bool:
    name = nodes.family(node)
    if name in FALLIBLE or ("linalg" in name and name not in INFALLIBLE_LINALG):
        return True
    given = nodes.arguments(node)
    if name == "index" and all(map(_is_mask, filter(None, given["indices"]))):
        return False
    positions = torch_compat.leaves([given[name] for name in POSITIONS.intersection(given)])
    return INDICES_CHECKED not in node.meta and any(
        isinstance(tensor, Tensor) and not tensor.is_floating_point()
        for tensor in map(nodes.value_of, positions)
    )


def _is_mask(index: fx.Node) -> bool:
    return nodes.value_of(index).dtype is torch.bool


def _tensor_operands(node: fx.Node) -> list[fx.Node]:
    return [one for one in node.all_input_nodes if isinstance(nodes.value_of(one), Tensor)]


def _opaque_version(
    node: fx.Node, generator: int | None
) -> tuple[Callable[..., tuple[Tensor, Any]], list[Any]]:
    """A function `(token, sizes, *tensors) -> (token, node's result)`, and the sizes it takes."""
    operands = _tensor_operands(node)
    fakes = [nodes.value_of(operand) for operand in operands]
    written = _written_operands(node)
    # An in-place op returns its argument, which shows only in the storage that they share.
    returned_operands = {torch_compat.storage_id(fakes[index]): index for index in written}
    result = _used_result(node)

    def is_new(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and torch_compat.storage_id(leaf) not in returned_operands

    new = {at: leaf for at, leaf in enumerate(torch_compat.leaves(result)) if is_new(leaf)}
    refs: dict[fx.Node, Any] = {operand: Ref(index) for index, operand in enumerate(operands)}
    symbolic: dict[str, Any] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return refs.get(value) or refer(nodes.value_of(value))
        if isinstance(value, torch.SymFloat):
            return float(value)
        if not isinstance(value, torch.SymInt):
            return value
        symbolic.setdefault(str(value), value)
        return Ref(len(operands) + list(symbolic).index(str(value)))

    def spec_of(fake: Tensor) -> TensorSpec:
        shape, stride = (tuple(map(refer, part)) for part in (fake.shape, fake.stride()))
        return replace(TensorSpec.of(fake), shape=shape, stride=stride)

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), refer)
    specs = tuple(map(spec_of, fakes))
    results = (*map(spec_of, new.values()), *(specs[index] for index in written))
    number, name = len(_calls), str(node.target)
    call = EagerCall(name, args, dict(kwargs), specs, tuple(new), written, results, len(symbolic))
    _calls.append(replace(call, generator=generator))

    def opaque(token: Tensor, sizes: list[Any], *tensors: Tensor) -> tuple[Tensor, Any]:
        token, *outputs = torch.ops.magpy_nb.eager_call(number, tensors, sizes, token)
        for index, contents in zip(written, outputs[len(new) :], strict=True):
            tensors[index].copy_(contents)
        remaining = iter(outputs)

        def stand_in(leaf: Any) -> Any:
            if is_new(leaf):
                return next(remaining)
            if isinstance(leaf, Tensor):
                return tensors[returned_operands[torch_compat.storage_id(leaf)]]
            return leaf

        return token, torch_compat.map_leaves(stand_in, result)

    return opaque, list(symbolic.values())


def _written_operands(node: fx.Node) -> tuple[int, ...]:
    written = nodes.written_arguments(node)
    if "batch_norm" in nodes.family(node):  # Its schema doesn't say so.
        written += map(nodes.arguments(node).get, ("running_mean", "running_var"))
    return tuple(
        index for index, operand in enumerate(_tensor_operands(node)) if operand in written
    )
