"""What the kernel and the worker send each other, as bytes."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch


def encode(message: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # By default, pickle would find it through any module that has imported torch, such as
        # the user's script, which the other process doesn't have.
        if type(value) is torch.memory_format:
            return _named_in_torch, (str(value).removeprefix("torch."),)
        return NotImplemented


def _named_in_torch(name: str) -> Any:
    return getattr(torch, name)
