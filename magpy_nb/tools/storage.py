"""Opens the user's files, and turns what goes wrong with one into `BadInput`."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from magpy_nb.tools.command import BadInput


def cause_in(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


@contextlib.contextmanager
def blaming(path: str | os.PathLike[str], preface: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(path, preface + cause_in(error)) from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[io.BufferedReader, int]]:
    """The file and its size. A pipe or a device might never end, so it is refused."""
    with blaming(path, "it can't be read: "):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(path, "it is not a regular file")
        with path.open("rb") as file:
            yield file, status.st_size


def read_bytes(path: Path, limit: int) -> bytes:
    with opened(path) as (file, size):
        if size > limit:
            most = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
            raise BadInput(path, f"it is larger than {most}")
        return file.read(size)
