"""Sees what one tensor op does beneath its name: writes, random draws, warnings and so on."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb._C import interruptible
from magpy_nb.capture.state.listener import Listener
from magpy_nb.torch_compat import is_integer_index, storage_id


class OpObserver:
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
        self._calls: Any = None
        self._clear()

    def start(self, calls: Any = None) -> None:
        """`calls` is told `before` and `after` each ATen call."""
        self._clear()
        self._calls = calls
        self.is_active = True
        torch_compat.push_dispatch_mode(self)

    def stop(self) -> None:
        self.listener.stop()
        self._calls = None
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
        traits = torch_compat.traits_of(op)
        if traits.is_composite:  # Under inference mode, these arrive whole.
            with torch_compat.dispatching_to(self):
                result = torch_compat.composite_of(op)(*args, **kwargs)
            self.listener.pass_on()
            return result
        self.dispatches += 1
        if self._calls is not None:
            self._calls.before()
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        if "batch_norm" in op.__name__:
            written += _running_statistics(op, args)
        storages = {storage_id(tensor) for tensor in tensors_in(written)}
        (self.reshaped if traits.changes_metadata else self.written).update(storages)
        if op is torch_compat.READ_SCALAR:
            self.read_as_numbers.add(storage_id(args[0]))
        else:
            self.sizes_by_data |= traits.depends_on_data and not is_integer_index(op, args)
        native, start = torch_compat.native_of(op), self.clock()
        if traits.bumps_versions_itself:
            with torch_compat.key_excluded(torch_compat.VERSIONING_KEY, False):
                result = native(*args, **kwargs)
        elif self._calls is not None and any(map(torch_compat.is_zero_tensor, tensors_in(args))):
            # Such a tensor has no memory, and a mode turns off the kernels that know it.
            with torch_compat.key_excluded(torch_compat.ZEROS_KEY, False):
                result = native(*args, **kwargs)
        elif op.namespace == "aten":
            result = native(*args, **kwargs)
        else:  # It may be the user's own Python.
            result = interruptible(partial(native, *args, **kwargs))()
        self.seconds += self.clock() - start
        self.listener.pass_on()
        if traits.is_random:
            self.random_device = next(iter(tensors_in([result, *args]))).device
        if self._calls is not None:
            self._calls.after(op, args, kwargs, result, storages)
        return result


def _running_statistics(op: Any, args: tuple[Any, ...]) -> list[Any]:
    """Batch norm writes these in training, though its schema doesn't say so."""
    named = dict(
        zip((argument.name for argument in torch_compat.parameters(op)), args, strict=False)
    )
    updates = named.get("training", "update_stats" in op.__name__)
    return [named.get("running_mean"), named.get("running_var")] if updates else []


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
