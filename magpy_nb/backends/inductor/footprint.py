"""The peak memory of generated code, beside that of the same ops run one by one.

Fusing can raise it without bound. A sum over an unrolled loop becomes one kernel that reads every
turn's tensor, and neighbouring kernels become one call, around which nothing is freed.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import Symbols
from magpy_nb.ir.memory import allowance
from magpy_nb.torch_compat.inductor_scheduler import Task

# Each allocation (1) or release (-1) in order, with its bytes: a number, or a formula of sizes.
Timeline = list[tuple[int, Any]]
# Symbolic sizes are tried at these multiples of the graph's example.
SCALES = tuple(2**power for power in range(1, 17))


@dataclass(frozen=True, slots=True)
class Footprint:
    eager: Timeline
    compiled: Timeline
    symbols: Symbols

    def allowance(self, scale: int = 1) -> int:
        return allowance(self._peak(self.eager, scale))

    def excess(self, scale: int = 1) -> int:
        return self._peak(self.compiled, scale) - self._peak(self.eager, scale)

    def largest_scale(self, allowances: int) -> int | None:
        """How far symbolic sizes may grow before the excess is over so many allowances."""
        too_large = (at for at in SCALES if self.excess(at) > allowances * self.allowance(at))
        return next((scale // 2 for scale in too_large), None)

    def _peak(self, timeline: Timeline, scale: int) -> int:
        formulas = {size for _, size in timeline}
        sizes = {size: self.symbols.at_scale(size, scale) for size in formulas}
        peak = live = 0
        for sign, size in timeline:
            live += sign * sizes[size]
            peak = max(peak, live)
        return peak


def of_ops(aten: fx.Graph) -> Timeline:
    """Each result is freed after its last use, which is at least as soon as eager frees it."""
    sizes: dict[int, Any] = {}
    first_use: dict[int, fx.Node] = {}
    last_use: dict[int, fx.Node] = {}
    for node in aten.nodes:
        for fake in (one for at in (*node.all_input_nodes, node) for one in nodes.tensors_of(at)):
            if torch_compat.has_storage(fake):
                storage = torch_compat.storage_id(fake)
                if first_use.setdefault(storage, node) is node:
                    sizes[storage] = bytes_of(fake)
                last_use[storage] = node
    events: dict[fx.Node, Timeline] = {node: [] for node in aten.nodes}
    for sign, uses in ((1, first_use), (-1, last_use)):
        for storage, node in uses.items():
            if first_use[storage].op == "call_function":
                events[node].append((sign, sizes[storage]))
    return [event for of_node in events.values() for event in of_node]


def bytes_of(fake: Any) -> Any:
    """Of its whole storage."""
    size = fake.untyped_storage().nbytes()
    return size if isinstance(size, int) else size.node.expr


def of_code(source: str, buffer_bytes: Mapping[str, Any]) -> Timeline:
    """A buffer is freed when the last of its names is deleted."""
    functions = (one for one in ast.parse(source).body if isinstance(one, ast.FunctionDef))
    statements = list(_statements(next(one for one in functions if one.name == "call").body))
    # A call's results are allocated by the call, and named only after it.
    parts: dict[str, list[str]] = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(part)], ast.Name(whole) | ast.Subscript(ast.Name(whole))):
                if whole not in buffer_bytes:
                    parts.setdefault(whole, []).append(part)

    timeline: Timeline = []
    buffers: dict[str, str] = {}  # by each name that one has
    names: Counter[str] = Counter()

    def bind(name: str, buffer: str) -> None:
        if name not in buffers and buffer in buffer_bytes:
            buffers[name] = buffer
            timeline.extend([] if names[buffer] else [(1, buffer_bytes[buffer])])
            names[buffer] += 1

    for statement in statements:
        match statement:
            case ast.Assign(
                [ast.Name(name)],
                ast.Name(other) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(other), *_]),
            ):
                bind(name, buffers.get(other, ""))
            case ast.Assign([ast.Name(name)], ast.Call()):
                for made in (name, *parts.get(name, ())):
                    bind(made, made)
            case ast.Delete(targets):
                for buffer in filter(None, (buffers.pop(ast.unparse(at), "") for at in targets)):
                    names[buffer] -= 1
                    timeline.extend([] if names[buffer] else [(-1, buffer_bytes[buffer])])
    return timeline


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from _statements(statement.body) if isinstance(statement, ast.With) else [statement]


def in_phases(limit: int, symbols: Symbols) -> Callable[[Sequence[Task]], list[int]]:
    """Numbers tasks so that those with one number allocate this much at most, or are one task."""

    def number(tasks: Sequence[Task]) -> list[int]:
        phases, phase, allocated = [], 0, 0
        for task in tasks:
            size = symbols.at_scale(task.allocated_bytes, 1)
            if allocated + size > limit and size > limit // len(tasks):
                phase, allocated = phase + 1, 0
            allocated += size
            phases.append(phase)
        return phases

    return number
