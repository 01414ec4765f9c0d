"""Which draws the kernel of `_C/bernoulli.c` makes, in any tier."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.ir.graph import Op

OP = torch.ops.aten.bernoulli_.float
# The native functions, since a user's patch of the public ones sees no such calls in eager.
DROPOUT = Op("torch", "dropout")
_EMPTY_LIKE, _BASE = Op("torch", "empty_like"), torch_compat.TensorBase
_native = functools.cache(Op.resolve)
# The generator's words, of 8 bytes each, and what comes before them.
_STATE_BYTES = 8 * 624 + 24
# Fewer values take torch less time than copying the state takes us.
MIN_VALUES = 1024


def bernoulli_(tensor: Tensor, p: float = 0.5, generator: torch.Generator | None = None) -> Tensor:
    """As `OP`, for a tensor whose version counter doesn't matter."""
    source = generator or torch.default_generator
    if not (_suits(tensor) and _C.draw_bernoulli(source, tensor.data_ptr(), tensor.numel(), p)):
        _BASE.bernoulli_(tensor, p, generator=generator)
    return tensor


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """As `torch.dropout`, for a graph with no schedule."""
    is_ours = train and type(p) is float and 0 < p < 1 and _suits(input) and _drops_as_torch()
    result: Tensor = _dropped(input, p) if is_ours else _native(DROPOUT)(input, p, train)
    return result


def _dropped(input: Tensor, p: float) -> Tensor:
    mask = bernoulli_(_native(_EMPTY_LIKE)(input), 1 - p)
    result: Tensor = _BASE.mul(input, _BASE.div_(mask, 1 - p))
    return result


def _suits(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    if not (is_dense and tensor.dtype is torch.float32 and tensor.numel() >= MIN_VALUES):
        return False
    return not torch_compat.dispatch_mode_count() and _draws_as_torch()  # A mode has to see it.


@functools.cache
def _draws_as_torch() -> bool:
    """Some builds of torch take another kind of generator for this op."""
    theirs, ours = (torch.Generator().manual_seed(0) for _ in range(2))
    if len(ours.get_state()) < _STATE_BYTES:
        return False
    for count, p in (MIN_VALUES, 0.9), (5 * MIN_VALUES + 1, 0.3):
        wanted, found = torch.empty(2, count, dtype=torch.float32, device="cpu")
        wanted.bernoulli_(p, generator=theirs)
        is_drawn = _C.draw_bernoulli(ours, found.data_ptr(), count, p)
        if not (is_drawn and found.equal(wanted) and ours.get_state().equal(theirs.get_state())):
            return False
    return True


@functools.cache
def _drops_as_torch() -> bool:
    values = torch.linspace(-1, 1, MIN_VALUES, dtype=torch.float32, device="cpu")
    with torch.random.fork_rng(devices=[]):
        wanted = _native(DROPOUT)(values, 0.3, True)
    with torch.random.fork_rng(devices=[]):
        return _dropped(values, 0.3).equal(wanted)
