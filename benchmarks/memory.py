"""Peak memory of a training step, against eager, for a model of 134 MB on the CPU.

Each run has a process of its own. Its peak is the most resident memory during a window of steps,
less what was resident before the model was built. Usage: python benchmarks/memory.py
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import magpy_nb

WIDTH, LAYERS, BATCH = 2048, 8, 256
WARM_STEPS, WINDOW, WINDOWS = 3, 5, 3


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1000


def peaks(optimiser_name: str, zero_first: bool, compiled: bool) -> list[float]:
    make_optimiser = getattr(torch.optim, optimiser_name)
    make_optimiser([torch.ones(1, requires_grad=True)]).step()  # for its imports
    before = megabytes("VmRSS")
    layers = (layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
    model = nn.Sequential(*layers)
    optimiser = make_optimiser(model.parameters(), lr=1e-4)
    inputs, labels = torch.randn(BATCH, WIDTH), torch.randint(WIDTH, (BATCH,))

    def step() -> None:
        if zero_first:
            optimiser.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        if not zero_first:
            optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    step()
    run = magpy_nb.compile(step, wait=True) if compiled else step
    for _ in range(WARM_STEPS):
        run()
    hits, found = magpy_nb.stats().hits, []
    for _ in range(WINDOWS):
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's own peak
        for _ in range(WINDOW):
            run()
        found.append(megabytes("VmHWM") - before)
    stats = magpy_nb.stats()
    assert not compiled or (stats.hits - hits, stats.compiles) == (WINDOW * WINDOWS, 1), (
        stats.to_frame("graphs").reason.tolist()
    )
    return found


def main() -> None:
    # Freed tensors go back to the system at once, so resident memory is what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    context = multiprocessing.get_context("spawn")
    print(f"Peak MB in each of {WINDOWS} windows of {WINDOW} steps")
    for name, zero_first in itertools.product(("SGD", "Adam"), (True, False)):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            eager, ours = (
                pool.submit(peaks, name, zero_first, jit).result() for jit in (False, True)
            )
        order = "before" if zero_first else "after"
        windows = " ".join(f"{peak:.0f}" for peak in ours)
        print(
            f"{name:4} zero_grad {order:6} forward: eager {max(eager):.0f}, magpy {windows}"
            f" ({max(ours) / max(eager):.2f}x)"
        )


if __name__ == "__main__":
    main()
