"""Fake tensors for a graph, with torch's symbolic integers for its free numbers.

Whatever is traced with them may assume things about those numbers. The assumptions add up to the
condition under which the compiled code is right.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.outputs import empty_like_spec
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.sizes import SMALLEST
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat import fakes


class Symbols:
    def __init__(self, graph: Graph) -> None:
        self._environment = fakes.new_environment() if graph.is_dynamic else None
        self.mode = fakes.new_mode(self._environment)
        self._examples: dict[Any, int] = {}
        self._numbers = [self._new(*pair) for pair in enumerate(graph.example)]

    def _new(self, position: int, example: int) -> torch.SymInt:
        symbol, number = fakes.new_size(self._environment, f"n{position}", example)
        self._examples[symbol] = example
        return number

    def fakes(self, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
        """The graph's inputs, and any that passes have added after them."""
        numbers = iter(self._numbers)
        with self.mode:
            return [empty_like_spec(spec.filled(numbers)) for spec in specs]

    def tracked_fakes(self, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
        """Likewise, but they require grad where their specs do."""
        pairs = zip(self.fakes(specs), specs, strict=True)
        return [fake.requires_grad_(spec.requires_grad) for fake, spec in pairs]

    def trace(self, function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> fx.GraphModule:
        with self.with_any_convolution():
            return fakes.trace(function, inputs, is_symbolic=self._environment is not None)

    def with_symbolic_shapes(self) -> contextlib.AbstractContextManager[Any]:
        """For fake ops outside `trace`."""
        if self._environment is None:
            return contextlib.nullcontext()
        return fakes.with_symbolic_shapes()

    def with_any_convolution(self) -> contextlib.AbstractContextManager[Any]:
        if self._environment is None:
            return contextlib.nullcontext()
        return fakes.with_any_convolution(self._environment)

    def at_example(self, expression: Any) -> Any:
        return expression.xreplace(self._examples)

    def at_scale(self, expression: Any, scale: int) -> int:
        """With each free number so many times its example. A size from data counts as small."""
        if isinstance(expression, int):
            return expression
        values = {one: self._examples.get(one, SMALLEST) * scale for one in expression.free_symbols}
        return int(expression.subs(values))

    def bound(self, scale: int) -> str:
        """The condition that no free number is over so many times its example."""
        limits = (example * scale for example in self._examples.values())
        return " and ".join(f"n[{at}] <= {limit}" for at, limit in enumerate(limits)) or "True"

    def formula(self, number: torch.SymInt) -> str:
        """Of the free numbers, as `sizes.evaluate` takes it."""
        if not number.node.expr.free_symbols <= self._examples.keys():
            raise DeclinedError("autograd records a size that depends on data")
        return formula_of(number.node.expr, list(self._examples))

    def condition(self) -> str:
        """In Python, of the free numbers `n`."""
        if self._environment is None:
            return "True"
        source = self._environment.produce_guards_expression(self._numbers, ignore_static=False)
        return re.sub(r"L\['t(\d+)'\]", r"n[\1]", source or "True")


def formula_of(expression: Any, symbols: Sequence[Any]) -> str:
    source = fakes.as_python(expression)
    positions = {str(symbol): position for position, symbol in enumerate(symbols)}
    return re.sub(r"\b[su]\d+\b", lambda name: f"n[{positions[name[0]]}]", source)


def holds(condition: Any) -> bool:
    """The answer becomes a condition of the code. For a size from data, it is no."""
    return fakes.guard_or_false(condition)


@contextlib.contextmanager
def declining_unknown_sizes() -> Iterator[None]:
    try:
        yield
    except fakes.unknown_size_error() as error:
        raise DeclinedError("it needs to know a size that depends on data") from error


def is_contiguous(fake: torch.Tensor) -> bool:
    """In the graph's example, which assumes nothing."""
    shape, stride = ([example_of(n, 2) for n in part] for part in (fake.shape, fake.stride()))
    return torch.empty_strided(shape, stride, device="meta").is_contiguous()


def is_symbolic(*numbers: Any) -> bool:
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in numbers)


def example_of(number: Any, otherwise: int) -> int:
    """Its value in the graph's example, which assumes nothing. One from data has none."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    return otherwise if number.node.hint is None else int(number.node.hint)
