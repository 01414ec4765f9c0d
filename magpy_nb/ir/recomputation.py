"""The graph op that stands for `torch.utils.checkpoint`.

Its block saves nothing for the backward pass, which runs the block again to get those tensors. The
generator's state moves through an operator, so that a schedule or compiled code moves it too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from magpy_nb import torch_compat

SWAP = "magpy_nb::swap_random_state"


def swap_random_state(state: Tensor | None) -> Tensor:
    """Give the CPU's generator this state, if there is one, and return its earlier one."""
    earlier = torch.default_generator.get_state()
    if state is not None:
        torch.default_generator.set_state(state)
    return earlier


torch.library.define(SWAP, "(Tensor? state) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.impl(SWAP, "CompositeExplicitAutograd", swap_random_state)


def checkpoint(block: Callable[..., Any], draws: bool, operands: Sequence[Any]) -> Any:
    """`draws` says whether the block uses the CPU's generator."""
    call = _Call(block, draws, operands)
    with saved_tensors_hooks(call.pack, call.unpack):
        return block(*operands)


class _CompleteError(Exception):
    """The second run has saved as much as the first, so the rest of it is of no use."""


class _Call:
    def __init__(self, block: Callable[..., Any], draws: bool, operands: Sequence[Any]) -> None:
        self._block, self._operands = block, operands
        self._random_state = torch.ops.magpy_nb.swap_random_state(None) if draws else None
        has_cache = torch.is_autocast_cache_enabled()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), has_cache)
            for kind in ("cpu", "cuda")
        ]
        self._count = 0
        # What has been computed again and not yet used, and for which backward pass.
        self._saved: dict[int, Tensor] = {}
        self._pass: int | None = None

    def pack(self, tensor: Tensor) -> int:
        self._count += 1
        return self._count - 1

    def unpack(self, position: int) -> Tensor:
        if self._pass != torch_compat.current_pass():
            self._saved, self._pass = {}, torch_compat.current_pass()
            self._run_again()
        return self._saved.pop(position)

    def _run_again(self) -> None:
        def keep(tensor: Tensor) -> None:
            self._saved[len(self._saved)] = tensor.detach()
            if len(self._saved) == self._count:
                raise _CompleteError

        with (
            self._same_draws(),
            contextlib.ExitStack() as stack,
            torch.enable_grad(),
            saved_tensors_hooks(keep, lambda nothing: nothing),
            contextlib.suppress(_CompleteError),
        ):
            for autocast in self._autocasts:
                stack.enter_context(torch.autocast(*autocast))
            self._block(*self._operands)

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        if self._random_state is None:
            yield
            return
        present = torch.ops.magpy_nb.swap_random_state(self._random_state)
        try:
            yield
        finally:
            torch.ops.magpy_nb.swap_random_state(present)
