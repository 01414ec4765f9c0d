"""Slices such as `data[s : s + n]`, whose start is in a tensor but whose length is a constant."""

from __future__ import annotations

from typing import Any

import torch

from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Tensor
from magpy_nb.ir.graph import GETITEM, Op
from magpy_nb.ir.steps import Step, TensorStep, Window

_SIGNS = {Op("operator", "add"): 1, Op("operator", "sub"): -1}


def window_of(
    r: Recorder, node: TensorStep, operands: list[tuple[Tensor, torch.Tensor]]
) -> Window | None:
    """For an op that has just run. None unless a copy of those rows could stand in for it."""
    if node.function != GETITEM or type(bounds := node.args[1]) is not slice or node.varies:
        return None
    if len(operands) != 3 or bounds.step is not None:
        return None
    whole, start, stop = (real for _, real in operands)
    is_fresh_layout = whole.stride() == torch.empty(whole.shape, device="meta").stride()
    # On a GPU, a row that is out of range would be an assert, and that can't be taken back.
    if not (is_fresh_layout and whole.is_cpu) or whole.requires_grad:
        return None
    if not all(one.dtype is torch.int64 and one.is_cpu and not one.dim() for one in (start, stop)):
        return None
    (starts, first), (stops, last) = _as_sum(bounds.start), _as_sum(bounds.stop)
    is_unwritten = not any(_is_written(r, term) for term in (*starts, *stops))
    is_inside = 0 <= int(start) < int(stop) <= len(whole)
    is_window = starts[-1] is stops[-1] and is_unwritten and is_inside
    return Window(starts[-1], first, last - first) if is_window else None


def _as_sum(step: Any) -> tuple[list[Step], int]:
    """Of a tensor and a constant. The list has each partial sum, and last that tensor."""
    if (term := _last_term(step)) is None:
        return [step], 0
    sums, offset = _as_sum(term[0])
    return [step, *sums], offset + term[1]


def _last_term(step: Step) -> tuple[Step, int] | None:
    if not isinstance(step, TensorStep) or step.function not in _SIGNS:
        return None
    left, right = step.args
    if type(left) is int and _SIGNS[step.function] > 0:
        left, right = right, left
    return (left, _SIGNS[step.function] * right) if type(right) is int else None


def _is_written(r: Recorder, step: Step) -> bool:
    """Inputs may share memory, so a write to one counts for all."""
    if not isinstance(step.owner, TensorStep):
        return bool(r.written_inputs)
    return step.owner in r.written_results
