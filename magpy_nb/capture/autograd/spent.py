"""How a result whose history has been freed, wholly or in part, gets a `grad_fn` after the graph.

Only what a later pass could find out is kept: which of the tensors in reach the result leads to,
and what lies between.

    a freed node          a stub that raises
    nothing saved         a stub that works its derivative out when asked
    saved tensors         the result's op, run again under autograd
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.autograd import histories, stubs
from magpy_nb.capture.autograd.derivatives import find_path
from magpy_nb.capture.state.links import Edge
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.sizes import SIZE
from magpy_nb.ir import sizes
from magpy_nb.ir.graph import PART, Op
from magpy_nb.ir.specs import Varies
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in


class NeedsHistoryError(Exception):
    """Only the result's real history would do."""


class Results(Protocol):
    """Gives the steps by which the graph's results leave the trace."""

    nodes: list[Step]

    def __call__(self, node: Step) -> Step: ...

    def detached(self, node: TensorStep) -> Step: ...

    def call_again(self, node: TensorStep, operand: Callable[[Step], Step]) -> Step: ...


class SpentResults:
    """`made` has each result that leaves the trace, and the step that gives it."""

    def __init__(self, r: Recorder, results: Results, made: Mapping[Step, Step]) -> None:
        self._r, self._results, self._made = r, results, made
        self._pending: list[tuple[TensorStep, Step]] = []

    def add(self, node: TensorStep) -> Step:
        """The step is filled in by `finish`, once all results are known."""
        self._pending.append((node, Step(Kind.BUILD, None, (node,))))
        return self._pending[-1][1]

    def finish(self) -> None:
        stops: dict[Edge, Step] = {}
        for step in self._made:
            if isinstance(step, TensorStep) and step.spec and step.spec.requires_grad:
                stops[step.edge or step] = step
        while self._pending:
            node, blank = self._pending.pop()
            made = self._attach(node, stops)
            blank.function, blank.args = made.function, made.args

    def _attach(self, node: TensorStep, stops: dict[Edge, Step]) -> Step:
        reach, results = histories.reach_of(self._r, node, stops), self._results
        if any(reach.open.values()):
            return self._redo(node)

        def step_of(edge: Edge) -> Step:
            return edge if isinstance(edge, Step) else stops[edge]

        tensor, name = results.detached(node), str(node.grad_fn_name)
        blocked = list(map(step_of, reach.blocked))
        if not reach.open:
            return self._stub(tensor, name, blocked)
        rest = [self._stub(_build(stubs.blank), name, blocked)] if reach.meets_freed else []
        sources = list(map(step_of, reach.open))
        path = find_path(self._r.steps, node, sources, {*stops.values()})
        if path is None:
            raise NeedsHistoryError
        return _build(
            stubs.partly_spent,
            tensor,
            name,
            path,
            _build(_C.make_tuple, *map(self._number_or_shape, path.unknowns)),
            _build(_C.make_tuple, *map(results, sources), *rest),
        )

    def _stub(self, tensor: Step, name: str, beneath: list[Step]) -> Step:
        inputs = self._r.inputs
        leaves = dict.fromkeys(step for step in beneath if step in inputs and inputs[step].is_leaf)
        others = [self._results(step) for step in beneath if step not in leaves]
        if not leaves:
            return _build(stubs.spent, tensor, name, *others)
        return _build(stubs.SharedEdges(name), tensor, _build(_C.make_tuple, *leaves), *others)

    def _number_or_shape(self, step: Step) -> Any:
        if step.spec is None:
            if isinstance(step, TensorStep) and step.host is None:
                raise NeedsHistoryError
            return self._results(step)
        if not isinstance(step, TensorStep):
            return _build(torch_compat.TensorBase.size, step)
        if step.varies is not Varies.SIZES:
            return step.spec.shape

        def add(op: Op, *args: Any) -> TensorStep:
            node = TensorStep(op, args, {}, step.grad_enabled, step.origin)
            self._results.nodes.append(node)
            return node

        add(Op("size", "expect_rank"), step, len(step.spec.shape))
        shape = []
        for dim, size in enumerate(step.spec.shape):
            carrier = add(Op("size", "carry"), add(SIZE, step, dim))
            carrier.spec = sizes.carrier_spec(size)
            shape.append(_build(torch_compat.TensorBase.size, carrier, 0))
        return _build(_C.make_tuple, *shape)

    def _redo(self, node: TensorStep) -> Step:
        """Its operands leave the graph, and must still be as they were."""
        if node.function == PART:
            return _build(_C.item_at, self._redo(node.args[0]), node.args[1])
        operands = list(steps_in((node.args, node.kwargs)))
        position, last_write = self._positions[node], self._last_writes
        if (
            node.function.namespace == "autograd"
            or not node.grad_enabled  # Its history is a custom Function's, or a later write's.
            or node.random_device is not None
            or node.block is not None
            or position in self._under_autocast
            or any(last_write.get(step.owner, -1) >= position for step in (node, *operands))
        ):
            raise NeedsHistoryError
        return self._results.call_again(node, self._operand)

    def _operand(self, step: Step) -> Step:
        if not isinstance(step, TensorStep) or step.spec is None:
            return self._results(step)
        is_live = step.edge is not None and not histories.is_spent(self._r, step)
        made = self._redo(step) if is_live else self._results(step)
        # The op notes the version of what it saves.
        version = getattr(step.owner, "version", 0)
        return _build(_at_version, made, version) if version else made

    @cached_property
    def _positions(self) -> dict[TensorStep, int]:
        return {op: at for at, op in enumerate(self._r.steps) if isinstance(op, TensorStep)}

    @cached_property
    def _last_writes(self) -> dict[Step, int]:
        return {owner: at for op, at in self._positions.items() for owner in op.writes}

    @cached_property
    def _under_autocast(self) -> range:
        """The positions at which autocast may differ from what it is after the graph."""
        switches = [at for op, at in self._positions.items() if op.function.namespace == "mode"]
        return range(switches[0], switches[-1]) if switches else range(0)


def _build(function: Callable[..., Any], *args: Any) -> Step:
    """It takes its place in the program just before the step that needs it."""
    return Step(Kind.BUILD, function, args)


def _at_version(tensor: torch.Tensor, version: int) -> torch.Tensor:
    torch_compat.set_versions([tensor], [version])
    return tensor
