"""Finds the stages that real autograd runs more quickly than a node of ours.

A node that is written in Python costs as much as several small ops. So a short stage on small
tensors, which only results lead into and no compiled stage follows, is left to eager.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from magpy_nb.backends.autograd.formulas import example_spec
from magpy_nb.backends.autograd.plan import Call
from magpy_nb.backends.autograd.stages import Group
from magpy_nb.backends.autograd.tape import Dataflow

MAX_CALLS = 4
MAX_BYTES = 16 << 10


def find_tails(
    flow: Dataflow, groups: Sequence[Group], exposed: Collection[int], written: Collection[int]
) -> list[Group]:
    """`written` are the results that eager has changed in place."""
    # A tail runs after the whole forward graph, and so would see later writes.
    unusable = _owners(flow, [*written, *(at for call in flow.calls for at in _targets(call))])
    # Whoever reads one of these must get the very memory that the user does.
    pinned: set[int] = set()
    tails = []
    for group in reversed(groups):
        sources = group.sources(flow)
        operands = {value for call in group.calls for value in call.operands}
        is_tail = (
            _is_cheap(flow, group)
            and all(value in exposed for value in sources)
            and any(value in flow.makers for value in sources)
            and pinned.isdisjoint(_owners(flow, group.roots))
            and unusable.isdisjoint(_owners(flow, [*operands, *group.roots]))
        )
        constants = [value for value in operands if not flow.values[value].spec.requires_grad]
        pinned |= _owners(flow, constants if is_tail else operands)
        if is_tail:
            tails.append(group)
    return tails


def _is_cheap(flow: Dataflow, group: Group) -> bool:
    values = {value for call in group.calls for value in (*call.operands, *call.values)}
    return (
        len(group.calls) <= MAX_CALLS
        and all(map(_can_run_twice, group.calls))
        and all(example_spec(flow.values[value].spec).extent <= MAX_BYTES for value in values)
    )


def _can_run_twice(call: Call) -> bool:
    """Batch norm, which returns several tensors, updates its statistics without saying so."""
    if call.op.namespace != "aten" or call.returns_several:
        return False
    op: Any = call.op.resolve()
    return torch.Tag.nondeterministic_seeded not in op.tags


def _targets(call: Call) -> list[int]:
    """The operands that it may write to."""
    return call.operands if "batch_norm" in call.op.name else call.targets


def _owners(flow: Dataflow, values: Collection[int]) -> set[int]:
    return {flow.values[value].owner for value in values}
