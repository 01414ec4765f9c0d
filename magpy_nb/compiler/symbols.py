"""Fake tensors for a graph, with torch's symbolic integers for its free numbers.

Whatever is traced with them may assume things about those numbers. The assumptions add up to the
condition under which the compiled code is right.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx

from magpy_nb.compiler.declined import DeclinedError
from magpy_nb.compiler.outputs import empty_like_spec
from magpy_nb.torch_compat import torch_module
from magpy_nb.trace.graph import Graph
from magpy_nb.trace.specs import TensorSpec


@functools.cache
def _mend_fake_attention() -> None:
    """Torch 2.11 predicts float32 for what the CPU's attention saves, even in float64."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    sample = torch.empty(1, 1, 1, 1, dtype=torch.float64, device="meta")
    if op(sample, sample, sample)[1].dtype is torch.float64:
        return
    predict = torch_module("_decomp").meta_table[op]

    def mended(mode: Any, _: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with mode:
            result, saved = predict(query, *args, **kwargs)
            return result, saved.to(torch.promote_types(saved.dtype, query.dtype))

    torch_module("_subclasses.fake_impls").register_op_impl(op)(mended)


class Symbols:
    def __init__(self, graph: Graph) -> None:
        _mend_fake_attention()
        self._shapes = torch_module("fx.experimental.symbolic_shapes")
        self._environment = self._shapes.ShapeEnv() if graph.is_dynamic else None
        self.mode = torch_module("_subclasses").FakeTensorMode(shape_env=self._environment)
        self._examples: dict[Any, int] = {}
        self._numbers = [self._new(*pair) for pair in enumerate(graph.example)]

    def _new(self, position: int, example: int) -> torch.SymInt:
        environment: Any = self._environment
        source = torch_module("_dynamo.source").ConstantSource(f"n{position}")
        symbol = environment.create_symbol(example, source, self._shapes.DimDynamic.DYNAMIC)
        number: torch.SymInt = environment.create_symintnode(symbol, hint=example, source=source)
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

    def trace(self, function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> fx.GraphModule:
        make_fx = torch_module("fx.experimental.proxy_tensor").make_fx
        mode = "fake" if self._environment is None else "symbolic"
        with self.with_any_convolution():
            module: fx.GraphModule = make_fx(function, tracing_mode=mode)(*fakes)
        return module

    def with_symbolic_shapes(self) -> contextlib.AbstractContextManager[Any]:
        """For fake ops outside `trace`. Before torch 2.13, native shape functions fix sizes."""
        if self._environment is None or torch.__version__ >= "2.13":
            return contextlib.nullcontext()
        python = torch_module("_dispatch.python")
        enabled: contextlib.AbstractContextManager[Any] = python.enable_python_dispatcher()
        return enabled

    def with_any_convolution(self) -> contextlib.AbstractContextManager[Any]:
        """Torch chooses one of its convolutions by size. All are right, so that is no condition."""
        environment, select = self._environment, torch._C._select_conv_backend
        if environment is None:
            return contextlib.nullcontext()

        def select_freely(*args: Any, **kwargs: Any) -> Any:
            with environment.suppress_guards():
                return select(*args, **kwargs)

        return mock.patch.object(torch._C, "_select_conv_backend", select_freely)

    def at_example(self, expression: Any) -> Any:
        return expression.xreplace(self._examples)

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
    source = torch_module("utils._sympy.printers").PythonPrinter().doprint(expression)
    positions = {str(symbol): position for position, symbol in enumerate(symbols)}
    return re.sub(r"\b[su]\d+\b", lambda name: f"n[{positions[name[0]]}]", source)


def holds(condition: Any) -> bool:
    """The answer becomes a condition of the code. For a size from data, it is no."""
    return bool(torch_module("fx.experimental.symbolic_shapes").guard_or_false(condition))


@contextlib.contextmanager
def declining_unknown_sizes() -> Iterator[None]:
    try:
        yield
    except torch_module("fx.experimental.symbolic_shapes").GuardOnDataDependentSymNode as error:
        raise DeclinedError("it needs to know a size that depends on data") from error


def is_symbolic(*numbers: Any) -> bool:
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in numbers)


def example_of(number: Any, otherwise: int) -> int:
    """Its value in the graph's example, which assumes nothing. One from data has none."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    return otherwise if number.node.hint is None else int(number.node.hint)
