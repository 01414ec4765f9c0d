"""In the kernel: gives the results of a plan's forward graph one autograd node for each stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from magpy_nb.compiler import torch_private
from magpy_nb.compiler.fx_module import GraphFunction, bound_call, uncompiled
from magpy_nb.compiler.history.backward import Kept, StageBackward
from magpy_nb.compiler.history.plan import Call, Plan, Stage
from magpy_nb.trace.autograd_nodes import native_apply, node_class
from magpy_nb.trace.graph import Graph

# For a result that no user sees. Tools such as torchviz show it.
HIDDEN_NAME = "MagpyBackward"
# Up to this size, a copy is the quickest way to a tensor's history.
SMALL_BYTES = 1024


class WithHistory:
    """A graph's function. `backward_for` gives the function of a stage's backward graph."""

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        forward: GraphFunction,
        backward_for: Callable[[Graph], GraphFunction],
    ) -> None:
        self._graph, self._plan, self._forward = graph, plan, forward
        self._tracked = [at for at, spec in enumerate(graph.inputs) if spec.requires_grad]
        self._uses_autocast = any(on for name, on in graph.ambient if name.endswith("autocast"))
        histories = dict(zip(plan.outputs, graph.histories, strict=True))
        self._versions = {
            plan.values[value].owner: history.version
            for value, history in histories.items()
            if history.version
        }
        self._steps: list[tuple[Stage, Callable[..., Any], StageBackward] | _View] = []
        for step in plan.steps:
            if isinstance(step, Stage):
                names = (histories[root].name for root in step.roots if root in histories)
                attach = _attacher(next(names, None) or HIDDEN_NAME)
                self._steps.append((step, attach, StageBackward(step, plan.values, backward_for)))
            else:
                self._steps.append(_View(step))
        stages = plan.stages
        self._hidden = {root for stage in stages for root in stage.roots} - set(plan.bases)
        self._exposed = {value for stage in stages for value in stage.sources} - self._hidden
        saved = {value for stage in stages for value in stage.saved}
        specs = dict(zip(plan.outputs, graph.output_specs, strict=True))
        # How each base is taken from its owner: as it is, as an alias, or with another layout.
        self._takers: list[tuple[int, int, Callable[[Tensor], Tensor] | None]] = []
        for number in plan.bases:
            value = plan.values[number]
            spec, owner = specs.get(number, value.spec), plan.values[value.owner].spec
            take: Callable[[Tensor], Tensor] | None = None
            if (spec.shape, spec.stride, value.offset) != (owner.shape, owner.stride, 0):
                take = _laid_out(spec.shape, spec.stride, value.offset)
            elif value.owner in saved:
                take = Tensor.detach  # A node that held its own result would never be freed.
            self._takers.append((number, value.owner, take))

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for index in self._tracked:
            # A stage would hand all of its gradients over at once, and so reorder the hooks.
            if torch_private.has_hooks(inputs[index]):
                return self._uncompiled(*inputs)
        if self._uses_autocast:
            with torch_private.autocast_disabled():
                results = self._forward(*inputs)
        else:
            results = self._forward(*inputs)
        owners = dict(zip(self._plan.computed, results, strict=True))
        if self._versions:
            versioned = [owners[value] for value in self._versions]
            torch_private.set_versions(versioned, list(self._versions.values()))
        tensors = dict(enumerate(inputs))
        for number, owner, take in self._takers:
            tensors[number] = owners[owner] if take is None else take(owners[owner])
        was_enabled = torch.is_grad_enabled()
        torch_private.set_grad_enabled(True)
        try:
            self._attach(tensors, owners, inputs)
        finally:
            torch_private.set_grad_enabled(was_enabled)
        return tuple([tensors[number] for number in self._plan.outputs])

    def _attach(
        self, tensors: dict[int, Tensor], owners: dict[int, Tensor], inputs: Sequence[Tensor]
    ) -> None:
        blanks, count = self._blanks, len(inputs)
        for number in self._hidden:
            tensors[number] = blanks[number].detach()
        edges: dict[int, Tensor] = {}
        for step in self._steps:
            if isinstance(step, _View):
                tensors |= step.take(tensors)
                continue
            stage, attach, backward = step
            saved = [owners[at] if at >= count else inputs[at].detach() for at in stage.saved]
            sources = [tensors[at] for at in stage.sources]
            for number, tensor in zip(stage.sources, sources, strict=True):
                if number not in edges:
                    is_exposed = number in self._exposed and not tensor.is_leaf
                    edges[number] = _edge_of(tensor, blanks[number]) if is_exposed else tensor
            operands = [tensors[at] for at in stage.saved_operands]
            kept = Kept(backward, saved, operands, [edges[at] for at in stage.sources])
            attach((kept, stage, tensors), *sources)

    @cached_property
    def _blanks(self) -> dict[int, Tensor]:
        """Tensors with the right metadata, and one element of memory."""
        specs = {at: self._plan.values[at].spec for at in self._hidden | self._exposed}
        return {
            at: torch.empty_strided(s.shape, [0] * len(s.shape), dtype=s.dtype, device=s.device)
            for at, s in specs.items()
        }

    @cached_property
    def _uncompiled(self) -> GraphFunction:
        return uncompiled(self._graph)


class _View:
    def __init__(self, call: Call) -> None:
        self._call, (self._base,) = call, call.operands
        alone = call.renumbered(lambda _: 0)
        self._function = bound_call(call.op.resolve(), alone.args, alone.kwargs, inputs=1)

    def take(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return self._call.numbered(self._function(tensors[self._base]))


def _laid_out(
    shape: Sequence[int], stride: Sequence[int], offset: int
) -> Callable[[Tensor], Tensor]:
    return lambda owner: owner.as_strided(shape, stride, offset).detach()


def _edge_of(tensor: Tensor, blank: Tensor) -> Tensor:
    """Its history as it is now, without its memory. The user may yet change it in place."""
    if tensor.nbytes <= SMALL_BYTES:
        return tensor.clone()
    edge = torch_private.untracked_alias(tensor)
    edge.data = blank
    return edge


@cache
def _attacher(name: str) -> Callable[..., Any]:
    """Gives a stage's roots a `grad_fn` of this name, which leads to its sources."""

    class Attach(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: Any, given: tuple[Kept, Stage, dict[int, Tensor]], *sources: Tensor
        ) -> Any:
            ctx.magpy_kept, stage, tensors = given
            ctx.set_materialize_grads(False)
            if stage.saved_roots:
                ctx.save_for_backward(*[tensors[root] for root in stage.saved_roots])
            return tuple([tensors[root] for root in stage.roots])

    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *ctx.magpy_kept.backward(ctx, gradients)

    # The engine calls the node's `apply`, which would only look `Attach.backward` up.
    node_class(Attach).apply, node_class(Attach).__name__ = backward, name
    return native_apply(Attach)
