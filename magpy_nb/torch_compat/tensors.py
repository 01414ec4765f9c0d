"""What a tensor doesn't show in public: its storage's identity, its version and its lazy bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.torch_compat.lookup import (
    COMPILING,
    HISTORY,
    INDUCTOR,
    NUMBERS,
    REPLAY,
    SCHEDULES,
    find,
)

# The native class that holds a tensor's methods and fields.
TensorBase: Any = torch.Tensor.__base__

has_storage: Callable[[torch.Tensor], bool] = find("_C._has_storage", REPLAY)
storage_address: Callable[[torch.Tensor], int] = find("_C._storage_address", REPLAY)
VERSION_FIELD = find("Tensor._version", REPLAY)
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
bump_versions: Callable[[Sequence[torch.Tensor]], None] = find(
    "_C._increment_version", INDUCTOR, SCHEDULES
)
is_view: Callable[[torch.Tensor], bool] = find("Tensor._is_view", REPLAY)
is_zero_tensor: Callable[[torch.Tensor], bool] = find("Tensor._is_zerotensor", SCHEDULES)
base_of: Callable[[torch.Tensor], Any] = operator.attrgetter("_base")
negated_lazily: Callable[[torch.Tensor], torch.Tensor] = find("_neg_view")
dispatch_keys: Callable[[torch.Tensor], object] = find("_C._dispatch_keys", HISTORY)
leaves: Callable[[Any], list[Any]] = find("utils._pytree.tree_leaves", COMPILING, NUMBERS)
map_leaves: Callable[[Callable[[Any], Any], Any], Any] = find("utils._pytree.tree_map", COMPILING)

find("Tensor._base", REPLAY)
_storage_uses = find("_C._storage_Use_Count", REPLAY)
_set_conj = find("_C._set_conj", COMPILING)
_set_neg = find("_C._set_neg", COMPILING)
_guards = find("_C._dynamo.guards.TensorGuards", REPLAY)
_data_pointer = find("_C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr", INDUCTOR)
_elementwise_dtypes = find("_prims_common.elementwise_dtypes", NUMBERS)
_promotion_kinds = find("_prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND", NUMBERS)

# Takes tuples. It is `set_versions` with no Python in between, for the steps of a record.
set_version_counters: Callable[[tuple[Any, ...], tuple[int, ...]], None] = find(
    "_C._autograd._unsafe_set_version_counter", REPLAY
)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory."""
    return storage_address(tensor) if has_storage(tensor) else id(tensor)


def tensors_sharing(tensor: torch.Tensor) -> int:
    """How many tensors use its storage, itself among them."""
    tensor.untyped_storage()  # From now on, this object is one more user.
    return int(_storage_uses(storage_address(tensor))) - 1


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    set_version_counters(tuple(tensors), tuple(versions))


def set_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    _set_conj(tensor, is_conj)
    _set_neg(tensor, is_neg)


def metadata_check(
    tensors: Sequence[torch.Tensor],
    sizes: list[Any] | None = None,
    strides: list[Any] | None = None,
) -> Callable[..., bool]:
    """A native test of whether tensors have the types, flags, sizes and strides of these.

    `sizes` and `strides` may give a list for each tensor, in which None stands for any number.
    """
    check = _guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    classes = tuple(map(type, tensors))
    return functools.partial(_C.passes_check, check, classes, torch.Tensor.is_nested)


def data_pointer_function() -> int:
    """The address of a C function that takes a tensor's `PyObject*` and returns its data."""
    return int(_data_pointer)


def promoted_types(operands: Sequence[Any], *, to_float: bool) -> tuple[torch.dtype, torch.dtype]:
    """The type that an element-wise op computes in, and that of its result."""
    kind = _promotion_kinds.INT_TO_FLOAT if to_float else _promotion_kinds.DEFAULT
    wide, result = _elementwise_dtypes(*operands, type_promotion_kind=kind)
    return wide, result


def version_or_zero(tensor: torch.Tensor) -> int:
    """An inference tensor has no counter."""
    return 0 if tensor.is_inference() else version(tensor)
