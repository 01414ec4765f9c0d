"""Finds out what one of our sides really runs."""

from __future__ import annotations

from typing import NamedTuple

import magpy_nb
from magpy_nb.backends import run_log
from magpy_nb.tools.bench.workload import Call
from magpy_nb.tools.command import counted

COMPILED, PARTLY, UNCOMPILED, PLAIN = "compiled", "partly compiled", "uncompiled", "plain Python"


class Observed(NamedTuple):
    """What one call went through."""

    hits: int
    misses: int
    log: run_log.RunLog


def watch(call: Call) -> Observed:
    before = magpy_nb.stats()
    with run_log.opened() as log:
        call()
    after = magpy_nb.stats()
    return Observed(after.hits - before.hits, after.misses - before.misses, log)


def judge(seen: Observed) -> tuple[str, list[str]]:
    """How a side of ours ran, and what held it back."""
    stats = magpy_nb.stats()
    regions, graphs = stats.to_frame("regions"), stats.to_frame("graphs")
    notes = [f"plain Python: {reason}" for reason in dict.fromkeys(regions["reason"]) if reason]
    if stats.breaks:
        first = stats.to_frame("breaks").iloc[0]
        notes.append(
            f"{counted(stats.breaks, 'break')}; at line {first['line']}, {first['reason']}"
        )
    if seen.misses:
        notes.append(f"it keeps missing: {stats.to_frame('misses')['explanation'].iloc[-1]}")
    declined = graphs[graphs["state"] == "uncompiled"]
    notes += [f"a graph is uncompiled: {reason}" for reason in dict.fromkeys(declined["reason"])]
    if seen.log.uncompiled_backwards:
        stages = counted(seen.log.uncompiled_backwards, "backward graph")
        notes.append(f"{stages} ran uncompiled: that was faster, or there is no code")
    if not seen.hits or graphs.empty:
        return PLAIN, notes or ["no tensor work was replayed"]
    if not (graphs["state"] == "compiled").any():
        return UNCOMPILED, notes
    return PARTLY if notes else COMPILED, notes
