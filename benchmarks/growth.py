"""How capture grows with a model, and memory with a session. Exits with 1 if either runs away."""

from __future__ import annotations

import functools
import gc
import resource
import sys
import time
import tracemalloc
from pathlib import Path
from typing import Any

import torch
from torch import nn

import magpy_nb

LAYERS = 12, 120
MAX_EXCESS = 1.5  # over linear growth
MAX_GROWTH_MB = 5
TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    def forward(self, x):
        return self.layers(x)

model, data = Net(), torch.randn(16, 8)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps):
    for _ in range(steps):
        optimiser.zero_grad()
        model(data).square().mean().backward()
        optimiser.step()
"""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(x)
        x = x + (hidden @ hidden.mT).softmax(-1) @ hidden
        return x + self.down(self.up(x).relu())


# None stands for inference.
OPTIMISERS: dict[str, Any] = {
    "inference": None,
    "training": torch.optim.SGD,
    "training with foreach AdamW": functools.partial(torch.optim.AdamW, foreach=True),
}


def capture(layers: int, make_optimiser: Any) -> tuple[float, float]:
    """Seconds, and the most megabytes that Python holds for it."""
    model, data = nn.Sequential(*(Block() for _ in range(layers))), torch.randn(2, 4, 16)
    is_training = make_optimiser is not None
    optimiser = is_training and make_optimiser(model.parameters(), lr=1e-6)

    def step() -> None:
        with torch.set_grad_enabled(is_training):
            loss = model(data).square().mean()
        if is_training:
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

    def first_call() -> float:
        magpy_nb.reset()
        start = time.perf_counter()
        compiled()
        return time.perf_counter() - start

    step()  # The optimiser makes its state.
    compiled = magpy_nb.compile(step, backend="eager")
    seconds = min(first_call() for _ in range(4))
    tracemalloc.start()
    first_call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    compiled()
    stats = magpy_nb.stats()
    assert (stats.hits, stats.graphs, stats.breaks) == (1, 1, 0), stats
    return seconds, peak / 1e6


def resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def session_growth() -> dict[str, float]:
    names: dict[str, Any] = {"torch": torch, "nn": nn, "__name__": "__main__"}

    def train(steps: int) -> None:
        exec(TRAINING, names)
        magpy_nb.compile(names["train"], wait=True)(steps)

    magpy_nb.reset()
    train(20_000)
    for _ in range(50):
        train(3)
    start = resident_mb()
    train(1_000_000)
    middle = resident_mb()
    for _ in range(1000):
        train(3)
    stats = magpy_nb.stats()
    assert stats.hits > 1_022_000 and stats.graphs == 1, stats
    return {"1,000,000 steps": middle - start, "1,000 redefinitions": resident_mb() - middle}


def main() -> int:
    is_fine = True
    for name, make_optimiser in OPTIMISERS.items():
        few, many = (capture(layers, make_optimiser) for layers in LAYERS)
        for unit, small, large in zip(("s", "MB"), few, many, strict=True):
            print(f"{name}: {small:.3f} to {large:.3f} {unit}, {large / small:.1f}x for {LAYERS}")
            is_fine &= large / small <= MAX_EXCESS * LAYERS[1] / LAYERS[0]
    for name, megabytes in session_growth().items():
        print(f"{name}: {megabytes:+.1f} MB resident")
        is_fine &= megabytes <= MAX_GROWTH_MB
    return int(not is_fine)


if __name__ == "__main__":
    sys.exit(main())
