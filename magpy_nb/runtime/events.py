"""The event log: what the JIT did, in text and numbers only, and bounded in size."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from magpy_nb.trace.reasons import Cause, Origin

MAX_EVENTS = 1000


@dataclass(slots=True)
class RegionLog:
    kind: str  # "call", "statements" or "loop"
    origin: Origin
    hits: int = 0
    misses: int = 0
    records: int = 0
    capture_seconds: float = 0.0
    replay_seconds: float = 0.0
    # Why it runs as plain Python, if it does.
    gave_up: Cause | None = None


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


@dataclass(frozen=True, slots=True)
class CellRun:
    label: str
    seconds: float
    hits: int
    misses: int
    breaks: int


@dataclass(slots=True)
class EventLog:
    hits: int = 0
    misses: int = 0
    compiles: int = 0
    regions: list[RegionLog] = field(default_factory=list)
    graphs: list[GraphLog] = field(default_factory=list)
    # One for each place, in the order found.
    breaks: list[Cause] = field(default_factory=list)
    recent_misses: deque[Miss] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    cells: deque[CellRun] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
