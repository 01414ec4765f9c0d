"""When the compile worker may run. It is free while there are cores to spare."""

from __future__ import annotations

from typing import NamedTuple

from magpy_nb.policy.account import SAVINGS_SHARE, SHARE, SessionAccount

# The CPU time of a typical compile.
COMPILE_SECONDS = 15.0
# Work that has gone on this long is likely to go on as long again. A third of that, which is a
# modest gain, repays a compile.
PATIENCE_SECONDS = 3 * COMPILE_SECONDS
# The kernel is idle if it uses less of a core than this.
IDLE_LOAD = 0.25
# Two virtual cores often share one real one. So the last that is free may still cost the kernel
# this much of its time, which no counter shows.
NEIGHBOUR_COST = 0.3


class Reading(NamedTuple):
    """Running totals of the kernel's process, in seconds."""

    wall: float
    cpu: float
    # That its threads had to wait for a core, or that it took longer for having lent one.
    delay: float
    # In graphs that have lent a core, whose loss is measured.
    lending: float = 0.0


class Pacer:
    def __init__(self, cores: int) -> None:
        self._last = Reading(0.0, 0.0, 0.0)
        self.is_held, self._held_seconds, self._cores = False, 0.0, cores
        # How long this compile has run beside a busy kernel, and what that has cost the kernel.
        self._run_seconds = self._cost_seconds = 0.0

    def begin(self, now: Reading) -> None:
        """The worker is not to blame for earlier delays, and a pause ends a stretch of work."""
        if now.cpu - self._last.cpu < IDLE_LOAD * (now.wall - self._last.wall):
            self._held_seconds = 0.0
        self._last, self._run_seconds, self._cost_seconds = now, 0.0, 0.0

    def admits(self, before: Reading, now: Reading) -> bool:
        """Whether a compile may begin with no spare in the account, and not be held at once."""
        self.begin(before)
        self._last = now
        wall, cpu = now.wall - before.wall, now.cpu - before.cpu
        if cpu < IDLE_LOAD * wall or self._has_free_cores(wall, cpu):
            return True
        self._held_seconds += wall
        return not self._is_patient

    def holds(self, account: SessionAccount, is_awaited: bool, now: Reading) -> bool:
        """Whether the worker is to be held until the next reading."""
        wall, cpu, delay, lending = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        has_free_cores = self._has_free_cores(wall, cpu)
        if not has_free_cores:
            delay = max(delay, NEIGHBOUR_COST * (wall - lending))
        is_idle = cpu < IDLE_LOAD * wall
        if not (self.is_held or is_idle):
            account.worker_seconds += min(delay, wall)
            self._run_seconds += wall
            self._cost_seconds += min(delay, wall)
        # With free cores a delay is seldom the worker's doing, so it needs no savings to go on.
        is_funded = account.is_solvent if has_free_cores else account.has_spare
        if is_awaited or is_idle:
            self.is_held, self._held_seconds = False, 0.0
        elif self.is_held:
            self._held_seconds += wall
            may_go_on = has_free_cores or self._can_finish(account)
            self.is_held = self._is_patient and not (may_go_on and is_funded(now.wall))
        elif self._is_patient and delay > SHARE * wall:
            account.add(-min(delay, wall), now.wall)  # It takes one core at most.
            self.is_held = not is_funded(now.wall)
        return self.is_held

    def _can_finish(self, account: SessionAccount) -> bool:
        """On savings, at its cost so far. A compile that the work doesn't outlast gains nothing."""
        left = account.saved_seconds - account.one_off_seconds - account.worker_seconds
        cost = COMPILE_SECONDS * self._cost_seconds / (self._run_seconds or 1)
        return SAVINGS_SHARE * left >= cost

    def _has_free_cores(self, wall: float, cpu: float) -> bool:
        return cpu <= (self._cores - 2) * wall

    @property
    def _is_patient(self) -> bool:
        return self._held_seconds < PATIENCE_SECONDS
