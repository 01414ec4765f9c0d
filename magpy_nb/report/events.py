"""The event log: what the JIT did, in text and numbers only, and bounded in size."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from magpy_nb.ir.reasons import Cause, Origin, Reason

MAX_EVENTS = 1000
MAX_SAMPLES = 400


class Times(NamedTuple):
    """Seconds. Guards include those that failed, and capture is the monitor's own work."""

    guards: float = 0.0
    graph: float = 0.0
    effects: float = 0.0
    capture: float = 0.0
    # Against plain Python, on the hits for which that has been timed.
    saved: float = 0.0

    def plus(self, other: Times, sign: int = 1) -> Times:
        return Times(*(own + sign * more for own, more in zip(self, other, strict=True)))


class Sample(NamedTuple):
    """One run of a region."""

    run: int
    seconds: float
    is_compiled: bool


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
    saved_seconds: float = 0.0
    # The hits that `saved_seconds` is of, their time, and those that were held against bare ops.
    timed_hits: int = 0
    timed_seconds: float = 0.0
    bounded_hits: int = 0
    timing_runs: int = 0  # that were left to plain Python, to time it
    # What one whole run takes without the JIT, once that is known.
    baseline_seconds: float | None = None
    graph_keys: frozenset[str] = frozenset()  # of all that its records have held
    # Where the log has those breaks of its latest capture that no record ends at.
    unrecorded_breaks: frozenset[int] = frozenset()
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
        return Times(guards, graph, effects, self.capture_seconds, self.saved_seconds)

    def _divided(self, seconds: float) -> tuple[float, ...]:
        rest = seconds - sum(self._parts)
        return tuple(p + rest * share for p, share in zip(self._parts, self._shares, strict=True))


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
    timing_runs: int
    times: Times
    speed_up: SpeedUp | None
    is_compiled: bool
    # Where the graphs that it captured are in the log.
    graphs: slice


class SpeedUp(NamedTuple):
    ratio: float
    # Whether most of it is against a graph's bare ops, which plain Python only adds to.
    is_lower_bound: bool


@dataclass(slots=True)
class EventLog:
    hits: int = 0
    misses: int = 0
    # For the compiler, under `--wait`.
    waited_seconds: float = 0.0
    # Of all cells, and of the JIT's parts within them.
    cell_seconds: float = 0.0
    cell_jit_seconds: float = 0.0
    regions: list[RegionLog] = field(default_factory=list)
    graphs: list[GraphLog] = field(default_factory=list)
    # One for each place, in the order found; and how long Python has run there between graphs.
    breaks: list[Cause] = field(default_factory=list)
    break_seconds: list[float] = field(default_factory=list)
    break_counts: list[int] = field(default_factory=list)  # of the captures and replays that met it
    recent_misses: deque[Miss] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    cells: deque[CellRun] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    _break_places: dict[tuple[Reason, str, object], int] = field(default_factory=dict)

    def note_break(self, cause: Cause, source: object) -> int:
        """Return where it is in the log. A re-run cell has a new file name, and the same source."""
        place = cause.reason, cause.detail, source
        if place not in self._break_places:
            self._break_places[place] = len(self.breaks)
            self.break_seconds.append(0.0)
            self.break_counts.append(0)
            self.breaks.append(cause)
        self.break_counts[self._break_places[place]] += 1
        return self._break_places[place]

    @property
    def compiles(self) -> int:
        return sum(graph.compiles for graph in self.graphs)

    @property
    def loads(self) -> int:
        return sum(graph.loads for graph in self.graphs)
