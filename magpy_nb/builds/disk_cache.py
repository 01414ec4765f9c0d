"""Compiled graphs that outlast the kernel: one file each, in a private folder.

An entry appears by a rename, and is read whole and checked before any of it is used. No code runs
from the folder itself. So kernels share it with no locks, and any file may go at any time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
import shutil
import stat
import time
from pathlib import Path
from typing import NamedTuple

from magpy_nb.backends import cache_keys
from magpy_nb.backends.declined import summary
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.backends.inductor.folders import (
    SCRATCH_PREFIX,
    cache_path,
    others_can_write,
    private_folder,
)
from magpy_nb.builds import drafts
from magpy_nb.builds.messages import encode
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause

MAX_BYTES = 512 << 20
# After this long, a draft or a worker's folder is taken to be from a process that was killed.
ABANDONED_SECONDS = 24 * 3600

ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.graph")
DRAFT_NAME = re.compile("[0-9a-f]{64}" + drafts.SUFFIX_PATTERN)
_DIGEST_BYTES = hashlib.sha256().digest_size


class Entry:
    """Where a graph's code is kept. No method raises: a failure costs a compile."""

    def __init__(self, graph: Graph) -> None:
        # Why the code can't be kept, if it can't.
        self.problem = ""
        self._path: Path | None = None
        try:
            self._made_with = cache_keys.toolchain()
            key = cache_keys.entry_key(graph, self._made_with)
            self._path = private_folder(cache_path()) / f"{key}.graph"
        except Exception as error:
            self.problem = _describe(error)

    def read(self) -> Artifact | Cause | None:
        """The code, or why it has been dropped."""
        if self._path is None:
            return None
        try:
            content = _read_private(self._path)
            digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if digest != _digest(self._path, payload):
                return None
            found: Artifact | Cause = pickle.loads(payload)
        except Exception:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # Its time says when it was last used.
        return found

    def write(self, content: Artifact | Cause) -> None:
        """A cause takes the place of wrong code, since compiling again would give the same."""
        if self._path is None:
            return
        try:
            if isinstance(content, Artifact) and content.made_with != self._made_with:
                self.problem = "magpy_nb or its settings have changed under this kernel"
                return
            folder, payload = private_folder(self._path.parent), encode(content)
            _write_private(self._path, _digest(self._path, payload) + payload)
            _evict(folder)
        except FileNotFoundError:  # Another kernel has just cleared the cache.
            pass
        except Exception as error:
            self.problem = _describe(error)


class Usage(NamedTuple):
    folder: Path
    graphs: int
    size: int
    # Why the folder is refused, or can't take more.
    problem: str


def usage() -> Usage:
    try:
        folder = private_folder(cache_path())
        entries = _listing(folder, ENTRY_NAME)
    except OSError as error:
        return Usage(cache_path(), 0, 0, _describe(error))
    problem = "" if os.access(folder, os.W_OK) else "the folder is read-only"
    return Usage(folder, len(entries), sum(one.st_size for one in entries.values()), problem)


def clear() -> int:
    """Return how many graphs went. Raises `OSError` for a folder that is refused or read-only."""
    folder = private_folder(cache_path())
    entries = _listing(folder, ENTRY_NAME)
    for path in (*entries, *_listing(folder, DRAFT_NAME)):
        path.unlink(missing_ok=True)
    _remove_abandoned(folder)
    return len(entries)


def _digest(path: Path, payload: bytes) -> bytes:
    """With the key in it, one graph's entry can't pass for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read_private(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        # The folder may once have been open to others.
        is_ours = status.st_uid == os.geteuid() and not others_can_write(status)
        is_sound = is_ours and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES
        return file.read() if is_sound else b""


def _write_private(path: Path, content: bytes) -> None:
    if len(content) > MAX_BYTES:
        raise OSError("its code is larger than the whole cache")
    with drafts.Draft(path.parent, path.stem, mode=0o600) as draft:
        draft.file.write(content)
        draft.publish(path.name, sync=False)  # A damaged entry fails its digest.


def _evict(folder: Path) -> None:
    _remove_abandoned(folder)
    files = _listing(folder, ENTRY_NAME) | _listing(folder, DRAFT_NAME)
    excess = sum(status.st_size for status in files.values()) - MAX_BYTES
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= files[path].st_size


def _remove_abandoned(folder: Path) -> None:
    for path in (*_listing(folder, DRAFT_NAME), *folder.glob(f"{SCRATCH_PREFIX}*")):
        with contextlib.suppress(OSError):
            if time.time() - path.lstat().st_mtime > ABANDONED_SECONDS:
                (Path.unlink if DRAFT_NAME.fullmatch(path.name) else shutil.rmtree)(path)


def _listing(folder: Path, name: re.Pattern[str]) -> dict[Path, os.stat_result]:
    found = {}
    for path in (folder / one for one in os.listdir(folder) if name.fullmatch(one)):
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISDIR((status := path.lstat()).st_mode):
                found[path] = status
    return found


def _describe(error: Exception) -> str:
    return (error.strerror or str(error)) if isinstance(error, OSError) else summary(error)
