"""Fake tensors and symbolic sizes, and mends to what torch makes of ops on them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from magpy_nb.torch_compat.lookup import load, replaced

# For symbolic sizes, torch traces these ops as formulas in Python, which are not eager's kernels.
_RETOLD = re.compile(r"aten::_?(upsample_|hardshrink$|multi_margin_loss$|multilabel_margin_loss)")
_SHAPES = "fx.experimental.symbolic_shapes"


def new_environment() -> Any:
    """It keeps count of what is assumed about symbolic sizes."""
    return load(_SHAPES, "ShapeEnv")()


def new_mode(environment: Any) -> Any:
    _mend()
    return load("_subclasses", "FakeTensorMode")(shape_env=environment)


def new_size(environment: Any, name: str, example: int) -> tuple[Any, torch.SymInt]:
    """Its symbol, and the number."""
    source = load("_dynamo.source", "ConstantSource")(name)
    symbol = environment.create_symbol(example, source, load(_SHAPES, "DimDynamic.DYNAMIC"))
    return symbol, environment.create_symintnode(symbol, hint=example, source=source)


def trace(function: Callable[..., Any], inputs: Sequence[Any], is_symbolic: bool) -> fx.GraphModule:
    make_fx = load("fx.experimental.proxy_tensor", "make_fx")
    mode = "symbolic" if is_symbolic else "fake"
    module: fx.GraphModule = make_fx(function, tracing_mode=mode)(*inputs)
    return module


def as_python(expression: Any) -> str:
    return str(load("utils._sympy.printers", "PythonPrinter")().doprint(expression))


def guard_or_false(condition: Any) -> bool:
    return bool(load(_SHAPES, "guard_or_false")(condition))


def unknown_size_error() -> type[Exception]:
    error: type[Exception] = load(_SHAPES, "GuardOnDataDependentSymNode")
    return error


@functools.cache
def _mend() -> None:
    """This lasts for the rest of the process."""
    _mend_attention()
    _keep_kernels_whole()


def _mend_attention() -> None:
    """Torch 2.11 predicts float32 for what the CPU's attention saves, even in float64."""
    op = load("_ops", "ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
    sample = torch.empty(1, 1, 1, 1, dtype=torch.float64, device="meta")
    if op(sample, sample, sample)[1].dtype is torch.float64:
        return
    predict = load("_decomp", "meta_table")[op]

    def mended(mode: Any, _: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with mode:
            result, saved = predict(query, *args, **kwargs)
            return result, saved.to(torch.promote_types(saved.dtype, query.dtype))

    load("_subclasses.fake_impls", "register_op_impl")(op)(mended)


def _keep_kernels_whole() -> None:
    keys = [load("_C", f"DispatchKey.{key}") for key in ("Autograd", "CompositeImplicitAutograd")]
    for name in filter(_RETOLD.match, load("_C", "_dispatch_get_all_op_names")()):
        family, _, overload = name.removeprefix("aten::").partition(".")
        packet = getattr(torch.ops.aten, family)
        op = getattr(packet, overload or "default")
        for key in op.py_kernels.keys() & keys:
            if overload == "vec":  # Its own kernel would make the sizes constants.
                op.py_kernels[key] = functools.partial(_resize, packet.default)
            else:
                del op.py_kernels[key]
        op._dispatch_cache.clear()


def _resize(kernel: Any, image: torch.Tensor, size: Sequence[Any] | None, *rest: Any) -> Any:
    *options, factors = rest
    if size is None:
        pairs = zip(image.shape[2:], factors, strict=True)
        size = [n * int(by) if by == int(by) else torch.sym_int(n * by) for n, by in pairs]
    return kernel(image, size, *options, *(factors or ()))


def with_symbolic_shapes() -> AbstractContextManager[Any]:
    """For fake ops outside a trace. Before torch 2.13, native shape functions fix sizes."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    enabled: AbstractContextManager[Any] = load("_dispatch.python", "enable_python_dispatcher")()
    return enabled


def with_any_convolution(environment: Any) -> AbstractContextManager[None]:
    """Torch chooses one of its convolutions by size. All are right, so that is no condition."""

    def freely(select: Any) -> Any:
        def select_freely(*args: Any, **kwargs: Any) -> Any:
            with environment.suppress_guards():
                return select(*args, **kwargs)

        return select_freely

    return replaced("_C", "_select_conv_backend", freely)
