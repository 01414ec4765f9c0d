"""What a record's work takes without the JIT, which the account holds each hit against."""

from __future__ import annotations

from dataclasses import dataclass

from magpy_nb.report.gains import MAX_DRIFT


@dataclass(frozen=True, slots=True)
class Baseline:
    seconds: float
    # Whether that is only the time of its graph's ops.
    is_lower_bound: bool
    # Of the replays that it was timed beside.
    replay_seconds: float = 0.0
    is_on_gpu: bool = False
    do_sizes_vary: bool = False
    # How much of a hit's saving may be chance. That pays for nothing.
    doubt: float = 0.0

    def credit(self, seconds: float) -> float:
        """What a hit that took this long on the host has surely saved."""
        plain, typical = self.seconds, self.replay_seconds
        if self.is_on_gpu:
            seconds = typical
        elif self.do_sizes_vary:
            if not typical / MAX_DRIFT <= seconds <= typical * MAX_DRIFT:
                return 0.0
            # A long hit may have been slowed by us, so it claims no more than a typical one.
            plain = seconds + (plain - typical) * min(seconds / typical, 1.0)
        else:  # A turn also holds what no hit does, such as a loader's next batch.
            seconds = max(seconds, typical)
        # A winner's slow hit is no cost of ours: what has slowed it would have slowed Python too.
        return max(plain - seconds - self.doubt, min(self.seconds - typical - self.doubt, 0.0))
