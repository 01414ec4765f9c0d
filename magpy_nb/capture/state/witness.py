"""Sees what one tensor op does beneath its name: writes, random draws, warnings and so on."""

from __future__ import annotations

import time
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from magpy_nb import torch_compat
from magpy_nb._C import interruptible
from magpy_nb.capture.state.listener import Listener
from magpy_nb.torch_compat import storage_id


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
        self.listener = Listener(__name__)
        # Instructions that have warned, and may or may not do so again.
        self.doubts: set[tuple[Any, int]] = set()
        # The time of the ops' own kernels, from when that is asked for.
        self.is_timing = False
        self.seconds = 0.0
        self._clear()

    def start(self) -> None:
        self._clear()
        self.is_active = True
        torch_compat.push_dispatch_mode(self)

    def stop(self) -> None:
        self.listener.stop()
        if self.is_active:
            self.is_active = False
            torch_compat.pop_dispatch_mode(None)

    def clock(self) -> float:
        """This thread's own time, so that a busy machine doesn't change what is captured."""
        if not self.is_timing:
            return 0.0
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        return time.thread_time()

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
            with torch_compat.dispatching_to(self):
                result = torch_compat.composite_of(op)(*args, **kwargs)
            self.listener.pass_on()
            return result
        self.dispatches += 1
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        if "batch_norm" in op.__name__:
            written += _running_statistics(op, args)
        storages = {storage_id(tensor) for tensor in tensors_in(written)}
        (self.reshaped if traits.changes_metadata else self.written).update(storages)
        if op is torch_compat.READ_SCALAR:
            self.read_as_numbers.add(storage_id(args[0]))
        else:
            self.sizes_by_data |= traits.depends_on_data and not _is_integer_index(op, args)
        native, start = torch_compat.native_of(op), self.clock()
        if traits.bumps_versions_itself:
            with torch_compat.key_excluded(torch_compat.VERSIONING_KEY, False):
                result = native(*args, **kwargs)
        elif op.namespace == "aten":
            result = native(*args, **kwargs)
        else:  # It may be the user's own Python.
            result = interruptible(partial(native, *args, **kwargs))()
        self.seconds += self.clock() - start
        self.listener.pass_on()
        if traits.is_random:
            self.random_device = next(iter(tensors_in([result, *args]))).device
        return result


@cache
def _traits(op: Any) -> _Traits:
    tags, has_kernel = op.tags, torch_compat.has_kernel_for
    is_known = torch_compat.has_kernel(op.name())
    writes_a_list = any(
        isinstance(argument.type, torch.ListType) and argument.is_write
        for argument in torch_compat.parameters(op)
    )
    return _Traits(
        tuple(
            (position, argument.name)
            for position, argument in enumerate(torch_compat.parameters(op))
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        torch.Tag.inplace_view in tags and "lift_fresh" not in op.__name__,
        is_known
        and has_kernel(op.name(), torch_compat.COMPOSITE_KEY)
        and not any(has_kernel(op.name(), key) for key in ("CPU", "CompositeExplicitAutograd")),
        is_known and writes_a_list and not has_kernel(op.name(), torch_compat.VERSIONING_KEY),
    )


def _running_statistics(op: Any, args: tuple[Any, ...]) -> list[Any]:
    """Batch norm writes these in training, though its schema doesn't say so."""
    named = dict(
        zip((argument.name for argument in torch_compat.parameters(op)), args, strict=False)
    )
    updates = named.get("training", "update_stats" in op.__name__)
    return [named.get("running_mean"), named.get("running_var")] if updates else []


def _is_integer_index(op: Any, args: tuple[Any, ...]) -> bool:
    if op is not torch.ops.aten.index.Tensor:
        return False
    return all(index.dtype not in (torch.bool, torch.uint8) for index in tensors_in(args[1]))


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
