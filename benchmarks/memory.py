"""Peak memory of cells under `%%magpy` with default flags, against the same cells without it.

Each cell has a process of its own, and empty caches. A peak is the most resident memory during a
run, less what was resident at its start. It fails if one is over 1.25 times eager's, plus 64 MB.

Usage: python benchmarks/memory.py [-k NAME] [--megabytes 100 1000]
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import magpy_nb

FACTOR, SLACK_MB = 1.25, 64
STAGES = ("capturing", "uncompiled", "checking", "compiled")

# `N` is the size in float32 values.
PRELUDE = """
%load_ext magpy_nb
import torch
import torch.nn.functional as F
from torch import nn

def layers(width, count):
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(width, width), nn.GELU())))
"""
LARGE_MODEL = """
width = int((N / 16) ** 0.5)
model, x, y = layers(width, 16), torch.randn(16, width), torch.randint(width, (16,))
"""
STEPS = """
for step in range(3):
    optimiser.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimiser.step()
"""
# Each is a set-up, and the cell that is measured.
CELLS = {
    "unrolled loop": (
        """
head, h = nn.Linear(16, 5000), torch.randn(N // 15000, 16)
@torch.no_grad()
def mc_dropout(passes=12):
    total = 0
    for _ in range(passes):
        total = total + head(F.dropout(h, 0.1)).softmax(-1)
    return total / passes
""",
        "best = mc_dropout().max()",
    ),
    "loop that prints values": (
        """
def relax():
    y = torch.ones(N // 2)
    for i in range(12):
        y = y * 0.9
        print(f"{i}: {y[5]:.3f}")
""",
        "relax()",
    ),
    "loop that prints tensors": (
        "x = torch.ones(N)\ndef show():\n    for i in range(6): print(x * i)",
        "show()",
    ),
    "sum of a generator": (
        "x = torch.rand(N // 3)",
        "total = sum((x * i).sin() for i in range(8)).max()",
    ),
    "del": (
        "width = int((N / 4) ** 0.5)\nmodel = layers(width, 4)",
        "del model\nmodel = layers(width, 4)",
    ),
    "rebinding": ("x = torch.rand(N)", "x = x * 2\nx = x.flip(0)\nx = x.cumsum(0)\nx = x.sin()"),
    "items of a list": (
        """
xs = [torch.rand(N // 10) for _ in range(10)]
def halve():
    for i in range(len(xs)):
        xs[i] = xs[i] * 0.5
""",
        "halve()",
    ),
    "inference": (
        """
layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
model, x = nn.TransformerEncoder(layer, 2), torch.randn(N // 32 // 900, 32, 64)
""",
        "with torch.no_grad():\n    score = model(x).mean()",
    ),
    "training, large activations": (
        """
model, x, y = layers(64, 8), torch.randn(N // 1024, 64), torch.randint(64, (N // 1024,))
optimiser = torch.optim.AdamW(model.parameters())
""",
        STEPS,
    ),
    "training, checkpointed blocks": (
        """
from torch.utils.checkpoint import checkpoint
class Net(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x
model = Net(
    nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 16))
    for _ in range(8)
)
x, y = torch.randn(N // 512, 16), torch.randint(16, (N // 512,))
optimiser = torch.optim.SGD(model.parameters(), 1e-2)
""",
        STEPS,
    ),
    "training, large model, Adam": (
        LARGE_MODEL + "optimiser = torch.optim.Adam(model.parameters(), 1e-4)",
        STEPS,
    ),
    "training, zero_grad after forward": (
        LARGE_MODEL + "optimiser = torch.optim.SGD(model.parameters(), 1e-2)",
        """
for step in range(3):
    loss = F.cross_entropy(model(x), y)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
""",
    ),
    "gradient accumulation": (
        LARGE_MODEL + "optimiser = torch.optim.SGD(model.parameters(), 1e-2)",
        """
optimiser.zero_grad()
for micro_batch in range(4):
    (F.cross_entropy(model(x), y) / 4).backward()
optimiser.step()
""",
    ),
}


def resident_megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def measure(name: str, megabytes: int) -> tuple[float, list[float], str]:
    """Eager's peak, that of each stage, and what served the last run."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def peak(cell: str) -> float:
        before = resident_megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's own peak
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(cell).raise_error()
        return resident_megabytes("VmHWM") - before

    setup, cell = CELLS[name]
    for source in (PRELUDE, f"N = {megabytes * 250_000}", setup, cell):
        peak(source)
    eager, magic = peak(cell), f"%%magpy --quiet\n{cell}"
    peaks = [peak(magic), peak(magic)]
    magpy_nb.wait()
    peaks.append(peak(magic))
    magpy_nb.wait()  # Backward graphs are asked for by compiled code.
    peaks[-1] = max(peaks[-1], peak(magic))
    hits = magpy_nb.stats().hits
    peaks.append(peak(magic))
    stats = magpy_nb.stats()
    states = stats.to_frame("graphs").state.tolist()
    return eager, peaks, f"{stats.hits - hits} hits, {states.count('compiled')} of {len(states)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="NAME", help="a pattern for the cells to run")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    # Freed tensors go back to the system at once, so resident memory is what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    context, failures = multiprocessing.get_context("spawn"), 0
    columns = "".join(f"{title:>11}" for title in ("eager", "limit", *STAGES))
    print(f"{'Peak MB':34}{'size':>5}{columns}  last run, compiled graphs")
    for megabytes in arguments.megabytes:
        for name in filter(re.compile(arguments.k).search, CELLS):
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
                os.environ["MAGPY_CACHE_DIR"] = folder
                eager, peaks, served = pool.submit(measure, name, megabytes).result()
            limit = FACTOR * eager + SLACK_MB
            failures += max(peaks) > limit
            figures = "".join(f"{figure:11.0f}" for figure in (eager, limit, *peaks))
            verdict = "  OVER" if max(peaks) > limit else ""
            print(f"{name:34}{megabytes:5}{figures}  {served}{verdict}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
