"""How a result of the graph leaves a trace: with its views, its history and its version."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.capture.autograd import histories, stubs
from magpy_nb.capture.autograd.spent import NeedsHistoryError, SpentResults
from magpy_nb.capture.state.builder import Builder
from magpy_nb.capture.state.shadows import Tensor
from magpy_nb.ir.graph import PART, Op
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in

_BACKWARD = Op("autograd", "backward")

_DETACH = Op("method", "detach")


class Results:
    """Call it with a tensor's step, for the step that gives that tensor after the graph."""

    def __init__(self, escape: Builder, detaches: bool) -> None:
        self._escape = escape
        # Whether new leaves and spent results leave the graph detached.
        self._detaches = detaches
        self._made: dict[Step, Step] = {}
        # Results that leave only as what `detach` made of them, as an RNN's carried state does.
        self._without_history: dict[Step, Step] = {}
        self._versions: dict[Step, int] = {}
        self._spent = SpentResults(escape.r, self, self._made)
        # To be added to the graph.
        self.nodes: list[Step] = []
        self.has_detached = False
        # Whether autograd can still go back through some result.
        self.has_history = False

    def __call__(self, node: Step) -> Step:
        if not isinstance(node, TensorStep):
            return node
        if node.host is not None:
            return node.host
        if node not in self._made:
            node.is_watched = True
            self._made[node] = self._make(node)
            if node in self._escape.r.autograd.retained:
                self._escape.build(torch_compat.TensorBase.retain_grad, self._made[node])
        return self._made[node]

    def includes(self, node: Step) -> bool:
        return node in self._made

    def finish(self) -> None:
        try:
            self._spent.finish()
        except NeedsHistoryError:
            self.has_history = True
        if self._versions:
            tensors = self._escape.build(_C.make_tuple, *self._versions)
            versions = tuple(self._versions.values())
            self._escape.build(torch_compat.set_version_counters, tensors, versions)

    def detached(self, node: TensorStep) -> Step:
        assert node.spec is not None
        step = TensorStep(_DETACH, (node,), {}, node.grad_enabled, node.origin)
        step.spec = node.spec.detached()
        self.nodes.append(step)
        self.has_detached = True
        return self._output(step, node)

    def call_again(self, node: TensorStep, operand: Callable[[Step], Step]) -> Step:
        """A build that repeats the op, in its grad mode, on what `operand` gives for each step."""

        def argument(value: Any) -> Any:
            kind = type(value)
            if kind is tuple or kind is list:
                make = _C.make_tuple if kind is tuple else _C.make_list
                return Step(Kind.BUILD, make, tuple(map(argument, value)))
            if kind is slice:
                parts = value.start, value.stop, value.step
                return Step(Kind.BUILD, slice, tuple(map(argument, parts)))
            return operand(value) if isinstance(value, Step) else value

        arguments = map(argument, (*node.args, *node.kwargs.values()))
        call = _C.call_with_keywords, node.function.resolve(), tuple(node.kwargs), *arguments
        if node.grad_enabled != self._escape.r.entry_grad_mode:
            return Step(Kind.BUILD, stubs.in_grad_mode, (node.grad_enabled, *call))
        return Step(Kind.BUILD, call[0], call[1:])

    def _make(self, node: TensorStep) -> Step:
        assert node.spec is not None
        base, r = node.base, self._escape.r
        is_tracked = node.spec.requires_grad
        is_spent = self._detaches and histories.is_spent(r, node)
        is_detached = node.function == _DETACH and not is_tracked
        if self._detaches and is_detached and self._has_live_history(node.args[0]):
            whole = node.args[0]
            if whole not in self._without_history:
                self._without_history[whole] = self.detached(whole)
            return self._escape.build(torch_compat.TensorBase.detach, self._without_history[whole])
        if base is not None and node.edge is not None and not node.grad_enabled:
            self.has_history = True  # A view that is taken again would lack its Function's node.
            return node
        # A view is taken again from its base, so that the two stay tied as they are in eager.
        if base is not None and (
            not is_tracked
            or (is_spent and histories.is_spent(r, base))
            or self._views_replaced_data(node)
        ):
            view = self._retake(node)
            # What `.data` gives counts its versions apart from its base.
            return self._output(view, node) if node.function == Op("attribute", "data") else view
        if not is_tracked:
            return self._output(node, node)
        if is_spent and base is None:
            self.has_detached = True
            return self._listed(self._spent.add(node))
        if node.grad_fn_name is None and base is None and self._detaches:
            return self._escape.build(torch_compat.TensorBase.requires_grad_, self.detached(node))
        self.has_history = True
        return node

    def _has_live_history(self, step: Step) -> bool:
        has_history = isinstance(step, TensorStep) and step.grad_fn_name is not None
        return has_history and step.base is None and not histories.is_spent(self._escape.r, step)

    def _output(self, step: Step, node: TensorStep) -> Step:
        # A gradient may have been copied where eager hands it over.
        if (
            node.version
            or getattr(node.args[0] if node.args else None, "function", None) == _BACKWARD
        ):
            self._versions[step] = node.version
        return step

    def _retake(self, node: TensorStep) -> Step:
        if node.function != PART:
            first = steps_in((node.args, node.kwargs))[0]
            viewed = self._replaced.get(first)
            if viewed is None:
                return self._listed(self.call_again(node, self))
            # The view belongs to the tensor itself, whose data only an effect will replace.
            call = self.call_again(node, lambda step: viewed if step is first else self(step))
            data = self(first.args[0])
            return self._escape.build(_with_data, viewed, data, call.function, *call.args)
        whole, position = node.args
        if whole not in self._made:
            self._made[whole] = self._retake(whole)
        return self._escape.build(_C.item_at, self._made[whole], position)

    def _views_replaced_data(self, view: Step) -> bool:
        while self._replaced and isinstance(view, TensorStep) and not view.grad_enabled:
            view = steps_in((view.args, view.kwargs))[0]
            if view in self._replaced or (view.spec is not None and view.base is None):
                return view in self._replaced
        return False

    @cached_property
    def _replaced(self) -> dict[Step, Step | None]:
        """The inputs whose `.data` the trace has replaced, by the nodes that stand for them now."""
        return {
            shadow.node: shadow.step
            for shadow in self._escape.r.effects.written
            if isinstance(shadow, Tensor) and shadow.node is not shadow.step
        }

    def _listed(self, build: Step) -> Step:
        self._escape.builds.append(build)
        return build


def _with_data(tensor: Any, data: Any, function: Callable[..., Any], *args: Any) -> Any:
    earlier, tensor.data = tensor.data, data
    try:
        return function(*args)
    finally:
        tensor.data = earlier
