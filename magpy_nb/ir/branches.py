"""The graph op that stops a graph where its capture took the other way at a branch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from magpy_nb import torch_compat

MESSAGE = "the branch goes the other way"


class WrongBranchError(RuntimeError):
    pass


class _State(threading.local):
    is_checking = True


_state = _State()


@contextlib.contextmanager
def as_captured() -> Iterator[None]:
    """Within this, each branch goes the way that it did in the capture."""
    before, _state.is_checking = _state.is_checking, False
    try:
        yield
    finally:
        _state.is_checking = before


def expect(condition: torch.Tensor, outcome: bool) -> None:
    if type(condition) is not torch.Tensor:
        # It is being traced. Lowering folds this into the graph's flag, so no device asserts.
        torch_compat.assert_async((condition != 0) if outcome else (condition == 0), MESSAGE)
    elif bool(condition) is not outcome and _state.is_checking:
        raise WrongBranchError
