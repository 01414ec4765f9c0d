"""Where a launch's buffers lie on the GPU, and the views of them that its calls take.

No view owns its memory. So a launch keeps no tensor of the user's alive, and what one launch has
used of the pool is free for the next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.eager.hazards import is_attention
from magpy_nb.ir.schedule import Call, Schedule, View


class Places:
    def __init__(self, schedule: Schedule) -> None:
        # The tensors outside the pool that the launch has to keep.
        self.owned: list[Tensor] = []
        self._buffers = schedule.buffers
        # For each buffer, its storage and the byte at which it starts there.
        self._places: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._views: dict[View, Tensor] = {}
        # The tensors in the pool that a later call needs.
        self._in_use: dict[int, Tensor] = {}

    def __contains__(self, buffer: int) -> bool:
        return buffer in self._places

    def put(self, buffer: int, tensor: Tensor) -> None:
        storage = torch_compat.borrowed_storage(tensor.untyped_storage())
        self._places[buffer] = storage, int(tensor.storage_offset()) * tensor.itemsize

    def make_home(self, buffer: int) -> Tensor:
        """For a buffer that is filled before a CUDA graph, and read within it."""
        self.owned.append(self.empty(buffer))
        self.put(buffer, self.owned[-1])
        return self.whole(buffer)

    def view(self, view: View) -> Tensor | None:
        if view.buffer in self._places and view not in self._views:
            storage, start = self._places[view.buffer]
            offset = start // view.dtype.itemsize + view.offset
            tensor = torch.empty(0, dtype=view.dtype, device=storage.device)
            self._views[view] = tensor.set_(storage, offset, view.shape, view.stride)
        return self._views.get(view)

    def whole(self, buffer: int) -> Tensor:
        tensor = self.view(self._buffers[buffer].whole)
        assert tensor is not None
        return tensor

    def launch(self, call: Call) -> None:
        """Within a capture, so that its results lie in the pool."""
        for view in call.operands:
            if view.buffer not in self._places:
                self._use(view.buffer, self.empty(view.buffer))
        kwargs = {name: self._operand(value) for name, value in call.kwargs.items()}
        made = call.function(*map(self._operand, call.args), **kwargs)
        for buffer, path in call.results:
            result, whole = made, self._buffers[buffer].whole
            for position in path:
                result = result[position]
            is_alike = (result.shape, result.stride()) == (whole.shape, whole.stride)
            if not is_alike or (result.is_cpu and not is_attention(call.op)):
                raise DeclinedError(f"{call.op.name()} gives another result within a CUDA graph")
            self._use(buffer, result)

    def free(self, buffer: int) -> None:
        self._in_use.pop(buffer, None)

    def free_all(self) -> None:
        self._in_use.clear()

    def _use(self, buffer: int, tensor: Tensor) -> None:
        self._in_use[buffer] = tensor
        self.put(buffer, tensor)

    def empty(self, buffer: int) -> Tensor:
        whole, _, device = self._buffers[buffer]
        return torch.empty_strided(whole.shape, whole.stride, dtype=whole.dtype, device=device)

    def _operand(self, value: Any) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            return kind(map(self._operand, value))
        return self.view(value) if kind is View else value
