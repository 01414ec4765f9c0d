"""Running Inductor as far as source code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from magpy_nb.torch_compat import inductor_build, inductor_scheduler
from magpy_nb.torch_compat.lookup import MissingError, load, replaced, torch_module

PRODUCT_CALLS = ("extern_kernels.mm", "extern_kernels.addmm", "extern_kernels.bmm")
# Generated code that has the first in it needs the second.
OWN_PRIMITIVES, IMPORT_OF_PRIMITIVES = "ops.prims.inductor", "import torch._inductor.inductor_prims"
# Our edits of generated code use these names. Torch 2.16 defines only those that its own code uses.
HELPERS = """
import torch
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu
"""


class Buffer(NamedTuple):
    """A size or stride that is symbolic is text."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, slots=True)
class GeneratedCode:
    """A Python module that defines `call`, with its kernels' sources in strings."""

    source: str
    constants: dict[str, torch.Tensor]
    inputs: int
    outputs: int
    # The inputs that are written to only after the last call into torch.
    written_last: frozenset[int]
    # For each of `PRODUCT_CALLS`, by the name of its `out`: the operands, then the result.
    products: dict[str, tuple[Buffer, ...]]
    # The inputs that are 0-d tensors on the CPU, which a Triton kernel takes as numbers.
    host_scalars: frozenset[str]
    # For each buffer with memory of its own: a number, or a formula of symbolic sizes.
    buffer_bytes: dict[str, Any]


class _Generated(BaseException):
    """Stops Inductor before it builds anything. Inductor would wrap an `Exception`."""


def generate_code(
    module: fx.GraphModule,
    fakes: Sequence[torch.Tensor],
    formulas: Mapping[str, Callable[..., Any]],
    choose_last: inductor_scheduler.ChooseLast,
    divider: Any,
    choose_phases: inductor_scheduler.ChoosePhases | None,
) -> GeneratedCode:
    """Functionalise and decompose `module`, and run Inductor as far as source code.

    `formulas`, by ATen's name, take the place of Inductor's decompositions. A call of the op
    `divider` goes between the tasks that `choose_last` picks and the others.
    """
    decompositions = dict(load("_inductor.decomposition", "select_decomp_table")())
    for name, formula in formulas.items():
        op = load("_ops", f"ops.aten.{name}")
        decompositions[op] = partial(_first_that_applies, formula, decompositions.get(op))
    compile_fx = load("_inductor.compile_fx", "compile_fx")
    try:
        with (
            # Without this, a graph that computes nothing would never reach code generation.
            replaced("_dynamo.utils", "count_calls", lambda _: lambda graph: 1),
            replaced("_inductor.graph", "GraphLowering.compile_to_module", lambda _: _stop),
            inductor_build.without_surveys(),
            _kernels_as_strings(),
            _constants_as_numbers(),
            inductor_scheduler.second_writes_unfused(),
            inductor_scheduler.divided(choose_last, divider, choose_phases),
        ):
            compile_fx(module, list(fakes), decompositions=decompositions)
    except _Generated as generated:
        code: GeneratedCode = generated.args[0]
        return code
    except Exception as error:
        inner = getattr(error, "inner_exception", None)
        if isinstance(inner, MissingError):
            raise inner from None
        raise
    raise RuntimeError("Inductor generated no code")


def _first_that_applies(ours: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = ours(*args, **kwargs)
    return stock(*args, **kwargs) if result is NotImplemented and stock else result


def _stop(lowering: Any) -> None:
    source = lowering.codegen()[0].value
    tensor_class = load("_inductor.ir", "TensorBox")
    tensors = [name for name, one in lowering.graph_inputs.items() if isinstance(one, tensor_class)]
    sizes = {one.get_name(): inductor_scheduler.buffer_bytes(one) for one in lowering.buffers}
    raise _Generated(
        GeneratedCode(
            source=source,
            constants=dict(lowering.constants),
            inputs=len(lowering.graph_input_names),
            outputs=len(lowering.graph_outputs),
            written_last=inductor_scheduler.written_last(lowering),
            products=_products(lowering),
            host_scalars=frozenset(filter(lowering.is_unspec_arg, tensors)),
            buffer_bytes={name: size for name, size in sizes.items() if size != 0},
        )
    )


def _products(lowering: Any) -> dict[str, tuple[Buffer, ...]]:
    def number(size: Any) -> Any:
        simple = lowering.sizevars.simplify(size)
        return int(simple) if getattr(simple, "is_number", True) else str(simple)

    def described(buffer: Any) -> Buffer:
        shape, stride = (
            tuple(map(number, one)) for one in (buffer.get_size(), buffer.get_stride())
        )
        return Buffer(shape, stride, buffer.get_dtype(), buffer.get_device())

    return {
        call.get_name(): tuple(map(described, (*call.inputs, call)))
        for call in lowering.operations
        if getattr(call, "python_kernel_name", "") in PRODUCT_CALLS
    }


def stored_contiguously(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, which Inductor has to keep in memory, and in this order."""
    tensor = tensor.contiguous()
    force = load("_inductor.inductor_prims", "force_stride_order")
    result: torch.Tensor = force(tensor, tensor.stride())
    return result


def multiply_add(left: torch.Tensor, right: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """With one rounding, so the product can't overflow. All three have one type."""
    fused = load("_inductor.inductor_prims", "fma")
    shape = torch.broadcast_shapes(left.shape, right.shape, total.shape)  # type: ignore[no-untyped-call]
    result: torch.Tensor = fused(*(one.expand(shape) for one in (left, right, total)))
    return result


def lower_to_buffer(op: Any) -> None:
    """Make `op` mean its argument, computed into memory and not inlined."""

    def realized(value: Any) -> Any:
        value.realize()
        return value

    load("_inductor.lowering", "lowerings")[op] = realized


def _kernels_as_strings() -> AbstractContextManager[Any]:
    """Torch 2.16 would write each Triton kernel as a `def` in the module. Older ones never do."""
    module, question = "_inductor.codegen.wrapper", "defines_triton_kernels_as_code"
    if not hasattr(load(module, "PythonWrapperCodegen"), question):
        return contextlib.nullcontext()
    return replaced(module, f"PythonWrapperCodegen.{question}", lambda _: lambda wrapper: False)


def _constants_as_numbers() -> AbstractContextManager[Any]:
    """Some lowerings pass a size as a SymPy number, which only index propagation would unwrap."""

    def unwrapping(constant: Callable[..., Any]) -> Callable[..., Any]:
        def unwrapped(ops: Any, value: Any, dtype: torch.dtype) -> Any:
            if getattr(value, "is_Number", False):
                value = int(value) if value.is_Integer else float(value)
            return constant(ops, value, dtype)

        return unwrapped

    return replaced("_inductor.virtualized", "OpsWrapper.constant", unwrapping)


def configured(options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """An option that is gone may have kept results right, so it is no option to leave out."""
    for name in options:
        load("_inductor.config", name)
    patch: AbstractContextManager[None] = torch_module("_inductor.config").patch(dict(options))
    return patch


def extern_kernel(name: str) -> object:
    """What generated code means by `extern_kernels.name`."""
    return load("_inductor.select_algorithm", f"extern_kernels.{name}")
