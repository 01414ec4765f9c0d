"""A folder of recordings: one file for each graph."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from magpy_nb.backends.parts import Part
from magpy_nb.builds.drafts import write_whole
from magpy_nb.ir.reasons import Origin
from magpy_nb.tools import storage
from magpy_nb.tools.command import BadInput, printable
from magpy_nb.tools.recordings import fields, graphs, tensors
from magpy_nb.tools.recordings.fields import FormatError, each, field, line_of_text, optional
from magpy_nb.tools.recordings.recording import Recording, Settings

FORMAT = "magpy_nb recording"
VERSION = 1
SUFFIX = ".magpy.json"
MAX_BYTES = 32 << 20
KEY_IN_NAME = 16

# The code of a dynamic graph depends on its example sizes, which its key leaves out.
_LOWERING = ("graph", "code", "no_code", "passes", "environment")
_target = fields.matching("cpu|sm_[0-9]{2,3}", '"cpu" or an architecture such as "sm_90"')


def find(location: str | os.PathLike[str]) -> list[Path]:
    """The recordings in a folder, or the one that is named. Raises `BadInput` if there is none."""
    path = Path(os.path.expanduser(location))
    try:
        if path.is_file():
            return [path]
        found = sorted(path / name for name in os.listdir(path) if _is_recording(name))
    except FileNotFoundError:
        raise BadInput(location, "there is no such folder") from None
    except OSError as error:
        raise BadInput(location, f"it can't be read: {storage.cause_in(error)}") from None
    if not found:
        raise BadInput(location, f"it holds no recordings (*{SUFFIX}); %magpy save writes them")
    return found


def _is_recording(name: str) -> bool:
    return name.endswith(SUFFIX) and not name.startswith(".")  # macOS adds "._" files.


def read_folder(location: str | os.PathLike[str]) -> Iterator[Recording | BadInput]:
    """Each distinct graph, or what is wrong with its file. Raises `BadInput` as `find` does."""
    return _read_each(find(location))


def _read_each(paths: list[Path]) -> Iterator[Recording | BadInput]:
    seen = set()
    for path in paths:
        try:
            recording = read(path)
        except BadInput as problem:
            yield problem
            continue
        if recording.graph.key not in seen:
            seen.add(recording.graph.key)
            yield recording


def read(path: Path) -> Recording:
    with storage.opened(path) as (file, size):
        try:
            _check_size(size)
            return _decode(fields.parse(file.read(size)), path)
        except FormatError as error:
            raise BadInput(path, str(error)) from None


def write(
    recording: Recording,
    folder: Path,
    inputs: tensors.Snapshot | None = None,
    label: Callable[[str], str] = str,
) -> Recording:
    """Returns it as it will be read. `label` names the files that its nodes come from.

    It replaces only an earlier recording of the same graph, whose code and saved inputs stay
    unless there are new ones. Raises `FormatError` if the graph can't be saved, and `OSError`.
    """
    path, earlier = _place_for(recording, folder)
    if earlier is not None and earlier.was_lowered and not recording.was_lowered:
        kept = {name: getattr(earlier, name) for name in _LOWERING}
        settings = replace(earlier.settings, backend=recording.settings.backend)
        recording = replace(recording, settings=settings, **kept)
    content = _encode(recording, label)
    written = _decode(fields.parse(_as_bytes(content)), path)
    if written.graph.key != recording.graph.key:
        raise FormatError("it would be read as another graph")
    folder.mkdir(parents=True, exist_ok=True)
    saved = old = earlier.saved_inputs if earlier else None
    if inputs is not None:
        saved = inputs.save(folder, path.name.removesuffix(SUFFIX))
    write_whole(path, _as_bytes(content | {"inputs": saved and tensors.encode(saved)}))
    if old is not None and saved is not None and old.path != saved.path:
        _remove_replaced(old, path)
    return replace(written, saved_inputs=saved)


def _remove_replaced(old: tensors.SavedInputs, owner: Path) -> None:
    # An edited recording might name a file that belongs to another.
    if old.path.name == tensors.file_name(owner.name.removesuffix(SUFFIX), old.sha256):
        old.path.unlink(missing_ok=True)


def _place_for(recording: Recording, folder: Path) -> tuple[Path, Recording | None]:
    for number in itertools.count(1):
        path = folder / f"{recording.key[:KEY_IN_NAME]}{f'-{number}' * (number > 1)}{SUFFIX}"
        if not os.path.lexists(path):
            return path, None
        try:
            earlier = read(path)
        except BadInput:  # It may be of a later release, or not ours at all.
            continue
        if earlier.graph.key == recording.graph.key:
            return path, earlier
    raise AssertionError


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"it is larger than a recording may be ({MAX_BYTES >> 20} MB)")


def checksum(graph: Any) -> str:
    """Of the content, so that line ends and indentation may change."""
    return hashlib.sha256(json.dumps(graph, separators=(",", ":")).encode()).hexdigest()


def _encode(recording: Recording, label: Callable[[str], str]) -> dict[str, Any]:
    def place(origin: Origin) -> Origin:
        return Origin(printable(label(origin.filename)), origin.line, printable(origin.function))

    graph, settings = graphs.encode(recording.graph), recording.settings
    source = printable(recording.source)
    return {
        "format": FORMAT,
        "version": VERSION,
        "key": recording.key,
        "origin": graphs.encode_origin(place(recording.origin)) | {"source": source},
        "settings": {
            "backend": printable(settings.backend),
            "cuda_graphs": settings.cuda_graphs,
            "target": settings.target,
        },
        "environment": recording.environment,
        "runs": recording.runs,
        "seconds": recording.seconds,
        "checksum": checksum(graph),
        "graph": graph,
        "notes": graphs.encode_notes(recording.graph, place),
        "code": [
            {"name": name, "language": language, "lines": text.split("\n")}
            for name, language, text in recording.code
        ],
        "passes": list(recording.passes),
        "no_code": recording.no_code and printable(recording.no_code),
    }


def _as_bytes(content: dict[str, Any]) -> bytes:
    data = f"{_laid_out(content)}\n".encode()
    _check_size(len(data))
    return data


def _laid_out(value: Any, name: str = "", indent: str = "") -> str:
    """A node, a tensor or a line of code to a line, for people and for `git diff`."""
    inner = f"{indent} "
    if value and type(value) is dict and name in ("", "graph", "notes", "code", "inputs"):
        rows = [f'{inner}"{key}": {_laid_out(item, key, inner)}' for key, item in value.items()]
        return "{{\n{}\n{}}}".format(",\n".join(rows), indent)
    if value and type(value) is list and type(value[0]) in (dict, list, tuple, str):
        items = (_laid_out(v, name, inner) if name == "code" else json.dumps(v) for v in value)
        return "[\n{}\n{}]".format(",\n".join(inner + item for item in items), indent)
    return json.dumps(value)


def _decode(content: Any, path: Path) -> Recording:
    if type(content) is not dict or content.get("format") != FORMAT:
        raise FormatError("it is not a recording of magpy_nb")
    version = field(content, "version", fields.between(1, fields.MAX_INT64))
    if version > VERSION:
        raise FormatError(
            f"its format is version {version}, and this release reads up to {VERSION}; "
            "upgrade magpy_nb"
        )
    graph = graphs.decode(field(content, "graph", fields.mapping), content.get("notes"))
    if field(content, "checksum", tensors.digest) != checksum(content["graph"]):
        raise FormatError("it is damaged: its graph's checksum is wrong")
    return Recording(
        graph=graph,
        key=field(content, "key", tensors.digest),
        origin=field(content, "origin", graphs.decode_origin),
        source=optional(content["origin"], "source", line_of_text) or "",
        settings=field(content, "settings", _decode_settings),
        runs=optional(content, "runs", fields.count) or 0,
        seconds=optional(content, "seconds", _decode_seconds),
        code=field(content, "code", each(_decode_part)),
        no_code=optional(content, "no_code", line_of_text),
        passes=optional(content, "passes", each(_decode_pass)) or (),
        environment=field(content, "environment", _decode_environment),
        saved_inputs=optional(content, "inputs", lambda c: tensors.decode(c, path.parent, graph)),
        path=path,
    )


def _decode_settings(content: Any) -> Settings:
    return Settings(
        field(content, "backend", line_of_text),
        field(content, "cuda_graphs", fields.flag),
        field(content, "target", _target),
    )


def _decode_seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < fields.MAX_INT64:
        raise fields.unexpected("a time", value)
    return float(value)


def _decode_part(content: Any) -> Part:
    text = "\n".join(field(content, "lines", each(fields.text)))
    return Part(
        field(content, "name", line_of_text), field(content, "language", line_of_text), text
    )


def _decode_environment(content: Any) -> dict[str, str]:
    return {line_of_text(name): line_of_text(v) for name, v in fields.mapping(content).items()}


def _decode_pass(content: Any) -> tuple[str, str]:
    name, digest = each(line_of_text, 2)(content)
    return name, digest
