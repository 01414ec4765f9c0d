"""Runs a graph with rounding errors other than eager's, to see how far each result can move."""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.declined import is_out_of_memory
from magpy_nb.backends.outputs import copy_with_strides, overwrite
from magpy_nb.ir import branches
from magpy_nb.ir.memory import Allocations, allowance
from magpy_nb.verify.pieces import PIECE_VALUES, pieces

# In units of a type's precision. A long sum in another order is off by many. Half types add up in
# float32, so they are only ever off by their last bit.
ERROR, HALF_ERROR = 32, 1
# Whole numbers this far below a type's limit are counts, masks and the like, which are exact.
WHOLE_LIMIT = 2**-7

UNINITIALISED = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())
# They move, choose or compare values, so any correct code gives the same bits.
EXACT = frozenset(
    """
    _local_scalar_dense _to_copy _unsafe_view abs all amax amin aminmax any arange argmax argmin
    argsort bucketize cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy embedding eq
    equal fill flip floor full full_like gather ge gt index index_copy index_select isfinite isinf
    isnan item le lift_fresh_copy lt masked_fill masked_select max max_pool2d
    max_pool2d_with_indices maximum min minimum ne neg new_full new_ones new_zeros nonzero ones
    ones_like relu repeat resize roll round scalar_tensor searchsorted select_backward set sgn sign
    slice_backward sort stack threshold_backward topk tril triu trunc where zero zeros zeros_like
    """.split()
)
# Without `alpha` they round once, so what cancels exactly in eager does so in any code.
_BASIC = frozenset({"add", "div", "mul", "rsub", "sub"})
# Their first operand times 1 + erf(x), which cancels in the left tail.
_GELU = frozenset({"gelu", "gelu_backward"})
# They level off at 1 in size. Libraries reach it at different points, so it is no exact count.
_LEVELLING = frozenset("cos cosh erf erfc exp exp2 sin tanh".split())
# Their results are at most 1 in size, and a later op may insist on that.
_BOUNDED = frozenset({"sigmoid", "tanh", "_softmax"})
# On a GPU these assert if noise takes an index or a probability out of range, and that is fatal.
_ASSERTING = frozenset(
    """
    _embedding_bag _index_put_impl bernoulli binary_cross_entropy embedding gather index index_add
    index_copy index_fill index_put index_select multinomial nll_loss2d_forward nll_loss_forward
    poisson put scatter scatter_add scatter_reduce take
    """.split()
)
# From this trial on, each op also runs in higher precision, which shows what it loses inside.
FIRST_THOROUGH_TRIAL = 2
_WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}


def family(op: Any) -> str:
    """The same for an ATen op's overloads, and its in-place and `_foreach` forms."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").rstrip("_")


def is_inexact(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return (value.is_floating_point() or value.is_complex()) and value.itemsize > 1


@contextlib.contextmanager
def other_rounding(trial: int, freed_bytes: int = 0) -> Iterator[None]:
    """Trials come in pairs with opposite errors, so one of them crosses any edge that is near.

    `freed_bytes` are those of old gradients. What takes their place adds nothing to eager's peak.
    """
    # Noise would turn each test of equality, and then no trial would get as far as the results.
    with branches.as_captured(), torch_compat.dispatching_to(_Noise(trial, freed_bytes)):
        yield


class _Noise:
    """Disturbs operands as well as results: a sum that cancels is as uncertain as its terms."""

    def __init__(self, trial: int, freed_bytes: int) -> None:
        self._trial, self._freed_bytes = trial, freed_bytes
        self._sign = -1 if trial % 2 else 1
        self._offsets = random.Random(trial // 2)
        self._allocations, self._peak = Allocations(), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._allocations.forget_freed()
        result = self._run(op, args, kwargs or {})
        given = {torch_compat.storage_id(one) for one in _dense_tensors((args, kwargs))}
        for tensor in _dense_tensors(result):
            if torch_compat.storage_id(tensor) not in given:
                self._allocations.add(tensor)
        self._peak = max(self._peak, self._allocations.live)
        return result

    def _room(self) -> int:
        """The bytes that an op's copies may take. What doesn't fit is not disturbed."""
        growth = max(self._peak - self._freed_bytes, 0)
        return self._peak - self._allocations.live + allowance(growth)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, room = family(op), self._room()
        if name in UNINITIALISED:
            blank = op(*args, **kwargs)
            return overwrite(blank, blank.new_tensor(self._garbage(blank)).expand(blank.shape))
        if name in EXACT or op.is_view or torch.Tag.inplace_view in op.tags:
            return _call(op, args, kwargs)

        written = torch_compat.written_arguments(op, args, kwargs)
        kept = set(map(id, written))
        if "batch_norm" in name or "instance_norm" in name:  # They write with no sign of it.
            kept.update(map(id, args[1:]))
        originals: dict[int, Tensor] = {}

        def operand(value: Any) -> Any:
            nonlocal room
            if id(value) in kept or not is_inexact(value) or value.nbytes > room:
                return value
            room -= value.nbytes
            disturbed = self._disturb(copy_with_strides(value, value.stride()))
            originals[id(disturbed)] = value
            return disturbed

        is_basic = name in _BASIC and "alpha" not in kwargs
        operands = args if is_basic else torch_compat.map_leaves(operand, args)
        try:
            result = _call(op, operands, kwargs)
        except RuntimeError as error:  # The noise may have taken a probability past 1.
            if written or is_out_of_memory(error):
                raise
            result = _call(op, operands := args, kwargs)
        if id(result) in originals:  # It had nothing to do.
            return originals[id(result)]
        is_repeatable = not written and torch.Tag.nondeterministic_seeded not in op.tags
        room -= sum(one.nbytes for one in _dense_tensors(result))
        fits_again = 2 * sum(one.nbytes for one in _dense_tensors((args, result))) <= room
        if self._trial >= FIRST_THOROUGH_TRIAL and is_repeatable and not is_basic and fits_again:
            self._vary_inner_errors(op, operands, kwargs, result)
        made = {id(one): one for one in (*torch_compat.leaves(result), *written)}
        for tensor in filter(is_inexact, made.values()):
            self._disturb(tensor)
        if name in _LEVELLING and is_inexact(result) and result.nbytes <= room:
            self._disturb_terms(result, ((result == 1) | (result == -1)) & (args[0] != 0))
        is_fused_backward = "backward" in name and torch.Tag.pointwise not in op.tags
        if is_fused_backward and not written and is_inexact(args[0]) and 2 * args[0].nbytes <= room:
            # A norm takes a constant gradient to zero. A scrambled one shows the size of its terms.
            self._disturb_terms(result, op(self._scrambled(args[0]), *args[1:], **kwargs))
        elif name in _GELU:
            self._disturb_terms(result, args[0])
        elif name == "_log_softmax":  # For a confident model, it is the logarithm of nearly 1.
            self._disturb_terms(result, result.new_ones(()))
        elif name in _BOUNDED and is_inexact(result) and not result.is_complex():
            result.clamp_(-1, 1)
        return result

    def _vary_inner_errors(self, op: Any, operands: Any, kwargs: Any, result: Any) -> None:
        """Another formula may lack the error of eager's kernel, or have as much either way."""

        def widened(value: Any) -> Any:
            return value.to(_WIDER[value.dtype]) if is_inexact(value) else value

        try:
            precise = op(*torch_compat.map_leaves(widened, operands), **kwargs)
        except (KeyError, RuntimeError) as error:  # There is no wider type, or none for this op.
            if is_out_of_memory(error):
                raise
            return
        for tensor, exact in zip(*map(torch_compat.leaves, (result, precise)), strict=True):
            if is_inexact(tensor) and is_inexact(exact) and tensor.shape == exact.shape:
                for piece in pieces(tensor.shape):
                    part = tensor[piece]
                    errors = (exact[piece].to(part.dtype) - part).nan_to_num(0, 0, 0)
                    overwrite(part, part + errors * (1 + self._noise(part) * (2 * self._sign)))

    def _scrambled(self, gradient: Tensor) -> Tensor:
        scrambled = gradient.clone()
        for piece in pieces(gradient.shape):
            scrambled[piece].mul_(self._noise(scrambled[piece]))
        return scrambled

    def _disturb_terms(self, result: Any, sizes: Any) -> None:
        """Terms of these sizes round inside the op, even where they cancel."""
        pairs = zip(torch_compat.leaves(result), torch_compat.leaves(sizes), strict=True)
        for tensor, terms in pairs:
            if is_inexact(tensor):
                precision = torch.finfo(torch.promote_types(tensor.dtype, torch.float32)).eps
                for piece in pieces(tensor.shape):
                    part, size = tensor[piece], terms.expand(tensor.shape)[piece]
                    errors = size.nan_to_num(0, 0, 0) * self._noise(part) * (precision * ERROR)
                    overwrite(part, part + errors * self._sign)

    def _noise(self, like: Tensor) -> Tensor:
        """For one piece of a tensor."""
        start = self._offsets.randrange(PIECE_VALUES)
        return _noise_pool(like.device)[start : start + like.numel()].view(like.shape)

    def _garbage(self, blank: Tensor) -> float:
        return math.inf if is_inexact(blank) else self._trial

    def _disturb(self, tensor: Tensor) -> Tensor:
        for piece in pieces(tensor.shape):
            self._disturb_piece(tensor[piece])
        return tensor

    def _disturb_piece(self, tensor: Tensor) -> None:
        precision = torch.finfo(tensor.dtype).eps
        error = self._sign * precision * (HALF_ERROR if tensor.itemsize == 2 else ERROR)
        noise = self._noise(tensor)
        if _holds_only_fractions(tensor):  # as weights and gradients do, which saves most work
            tensor.addcmul_(tensor, noise, value=error)
            return
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        moved = wide + wide * (noise * error)
        size = wide.abs()
        is_whole = (size == size.round()) & (size * precision <= WHOLE_LIMIT)
        is_kept = is_whole | ~moved.to(tensor.dtype).isfinite()
        overwrite(tensor, torch.where(is_kept, wide, moved))


def _dense_tensors(values: Any) -> list[Tensor]:
    tensors = (one for one in torch_compat.leaves(values) if isinstance(one, Tensor))
    return [one for one in tensors if one.layout is torch.strided and not one.is_nested]


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    """What could assert on a device is first tried on the CPU, where it raises."""

    def on_cpu(value: Any) -> Any:
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    if family(op) in _ASSERTING and not (args[0].is_cpu or args[0].is_meta):
        with torch.random.fork_rng(devices=[]), contextlib.suppress(NotImplementedError):
            op(*torch_compat.map_leaves(on_cpu, args), **torch_compat.map_leaves(on_cpu, kwargs))
    return op(*args, **kwargs)


def _holds_only_fractions(tensor: Tensor) -> bool:
    if tensor.is_complex() or tensor.is_meta or not (tensor.numel() and all(tensor.stride())):
        return False
    lowest, highest = tensor.aminmax()
    return float(lowest) > -1 and float(highest) < 1


@functools.cache
def _noise_pool(device: torch.device) -> Tensor:
    """Between -1 and 1. Drawing new noise for each op would take longer than the ops do."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(2 * PIECE_VALUES, generator=generator, dtype=torch.float32, device="cpu")
    return (noise * 2 - 1).to(device)
