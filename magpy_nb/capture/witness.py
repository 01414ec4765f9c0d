"""Sees what one tensor op does beneath its name: writes, random draws, dependence on data."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple

import torch

from magpy_nb._C import interruptible

_TORCH: Any = torch._C
_VERSIONING = _TORCH.DispatchKey.ADInplaceOrView
_COMPOSITE = _TORCH.DispatchKey.CompositeImplicitAutograd


class _Traits(NamedTuple):
    written: tuple[tuple[int, str], ...]
    is_random: bool
    depends_on_data: bool
    changes_metadata: bool
    is_composite: bool
    # Through the ops that its kernel calls, which beneath a mode would skip that step.
    bumps_versions_itself: bool


class Witness:
    """A dispatch mode. It is no `TorchDispatchMode`, whose subclasses import TorchDynamo."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        self.is_active = False
        self._clear()

    def start(self) -> None:
        self._clear()
        self.is_active = True
        _TORCH._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        if self.is_active:
            self.is_active = False
            _TORCH._pop_torch_dispatch_stack(None)

    def _clear(self) -> None:
        self.dispatches = 0
        self.written: set[int] = set()
        self.reshaped: set[int] = set()
        self.random_device: torch.device | None = None
        self.sizes_by_data = False
        self.read_as_numbers: set[int] = set()

    @property
    def depends_on_data(self) -> bool:
        return self.sizes_by_data or bool(self.read_as_numbers)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        traits = _traits(op)
        if traits.is_composite:  # Under inference mode, these arrive whole.
            _TORCH._push_on_torch_dispatch_stack(self)
            try:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                _TORCH._pop_torch_dispatch_stack(None)
        self.dispatches += 1
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        if "batch_norm" in op.__name__:
            written += _running_statistics(op, args)
        storages = {storage_id(tensor) for tensor in _tensors(written)}
        (self.reshaped if traits.changes_metadata else self.written).update(storages)
        if op is torch.ops.aten._local_scalar_dense.default:
            self.read_as_numbers.add(storage_id(args[0]))
        else:
            self.sizes_by_data |= traits.depends_on_data and not _is_integer_index(op, args)
        if traits.bumps_versions_itself:
            with _TORCH._SetExcludeDispatchKeyGuard(_VERSIONING, False):
                result = op._op(*args, **kwargs)
        elif op.namespace == "aten":
            result = op._op(*args, **kwargs)
        else:  # It may be the user's own Python.
            result = interruptible(partial(op._op, *args, **kwargs))()
        if traits.is_random:
            self.random_device = next(iter(_tensors([result, *args]))).device
        return result


def storage_id(tensor: torch.Tensor) -> int:
    identity: int = _TORCH._storage_address(tensor) if _TORCH._has_storage(tensor) else id(tensor)
    return identity


@cache
def _traits(op: Any) -> _Traits:
    tags, has_kernel = op.tags, _TORCH._dispatch_has_kernel_for_dispatch_key
    is_known = _TORCH._dispatch_has_kernel(op.name())
    writes_a_list = any(
        isinstance(argument.type, torch.ListType) and argument.is_write
        for argument in op._schema.arguments
    )
    return _Traits(
        tuple(
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        torch.Tag.inplace_view in tags and "lift_fresh" not in op.__name__,
        is_known
        and has_kernel(op.name(), _COMPOSITE)
        and not any(has_kernel(op.name(), key) for key in ("CPU", "CompositeExplicitAutograd")),
        is_known and writes_a_list and not has_kernel(op.name(), _VERSIONING),
    )


def _running_statistics(op: Any, args: tuple[Any, ...]) -> list[Any]:
    """Batch norm writes these in training, though its schema doesn't say so."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    updates = named.get("training", "update_stats" in op.__name__)
    return [named.get("running_mean"), named.get("running_var")] if updates else []


def _is_integer_index(op: Any, args: tuple[Any, ...]) -> bool:
    if op is not torch.ops.aten.index.Tensor:
        return False
    return all(index.dtype not in (torch.bool, torch.uint8) for index in _tensors(args[1]))


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
