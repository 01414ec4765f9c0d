"""`%magpy save`: the session's graphs, as recordings."""

from __future__ import annotations

import argparse
import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import magpy_nb
from magpy_nb.builds.export import own_target
from magpy_nb.tools import generating, recordings, storage
from magpy_nb.tools.command import FINE, FOUND, BadInput, Outcome, counted, shortened
from magpy_nb.tools.display import progress
from magpy_nb.tools.generating import Generators, NotGenerated
from magpy_nb.tools.recordings import Recording, Settings, tensors
from magpy_nb.tools.recordings.fields import FormatError

if TYPE_CHECKING:
    from magpy_nb.runtime.captured import CapturedGraph

MAX_SOURCE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="it is made if need be; other files stay")
    parser.add_argument(
        "--inputs",
        action="store_true",
        help="also save each graph's weights and data, as they are when it next runs",
    )
    parser.add_argument(
        "--no-code",
        action="store_true",
        help="don't generate code, which takes seconds for each graph and only replay needs",
    )
    generating.add_arguments(parser)


def run(arguments: argparse.Namespace, variables: Mapping[str, Any]) -> Outcome:
    graphs = magpy_nb.graphs()
    if not graphs:
        return Outcome([], "There are no graphs to save. Run a %%magpy cell first.")
    if not arguments.folder:
        raise BadInput('""', "a folder needs a name")
    # The working directory may change before the inputs arrive.
    folder = Path(os.path.expanduser(arguments.folder)).absolute()
    try:
        entries = [_Entry(graph, folder) for graph in graphs]
        saved = [entry for entry in entries if entry.write(entry.recording)]
        if not arguments.no_code:
            _add_code(saved, arguments)
    except OSError as error:
        cause = "it is not a folder" if os.path.isfile(folder) else storage.cause_in(error)
        raise BadInput(arguments.folder, f"nothing more can be saved there: {cause}") from None
    lines = [f"{entry.note}: graph {entry.name}" for entry in entries if entry.note]
    some = f"{len(saved)} of " if len(saved) < len(entries) else ""
    lines.append(f"Saved {some}{counted(len(entries), 'graph')} to {arguments.folder}.")
    if arguments.inputs:
        for entry in saved:
            for usage in entry.captured._usages:
                usage.watch(folder, entry.copy_inputs)
        lines.append("Each graph's inputs will be added when it next runs: run its cell again.")
    status = FOUND if any(entry.note for entry in entries) else FINE
    return Outcome([entry.row() for entry in entries], "\n".join(lines), status)


def _add_code(entries: Sequence[_Entry], arguments: argparse.Namespace) -> None:
    """The graphs are on disk by now, so an interrupt loses only code."""
    with (
        progress("save", len(entries)) as advance,
        Generators(arguments.jobs, arguments.timeout) as generators,
    ):
        results = generators.lower([entry.recording for entry in entries])
        for entry, lowered in zip(entries, results, strict=True):
            if isinstance(lowered, NotGenerated):
                entry.note = f"saved without its code ({lowered})"
            else:
                entry.write(lowered)
            advance(entry.recording.name)


class _Entry:
    """One graph on its way to a folder."""

    def __init__(self, captured: CapturedGraph, folder: Path) -> None:
        self.captured = captured
        self.recording = _recording_of(captured)
        self.note = ""
        self._folder = folder
        self._written: Recording | None = None

    @property
    def name(self) -> str:
        return f"{self.recording.name} at {self.captured._place}"

    def write(self, recording: Recording) -> bool:
        try:
            self._written = recordings.write(recording, self._folder, label=self._label)
        except FormatError as error:
            self.note = f"{'saved without its code' if self._written else 'not saved'} ({error})"
            return False
        return True

    def row(self) -> dict[str, Any]:
        written = self._written
        return {
            "graph": self.recording.name,
            "origin": written.place if written else self.captured._place,
            "operations": len(self.recording.graph.nodes),
            "runs": self.recording.runs,
            "seconds": self.recording.seconds,
            "code": bool(written and written.code),
            "inputs": bool(written and written.saved_inputs),
            "note": self.note or (written and written.no_code) or "",
            "file": str(written.path) if written else None,
        }

    def copy_inputs(self, inputs: Sequence[torch.Tensor]) -> Callable[[], None]:
        """The copies are kept only if the run then succeeds. Nothing here may stop the user's."""
        try:
            return partial(self._add_inputs, tensors.snapshot(inputs))
        except Exception as error:
            return partial(self._complain, error)

    def _add_inputs(self, inputs: tensors.Snapshot) -> None:
        assert self._written is not None and self._written.path is not None
        try:
            recordings.write(recordings.read(self._written.path), self._folder, inputs)
        except Exception as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        with contextlib.suppress(Exception):
            message = f"magpy: the inputs of graph {self.recording.name} were not saved: {error}"
            print(message, file=sys.stderr)

    def _label(self, filename: str) -> str:
        """A cell's label, or a module's path from where it is imported, which names no user."""
        label = self.captured._label(filename)
        roots = [root for root in sys.path if isinstance(root, str) and os.path.isabs(root)]
        inside = [Path(label).relative_to(r) for r in roots if Path(label).is_relative_to(r)]
        return min(map(str, inside), key=len, default=label)


def _recording_of(captured: CapturedGraph) -> Recording:
    graph, origin = captured._graph, captured._origin
    is_on_cuda = graph.gpu is not None and graph.gpu.type == "cuda"
    times = [usage.seconds for usage in captured._usages if usage.seconds is not None]
    return Recording(
        graph,
        graph.key,
        origin,
        source=shortened(linecache.getline(origin.filename, origin.line).strip(), MAX_SOURCE),
        settings=Settings(
            captured._backend, captured._cuda_graphs, own_target(graph) if is_on_cuda else "cpu"
        ),
        runs=sum(usage.runs for usage in captured._usages),
        seconds=sum(times) if times else None,
        environment=generating.environment(),
    )
