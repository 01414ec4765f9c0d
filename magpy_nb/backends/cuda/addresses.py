"""Which calls one launch can serve. A CUDA graph holds addresses, and a choice of kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.eager.hazards import MAX_COPIED_BYTES
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec

# One move is a new data set. After this many, an input is copied in at each launch.
MOVES_BEFORE_COPYING = 2
# cuBLAS chooses its kernels by an address's factors up to this, and each rounds in its own way.
ALIGNMENT = 256

_address = torch_compat.TensorBase.data_ptr


class Addresses:
    def __init__(self, graph: Graph, is_exact: bool) -> None:
        assert graph.gpu is not None
        self.moving: tuple[int, ...] = ()
        self._device, self._is_exact = graph.gpu.index, is_exact
        self._steady = [at for at, spec in enumerate(graph.inputs) if spec.device.type == "cuda"]
        self._pick = _picker(self._steady)
        self._moves = [0] * len(graph.inputs)
        # Those of the latest call, and of the one before it.
        self._latest = self._earlier = list[int]()

    def key(self, inputs: Sequence[Tensor]) -> Hashable | None:
        """None if no launch may serve them."""
        addresses = list(map(_address, inputs))
        self._earlier, self._latest = self._latest, addresses
        if torch_compat.current_raw_stream(self._device):
            return None
        if self._is_exact and any(
            addresses[at] % ALIGNMENT and inputs[at].is_floating_point() for at in self.moving
        ):
            return None
        return self._pick(addresses), torch_compat.unguarded_gpu_settings()

    def note_miss(self, inputs: Sequence[Tensor]) -> bool:
        """For the latest call. Returns whether keys have got another meaning."""
        earlier, latest = self._earlier or self._latest, self._latest
        moved = [at for at in self._steady if earlier[at] != latest[at]]
        if any(isinstance(inputs[at], torch.nn.Parameter) for at in moved):
            return False  # It is another model, and brings its own buffers.
        restless = set()
        for at in moved:
            self._moves[at] += 1
            is_small = TensorSpec.of(inputs[at]).extent <= MAX_COPIED_BYTES
            if is_small and self._moves[at] >= MOVES_BEFORE_COPYING:
                restless.add(at)
        if restless:
            self.moving = tuple(sorted(restless.union(self.moving)))
            self._steady = [at for at in self._steady if at not in restless]
            self._pick = _picker(self._steady)
        return bool(restless)


def _picker(positions: Sequence[int]) -> Callable[[list[int]], Hashable]:
    return operator.itemgetter(*positions) if positions else lambda _: ()
