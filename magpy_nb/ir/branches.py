"""The graph op that stops a graph where its capture took the other way at a branch."""

from __future__ import annotations

import torch

from magpy_nb import torch_compat

MESSAGE = "the branch goes the other way"


class WrongBranchError(RuntimeError):
    pass


def expect(condition: torch.Tensor, outcome: bool) -> None:
    if type(condition) is not torch.Tensor:
        # It is being traced. Lowering folds this into the graph's flag, so no device asserts.
        torch_compat.assert_async((condition != 0) if outcome else (condition == 0), MESSAGE)
    elif bool(condition) is not outcome:
        raise WrongBranchError
