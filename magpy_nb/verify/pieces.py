"""Work on a large tensor goes piece by piece, so that its temporaries stay small."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

PIECE_VALUES = 1 << 18

# A block of a tensor. The empty tuple is all of it.
Piece = tuple[slice, ...]


def pieces(shape: Sequence[int]) -> Iterator[Piece]:
    if math.prod(shape) <= PIECE_VALUES:
        yield ()
        return
    rows = max(PIECE_VALUES // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for inner in pieces(shape[1:]):
            yield slice(start, start + rows), *inner
