"""Operators: where torch keeps them, their schemas, and the dispatcher beneath them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from magpy_nb.torch_compat.lookup import INDUCTOR, NUMBERS, REPLAY, find
from magpy_nb.torch_compat.tensors import leaves

# The native functions behind `torch.*`, `torch.nn.functional.*` and so on. A call of one whose
# namespace is missing is a break.
NATIVE_NAMESPACES: dict[str, Any] = {
    "torch": find("_C._VariableFunctions", REPLAY),
    **{name: find(f"_C._{name}") for name in ("nn", "fft", "linalg", "special")},
}

one_hot: Callable[..., torch.Tensor] = torch.nn.functional.one_hot
assert_async: Callable[..., None] = find("_assert_async", INDUCTOR, NUMBERS)
assert_with_message = find("ops.aten._assert_async.msg", INDUCTOR)
# The op that reads a tensor as a number.
READ_SCALAR = find("ops.aten._local_scalar_dense.default", REPLAY)

# Every overload has these, so one stands for all.
_OVERLOAD = type(torch.ops.aten.add.Tensor)
for _name in ("_schema", "_op", "_op_dk"):
    find(f"ops.aten.add.Tensor.{_name}", REPLAY)

_schemas_of = find("_C._jit_get_schemas_for_operator")
_select_convolution = find("_C._select_conv_backend")


def convolves_by_product(*arguments: Any) -> bool:
    """Whether torch unfolds the image and calls its BLAS, for these arguments of `convolution`."""
    return bool(_select_convolution) and _select_convolution(*arguments).name == "Slow2d"


def is_aten_op(target: object) -> bool:
    return isinstance(target, _OVERLOAD)


def aten_schemas(name: str) -> list[torch.FunctionSchema]:
    """Of each overload, and none if there is no such operator."""
    return list(_schemas_of(f"aten::{name}"))


def op_family(op: Any) -> str:
    """The name that an op shares with its overloads and its in-place form."""
    return str(op.overloadpacket.__name__).removesuffix("_")


@functools.cache
def parameters(op: Any) -> tuple[torch.Argument, ...]:
    return tuple(op._schema.arguments)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call, defaults included."""
    defaults = {parameter.name: parameter.default_value for parameter in parameters(op)}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What a call writes to, by its op's schema, with lists taken apart."""
    declared = parameters(op)
    given = {p.name: arg for p, arg in zip(declared, args, strict=False)} | dict(kwargs)
    names = [p.name for p in declared if p.alias_info is not None and p.alias_info.is_write]
    return leaves([given.get(name) for name in names])


# The dispatcher.

push_dispatch_mode: Callable[[object], None] = find("_C._push_on_torch_dispatch_stack", REPLAY)
pop_dispatch_mode: Callable[[None], object] = find("_C._pop_torch_dispatch_stack", REPLAY)
has_kernel: Callable[[str], bool] = find("_C._dispatch_has_kernel", REPLAY)
has_kernel_for: Callable[[str, Any], bool] = find(
    "_C._dispatch_has_kernel_for_dispatch_key", REPLAY
)
key_excluded = find("_C._SetExcludeDispatchKeyGuard", REPLAY)
VERSIONING_KEY = find("_C.DispatchKey.ADInplaceOrView", REPLAY)
COMPOSITE_KEY = find("_C.DispatchKey.CompositeImplicitAutograd", REPLAY)


def native_of(op: Any) -> Callable[..., Any]:
    """An overload, without the Python frame of its `__call__`."""
    native: Callable[..., Any] = op._op
    return native


def composite_of(op: Any) -> Callable[..., Any]:
    """The kernel that an op has in terms of other ops, with no Python frame of its own."""
    return functools.partial(op._op_dk, COMPOSITE_KEY)


@contextlib.contextmanager
def dispatching_to(mode: object) -> Iterator[None]:
    """`mode` need not be a `TorchDispatchMode`, whose subclasses import TorchDynamo."""
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        pop_dispatch_mode(None)


@contextlib.contextmanager
def without_innermost_mode() -> Iterator[None]:
    mode = pop_dispatch_mode(None)
    try:
        yield
    finally:
        push_dispatch_mode(mode)
