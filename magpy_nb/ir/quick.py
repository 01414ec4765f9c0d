"""For the dataclasses of which a capture makes thousands."""

from __future__ import annotations

from dataclasses import MISSING, fields
from typing import Any, TypeVar

from magpy_nb import _C

Class = TypeVar("Class", bound=type[Any])


def quick_to_make(cls: Class) -> Class:
    """A call with no keywords fills its slots natively, in a fifth of the time."""
    parts = fields(cls)
    is_plain = all(part.init and part.default_factory is MISSING for part in parts)
    assert is_plain and not hasattr(cls, "__post_init__")
    defaults = tuple(part.default for part in parts if part.default is not MISSING)
    _C.construct_natively(cls, tuple(vars(cls)[part.name] for part in parts), defaults)
    return cls
