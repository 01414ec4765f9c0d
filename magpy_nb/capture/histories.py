"""Which results a backward pass has spent, so that they can leave a graph without their history."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from magpy_nb.capture.recorder import Recorder
from magpy_nb.capture.results import is_stub
from magpy_nb.capture.shadows import Tensor
from magpy_nb.trace.steps import Step, TensorStep

ACCUMULATE: Any = vars(torch._C)["_functions"].AccumulateGrad


class _Paths(NamedTuple):
    """What a backward pass from one node would meet, before any node that has been freed."""

    meets_freed: bool = False
    # The leaves that it reaches through nodes that saved nothing, as a bias's addition is.
    leaves: frozenset[Any] = frozenset()
    is_live: bool = False


_BLOCKED, _LIVE = _Paths(meets_freed=True), _Paths(is_live=True)


def mark_spent(r: Recorder, results: Iterable[Tensor], consumed: Iterable[Any] = ()) -> None:
    """`consumed` has the nodes that a backward pass has just gone through."""
    consumed = set(consumed)
    inputs = {id(tensor): step for step, tensor in r.inputs.items() if tensor.requires_grad}
    outside = {tensor.grad_fn: step for step, tensor in r.inputs.items() if not tensor.is_leaf}
    known: dict[Any, _Paths] = {}
    for node, step in outside.items():
        known[node] = _BLOCKED if is_spent(r.inputs[step]) else _LIVE
        if known[node] is _BLOCKED:
            r.guard(is_spent, step)
    for shadow in results:
        tensor, step = shadow.reference(), shadow.node
        assert isinstance(step, TensorStep)
        if tensor is None or tensor.grad_fn is None:
            continue
        paths = _paths_from(tensor.grad_fn, known)
        leaves: list[Step | None] = [inputs.get(id(leaf.variable)) for leaf in paths.leaves]
        is_consumed = tensor.grad_fn in consumed and None not in leaves
        if paths.meets_freed and not paths.is_live and (not leaves or is_consumed):
            r.assign(step, "spent_as", type(tensor.grad_fn).__name__)
            r.assign(step, "open_leaves", tuple(filter(None, leaves)))


def is_spent(tensor: torch.Tensor) -> bool:
    """Whether every way back from it meets a node that has been freed."""
    return tensor.grad_fn is not None and _paths_from(tensor.grad_fn, {}) == _BLOCKED


def _paths_from(root: Any, known: dict[Any, _Paths]) -> _Paths:
    pending = [root]
    while pending:
        node = pending[-1]
        earlier = [before for before, _ in node.next_functions if before is not None]
        unknown = [before for before in earlier if before not in known]
        if node in known:
            pending.pop()
        elif type(node) is ACCUMULATE:
            known[node] = _Paths(leaves=frozenset([node]))
        elif is_stub(node) or (saved := _saved_state(node)) == "freed":
            known[node] = _BLOCKED
        elif unknown:
            pending += unknown
        else:
            beneath = [known[before] for before in earlier]
            leaves = frozenset().union(*(paths.leaves for paths in beneath))
            is_live = any(paths.is_live for paths in beneath) or bool(leaves and saved == "held")
            known[node] = _Paths(any(paths.meets_freed for paths in beneath), leaves, is_live)
    return known[root]


def _saved_state(node: Any) -> str:
    """Whether its saved tensors are "freed" or "held", or there are "none"."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        kept = vars(node).get("magpy_kept")  # A stage of a compiled history has that.
        return "held" if kept is None else str(kept.state)
    state, node_type = "none", type(node)
    for name in _saved_names(node_type):  # type: ignore[arg-type]
        try:
            raw = getattr(node, f"_raw{name}")
            # Unpacking through a hook would run code, such as a checkpoint's forward pass.
            if any(one.unpack_hook for one in (raw if isinstance(raw, tuple) else [raw])):
                return "held"
            state = state if getattr(node, name) is None else "held"
        except RuntimeError as error:
            return "freed" if "a second time" in str(error) else "held"
    return state


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")]
