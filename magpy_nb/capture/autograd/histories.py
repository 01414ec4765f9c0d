"""An outline of a history that a backward pass has freed, which results then leave without."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.state.links import Edge, Link
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Tensor
from magpy_nb.ir.autograd_nodes import edges_of
from magpy_nb.ir.steps import Step, TensorStep

ACCUMULATE: Any = torch_compat.AccumulateGrad


@dataclass
class Reach:
    """The tensors that a backward pass from one result arrives at first."""

    # Those that it can't get to without meeting a freed node.
    blocked: dict[Edge, None] = field(default_factory=dict)
    # The others, and whether a node on the way holds saved tensors.
    open: dict[Edge, bool] = field(default_factory=dict)
    meets_freed: bool = False


def edge_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    node = tensor.grad_fn
    return None if node is None else (torch_compat.node_number(node), tensor.output_nr)


def is_spent(r: Recorder, step: Step) -> bool:
    """Whether this result can leave the graph without its history.

    Some way back from it meets a freed node, or all of them lead into histories from outside.
    """
    edge = step.edge if isinstance(step, TensorStep) else None
    link = None if edge is None else r.autograd.links.get(edge[0])
    return link is not None and (link.meets_freed or not link.meets_leaf)


def outline(r: Recorder, results: Iterable[Tensor], after_a_pass: bool) -> None:
    """Add the histories of these results to `r.autograd.links`. A pass outdates what is there."""
    ends, fresh = _Ends(r), set[int]()
    for shadow in results:
        tensor = shadow.reference()
        if tensor is None or tensor.grad_fn is None:
            continue
        r.assign(shadow.node, "edge", edge_of(tensor))
        known = fresh if after_a_pass else r.autograd.links
        pending = [tensor.grad_fn]
        while pending:
            node = pending[-1]
            number = torch_compat.node_number(node)
            if number in known:
                pending.pop()
                continue
            edges = [(*edge, ends.edge(*edge)) for edge in edges_of(node) if edge[0] is not None]
            inner = [(before, edge[0]) for before, _, edge in edges if type(edge) is tuple]
            if unknown := [before for before, at in inner if at not in known]:
                pending += unknown
                continue
            saved, beneath = _saved_state(node), [r.autograd.links[at] for _, at in inner]
            link = Link(
                saved,
                tuple(edge for *_, edge in edges),
                saved == "freed" or any(one.meets_freed for one in beneath),
                any(type(before) is ACCUMULATE for before, *_ in edges)
                or any(one.meets_leaf for one in beneath),
            )
            r.put(r.autograd.links, number, link)
            fresh.add(number)


def reach_of(r: Recorder, result: TensorStep, stops: Collection[Edge]) -> Reach:
    """A path ends at an input, at a leaf, or at one of `stops`."""
    assert result.edge is not None
    reach, seen, pending = Reach(), set(), [(result.edge[0], "none")]
    # A pass that wants one output of a node runs all that leads to any of them.
    siblings: dict[int, list[Edge]] = {}
    for stop in stops:
        if type(stop) is tuple:
            siblings.setdefault(stop[0], []).append(stop)
    while pending:
        number, worst = pending.pop()
        link = r.autograd.links[number]
        worst = max(worst, link.saved, key=("none", "held", "freed").index)
        reach.meets_freed |= worst == "freed"
        for edge in link.edges:
            if type(edge) is tuple and worst == "freed":
                reach.blocked |= dict.fromkeys(siblings.get(edge[0], ()))
            if type(edge) is tuple and edge not in stops:
                if (edge[0], worst) not in seen:
                    seen.add((edge[0], worst))
                    pending.append((edge[0], worst))
            elif edge is None or (isinstance(edge, TensorStep) and edge not in stops):
                continue  # Nobody can ask for this leaf's gradient.
            elif worst == "freed":
                reach.blocked[edge] = None
            else:
                reach.open[edge] = reach.open.get(edge, False) or worst == "held"
    reach.open = {edge: held for edge, held in reach.open.items() if edge not in reach.blocked}
    return reach


class _Ends:
    """Tells the edges that leave the trace's own nodes from those that don't."""

    def __init__(self, r: Recorder) -> None:
        self._r = r
        self._outside = {
            (tensor.grad_fn, tensor.output_nr): step
            for step, tensor in r.inputs.items()
            if not tensor.is_leaf
        }

    def edge(self, node: Any, output: int) -> Edge:
        if type(node) is ACCUMULATE:
            return self._steps.get(id(node.variable))
        return self._outside.get((node, output)) or (torch_compat.node_number(node), output)

    @cached_property
    def _steps(self) -> dict[int, Step]:
        made = {id(shadow.reference()): shadow.node for shadow in self._r.results}
        return made | {id(tensor): step for step, tensor in self._r.inputs.items()}


def _saved_state(node: Any) -> str:
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return "held"
    if type(node).__name__ == "CopySlices":
        return _state_of_write(node)
    state, node_type = "none", type(node)
    for name, raw_name in torch_compat.saved_tensor_fields(node_type):  # type: ignore[arg-type]
        try:
            raw = getattr(node, raw_name)
            # Unpacking through a hook would run code, such as a checkpoint's forward pass.
            if any(one.unpack_hook for one in (raw if isinstance(raw, tuple) else [raw])):
                return "held"
            state = state if getattr(node, name) is None else "held"
        except RuntimeError as error:
            return "freed" if "a second time" in str(error) else "held"
    return state


def _state_of_write(node: Any) -> str:
    """The node of a write through a view hides what it holds, and says if it is freed when called.

    No tensor's shape fits this gradient, so it gets no further than that.
    """
    try:
        node(torch.empty((0,) * 64, device="cpu"))
    except RuntimeError as error:
        return "freed" if "a second time" in str(error) else "held"
    return "held"
