"""Marks the start and the end of a loop's first turn, which `policy.nesting` scouts."""

from __future__ import annotations

from time import perf_counter

from magpy_nb import _C
from magpy_nb.policy.nesting import Nesting
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point


def begin_region(nesting: Nesting, loops: list[Point], point: Point, options: Options) -> None:
    """`loops` are those of one frame whose first turns are under way, the outermost first."""
    while loops and (loops[-1].probe is point.probe or not loops[-1].encloses(point)):
        nesting.end_scouting(loops.pop().quota)
    if point.is_loop and point.turns == 1 and options.is_accounted:
        loops.append(point)
        nesting.begin_scouting(point.quota, perf_counter())
    _C.set_scouting(nesting.scouting_seconds(perf_counter()))


def end_frame(nesting: Nesting, loops: list[Point]) -> None:
    for loop in loops:
        nesting.end_scouting(loop.quota)
    _C.set_scouting(nesting.scouting_seconds(perf_counter()))
