"""What the worker works out for the kernel. Values are known by their number on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from magpy_nb import torch_compat
from magpy_nb.ir.graph import Graph, Op, Ref
from magpy_nb.ir.specs import TensorSpec


@dataclass(frozen=True, slots=True)
class Value:
    spec: TensorSpec
    # The value that owns its memory, and where in that it starts.
    owner: int
    offset: int


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # One for each part of what it returns. None is for a part that is no tensor.
    results: tuple[int | None, ...]
    returns_several: bool
    grad_enabled: bool
    is_view: bool = False
    # The op that eager ran in place, if that saves its result where this one saves its operand.
    in_place: Op | None = None

    @property
    def operands(self) -> list[int]:
        found = torch_compat.leaves((self.args, self.kwargs))
        return list(dict.fromkeys(leaf.index for leaf in found if type(leaf) is Ref))

    @property
    def targets(self) -> list[int]:
        """The operands that its schema says it writes to."""
        if self.op.namespace != "aten":
            return []
        written = torch_compat.written_arguments(self.op.resolve(), self.args, self.kwargs)
        return [leaf.index for leaf in written if type(leaf) is Ref]

    @property
    def values(self) -> list[int]:
        return [value for value in self.results if value is not None]

    def run(self, look_up: Callable[[int], Any]) -> dict[int, Any]:
        args, kwargs = self.arguments(look_up)
        return self.numbered(self.op.resolve()(*args, **kwargs))

    def numbered(self, result: Any) -> dict[int, Any]:
        pairs = zip(self.results, result if self.returns_several else [result], strict=True)
        return {number: part for number, part in pairs if number is not None}

    def renumbered(self, number: Callable[[int], int]) -> Call:
        args, kwargs = self.arguments(lambda value: Ref(number(value)))
        return replace(self, args=args, kwargs=kwargs)

    def arguments(self, look_up: Callable[[int], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def fill(argument: Any) -> Any:
            return look_up(argument.index) if type(argument) is Ref else argument

        args, kwargs = torch_compat.map_leaves(fill, (self.args, self.kwargs))
        return args, kwargs


@dataclass(frozen=True, slots=True)
class Stage:
    """A piece of eager's history that gradients can enter only through its last call."""

    calls: Sequence[Call]
    # The values through which gradients enter, and those through which they leave.
    roots: tuple[int, ...]
    sources: tuple[int, ...]
    # Of the roots' `grad_fn`.
    name: str
    # The sources, by index, in the order in which eager completes their gradients.
    order: tuple[int, ...]
    # Whether a second pass is an error, unless the first has retained the graph.
    is_freed: bool
    # The owners of what eager saves.
    saved: tuple[int, ...]
    # The saved tensors that the user can reach: operands, and the last call's results.
    saved_operands: tuple[int, ...]
    saved_roots: tuple[int, ...]
    # From the roots' gradients and the saved values to the sources' gradients.
    backward: Graph
    seeds: tuple[TensorSpec, ...]  # how it takes those gradients


@dataclass(frozen=True, slots=True)
class Plan:
    values: Sequence[Value]
    # It has the graph's own inputs, which are the first values, and returns these owners.
    forward: Graph
    computed: tuple[int, ...]
    outputs: tuple[int, ...]
    # What the outputs and the calls among the steps need from the forward graph.
    taken: tuple[int, ...]
    # Results of those calls that the forward graph uses too. They get its values, to the last bit.
    recomputed: tuple[int, ...]
    # In the order of the forward pass. A call runs under real autograd: a view, or part of a tail.
    steps: tuple[Stage | Call, ...]
    # For a dynamic graph: at which free numbers it holds. See also `formulas`.
    condition: str = "True"

    @property
    def stages(self) -> list[Stage]:
        return [step for step in self.steps if isinstance(step, Stage)]
