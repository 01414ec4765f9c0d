"""Give each draw the generator that it had in the graph.

A trace can hold no generator. So each gets a number, and marks around a draw say which one it uses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.ir import generators

_STATE_BYTES = len(torch.Generator().get_state())


def _fake_state(number: int) -> Tensor:
    return torch.empty(_STATE_BYTES, dtype=torch.uint8)


for _name, _schema, _fake in (
    ("resume_generator", "(int number, Tensor state) -> ()", lambda number, state: None),
    ("choose_generator", "(int? number) -> ()", lambda number: None),
    ("generator_state", "(int number) -> Tensor", _fake_state),
):
    torch.library.define(f"magpy_nb::{_name}", _schema, tags=[torch.Tag.nondeterministic_seeded])
    torch.library.impl(f"magpy_nb::{_name}", "CompositeExplicitAutograd", _fake)
    torch.library.register_fake(f"magpy_nb::{_name}", _fake)

_OPS = torch.ops.magpy_nb


def number_generators(graph: fx.Graph) -> None:
    """Before the trace."""
    copies = graph.find_nodes(op="call_function", target=generators.resume)
    for number, copy in enumerate(copies):
        for user in list(copy.users):
            if user.target is generators.state_of:
                user.target, user.args = _OPS.generator_state.default, (number,)
                continue
            # Torch can trace some overloads that take a generator only at constant sizes.
            user.kwargs = {name: one for name, one in user.kwargs.items() if one is not copy}
            with graph.inserting_before(user):
                graph.call_function(_OPS.choose_generator.default, (number,))
            with graph.inserting_after(user):
                graph.call_function(_OPS.choose_generator.default, (None,))
        copy.target, copy.args = _OPS.resume_generator.default, (number, *copy.args)


def choose_generators(graph: fx.Graph) -> dict[fx.Node, int]:
    """Take the marks out of the traced graph, and return the draws that lay between them."""
    draws, number = {}, None
    for node in nodes.aten_calls(graph):
        op: Any = node.target
        if op is _OPS.choose_generator.default:
            number = node.args[0]
            graph.erase_node(node)
        elif isinstance(number, int) and torch.Tag.nondeterministic_seeded in op.tags:
            node.target, draws[node] = _taking_generator(op), number
    return draws


def _taking_generator(op: Any) -> Any:
    def others(overload: Any) -> list[tuple[str, str]]:
        parameters = torch_compat.parameters(overload)
        return [(one.name, str(one.type)) for one in parameters if one.name != "generator"]

    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        has_one = any(one.name == "generator" for one in torch_compat.parameters(overload))
        if has_one and others(overload) == others(op):
            return overload
    raise DeclinedError(f"{op} takes no generator")
