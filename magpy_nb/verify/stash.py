"""Holds the values of tensors for a while: the first few in memory, and the rest in a file.

An optimiser's state is most of a training step's memory, so a copy of it would not fit.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from magpy_nb.backends.inductor.folders import cache_path, private_folder
from magpy_nb.backends.outputs import overwrite
from magpy_nb.verify.pieces import PIECE_VALUES, Piece, pieces

MEMORY_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class Stashed:
    shape: torch.Size
    dtype: torch.dtype
    # A copy, or where in the file the values start.
    place: Tensor | int


class Stash:
    def __init__(self) -> None:
        self._room = MEMORY_BYTES
        self._file: IO[bytes] | None = None
        self._buffer = bytearray()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def put(self, tensor: Tensor) -> Stashed:
        """Raises `OSError` if the disk is full."""
        if tensor.nbytes <= self._room or tensor.is_meta:
            self._room -= 0 if tensor.is_meta else tensor.nbytes
            return Stashed(tensor.shape, tensor.dtype, tensor.detach().clone())
        if self._file is None:
            # Taken now, so that putting values back needs no memory.
            self._buffer = bytearray(PIECE_VALUES * torch.complex128.itemsize)
            self._file = _nameless_file()
        start = self._file.seek(0, os.SEEK_END)
        for piece in pieces(tensor.shape):
            part = tensor[piece]
            self._buffered(part).copy_(part)
            unwritten = memoryview(self._buffer)[: part.nbytes]
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        return Stashed(tensor.shape, tensor.dtype, start)

    def beside(self, stashed: Stashed, tensor: Tensor) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Each piece, with its stashed values and the tensor's. The former last until the next."""
        place = stashed.place
        for piece in pieces(stashed.shape):
            part = tensor[piece]
            if isinstance(place, Tensor):
                yield piece, place[piece], part
                continue
            assert self._file is not None
            os.preadv(self._file.fileno(), [memoryview(self._buffer)[: part.nbytes]], place)
            place += part.nbytes
            yield piece, self._buffered(part), part

    def put_back(self, stashed: Stashed, tensor: Tensor) -> None:
        for _, values, part in self.beside(stashed, tensor):
            overwrite(part, values)

    def _buffered(self, like: Tensor) -> Tensor:
        return torch.frombuffer(self._buffer, dtype=like.dtype, count=like.numel()).view(like.shape)


def _nameless_file() -> IO[bytes]:
    """Unbuffered, so that a full disk can't fail a later read. /tmp is last: it may be memory."""
    with contextlib.suppress(OSError):
        return tempfile.TemporaryFile(buffering=0, dir="/var/tmp")
    with contextlib.suppress(OSError):
        return tempfile.TemporaryFile(buffering=0, dir=private_folder(cache_path()))
    return tempfile.TemporaryFile(buffering=0)
