"""The turns that a record's trials have timed, and what the statistics make of a verdict."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence

from magpy_nb.policy.trials import BURST_TURNS, MAX_PAIRS, Verdict
from magpy_nb.report.gains import TOLERANCE, Timing

ROUND_TURNS = MAX_PAIRS * BURST_TURNS


class TimedTurns:
    """The latest few, in seconds for one turn."""

    def __init__(self, is_whole: bool, do_sizes_vary: bool, is_on_gpu: bool) -> None:
        self._is_steady = is_whole and not (do_sizes_vary or is_on_gpu)
        self._do_sizes_vary, self._is_on_gpu = do_sizes_vary, is_on_gpu
        self._plain: deque[float] = deque(maxlen=ROUND_TURNS if do_sizes_vary else MAX_PAIRS)
        self._jitted: deque[tuple[float, float, float]] = deque(maxlen=self._plain.maxlen)

    def note_plain(self, seconds: float) -> None:
        self._plain.append(seconds)

    def note_jitted(self, seconds: float, own_hit: float, inner_hits: float) -> None:
        self._jitted.append((seconds, seconds - own_hit, inner_hits))

    def conclude(self, verdict: Verdict) -> Timing | None:
        """None if other regions hit within the turns, since their savings would count twice."""
        turns, self._jitted = self._jitted, deque(maxlen=self._plain.maxlen)
        if not (turns and self._plain) or (self._do_sizes_vary and self._is_on_gpu):
            return None
        wholes, outside, inner = zip(*turns, strict=True)
        jit, plain, around = verdict.jit, verdict.plain, statistics.median(outside)
        if statistics.median(inner) > TOLERANCE * jit:
            return None
        if self._is_steady:  # Changing ways slows most of a round's turns, and plain ones the most.
            jit, plain, around = min(wholes), min(self._plain), min(outside)
        hit, doubt = max(jit - around, 0.0), verdict.doubt
        if self._do_sizes_vary:  # The two ways have met other sizes, so a loss is in doubt too.
            doubt = 2 * math.hypot(_standard_error(wholes), _standard_error(self._plain))
        return Timing(plain - jit, doubt, hit, self._do_sizes_vary, self._is_on_gpu)


def _standard_error(seconds: Sequence[float]) -> float:
    mean = statistics.fmean(seconds)
    return math.hypot(*(one - mean for one in seconds)) / len(seconds)
