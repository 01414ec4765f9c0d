"""Speed once compiling has ended.

Each model or workload has a process, and they all compile at once. Then one at a time is timed,
with its engines taking turns. Kernels are tuned one at a time too.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import math
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cells
import torch
from cells import EAGER, ENGINES, PEERS, TRAINING, Run
from models.families import FULL_SIZE
from torch.utils._pytree import tree_leaves

import magpy_nb
from magpy_nb.ir.reasons import Reason

BATCHES = (1, 16)
# A model's calls are single steps, and a CUDA graph comes only after the check of its code.
WARM_RUNS, WARM_CALLS = 3, 16
ROUNDS, ROUND_SECONDS = 5, 0.02
NO_TIME = "no time was left to compile it"

# For each engine: seconds, or why there are none.
Row = dict[str, float | str]


class OutOfTime(BaseException):
    """No compiler takes this for an error of its own."""


def serve(name: str, device: torch.device, ready_by: float, tuning: Any, pipe: Connection) -> None:
    """It says when it is ready, waits for its turn, and then sends each row."""
    torch.manual_seed(0)
    cells.make_current(device)
    _tune_under(tuning)
    rows: dict[str, Row] = {}
    ready: dict[str, dict[str, Run]] = {}
    notes: dict[str, dict[str, str]] = {}
    wanted: dict[str, torch.Tensor] = {}
    with contextlib.redirect_stdout(io.StringIO()):
        runs = list(_runs(name, device))
        for row, engine, _ in runs:
            rows.setdefault(row, {})[engine] = NO_TIME
        with _within(ready_by - time.time()):
            for row, engine, make in runs:
                try:
                    run, count = make(), WARM_RUNS if name in TRAINING else WARM_CALLS
                    graphs = len(magpy_nb.stats()._log.graphs)
                    result = _warm_up(run, engine, count)
                    if note := _shortfall(magpy_nb.stats()._log.graphs[graphs:]):
                        notes.setdefault(row, {})[engine] = note
                    _check(result, wanted.setdefault(row, result))
                    ready.setdefault(row, {})[engine] = run
                except Exception as error:
                    rows[row][engine] = repr(error)[:200]
        pipe.send(None)
        pipe.recv()
        for row, times in rows.items():
            pipe.send((row, times | _timed(ready.get(row, {}), device), notes.get(row, {})))
    pipe.send(None)


def _runs(name: str, device: torch.device) -> Iterator[tuple[str, str, Callable[[], Run]]]:
    """Those that take no compiler come first, and then each batch under all the others."""
    if name in TRAINING:
        for engine, wrap in ENGINES.items():
            yield (
                name,
                engine,
                functools.partial(cells.training_run, name, device, wrap, engine in PEERS),
            )
        return
    family = FULL_SIZE[name]
    model = family.make().to(device).eval()
    batches = {
        batch: {key: x.to(device) for key, x in family.make_inputs(batch, family.size).items()}
        for batch in BATCHES
    }
    for engines in list(ENGINES)[:2], list(ENGINES)[2:]:
        for batch, inputs in batches.items():
            for engine in engines:
                make = functools.partial(cells.model_run, model, inputs, ENGINES[engine])
                yield f"{name} x{batch}", engine, make


def _warm_up(run: Run, engine: str, times: int) -> torch.Tensor:
    """Returns the first result of its last run."""
    hits = magpy_nb.stats().hits
    for _ in range(times):
        result = run()
    if engine not in (EAGER, *PEERS) and magpy_nb.stats().hits == hits:
        raise ValueError("it had no hit")
    return torch.as_tensor(tree_leaves(result)[0]).detach().float().clone()


def _shortfall(graphs: list[Any]) -> str:
    """Why the latest graph has no CUDA graph, or is left to cuDNN. Any other lack of code fails."""
    for graph in graphs:
        if graph.cause is not None and graph.cause.reason is not Reason.CUDNN:
            raise ValueError(f"a graph runs uncompiled: {graph.cause.message}")
    if not graphs or not (cause := graphs[-1].cause or graphs[-1].schedule_cause):
        return ""
    return cause.message if graphs[-1].cause else re.sub(r"[\d,]+ MB of", "too much", cause.detail)


def _check(got: torch.Tensor, eager: torch.Tensor) -> None:
    if not float((got - eager).abs().max()) <= 0.05 * float(eager.abs().max()) + 0.01:
        raise ValueError("its result is not eager's")


def _timed(runs: dict[str, Run], device: torch.device) -> Row:
    if EAGER not in runs:
        return {}
    repeats = math.ceil(ROUND_SECONDS / seconds_of(runs[EAGER], 1, device))
    times: dict[str, list[float]] = {engine: [] for engine in runs}
    errors: Row = {}
    for _, engine in itertools.product(range(ROUNDS), runs):
        try:
            times[engine].append(seconds_of(runs[engine], repeats, device))
        except Exception as error:
            errors[engine] = repr(error)[:200]
    return {engine: errors.get(engine) or statistics.median(times[engine]) for engine in runs}


def seconds_of(run: Run, repeats: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def _tune_under(lock: Any) -> None:
    """The peers time their kernels' block sizes, which needs the GPU to themselves."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    bench = CachingAutotuner.bench

    def bench_alone(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return bench(*args, **kwargs)

    CachingAutotuner.bench = bench_alone


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        with contextlib.suppress(OutOfTime):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
