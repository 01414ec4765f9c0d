"""In the kernel: gives the results of a plan's forward graph one autograd node for each stage."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.autograd.backward import Kept, StageBackward
from magpy_nb.backends.autograd.facade import dress
from magpy_nb.backends.autograd.formulas import plan_at
from magpy_nb.backends.autograd.plan import Call, Plan, Stage
from magpy_nb.backends.fx_module import GraphFunction, bound_call, free_numbers_reader, uncompiled
from magpy_nb.ir import sizes, torch_settings
from magpy_nb.ir.autograd_nodes import native_apply, node_class
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec

# Up to this size, a copy is the quickest way to a tensor's history.
SMALL_BYTES = 1024
# How many sets of sizes a dynamic graph keeps its plan worked out for.
MAX_SIZES = 256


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
        self._may_have_hooks = torch_compat.hook_test()
        self._uses_autocast = torch_settings.has_autocast(graph.settings)
        histories = dict(zip(plan.outputs, graph.histories, strict=True))
        self._versions = {
            plan.values[value].owner: history.version
            for value, history in histories.items()
            if history.version
        }
        self._steps: list[tuple[Stage, Callable[..., Any], StageBackward] | _EagerStep] = []
        for step in plan.steps:
            if isinstance(step, Stage):
                names = (histories[root].name for root in step.roots if root in histories)
                attach = _attacher(next(names, None) or step.name)
                self._steps.append((step, attach, StageBackward(step, plan.values, backward_for)))
            else:
                self._steps.append(_EagerStep(step, plan))
        stages = plan.stages
        self._hidden = {root for stage in stages for root in stage.roots} - set(plan.taken)
        self._exposed = {value for stage in stages for value in stage.sources} - self._hidden
        pairs = zip(plan.outputs, graph.output_specs, strict=True)
        specs = {value: spec for value, spec in pairs if spec.free is None}
        # A node that held its own result would never be freed. And a constant gets no history.
        shared = {value for stage in stages for value in stage.saved}
        shared |= {plan.values[at].owner for at in plan.taken if plan.values[at].owner != at}
        self._takers = [
            (at, plan.values[at].owner, _taker(plan, at, specs.get(at), shared))
            for at in plan.taken
        ]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A hook may rely on running before the nodes beneath it, as an optimiser's does for memory.
        if self._may_have_hooks(*inputs) and any(map(torch_compat.has_hooks, inputs)):
            return self._uncompiled(*inputs)
        if self._uses_autocast:
            with torch_compat.autocast_disabled():
                return self._run(inputs)
        return self._run(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tensors = dict(enumerate(inputs))
        owners = dict(zip(self._plan.computed, self._forward(*inputs), strict=True))
        if self._versions:
            versioned = [owners[value] for value in self._versions]
            torch_compat.set_versions(versioned, list(self._versions.values()))
        owners |= tensors
        for number, owner, take in self._takers:
            tensors[number] = owners[owner] if take is None else take(owners[owner])
        was_enabled = torch.is_grad_enabled()
        torch_compat.set_grad_enabled(True)
        try:
            self._attach(tensors, owners)
        finally:
            torch_compat.set_grad_enabled(was_enabled)
        return tuple([tensors[number] for number in self._plan.outputs])

    def _attach(self, tensors: dict[int, Tensor], owners: dict[int, Tensor]) -> None:
        blanks, count = self._blanks, len(self._graph.inputs)
        for number in self._hidden:
            tensors[number] = blanks[number].detach()
        edges: dict[int, Tensor] = {}
        for step in self._steps:
            if isinstance(step, _EagerStep):
                step.run(tensors, owners)
                continue
            stage, attach, backward = step
            saved = [owners[at] if at >= count else owners[at].detach() for at in stage.saved]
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


def with_history(
    graph: Graph, plan: Plan, forward: GraphFunction, backward_for: Callable[[Graph], GraphFunction]
) -> GraphFunction:
    if not graph.is_dynamic:
        return WithHistory(graph, plan, forward, backward_for)
    read_numbers, functions = free_numbers_reader(graph), dict[int, GraphFunction]()

    @lru_cache(MAX_SIZES)
    def at(numbers: tuple[int, ...]) -> WithHistory:
        carriers = list(map(sizes.carry, numbers))

        def sized_backward(backward: Graph) -> GraphFunction:
            if id(backward) not in functions:
                functions[id(backward)] = backward_for(backward)
            return lambda *inputs: functions[id(backward)](*inputs, *carriers)

        return WithHistory(graph, plan_at(plan, numbers), forward, sized_backward)

    return lambda *inputs: at(read_numbers(*inputs))(*inputs)


class _EagerStep:
    def __init__(self, call: Call, plan: Plan) -> None:
        self._call, self._operands = call, call.operands
        alone = call.renumbered(self._operands.index)
        self._function = bound_call(
            call.op.resolve(), alone.args, alone.kwargs, len(self._operands)
        )
        self._recomputed = [
            (at, plan.values[at].owner, _taker(plan, at))
            for at in call.values
            if at in plan.recomputed
        ]

    def run(self, tensors: dict[int, Tensor], owners: dict[int, Tensor]) -> None:
        result = self._function(*map(tensors.__getitem__, self._operands))
        if self._call.returns_several:
            tensors |= self._call.numbered(result)
        else:
            tensors[self._call.values[0]] = result
        for number, owner, take in self._recomputed:
            tensors[number].data.copy_(owners[owner] if take is None else take(owners[owner]))


def _taker(
    plan: Plan, number: int, spec: TensorSpec | None = None, shared: Collection[int] = ()
) -> Callable[[Tensor], Tensor] | None:
    """How a value is taken from its owner: with another layout, as an alias, or as it is."""
    value = plan.values[number]
    spec, whole, offset = spec or value.spec, plan.values[value.owner].spec, value.offset
    shape, stride = spec.shape, spec.stride
    if (shape, stride, offset) != (whole.shape, whole.stride, 0):
        return lambda base: base.as_strided(shape, stride, base.storage_offset() + offset).detach()
    return Tensor.detach if value.owner in shared else None


def _edge_of(tensor: Tensor, blank: Tensor) -> Tensor:
    """Its history as it is now, without its memory. The user may yet change it in place."""
    if tensor.nbytes <= SMALL_BYTES:
        return tensor.clone()
    edge = torch_compat.untracked_alias(tensor)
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
    # As in eager, an interrupt waits for the end of the pass.
    node_class(Attach).apply = _C.undisturbed(backward)
    dress(node_class(Attach), name)
    return native_apply(Attach)
