"""0-d tensors that only hold a size, as `torch.tensor(x.size(1)) - 1` does.

An op that reads one as a number, such as a slice's bound, is given that number instead. Otherwise
the size of its result would depend on data.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import torch

from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Plain, Shadow, Tensor
from magpy_nb.capture.values import size_arithmetic
from magpy_nb.ir.graph import Op
from magpy_nb.ir.steps import TensorStep
from magpy_nb.torch_compat import storage_id

_MAKERS = (Op("torch", "tensor"), Op("torch", "as_tensor"))
_ARITHMETIC = [Op("operator", name) for name in ("add", "sub", "mul", "neg")]
# Far from where a tensor's integers would wrap around, at any size that fits in memory.
MAX_CONSTANT = 1 << 16


def note_op(r: Recorder, node: TensorStep, args: Sequence[Shadow]) -> None:
    op, held = node.function, r.sizes.held
    for owner in node.writes:
        held.pop(owner, None)
    spec = node.spec
    if spec is None or spec.shape or spec.dtype is not torch.int64 or not args:
        return
    found = [held.get(arg.node) if isinstance(arg, Tensor) else arg for arg in args]
    numbers = [one for one in found if isinstance(one, Plain) and _is_size(r, one)]
    if len(numbers) < len(args):
        return
    if op in _MAKERS:
        held[node] = numbers[0]
    elif op in _ARITHMETIC:
        held[node] = size_arithmetic.apply(r, getattr(operator, op.name), *numbers)


def _is_size(r: Recorder, value: Plain) -> bool:
    if type(value.real) is not int:
        return False
    return abs(value.real) < MAX_CONSTANT if value.is_pinned else r.sizes.is_pure(value)


def numbers_read(
    r: Recorder, operands: Iterable[tuple[Tensor, torch.Tensor]]
) -> dict[Tensor, Plain] | None:
    """By the op that has just run. None if it has depended on any other value."""
    held, read = r.sizes.held, r.op_observer.read_as_numbers
    if not read:
        return None
    known = {
        storage_id(real): (shadow, held[shadow.node])
        for shadow, real in operands
        if shadow.node in held and storage_id(real) in read
    }
    is_all = read == known.keys() and not r.op_observer.sizes_by_data
    return dict(known.values()) if is_all else None
