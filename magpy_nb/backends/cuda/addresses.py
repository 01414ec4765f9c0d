"""Which calls one launch can serve. A CUDA graph holds addresses, and a choice of kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor
from torch.nn import Parameter

from magpy_nb import torch_compat
from magpy_nb.backends.eager.hazards import MAX_COPIED_BYTES
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec

# One move is a new data set. After this many, an input is copied in at each launch.
MOVES_BEFORE_COPYING = 2
# cuBLAS chooses its kernels by an address's factors up to this, and each rounds in its own way.
ALIGNMENT = 256
MAX_MODELS = 256

_address = torch_compat.TensorBase.data_ptr


class Addresses:
    def __init__(self, graph: Graph, is_exact: bool) -> None:
        assert graph.gpu is not None
        self.moving: tuple[int, ...] = ()
        self._device, self._is_exact = graph.gpu.index, is_exact
        self._steady = [at for at, spec in enumerate(graph.inputs) if spec.device.type == "cuda"]
        self._pick = _picker(self._steady)
        self._moves = [0] * len(graph.inputs)
        # The addresses at each model's latest miss, by those of its parameters.
        self._latest: dict[tuple[int, ...], list[int]] = {}

    def key(self, inputs: Sequence[Tensor]) -> Hashable | None:
        """None if no launch may serve them."""
        addresses = list(map(_address, inputs))
        if torch_compat.current_raw_stream(self._device):
            return None
        if self._is_exact and any(
            addresses[at] % ALIGNMENT and inputs[at].is_floating_point() for at in self.moving
        ):
            return None
        return self._pick(addresses), torch_compat.unguarded_gpu_settings()

    def note_miss(self, inputs: Sequence[Tensor]) -> bool:
        """Returns whether keys have got another meaning. Each model brings its own buffers."""
        addresses = list(map(_address, inputs))
        model = tuple(
            at for at, one in zip(addresses, inputs, strict=True) if isinstance(one, Parameter)
        )
        if len(self._latest) >= MAX_MODELS:
            self._latest.clear()
        earlier, self._latest[model] = self._latest.get(model, addresses), addresses
        moved = [at for at in self._steady if earlier[at] != addresses[at]]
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
