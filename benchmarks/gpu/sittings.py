"""A sitting: a fresh process, empty caches, default options, and the cell again and again."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from multiprocessing.connection import Connection

import cells
import torch
from steady import seconds_of

import magpy_nb


def serve(name: str, device: torch.device, is_ours: bool, pipe: Connection) -> None:
    """It is sent the seconds that eager is to run for, or the runs that ours is to make."""
    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(io.StringIO()):
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, MAGPY_CACHE_DIR=cache)
        cells.make_current(device)
        wrap = magpy_nb.compile if is_ours else cells.ENGINES[cells.EAGER]
        run, times = cells.training_run(name, device, wrap), list[float]()
        pipe.send(None)
        amount = pipe.recv()
        while (len(times) if is_ours else sum(times)) < amount:
            times.append(seconds_of(run, 1, device))
        pipe.send(times)


def gains(eager: list[float], ours: list[float]) -> list[float]:
    """Over the first run, the first third, the whole, and its last fifth."""
    count = len(eager)
    parts = slice(1), slice(max(count // 3, 1)), slice(count), slice(int(count * 0.8), count)
    return [sum(eager[part]) / sum(ours[part]) for part in parts]
