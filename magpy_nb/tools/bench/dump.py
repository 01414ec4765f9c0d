"""The code that a side ran, as files with readable names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import magpy_nb
from magpy_nb.backends.fx_module import to_module
from magpy_nb.backends.parts import Part
from magpy_nb.builds.export import export
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.storage import blaming
from magpy_nb.torch_compat import tuning_hooks

# By path, from a side's folder.
Files = dict[str, str]

MAX_NAME = 100
_SUFFIXES = {"python": ".py", "cpp": ".cpp", "ttgir": ".ttgir", "ptx": ".ptx"}


def of_code(graphs: Iterable[Sequence[Part]], prefix: str = "") -> Files:
    return {
        f"{prefix}graph_{number}/{file_name(name)}{_SUFFIXES[language]}": text
        for number, parts in enumerate(graphs)
        for name, language, text in parts
    }


def of_sources(sources: Iterable[str], name: str) -> Files:
    return {f"graph_{number}/{name}": source for number, source in enumerate(sources)}


def of_captured_graphs() -> Files:
    """What a backend of ours was given, where its own code is out of our sight."""
    return of_sources((to_module(one._graph).code for one in magpy_nb.graphs()), "captured.py")


def of_launches(kernels: Sequence[Any]) -> Files:
    files = {}
    for number, kernel in enumerate(kernels):
        stem = f"launched/{number:02}_{file_name(tuning_hooks.kernel_name(kernel))}"
        files[f"{stem}.json"] = json.dumps(tuning_hooks.configuration_of(kernel))
        for suffix, text in tuning_hooks.assembly_of(kernel).items():
            files[f"{stem}.{suffix}"] = text
    return files


def for_target(target: str) -> Files:
    """What our graphs would be on a GPU that need not be there."""
    graphs = []
    for captured in magpy_nb.graphs():
        parts, kernels, _ = export(captured._graph, target, with_binaries=True)
        for name, binary in (kernels or {}).items():
            parts += Part(name, "ttgir", binary.ttgir), Part(name, "ptx", binary.ptx)
        graphs.append(parts)
    return of_code(graphs, f"not_run_{target}/")


def file_name(name: str) -> str:
    return re.sub(r"[^\w.,=+-]+", "_", name).encode()[:MAX_NAME].decode(errors="ignore")


class Dump:
    """A folder that was empty, so that no older code passes for this run's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with blaming(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise BadInput(folder, "it is not empty; give --dump a new folder")

    def write(self, names: Sequence[str], files: Mapping[str, str]) -> Path:
        first = self._folder.joinpath(*(file_name(name).lstrip(".") or "_" for name in names))
        folder, copies = first, 1
        while folder.exists():  # Two cases may have one name.
            copies += 1
            folder = first.with_name(f"{first.name}-{copies}")
        with blaming(folder):
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text.strip("\n") + "\n", encoding="utf-8")
        return folder
