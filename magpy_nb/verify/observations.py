"""One run of a graph, and all that it leaves behind."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.backward import checked_passes
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.in_process import trying_out
from magpy_nb.ir.graph import Graph

OUTPUT, INPUT, GRADIENT, RANDOM_STATE = "output", "input", "gradient of input", "random state"

RandomState = dict[torch.device, Tensor]

_IGNORE_ALL = ("ignore", None, Warning, None, 0)


class Name(NamedTuple):
    kind: str
    number: int

    def __str__(self) -> str:
        return f"the {self.kind}" if self.kind == RANDOM_STATE else f"{self.kind} {self.number}"


@dataclass(slots=True)
class Observation:
    # Every input is among them, since wrong code may write to any.
    results: dict[Name, Tensor]
    seconds: float = 0.0
    backward_error: Exception | None = None

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for name, tensor in self.results.items() if name.kind == OUTPUT]


def random_state(graph: Graph) -> RandomState:
    states = {torch.device("cpu"): torch.get_rng_state()}
    for device in graph.random_devices:
        if device.type not in ("cpu", "meta"):
            states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_state(states: RandomState) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        filters.remove(_IGNORE_ALL)


def left_behind(graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Observation:
    """Just after a run."""
    groups = {OUTPUT: outputs, INPUT: inputs, RANDOM_STATE: list(random_state(graph).values())}
    return Observation(
        {
            Name(kind, number): tensor.detach()
            for kind, tensors in groups.items()
            for number, tensor in enumerate(tensors)
        }
    )


def observe(
    graph: Graph, function: GraphFunction, inputs: Sequence[Tensor], states: RandomState
) -> Observation:
    """Run the function on clones, and then a backward pass through any history that it has made."""
    with trying_out(graph):
        set_random_state(states)
        torch.set_grad_enabled(graph.grad_enabled)
        torch.set_autocast_cache_enabled(False)  # It would keep a cast of every clone.
        start = _now(graph)
        outputs = function(*inputs)
        seconds = _now(graph) - start
        observation = left_behind(graph, inputs, outputs)
        observation.seconds = seconds
        try:
            observation.results.update(_gradients(outputs, inputs))
        except Exception as error:
            observation.backward_error = error
    return observation


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Iterator[tuple[Name, Tensor]]:
    tracked, leaves = (
        {at: tensor for at, tensor in enumerate(tensors) if tensor.requires_grad}
        for tensors in (outputs, inputs)
    )
    if not tracked or not leaves:
        return
    with torch_compat.autocast_disabled(), checked_passes():
        seeds = [_seed(root, at) for at, root in tracked.items()]
        found = torch.autograd.grad(
            list(tracked.values()), list(leaves.values()), seeds, allow_unused=True
        )
    for index, gradient in zip(leaves, found, strict=True):
        if gradient is not None:
            yield Name(GRADIENT, index), gradient.to_dense()


def _seed(root: Tensor, position: int) -> Tensor:
    """Not ones, which a softmax would cancel. Eighths are exact in every type."""
    generator = torch.Generator().manual_seed(position)
    eighths = torch.randint(-8, 8, root.shape, generator=generator, device="cpu") + 0.5
    return (eighths / 8).to(root.device, root.dtype)


def _now(graph: Graph) -> float:
    if graph.gpu is not None:
        with contextlib.suppress(AttributeError):  # Not every device has a queue.
            torch.get_device_module(graph.gpu).synchronize(graph.gpu)
    return time.perf_counter()
