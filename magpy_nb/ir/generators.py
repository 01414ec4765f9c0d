"""The graph ops that stand for a `torch.Generator` of the user's.

Its state enters the graph as a tensor, and leaves as another. The ops in between draw from a copy,
so a replay that fails has nothing to take back, and no other thread meets the copy.
"""

from __future__ import annotations

import torch
from torch import Tensor


def resume(state: Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def state_of(generator: torch.Generator) -> Tensor:
    return generator.get_state()
