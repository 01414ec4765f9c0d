"""What a stage's node does in a backward pass."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.eager_nodes import Gradients, NodeStates, Rebuilt
from magpy_nb.backends.autograd.plan import Stage, Value
from magpy_nb.backends.autograd.rebuild import Detour, Joined, rebuild
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.outputs import copy_with_strides
from magpy_nb.ir import torch_settings
from magpy_nb.ir.autograd_nodes import edges_of, second_pass_message
from magpy_nb.ir.graph import Graph

_NAMES_OUR_NODE = re.compile(rf", which is output 0 of {Joined.__name__}\w*,")
# The number that autograd gives every accumulator, so that each runs as soon as it can.
_FIRST = 2**64 - 1

# One entry for each pass whose gradients will be checked. Not by thread: a GPU has its own.
passes_being_checked: list[None] = []


@contextlib.contextmanager
def checked_passes() -> Iterator[None]:
    """Within this, a stage waits for its compiled code, and keeps to it from then on."""
    passes_being_checked.append(None)
    try:
        yield
    finally:
        passes_being_checked.pop()


class StageBackward:
    """What all nodes of one stage share."""

    def __init__(
        self,
        stage: Stage,
        values: Sequence[Value],
        backward_for: Callable[[Graph], GraphFunction],
    ) -> None:
        self.stage, self.values = stage, values
        self._backward_for = backward_for
        self._seed_specs = stage.seeds
        self._fit: Callable[..., bool] | None = None
        self.may_have_hooks = torch_compat.hook_test()
        # By position, which of eager's nodes save tensors.
        self.holding: list[bool] = []

    def seeds(self, gradients: Gradients) -> Gradients | None:
        """As the backward graph takes them. None if it can't."""
        if self._fit is not None and self._fit(*gradients):
            return gradients
        seeds, plain = [], self._plain_keys
        for gradient, spec in zip(gradients, self._seed_specs, strict=True):
            # Zeros can't stand for a missing one: the derivative that they meet may be infinite.
            if type(gradient) is not Tensor or torch_compat.dispatch_keys(gradient) != plain:
                return None
            if gradient.stride() != spec.stride:
                seeds.append(copy_with_strides(gradient, spec.stride))
            else:
                seeds.append(gradient)
        self._fit = self._fit or torch_compat.metadata_check(seeds)
        return seeds

    @cached_property
    def function(self) -> GraphFunction:
        """Asked for by the first pass, since inference with a history needs no such compile."""
        return self._backward_for(self.stage.backward)

    @cached_property
    def _plain_keys(self) -> object:
        """Not those of a sparse, batched or conjugated tensor, or of a subclass."""
        with torch.inference_mode(False):
            return torch_compat.dispatch_keys(torch.empty(0, device=self._seed_specs[0].device))


class Kept:
    """What one node keeps. `edges` have the histories of its sources."""

    # Few nodes ever have these.
    _states: NodeStates | None = None
    _shown: Rebuilt | None = None
    runs_shown = False

    def __init__(
        self,
        shared: StageBackward,
        saved: list[Tensor],
        operands: list[Tensor],
        edges: list[Tensor],
    ) -> None:
        self._shared = shared
        self._saved: list[Tensor] | None = saved
        self._versions = list(map(torch_compat.version, saved))
        # Eager holds these very objects, and so sees an assignment to their `.data`.
        self._operands = operands
        self._snapshots = list(map(Tensor.detach, operands))
        self._edges = edges

    @property
    def states(self) -> NodeStates:
        if self._states is None:
            self._states = NodeStates()
            if self._saved is None:
                self._states.free_all()
        return self._states

    def shown(self) -> Rebuilt:
        """The nodes that the user looks at."""
        if self._shown is None:
            self._shown = self._rebuild(None)
        return self._shown

    def users_own(self, saved: Any) -> Any:
        """The tensor that eager would have saved, for one that a shown node has."""
        made, operands = self.shown().made, self._shared.stage.saved_operands
        for value, operand in zip(operands, self._operands, strict=True):
            if made.get(value) is saved:
                return operand
        return saved

    def backward(self, node: Any, gradients: Gradients) -> Gradients:
        shared, saved, states = self._shared, self._saved, self._states
        if saved is None:
            raise RuntimeError(second_pass_message())
        results: Gradients
        frees = shared.stage.is_freed and not torch_compat.pass_retains_graph()
        is_awaited = states is not None and states.note_pass(node)
        if gradients[0] is None and not is_awaited and all(one is None for one in gradients):
            results = [None] * len(self._edges)
        elif (
            self._is_ordinary(saved)
            and (states is None or self._needs_no_nodes(node))
            and (seeds := shared.seeds(gradients)) is not None
        ):
            results = shared.function(*seeds, *saved)
        else:
            results, states = self._by_eager_nodes(node, gradients), None
        if frees:
            self._saved, self._operands, self._snapshots, self._shown = None, [], [], None
            if states is not None:  # Eager's nodes would have noted which of them ran.
                states.free_all()
        if shared.may_have_hooks(*self._edges):
            _order_accumulators(node, shared.stage.order)
        return results

    def _is_ordinary(self, saved: list[Tensor]) -> bool:
        return (
            _is_ordinary_pass(torch_compat.current_pass())
            and list(map(torch_compat.version, saved)) == self._versions
            and all(map(Tensor.is_set_to, self._operands, self._snapshots))
        )

    def _needs_no_nodes(self, node: Any) -> bool:
        """Whether the pass goes through all of eager's nodes, and nothing special happens there."""
        is_whole = all(torch_compat.pass_reaches(edge) for edge, _ in edges_of(node))
        return is_whole and not self.runs_shown and self.states.are_untouched()

    def _rebuild(self, detour: Detour | None) -> Rebuilt:
        """Once the saved tensors are gone, its nodes are good only for their structure."""
        shared, stage, saved = self._shared, self._shared.stage, self._saved or []
        with (
            torch_compat.outside_transforms(),
            torch_compat.autocast_disabled(),
            torch.inference_mode(False),
            _versions_set_back(saved, self._versions[: len(saved)]),
            _unfrozen(self._edges),
        ):
            numbers = *stage.saved, *stage.saved_operands
            data = dict(zip(numbers, (*saved, *self._operands), strict=False))
            sources = dict(zip(stage.sources, self._edges, strict=True))
            made = rebuild(stage.calls, shared.values, data, sources, detour)
            rebuilt = Rebuilt(made, stage.roots, stage.sources)
            shared.holding = shared.holding or list(map(torch_compat.holds_tensors, rebuilt.nodes))
        self.states.apply_to(rebuilt, shared.holding, detour is not None)
        return rebuilt

    def _by_eager_nodes(self, node: Any, gradients: Gradients) -> Gradients:
        """For `create_graph`, for hooks, for unusual gradients, and for eager's own errors."""
        stage, creates_graph = self._shared.stage, torch.is_grad_enabled()
        self.states.note_pass(node)
        detour = Detour(node.saved_tensors) if stage.saved_roots else None
        if self.runs_shown and not creates_graph and any(one is not None for one in gradients):
            made, detour = self.shown().made, None
        else:
            made = self._rebuild(detour).made
        pairs = zip(stage.roots, gradients, strict=True)
        given = {root: gradient for root, gradient in pairs if gradient is not None}
        if not given:  # Only what waits at inner nodes is to flow.
            given = {stage.roots[0]: torch.zeros_like(made[stage.roots[0]])}
            muted: Any = made[stage.roots[0]].grad_fn
            muted.register_prehook(lambda seeds: (None,) * len(seeds))
        wanted = [
            source
            for source, (edge, _) in zip(stage.sources, edges_of(node), strict=True)
            if torch_compat.pass_reaches(edge)
        ]
        if not wanted:
            return [None] * len(stage.sources)
        try:
            with self.states.standing_in():
                found = torch.autograd.grad(
                    [made[root] for root in given],
                    [made[source] for source in wanted],
                    list(given.values()),
                    retain_graph=True,
                    create_graph=creates_graph,
                    allow_unused=True,
                )
        except RuntimeError as error:
            if _NAMES_OUR_NODE.search(str(error)):
                error.args = (_NAMES_OUR_NODE.sub("", str(error)),)
            raise
        if detour is not None:
            detour.open([made[root] for root in stage.saved_roots])
        results = dict(zip(wanted, found, strict=True))
        return [results.get(source) for source in stage.sources]


def _order_accumulators(node: Any, order: Sequence[int]) -> None:
    """A stage hands over all of its gradients at once. Their hooks still run in eager's order."""
    edges = edges_of(node)
    accumulators = [
        edges[at][0] for at in order if type(edges[at][0]) is torch_compat.AccumulateGrad
    ]
    for rank, accumulator in enumerate(accumulators):
        torch_compat.set_node_number(accumulator, _FIRST - rank)

    def restore() -> None:
        for accumulator in accumulators:
            torch_compat.set_node_number(accumulator, _FIRST)

    torch_compat.after_the_pass(restore)


@lru_cache(maxsize=4)
def _is_ordinary_pass(number: int) -> bool:
    """Autograd gives every node of a pass the same settings. Outside any, the number is -1."""
    is_special = torch.is_grad_enabled() or torch_compat.is_any_autocast_enabled()
    return number >= 0 and not is_special and torch_settings.active_interceptor() is None


@contextlib.contextmanager
def _unfrozen(edges: list[Tensor]) -> Iterator[None]:
    """A leaf that has been frozen since the forward pass is still part of its history."""
    with contextlib.ExitStack() as stack:
        for leaf in edges:
            if not leaf.requires_grad:
                stack.callback(leaf.requires_grad_, False)
                leaf.requires_grad_()
        yield


@contextlib.contextmanager
def _versions_set_back(tensors: list[Tensor], versions: list[int]) -> Iterator[None]:
    """Nodes that are made meanwhile will notice the writes since then, as eager's would."""
    present = [torch_compat.version(tensor) for tensor in tensors]
    try:
        torch_compat.set_versions(tensors, versions)
        yield
    finally:
        torch_compat.set_versions(tensors, present)
