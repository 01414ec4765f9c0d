"""An ATen op that compiled code hands to eager, exactly as it was traced."""

from __future__ import annotations

import collections
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.backends import bernoulli
from magpy_nb.backends.fx_module import bound_call
from magpy_nb.backends.outputs import copy_with_strides
from magpy_nb.ir.graph import Ref
from magpy_nb.ir.recomputation import swap_random_state
from magpy_nb.ir.specs import TensorSpec

RELEASE = "magpy_nb.release.default"


class BadDataError(RuntimeError):
    """The inputs hold values that only eager can deal with, such as an index out of range."""


class MispredictedError(TypeError):
    """An op's result has another shape or type than it had on fake tensors."""


@dataclass(frozen=True, slots=True)
class EagerCall:
    op: str  # such as "aten.bernoulli_.float"
    # `Ref`s in these, and in the specs, number the tensors and then the sizes that it is given.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[TensorSpec, ...]
    # Which of the tensors that the op returns are wanted. They come first in the results.
    picked: tuple[int, ...]
    # The inputs that the op writes to. It gets copies, which come last in the results.
    written: tuple[int, ...]
    results: tuple[TensorSpec, ...]
    sizes: int = 0
    # For a draw that doesn't use the default generator: the number of the one that it does.
    generator: int | None = None

    def specs_at(self, sizes: Sequence[Any]) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
        """Of its inputs, and of its results."""
        if not sizes:
            return self.inputs, self.results
        first = len(self.inputs)

        def fill(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([sizes[n.index - first] if type(n) is Ref else n for n in numbers])

        inputs, results = (
            [TensorSpec(fill(s.shape), fill(s.stride), s.dtype, s.device, False) for s in specs]
            for specs in (self.inputs, self.results)
        )
        return inputs, results

    def function(self) -> Callable[[list[torch.Tensor], list[int]], list[torch.Tensor]]:
        """It runs on every replay, so all that can be is worked out here."""
        op = OWN_OPS.get(self.op) or operator.attrgetter(self.op)(torch.ops)
        if op is bernoulli.OP:
            op = bernoulli.bernoulli_
        if self.generator is not None:
            op = _drawing_from(self.generator, op)
        call = bound_call(op, self.args, self.kwargs, len(self.inputs) + self.sizes)
        copies = [index in self.written for index in range(len(self.inputs))]

        def run(tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
            given, made = self.specs_at(sizes)
            # Which element gets which random number depends on the strides.
            tensors = list(map(_laid_out, tensors, given, copies))
            returned = call(*tensors, *sizes)
            parts = [returned] if type(returned) is torch.Tensor else torch_compat.leaves(returned)
            results = [_own(parts[at], tensors) for at in self.picked]
            results += map(tensors.__getitem__, self.written)
            return list(map(_laid_out, results, made))

        return run


class _Generators(threading.local):
    """The copies that a graph draws from, by their numbers."""

    def __init__(self) -> None:
        self.copies: dict[int, torch.Generator] = collections.defaultdict(torch.Generator)

    def resume(self, number: int, state: torch.Tensor) -> None:
        self.copies[number].set_state(state)

    def state_of(self, number: int) -> torch.Tensor:
        return self.copies[number].get_state()


_generators = _Generators()


def _drawing_from(number: int, op: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs | {"generator": _generators.copies[number]})

    return draw


def require(*flags: torch.Tensor) -> None:
    for flag in flags:
        if not flag.item():
            raise BadDataError("a value is out of range for the op that uses it")


def _release(
    seeds: list[torch.Tensor], leaves: list[torch.Tensor], flags: list[torch.Tensor]
) -> list[torch.Tensor]:
    """See `passes/releases`."""
    require(*flags)
    for leaf in leaves:
        leaf.grad = None
    return [seed.clone() for seed in seeds]


OWN_OPS: dict[str, Callable[..., Any]] = {
    RELEASE: _release,
    "magpy_nb.require.default": require,
    "magpy_nb.swap_random_state.default": swap_random_state,
    "magpy_nb.resume_generator.default": _generators.resume,
    "magpy_nb.generator_state.default": _generators.state_of,
}


def new_token(device: torch.device) -> torch.Tensor:
    """A value that only orders the calls: each takes one, and returns the next."""
    return torch.zeros(1, dtype=torch.bool, device=device)


def _own(result: torch.Tensor, arguments: list[torch.Tensor]) -> torch.Tensor:
    """Compiled code reuses a result's memory. Some ops return an argument with nothing to do."""
    is_shared = torch_compat.storage_id(result) in map(torch_compat.storage_id, arguments)
    return result.clone() if is_shared else result


def _laid_out(tensor: torch.Tensor, spec: TensorSpec, copy: bool = False) -> torch.Tensor:
    if tensor.shape != spec.shape or tensor.dtype != spec.dtype:
        raise MispredictedError(f"compiled code expects {spec}, not {TensorSpec.of(tensor)}")
    if copy or tensor.stride() != spec.stride:
        return copy_with_strides(tensor, spec.stride)
    return tensor
