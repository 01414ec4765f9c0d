"""What magpy_nb itself costs: a hit, guards, a capture, loading, and a restart.

Each is measured in a process of its own. Exits with 1 if one misses its target.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROUNDS, HITS = 15, 1000
WORKLOADS = sorted(Path(__file__).with_name("workloads").glob("*.py"))


def report(name: str, seconds: float, limit: float, context: str) -> bool:
    unit, scale = ("s", 1) if limit >= 0.01 else ("us", 1e6)
    verdict = "" if seconds <= limit else "  MISSED"
    figures = f"{seconds * scale:8.3f} {unit:2} (at most {limit * scale:.3f})"
    print(f"{name:30} {figures}  {context}{verdict}", flush=True)
    return seconds <= limit


def in_turns(calls: int, *functions: Callable[[], Any]) -> list[float]:
    """The median time of one call of each."""
    rounds = [[timeit.timeit(one, number=calls) for one in functions] for _ in range(ROUNDS)]
    return [statistics.median(column) / calls for column in zip(*rounds, strict=True)]


def once(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def tiny_hit() -> bool:
    import magpy_nb

    def tiny(x: torch.Tensor) -> torch.Tensor:
        return x * 2 + 1

    x, ours, theirs = torch.randn(8), magpy_nb.compile(tiny, wait=True), torch.compile(tiny)
    ours(x), theirs(x)
    eager, hit, peer = in_turns(20_000, lambda: tiny(x), lambda: ours(x), lambda: theirs(x))
    stats = magpy_nb.stats()
    assert stats.hits == 20_000 * ROUNDS and set(stats.to_frame("graphs")["state"]) == {"compiled"}
    context = f"eager {eager * 1e6:.2f}, torch.compile {peer * 1e6:.2f}"
    return report("a hit on x * 2 + 1", hit, min(eager, peer / 2), context)


@torch.no_grad()
def bert() -> bool:
    from transformers import BertConfig, BertModel

    import magpy_nb

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = BertModel(BertConfig(vocab_size=1000, num_hidden_layers=12, **sizes)).eval()
    tokens = torch.randint(1000, (1, 32))
    model(tokens)

    def remembering(graph: Any, inputs: Any) -> Callable[..., Any]:
        """Leaves guards and effects as all that a hit does."""
        results = graph(*inputs)
        return lambda *_: results

    def capture(compile: Any, reset: Callable[[], None]) -> float:
        reset()
        return once(lambda: compile(model, backend="eager")(tokens))

    # Transformers has imported Dynamo. Each side still sets more up in a process's first capture.
    sides = (magpy_nb.compile, magpy_nb.reset), (torch.compile, torch.compiler.reset)
    first, *later = [[capture(*side) for side in sides] for _ in range(4)]
    medians = [statistics.median(column) for column in zip(*later, strict=True)]
    verdicts = [
        report(f"BERT: {which} capture", seconds, dynamo / 5, f"Dynamo {dynamo:.2f}")
        for which, (seconds, dynamo) in (("the first", first), ("a later", medians))
    ]

    magpy_nb.reset()
    ours = magpy_nb.compile(model, backend=remembering, wait=True)
    ours(tokens)
    # The model runs between the hits, and takes their data out of the CPU's caches as in real use.
    turns = [(once(lambda: model(tokens)), once(lambda: ours(tokens))) for _ in range(HITS)]
    assert magpy_nb.stats().hits == HITS and not magpy_nb.stats().breaks
    eager, hit = (statistics.median(column) for column in zip(*turns, strict=True))
    limit = max(100e-6, 0.02 * eager)
    verdicts.append(report("BERT: guards and effects", hit, limit, f"eager {eager * 1e6:.0f}"))
    (hit,) = in_turns(HITS, lambda: ours(tokens))
    verdicts.append(report("BERT: the same, back to back", hit, limit, ""))
    return all(verdicts)


def new_shell() -> Callable[[str], None]:
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run(source: str) -> None:
        with capture_output():
            shell.run_cell(source, store_history=True).raise_error()

    run("pass")
    return run


def load_ext() -> bool:
    run = new_shell()
    return report("%load_ext magpy_nb", once(lambda: run("%load_ext magpy_nb")), 0.3, "")


def run_until_compiled(workload: Path) -> float:
    """From the cell's start until it has ended, and all its graphs have their code."""
    setup, work = workload.read_text().split("# %% peer")[0].split("# %% run")
    run = new_shell()
    run(f"%load_ext magpy_nb\n{setup}")
    return once(lambda: (run(f"%%magpy{work}"), run("%magpy wait")))


def fill_cache(workload: Path) -> bool:
    return run_until_compiled(workload) > 0


def restart(workload: Path) -> bool:
    seconds = run_until_compiled(workload)
    import magpy_nb

    stats = magpy_nb.stats()
    loads = stats.to_frame("graphs")["loads"].sum()
    assert loads and stats.hits, stats
    context = f"{loads} loaded, {stats.compiles} compiled"
    return report(f"a restart: {workload.stem}", seconds, 5.0, context) and not stats.compiles


PARTS: dict[str, Callable[[], bool]] = {part.__name__: part for part in (tiny_hit, bert, load_ext)}
PARTS |= {
    f"{part.__name__}:{workload.stem}": partial(part, workload)
    for workload in WORKLOADS
    for part in (fill_cache, restart)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run this alone, in this process")
    if part := parser.parse_args().part:
        return int(not PARTS[part]())
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"MAGPY_CACHE_DIR": cache, "MAGPY_STRICT": "1"}
        settings.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        runs = [
            subprocess.run([sys.executable, __file__, "--part", name], env=settings, check=False)
            for name in PARTS
        ]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())
