"""Eager's nodes for one run of a stage, which are rebuilt each time that they are needed.

What outlasts a rebuild is kept by the node's *position*, in a walk from the stage's root: the
hooks that the user has put on it, and which pass has freed it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.rebuild import is_scaffolding
from magpy_nb.ir.autograd_nodes import second_pass_message

Gradients = Sequence[Tensor | None]
Hooks = defaultdict[int, OrderedDict[int, Callable[..., Any]]]


class Source(NamedTuple):
    """Where an edge leaves the stage."""

    number: int


class Rebuilt:
    """`made` has the stage's values. Its nodes are listed without those that only we need."""

    def __init__(
        self, made: dict[int, Tensor], roots: Sequence[int], sources: Sequence[int]
    ) -> None:
        self.made = made
        self._sources = {made[value].grad_fn: Source(at) for at, value in enumerate(sources)}
        self.nodes: list[Any] = list(dict.fromkeys(made[root].grad_fn for root in roots))
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        # For each node, its `next_functions`: a source, or a position and an output, or None.
        self.edges: list[list[Source | tuple[int, int] | None]] = []
        for node in self.nodes:
            self.edges.append([self._follow(*edge) for edge in node.next_functions])

    def order_of_sources(self) -> tuple[int, ...]:
        """In which the engine completes their gradients."""
        finished: dict[int, None] = {}
        positions = range(len(self.nodes))
        for position in sorted(positions, key=lambda at: -torch_compat.node_number(self.nodes[at])):
            for edge in self.edges[position]:
                if isinstance(edge, Source):
                    finished.pop(edge.number, None)
                    finished[edge.number] = None
        return tuple(finished)

    def _follow(self, node: Any, output: int) -> Source | tuple[int, int] | None:
        while is_scaffolding(node) and node not in self._sources:
            node, output = node.next_functions[0]
        if node is None or node in self._sources:
            return self._sources.get(node)
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node], output


class NodeStates:
    """Rebuilt nodes hold this, so it holds none of them."""

    def __init__(self) -> None:
        self.pre_hooks: Hooks = defaultdict(OrderedDict)
        self.post_hooks: Hooks = defaultdict(OrderedDict)
        self.metadata: defaultdict[int, dict[Any, Any]] = defaultdict(dict)
        self._freed_by: dict[int, int] = {}
        self._all_freed_by: int | None = None
        # While the stage's own node runs rebuilt ones: its pass, and if that retains the graph.
        self._outer: tuple[int, bool] | None = None
        # A second-order pass enters rebuilt nodes directly, and may come through the stage's node
        # as well. What it brings to a hooked node then waits for that, so the hook gets the sum.
        self._stage_node: Callable[[], Any] = lambda: None
        self._last_pass: int | None = None
        self._waiting: dict[tuple[int, int], Gradients] = {}

    def note_pass(self, stage_node: Any) -> bool:
        """The stage's node has started. Return whether any gradient has waited for it."""
        self._stage_node, self._last_pass = weakref.ref(stage_node), torch_compat.current_pass()
        return any(waits_in == self._last_pass for waits_in, _ in self._waiting)

    def are_untouched(self) -> bool:
        """Whether the pass that is under way would meet no hook and no freed node."""
        passes = {*self._freed_by.values()} - {torch_compat.current_pass()}
        return not (passes or any(self.pre_hooks.values()) or any(self.post_hooks.values()))

    def is_freed(self, position: int) -> bool:
        return position in self._freed_by or self._all_freed_by is not None

    def free_all(self) -> None:
        self._all_freed_by = torch_compat.current_pass()

    def apply_to(self, rebuilt: Rebuilt, holding: Sequence[bool], has_detour: bool) -> None:
        """`holding` says which nodes save tensors. A detour runs the root twice in one pass."""
        for position, node in enumerate(rebuilt.nodes):
            is_bypassed = has_detour and position == 0
            node.register_prehook(partial(self._before, position, holding[position], is_bypassed))
            node.register_hook(partial(self._after, position, is_bypassed))

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """A pass that starts in here is part of the one that is under way."""
        self._outer = torch_compat.current_pass(), torch_compat.pass_retains_graph()
        try:
            yield
        finally:
            self._outer = None

    def _before(self, position: int, holds: bool, is_bypassed: bool, gradients: Gradients) -> Any:
        now, retains = self._outer or (
            torch_compat.current_pass(),
            torch_compat.pass_retains_graph(),
        )
        if self._outer is not None:
            gradients = _sum(self._waiting.pop((now, position), None), gradients)
        elif not is_bypassed and self._must_wait(position, now):
            self._waiting[now, position] = _sum(self._waiting.get((now, position)), gradients)
            gradients = (None,) * len(gradients)
        changed = self._run(self.pre_hooks.get(position), is_bypassed, gradients)
        if holds:
            if self._freed_by.get(position, self._all_freed_by) not in (None, now):
                raise RuntimeError(second_pass_message())
            if not retains:
                self._freed_by[position] = now
        return gradients if changed is None else changed

    def _must_wait(self, position: int, now: int) -> bool:
        is_hooked = self.pre_hooks.get(position) or self.post_hooks.get(position)
        if not is_hooked or self._last_pass == now or (node := self._stage_node()) is None:
            return False
        return torch_compat.pass_reaches(node)

    def _after(self, position: int, is_bypassed: bool, made: Gradients, given: Gradients) -> Any:
        return self._run(self.post_hooks.get(position), is_bypassed, made, given)

    def _run(self, hooks: Any, is_bypassed: bool, gradients: Gradients, *rest: Gradients) -> Any:
        if not hooks:
            return None
        # In a second-order pass, the stage's own node will bring these their gradient.
        if self._outer is None and (is_bypassed or all(one is None for one in gradients)):
            return None
        for hook in list(hooks.values()):
            changed = hook(gradients, *rest)
            gradients = gradients if changed is None else changed
        return gradients


def _sum(first: Gradients | None, second: Gradients) -> Gradients:
    if first is None:
        return second
    pairs = zip(first, second, strict=True)
    return tuple(b if a is None else a if b is None else a + b for a, b in pairs)
