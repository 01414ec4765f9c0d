"""An operator's arguments as JSON. What JSON lacks is an object with one key, such as "tuple"."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.ir.graph import Ref
from magpy_nb.tools.recordings import fields
from magpy_nb.tools.recordings.fields import FormatError, each, unexpected

# Torch keeps an index in a signed byte, and lets a larger one wrap around.
MAX_DEVICE = 127

_TORCH_TAGS: dict[Any, str] = {
    torch.dtype: "dtype",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}

# Enough for a mode or an einsum. Inductor pastes some strings into C++ without escaping them.
word = fields.matching(r"[\w .,:>-]{0,1000}", "text of letters, digits, spaces and _.,:>- only")
_device_name = fields.matching(r"[a-z]{1,16}(:[0-9]{1,3})?", "a device")
_not_finite = fields.matching(r"-?(inf|nan)", '"inf", "-inf" or "nan"')
_int64 = fields.between(-fields.MAX_INT64 - 1, fields.MAX_INT64)


def encode(value: Any) -> Any:
    kind = type(value)
    if kind is Ref:
        return {"ref": value.index}
    if kind is float and not math.isfinite(value):
        return {"float": f"{'-' if math.copysign(1, value) < 0 else ''}{abs(value)}"}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(encode, value))
    if kind is tuple or kind is torch.Size:
        return {"tuple" if kind is tuple else "size": list(map(encode, value))}
    if kind is slice or kind is range:
        return {kind.__name__: encode([value.start, value.stop, value.step])}
    if kind is complex:
        return {"complex": encode([value.real, value.imag])}
    if kind is bytes:
        return {"bytes": value.decode("latin-1")}
    if value is ...:
        return {"ellipsis": True}
    if kind is torch.device:
        return {"device": str(value)}
    if kind in _TORCH_TAGS:
        return {_TORCH_TAGS[kind]: torch_name(value)}
    raise FormatError(f"a {kind.__name__} can't be an argument")


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def decoder(known_values: int) -> Callable[[Any], Any]:
    """For the arguments of a node, which may refer to the first so many values."""

    def decode(value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return list(map(decode, value))
        if kind is not dict:
            return word(value) if kind is str else value
        match list(value.items()):
            case [("ref", index)]:
                return Ref(fields.between(0, known_values - 1)(index))
            case [("tuple", items)]:
                return each(decode)(items)
            case [("slice", parts)]:
                return slice(*each(decode, 3)(parts))
            case [(tag, content)] if tag in _CONSTANTS:
                return _CONSTANTS[tag](content)
        raise unexpected("an argument", value)

    return decode


def device(value: Any) -> torch.device:
    with contextlib.suppress(RuntimeError):
        if int(_device_name(value).partition(":")[2] or 0) <= MAX_DEVICE:
            return torch.device(value)
    raise unexpected("a device", value)


def _torch_constant(kind: type, value: Any) -> Any:
    # Not `getattr`: torch imports some of its attributes when they are asked for.
    found = _constants_of(kind).get(fields.text(value))
    if found is None:
        raise unexpected(f"a {_TORCH_TAGS[kind]} of this version of torch", value)
    return found


@functools.cache
def _constants_of(kind: type) -> dict[str, Any]:
    return {torch_name(value): value for value in vars(torch).values() if type(value) is kind}


def _float(value: Any) -> float:
    if type(value) is dict:
        return float(fields.field(value, "float", _not_finite))
    return fields.of_type(float)(value)


def _range(value: Any) -> range:
    start, stop, step = each(_int64, 3)(value)
    if step == 0:
        raise unexpected("a range", value)
    return range(start, stop, step)


dtype: Callable[[Any], torch.dtype] = functools.partial(_torch_constant, torch.dtype)
_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "float": lambda value: float(_not_finite(value)),
    "complex": lambda value: complex(*each(_float, 2)(value)),
    "size": lambda value: torch.Size(each(_int64)(value)),
    "range": _range,
    "bytes": lambda value: word(value).encode(),
    "ellipsis": lambda _: ...,
    "device": device,
    **{tag: functools.partial(_torch_constant, kind) for kind, tag in _TORCH_TAGS.items()},
}
