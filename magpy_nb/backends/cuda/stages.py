"""Sorts a schedule's calls into runs that a CUDA graph can hold, and plain calls between them.

A plain call works on the CPU, takes a changing number, or reads values. It goes first where it can,
so that it splits no run.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.eager.hazards import is_attention
from magpy_nb.backends.eager.planning import last_uses, live_calls
from magpy_nb.ir.schedule import Call, Schedule

Stage = Call | list[Call]

_COPIES = ("aten::copy_", "aten::_to_copy")
# In place and on floats, these fail only for a number that overflows.
_ARITHMETIC = frozenset("add sub mul div addcmul addcdiv lerp".split())
_GENERATORS = -1  # among buffers, so that draws keep their order


def stages_of(schedule: Schedule, refused: Collection[Any]) -> list[Stage]:
    """`refused` are the ops that have turned out to wait for the device."""
    calls, seeds = live_calls(schedule), attention_seeds(schedule)
    on_cpu = {at for at, one in enumerate(schedule.buffers) if one.device.type == "cpu"} - seeds

    def is_plain(call: Call) -> bool:
        is_on_gpu = any(True for _ in call.buffers()) and on_cpu.isdisjoint(call.buffers())
        return call.needs_host or call.op in refused or not is_on_gpu

    first: list[Stage] = []
    rest: list[Call] = []
    touched: set[int] = set()
    for call in calls:
        used = {*call.buffers(), *[_GENERATORS] * call.is_random}
        is_on_host = on_cpu.issuperset(call.buffers()) or is_upload(call, schedule)
        if is_on_host and used.isdisjoint(touched):
            first.append(call)
        else:
            rest.append(call)
            touched |= used
    plain_buffers = (buffer for call in filter(is_plain, calls) for buffer in call.buffers())
    if not seeds.isdisjoint((*plain_buffers, *(view.buffer for view in schedule.outputs))):
        raise DeclinedError("only a part of its attention could be recorded")
    for are_plain, group in itertools.groupby(rest, is_plain):
        run = list(group)
        first += run if are_plain else [run]
    return first


def calls_in(stages: Sequence[Stage]) -> Iterator[Call]:
    for stage in stages:
        yield from stage if isinstance(stage, list) else (stage,)


def recorded_in(stages: Sequence[Stage]) -> Iterator[Call]:
    return calls_in([stage for stage in stages if isinstance(stage, list)])


def attention_seeds(schedule: Schedule) -> set[int]:
    """Torch may keep these on the CPU, but never within a CUDA graph."""
    calls = (call for call in schedule.calls if is_attention(call.op))
    made = (buffer for call in calls for buffer, _ in call.results)
    return {buffer for buffer in made if schedule.buffers[buffer].device.type == "cpu"}


def is_upload(call: Call, schedule: Schedule) -> bool:
    if call.op is None or call.op.name() not in _COPIES:
        return False
    target = call.results[0][0] if call.results else call.operands[0].buffer
    source = call.operands[-1].buffer
    return [schedule.buffers[one].device.type for one in (source, target)] == ["cpu", "cuda"]


def is_update(call: Call, schedule: Schedule) -> bool:
    """Whether it is arithmetic in place on the GPU, which can fail only for its numbers."""
    if call.op is None or call.results:
        return False
    return torch_compat.op_family(call.op).removeprefix("_foreach_") in _ARITHMETIC and all(
        view.dtype.is_floating_point and schedule.buffers[view.buffer].device.type == "cuda"
        for view in call.operands
    )


def written_too_early(stages: Sequence[Stage], schedule: Schedule) -> set[int]:
    """The buffers that have been written to by the time that the last call may fail."""
    fallible = (
        at
        for at, stage in enumerate(stages)
        if isinstance(stage, Call) and not is_update(stage, schedule)
    )
    early = stages[: max(fallible, default=-1) + 1]
    return {buffer for call in calls_in(early) for buffer in call.written}


def peak_bytes(stages: Sequence[Stage], schedule: Schedule, inputs: int) -> int:
    """The most that its own buffers take of the GPU at once."""
    calls, outputs = list(calls_in(stages)), [view.buffer for view in schedule.outputs]
    live: dict[int, int] = {}
    peak = 0
    for call, ended in zip(calls, last_uses(calls, outputs), strict=True):
        for at in call.buffers():
            buffer = schedule.buffers[at]
            if at >= inputs and at not in schedule.constants and buffer.device.type == "cuda":
                live[at] = buffer.size
        peak = max(peak, sum(live.values()))
        for at in ended:
            live.pop(at, None)
    return peak
