"""What the captures from one place teach the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from magpy_nb import collector
from magpy_nb.capture.state.glimpses import Glimpses
from magpy_nb.policy.quota import FREE_CAPTURES
from magpy_nb.policy.widening import (
    ALIASES,
    MAX_REMEMBERED,
    NUMBERS,
    PATHS,
    SIZES,
    Observations,
    widens,
)


class Paths:
    """Those that the captures from one place have taken. A path is a list of numbers."""

    def __init__(self, wild_recursions: set[Any]) -> None:
        self._taken: dict[Any, list[list[int]]] = {}
        # Routines. All places share this, since each level of a recursion would find the same.
        self.wild_recursions = wild_recursions
        self._before_a_pass: set[Any] = set()
        self.is_accounted = False

    def start(self, key: Any) -> list[int] | None:
        """A new path, to be filled in. None if there have been too many."""
        taken = self._taken.setdefault(key, [])
        if self._are_many(key):
            return None
        del taken[:-MAX_REMEMBERED]
        taken.append([])
        return taken[-1]

    def forget(self) -> None:
        """All but what has led to a cut."""
        self._taken = {key: taken for key, taken in self._taken.items() if self._are_many(key)}

    def note_backward(self, followed: Iterable[list[int]]) -> None:
        """A backward pass is in one graph with these paths."""
        ids = set(map(id, followed))
        self._before_a_pass |= {key for key, seen in self._taken.items() if id(seen[-1]) in ids}

    def _are_many(self, key: Any) -> bool:
        """A rolled loop leaves its backward pass to eager, so each length is worth a record."""
        paths = {tuple(path) for path in self._taken[key] if any(path)}
        longest = max(paths, key=len, default=())
        are_lengths = key in self._before_a_pass and all(p == longest[: len(p)] for p in paths)
        if not are_lengths:
            return widens(paths, PATHS)
        # With no account to earn more captures, the last free one is left for rolling it.
        return not self.is_accounted and len(paths) + 1 >= FREE_CAPTURES


class Feedback:
    """What earlier captures from the same place have shown."""

    def __init__(self, wild_recursions: set[Any], prompt_outputs: set[tuple[Any, int]]) -> None:
        self.paths = Paths(wild_recursions)
        # Instructions whose output is left to Python. All places share this, since a trace that
        # starts after one of them would only find the next.
        self.prompt_outputs = prompt_outputs
        # The values that were seen at the end of each path of reads.
        self.values = Observations()
        # Instructions, as (routine, index).
        self.unstable_branches: set[tuple[Any, int]] = set()
        self.raising: Counter[tuple[Any, int]] = Counter()
        self.warning_places: set[tuple[Any, int]] = set()
        # How often another thread has changed what a capture had read.
        self.races = 0
        # The headers of loops that could not be unrolled.
        self.rolled_loops: set[tuple[Any, int]] = set()
        # Blocks that turned out to hold a cut, so that no trace can cover them.
        self.split_blocks: set[tuple[Any, int]] = set()
        # Whether a custom Function's `backward` could not be part of a graph.
        self.cuts_functions = False
        # If the history of a checkpointed block has outlived a trace: why.
        self.checkpoint_obstacle: str | None = None
        # Whether a history has outlived a trace that drew from a `torch.Generator`.
        self.cuts_generators = False
        # Why traces have ended inside a transform, by the place of its call.
        self.transform_obstacles: dict[Any, list[str]] = {}
        # How tensors have been repeated in sequences, and whether the code could tell.
        self.repeats: set[tuple[int, ...]] = set()
        self.needs_identities = False
        # Whether something that was read shared its memory with something that was written.
        self.has_aliases = False
        # The sizes and strides that were seen of the tensor at the end of each path of reads.
        self.layouts = Observations()
        self.glimpses = Glimpses()
        # The instructions that have met a name whose lazy import had yet to run.
        self.lazy_imports: set[tuple[Any, int]] = set()
        self.uncaptured_misses = 0
        # Whether sizes are symbolic from the start, never, or else once they have changed.
        self.dynamic: bool | None = None
        # Whether a backend has turned down a graph with symbolic sizes.
        self.needs_fixed_sizes = False
        # Instructions before which a trace ends, so that what it has dropped is freed.
        self.memory_exits: set[tuple[Any, int]] = set()
        self.has_doubted_drops = False
        # Under `fullgraph`, no trace ends for the sake of memory or output.
        self.wants_one_graph = False
        collector.leave_out(
            self, self.paths, self.values, self.layouts, self.glimpses, self.raising
        )

    @property
    def size_limit(self) -> int:
        """Misses that were not captured stand for observations."""
        return NUMBERS if self.uncaptured_misses > SIZES else SIZES

    @property
    def do_repeats_vary(self) -> bool:
        return widens(self.repeats, ALIASES)
