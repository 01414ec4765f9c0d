"""Mends to what torch makes of ops on fake tensors. They last for the rest of the process."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from magpy_nb.torch_compat.lookup import load, replaced

# For symbolic sizes, torch traces these ops as formulas in Python, which are not eager's kernels.
_RETOLD = re.compile(r"aten::_?(upsample_|hardshrink$|multi_margin_loss$|multilabel_margin_loss)")


@functools.cache
def mend() -> None:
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
