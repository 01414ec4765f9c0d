"""Where eager's history is cut into stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.formulas import example_spec
from magpy_nb.backends.autograd.plan import Call
from magpy_nb.backends.autograd.tape import Dataflow

# A stage holds all of its tensors and gradients at once, where eager frees them one by one.
# So a large history is cut into about this many, unless they would be smaller than this.
STAGES_FOR_MEMORY = 12
SMALL_STAGE_BYTES = 8 << 20


@dataclass(eq=False)
class Group:
    """The calls of one stage, in their order."""

    calls: list[Call] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    size: int = 0

    def sources(self, flow: Dataflow) -> list[int]:
        own = {value for call in self.calls for value in call.values}
        operands = (value for call in self.calls for value in _tracked(flow, call.operands))
        return [value for value in dict.fromkeys(operands) if value not in own]


def views_among(flow: Dataflow, outputs: Sequence[int]) -> tuple[set[Call], list[int]]:
    """The calls that make outputs into views, and what is left of each output without them.

    Autograd treats views in ways of its own, so those are taken for real.
    """
    views, bases = set(), []
    for value in outputs:
        while _tracked(flow, [value]) and value in flow.makers and flow.makers[value].is_view:
            views.add(flow.makers[value])
            value = flow.makers[value].operands[0]
        bases.append(value)
    return views, list(dict.fromkeys(bases))


def cut_into_stages(flow: Dataflow, bases: Sequence[int], views: set[Call]) -> list[Group]:
    roots = set(_tracked(flow, bases))
    calls = [call for call in flow.calls if _tracked(flow, call.values) and call not in views]
    while True:
        groups = _group(flow, calls, roots)
        more = {value for group in groups for value in _roots_for_partial_passes(flow, group)}
        if not more:
            return groups
        roots |= more


def saves_tensors(flow: Dataflow, call: Call) -> bool:
    return any(torch_compat.holds_tensors(flow.tensors[value].grad_fn) for value in call.values)


def _tracked(flow: Dataflow, values: Sequence[int]) -> list[int]:
    return [value for value in values if flow.values[value].spec.requires_grad]


def _size(flow: Dataflow, call: Call) -> int:
    """Of its results, and of the gradients that it may give to parameters."""
    leaves = [value for value in _tracked(flow, call.operands) if flow.tensors[value].is_leaf]
    made = [] if call.is_view else call.values
    return sum(example_spec(flow.values[value].spec).extent for value in (*leaves, *made))


def _group(flow: Dataflow, calls: list[Call], roots: set[int]) -> list[Group]:
    """A call joins the stage that uses its results, if nothing else does."""
    limit = max(SMALL_STAGE_BYTES, sum(_size(flow, call) for call in calls) // STAGES_FOR_MEMORY)
    users: dict[int, set[Group]] = {}
    groups: list[Group] = []
    # A stage gives its parameters their gradients at once. So that their hooks keep eager's order,
    # it takes on no more parameters once a stage that runs after it has one that comes first.
    first_uses, overtaken = _first_uses_of_leaves(flow, calls), 0
    for call in reversed(calls):
        used = [value for value in call.values if value in roots or value in users]
        if not used:
            continue
        wanted_by = {group for value in used for group in users.get(value, ())}
        group = wanted_by.pop() if len(wanted_by) == 1 and roots.isdisjoint(used) else None
        is_late = call in first_uses and group in groups[:overtaken]
        if group is None or is_late or (group.size > limit and not call.is_view):
            group = Group(roots=used)
            groups.append(group)
        if call in first_uses:
            overtaken = groups.index(group)
        group.calls.append(call)
        group.size += _size(flow, call)
        for value in _tracked(flow, call.operands):
            users.setdefault(value, set()).add(group)
    for group in groups:
        group.calls.reverse()
    return groups[::-1]


def _first_uses_of_leaves(flow: Dataflow, calls: list[Call]) -> set[Call]:
    """A leaf's gradient is complete once the backward pass has come to that call."""
    first: dict[int, Call] = {}
    for call in calls:
        for value in () if call.is_view else _tracked(flow, call.operands):
            if flow.tensors[owner := flow.values[value].owner].is_leaf:
                first.setdefault(owner, call)
    return set(first.values())


def _roots_for_partial_passes(flow: Dataflow, group: Group) -> list[int]:
    """Any pass frees a whole stage. That is right only if, in eager, any would free one same op.

    Otherwise `grad(a + b, x)` would spoil `grad(a + b, y)`. So such a stage is cut again, at its
    last op that saves tensors.
    """
    sources = group.sources(flow)
    reach = {value: 1 << bit for bit, value in enumerate(sources)}
    last_saving: list[int] = []
    for call in group.calls:
        reached = 0
        for value in call.operands:
            reached |= reach.get(value, 0)
        reach |= dict.fromkeys(_tracked(flow, call.values), reached)
        if saves_tensors(flow, call):
            if reached.bit_count() == len(sources):
                return []
            last_saving = _tracked(flow, call.values)
    used = {value for call in group.calls for value in call.operands}
    return [value for value in last_saving if value in used]
