"""Watches an eager run, to see which inputs are to blame where it goes wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.verify.rounding import EXACT, UNINITIALISED, family, is_inexact

# Their integer operands are positions in their first operand.
_READERS = frozenset(
    """
    _embedding_bag _embedding_bag_forward_only cross_entropy_loss embedding embedding_bag gather
    index index_add index_fill index_reduce index_select multi_margin_loss nll_loss
    nll_loss2d_forward nll_loss_forward nll_loss_nd scatter_add scatter_reduce take take_along_dim
    """.split()
)
# Of two writes to one place, either may win.
_WRITERS = frozenset({"index_copy", "index_put", "put", "scatter"})
HEALED_VALUE = 0.5


@dataclass(frozen=True, slots=True, eq=False)
class _Value:
    operands: Sequence[_Value]
    is_integer: bool = False
    input: int | None = None


class Fault(NamedTuple):
    """An op that raised, or that made a NaN or an infinity."""

    operands: Sequence[_Value]
    shape: tuple[int, ...] | None = None
    is_nan: bool = False

    def suspects(self) -> list[list[int]]:
        """The inputs that it depends on, by distance."""
        return list(_inputs_behind(self.operands, only_integers=False))


class IndexUse(NamedTuple):
    sizes: set[int]
    is_write: bool


class Watcher:
    """Stands in for the graph's function. It mends each fault, so that one run shows them all."""

    def __init__(self, function: GraphFunction) -> None:
        self._function = function
        self.operations = 0
        self.faults: list[Fault] = []
        self.last_call = Fault([])
        self.index_uses: dict[int, IndexUse] = {}
        self._values: dict[int, _Value] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.operations, self.faults = 0, []
        self._values = {
            torch_compat.storage_id(tensor): _Value([], _is_integer(tensor), index)
            for index, tensor in enumerate(inputs)
        }
        with torch_compat.dispatching_to(self):
            return self._function(*inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = family(op), kwargs or {}
        operands = _tensors((args, kwargs))
        self.operations += 1
        self.last_call = Fault(self._values_of(operands))
        if name in _READERS or name in _WRITERS:
            self._note_indices(operands, is_write=name in _WRITERS)
        had_infinity = name in EXACT or (not op.is_view and any(map(_has_infinity, operands)))
        result = op(*args, **kwargs)
        if op.is_view:
            return result
        made = _tensors(result) or _tensors(torch_compat.written_arguments(op, args, kwargs))
        for position, tensor in enumerate(made):
            sources = self.last_call.operands
            if op.overloadpacket.__name__.startswith("_foreach"):
                own = [one[position] if isinstance(one, list | tuple) else one for one in args]
                sources = self._values_of(_tensors(own))
            self._values[torch_compat.storage_id(tensor)] = _Value(sources, _is_integer(tensor))
            if name in UNINITIALISED:
                tensor.zero_()
            elif name not in EXACT and is_inexact(tensor):
                self._mend(tensor, sources, had_infinity)
        return result

    def _values_of(self, tensors: Sequence[Tensor]) -> list[_Value]:
        found = (self._values.get(torch_compat.storage_id(tensor)) for tensor in tensors)
        return list(filter(None, found))

    def _mend(self, tensor: Tensor, sources: Sequence[_Value], had_infinity: bool) -> None:
        is_nan = tensor.isnan()
        is_bad = is_nan if had_infinity else ~tensor.isfinite()
        if is_bad.any():
            self.faults.append(Fault(sources, tuple(tensor.shape), bool(is_nan.any())))
            tensor.masked_fill_(is_bad, HEALED_VALUE)

    def _note_indices(self, operands: Sequence[Tensor], is_write: bool) -> None:
        indices = self._values_of([tensor for tensor in operands[1:] if _is_integer(tensor)])
        for inputs in _inputs_behind(indices, only_integers=True):
            for index in inputs:
                known = self.index_uses.get(index, IndexUse(set(), False))
                sizes = known.sizes | set(operands[0].shape) - {0}
                self.index_uses[index] = IndexUse(sizes, known.is_write or is_write)


def _tensors(values: Any) -> list[Tensor]:
    found = torch_compat.leaves(values)
    return [one for one in found if isinstance(one, Tensor) and one.layout is torch.strided]


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def _has_infinity(tensor: Tensor) -> bool:
    return is_inexact(tensor) and bool(tensor.isinf().any())


def _inputs_behind(values: Sequence[_Value], only_integers: bool) -> Iterator[list[int]]:
    seen: set[_Value] = set()
    while values:
        new = [
            v
            for v in dict.fromkeys(values)
            if v not in seen and (v.is_integer or not only_integers)
        ]
        seen.update(new)
        if inputs := [value.input for value in new if value.input is not None]:
            yield inputs
        values = [operand for value in new for operand in value.operands]
