"""Generates the code of many recordings, in parallel processes. For `save` and `replay`."""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import torch

from magpy_nb.builds.export import ExportedCode, Lister, Request, check_target
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.tools.command import whole_number
from magpy_nb.tools.recordings import Recording

# Each process takes about half a gigabyte.
MAX_DEFAULT_JOBS = 8
DEFAULT_SECONDS = 600
MAX_SECONDS = 2**31 - 1
DIGEST_LENGTH = 12


class NotGenerated(Exception):
    """Nothing is known about the graph's code."""


class Crashed(NotGenerated):
    """A pass raised, or the process ended or ran out of time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=whole_number(1),
        default=min(_usable_cores(), MAX_DEFAULT_JOBS),
        metavar="N",
        help="processes that generate code (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=whole_number(1),
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="the most that one graph's code may take (default: %(default)s)",
    )


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def environment() -> dict[str, str]:
    """What generated code depends on, besides the graph and its settings."""
    try:
        ours = importlib.metadata.version("magpy_nb")
    except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
        ours = "unknown"
    return {
        "magpy_nb": ours,
        "torch": str(torch.__version__),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": str(os.cpu_count()),
    }


class Generators:
    """Processes for a `with` block. Leaving it ends them at once."""

    def __init__(self, jobs: int, limit_seconds: int) -> None:
        self._threads = ThreadPoolExecutor(jobs, "magpy listing")
        self._limit_seconds = min(limit_seconds, MAX_SECONDS)
        self._environment = environment()
        self._listers: dict[int, Lister] = {}  # by thread
        self._lock = threading.Lock()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
            for lister in self._listers.values():
                lister.stop()
        self._threads.shutdown(cancel_futures=True)
        for lister in self._listers.values():
            lister.close()

    def lower(self, recordings: Sequence[Recording]) -> Iterator[Recording | NotGenerated]:
        """Each with today's code, in their order."""
        return self._threads.map(self._lower, recordings)

    def _lower(self, recording: Recording) -> Recording | NotGenerated:
        graph, settings = recording.graph, recording.settings
        request = Request(graph, False, True, self._limit_seconds)
        try:
            check_target(graph, settings.target)
            answer = self._lister(settings.target).ask(request)
        except (ImportError, OSError, ValueError) as error:
            return NotGenerated(str(error))
        except RuntimeError as error:
            return Crashed(str(error))
        if isinstance(answer, Cause) and answer.reason is Reason.FAULT:
            return Crashed(answer.message)
        recording = replace(recording, environment=self._environment)
        if isinstance(answer, Cause):
            return replace(recording, code=(), no_code=answer.message, passes=())
        return replace(recording, code=tuple(answer.parts), no_code=None, passes=_passes(answer))

    def _lister(self, target: str) -> Lister:
        thread = threading.get_ident()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("it was stopped")
            lister = self._listers.get(thread)
            if lister is None or lister.target != target or not lister.is_running:
                if lister is not None:
                    lister.close()
                self._listers[thread] = Lister(target)
            return self._listers[thread]


def _passes(listing: ExportedCode) -> tuple[tuple[str, str], ...]:
    return tuple(
        (step, hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH])
        for step, text in listing.versions
    )
