"""Writes a file whole or not at all: as a draft in the same folder, which is then renamed."""

from __future__ import annotations

import contextlib
import os
import secrets
from functools import partial
from pathlib import Path
from typing import Self

# How a draft's name ends, for whoever removes those that a killed process has left.
SUFFIX_PATTERN = r"\.[0-9a-f]{16}\.draft"


class Draft:
    """A file that is gone after the `with` block, unless it was published.

    Without a `stem`, it is hidden.
    """

    def __init__(self, folder: Path, stem: str = "", mode: int = 0o666) -> None:
        self._path = folder / f"{stem}.{secrets.token_hex(8)}.draft"
        self._mode = mode

    def __enter__(self) -> Self:
        self.file = open(self._path, "xb", opener=partial(os.open, mode=self._mode))
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # On a full disk, closing fails as the write did.
            self.file.close()
        self._path.unlink(missing_ok=True)

    def publish(self, name: str, *, sync: bool = True) -> Path:
        """`sync` waits for the disk, so that a power cut can't leave the file half written."""
        self.file.flush()
        if sync:
            os.fsync(self.file.fileno())
        self.file.close()
        return self._path.replace(self._path.with_name(name))


def write_whole(path: Path, content: bytes) -> None:
    with Draft(path.parent) as draft:
        draft.file.write(content)
        draft.publish(path.name)
