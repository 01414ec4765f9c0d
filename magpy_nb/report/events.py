"""The event log: what the JIT did, in text and numbers only, and bounded in size."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from magpy_nb.ir.reasons import Cause, Origin, Reason
from magpy_nb.policy.account import SessionAccount
from magpy_nb.report.gains import Gain, Timing

MAX_EVENTS = 1000
MAX_SAMPLES = 400


class Times(NamedTuple):
    """Seconds. Guards include those that failed, and capture is the monitor's own work."""

    guards: float = 0.0
    graph: float = 0.0
    effects: float = 0.0
    capture: float = 0.0

    def plus(self, other: Times, sign: int = 1) -> Times:
        return Times(*(own + sign * more for own, more in zip(self, other, strict=True)))


class Tier(enum.IntEnum):
    """What runs a piece of code, with the slowest first."""

    PYTHON = 0
    OPS = 1  # its graph, as it was written
    KERNELS = 2  # a schedule of eager's kernels
    FUSED = 3  # a backend's code


class Sample(NamedTuple):
    """One run of a region."""

    run: int
    seconds: float
    tier: Tier


@dataclass(slots=True)
class RegionLog:
    kind: str  # "call", "statements" or "loop"
    origin: Origin
    hits: int = 0
    misses: int = 0
    records: int = 0
    capture_seconds: float = 0.0
    replay_seconds: float = 0.0
    compile_seconds: float = 0.0
    miss_seconds: float = 0.0  # in guards that failed
    plain_seconds: float = 0.0  # in plain Python, when it was given up and still watched
    timing_runs: int = 0  # that were left to plain Python, to time it
    # What the work of one hit takes without the JIT, once that is known.
    baseline_seconds: float | None = None
    graph_keys: frozenset[str] = frozenset()  # of all that its records have held
    # Why it runs as plain Python, if it does.
    gave_up: Cause | None = None
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))
    # A few replays are timed in three parts. Each stands for those up to the next.
    _parts: tuple[float, ...] = (0.0, 0.0, 0.0)
    _shares: tuple[float, ...] = (0.0, 1.0, 0.0)

    def divide_replays(self, guards: float, graph: float, effects: float) -> None:
        """For the latest replay. Earlier ones stay as divided, since cells have counted them."""
        latest = guards, graph, effects
        if (whole := sum(latest)) > 0:
            earlier = self._divided(self.replay_seconds - whole)
            self._parts = tuple(old + new for old, new in zip(earlier, latest, strict=True))
            self._shares = guards / whole, graph / whole, effects / whole

    @property
    def times(self) -> Times:
        guards, graph, effects = self._divided(self.replay_seconds)
        guards += self.miss_seconds
        return Times(guards, graph, effects, self.capture_seconds)

    def _divided(self, seconds: float) -> tuple[float, ...]:
        rest = seconds - sum(self._parts)
        return tuple(p + rest * share for p, share in zip(self._parts, self._shares, strict=True))


@dataclass(slots=True, eq=False)
class RecordLog:
    """One record. A capture that has breaks and no record gets one too, which never hits."""

    region: RegionLog
    origin: Origin
    starts_region: bool = False
    # The user's lines that its ops come from, and those that call them.
    lines: frozenset[Origin] = frozenset()
    # Where the log has the breaks that a run meets, if it captures or replays this record.
    breaks: frozenset[int] = frozenset()
    hits: int = 0
    seconds: float = 0.0
    tier: Tier = Tier.OPS
    timing: Timing | None = None


@dataclass(frozen=True, slots=True)
class Miss:
    origin: Origin
    explanation: str


@dataclass(slots=True)
class GraphLog:
    """One graph under one backend."""

    key: str
    origin: Origin
    operations: int
    backend: str
    state: str = "captured"  # then "compiling", and "compiled" or "uncompiled"
    compile_seconds: float = 0.0
    # Why it is "uncompiled".
    cause: Cause | None = None
    verified: int = 0  # runs of its compiled code that were checked, and right
    # Of it and its variants: how many were compiled, and how many were found on disk.
    compiles: int = 0
    loads: int = 0
    # The deaths of the worker after which it was tried again.
    setbacks: tuple[Cause, ...] = ()
    # Why its code is not kept on disk.
    cache_problem: str = ""
    # Why the code of some backward passes through its results has been dropped.
    backward_causes: tuple[Cause, ...] = ()
    # How many schedules it has, which on a GPU are CUDA graphs, and why it last got none.
    schedules: int = 0
    schedule_cause: Cause | None = None
    has_scheduled_update: bool = False  # for the runs that no such schedule serves

    @property
    def notes(self) -> list[str]:
        """What went wrong without leaving it uncompiled."""
        notes = [f"tried again: {cause.message}" for cause in dict.fromkeys(self.setbacks)]
        notes += [f"backward pass uncompiled: {cause.message}" for cause in self.backward_causes]
        return notes + [f"not kept on disk: {self.cache_problem}"] * bool(self.cache_problem)


@dataclass(frozen=True, slots=True)
class CellRun:
    label: str
    # The same for each run of the same text.
    identity: int
    seconds: float
    hits: int
    misses: int
    breaks: int
    times: Times
    gain: Gain
    tier: Tier  # of most of its time in hits
    # Where the graphs that it captured are in the log.
    graphs: slice


class Use(NamedTuple):
    """What one record did in one run of a cell."""

    record: RecordLog
    hits: int
    seconds: float
    tier: Tier


@dataclass(frozen=True, slots=True)
class Profile:
    """The latest run of a cell, with what is known of its lines."""

    filename: str
    run: CellRun
    uses: list[Use]
    misses: list[Miss]
    breaks: dict[int, float]  # by where the log has each: the seconds that it has cost
    given_up: list[tuple[Origin, Cause]]


@dataclass(slots=True)
class EventLog:
    account: SessionAccount = field(default_factory=lambda: SessionAccount(0.0))
    hits: int = 0
    misses: int = 0
    # For the compiler, under `--wait`.
    waited_seconds: float = 0.0
    # Of all finished cells.
    cell_seconds: float = 0.0
    cell_graph_seconds: float = 0.0
    cell_gain: Gain = field(default_factory=Gain)
    regions: list[RegionLog] = field(default_factory=list)
    records: list[RecordLog] = field(default_factory=list)
    graphs: list[GraphLog] = field(default_factory=list)
    # One for each place, in the order found; and how long Python has run there between graphs.
    breaks: list[Cause] = field(default_factory=list)
    break_seconds: list[float] = field(default_factory=list)
    # Those that cells have met, and no cell has in its latest run.
    mended_breaks: set[int] = field(default_factory=set)
    recent_misses: deque[Miss] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    cells: deque[CellRun] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    # By the front end's name for a cell, or else by its text. The latest comes last.
    profiles: dict[str, Profile] = field(default_factory=dict)
    _break_places: dict[tuple[Reason, str, object], int] = field(default_factory=dict)

    def note_break(self, cause: Cause, source: object) -> int:
        """Return where it is in the log. A re-run cell has a new file name, and the same source."""
        place = cause.reason, cause.detail, source
        index = self._break_places.setdefault(place, len(self.breaks))
        if index == len(self.breaks):
            self.break_seconds.append(0.0)
            self.breaks.append(cause)
        elif cause.first or not self.breaks[index].first:  # It may have begun past its first cause.
            self.breaks[index] = cause
        self.mended_breaks.discard(index)
        return index

    def note_profile(self, cell: str, profile: Profile) -> None:
        earlier = self.profiles.pop(cell, profile)
        self.profiles[cell] = profile
        if gone := earlier.breaks.keys() - profile.breaks.keys():
            self.mended_breaks |= gone.difference(*(one.breaks for one in self.profiles.values()))
        self.mended_breaks.difference_update(profile.breaks)

    @property
    def compiles(self) -> int:
        return sum(graph.compiles for graph in self.graphs)

    @property
    def loads(self) -> int:
        return sum(graph.loads for graph in self.graphs)
