"""The derivative along a path whose nodes save no tensor, such as that of `(h + bias).mean()`.

A backward pass frees nothing there, so eager allows another. The derivative depends on sizes
alone. So it is found when someone asks, by running the path's ops again on zeros.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.ir.steps import Step, TensorStep, steps_in


class OpenPath:
    """From `sources` to `result`. It is a `stubs.Derivative`."""

    def __init__(self, result: Step, sources: Sequence[Step], ops: Sequence[TensorStep]) -> None:
        self._result, self._sources, self._ops = result, sources, ops
        used = [*sources, *(step for op in ops for step in _operands(op)), result]
        given = [step for step in dict.fromkeys(used) if step not in ops]
        # A call is told the value of each number among these, and the shape of each tensor.
        self.unknowns = [step for step in given if step.spec is None or step.varies]
        self.tensors = [step for step in given if step.spec is not None]

    def __call__(self, gradient: torch.Tensor, known: Sequence[Any]) -> Sequence[Any]:
        values = dict(zip(self.unknowns, known, strict=True))
        with (
            torch_compat.outside_transforms(),
            torch_compat.autocast_disabled(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            values |= {step: _zeros(step, values.get(step)) for step in self.tensors}
            leaves = [values[step].requires_grad_() for step in self._sources]
            for op in self._ops:
                kwargs = {name: _filled(value, values) for name, value in op.kwargs.items()}
                values[op] = op.function.resolve()(*_filled(op.args, values), **kwargs)
        return torch.autograd.grad(
            values[self._result],
            leaves,
            gradient,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )


def find_path(
    steps: Sequence[Step], result: Step, sources: Sequence[Step], stops: Collection[Step]
) -> OpenPath | None:
    """No path goes on through one of `stops`. None if writes to memory make it unclear."""
    needed, memory, ops = {result}, {result}, []
    given = {step.owner for step in (*sources, *stops) if step is not result}
    written_later: set[Step] = set()
    for op in reversed(list(_following(steps, sources, stops, result))):
        if not given.isdisjoint(op.writes):
            written_later.update(op.writes)
        elif op in needed or not memory.isdisjoint(op.writes):
            ops.append(op)
            needed.update(_operands(op))
            memory.update(step.owner for step in _operands(op))
            if any(step.owner in written_later for step in _operands(op)):
                return None
    path = OpenPath(result, sources, ops[::-1])
    written = {owner for op in ops for owner in op.writes}
    is_clear = ops and not any(step.base in written for step in path.tensors)
    return path if is_clear else None


def _following(
    steps: Sequence[Step], sources: Sequence[Step], stops: Collection[Step], result: Step
) -> Iterator[TensorStep]:
    """The ops through which a gradient may flow to the sources."""
    reached, written = set(sources), set[Step]()
    for op in steps:
        if not isinstance(op, TensorStep) or not op.grad_enabled or op.host is not None:
            continue
        is_tracked = op.function.namespace != "autograd" and (not op.spec or op.spec.requires_grad)
        if not is_tracked or (op in stops and op is not result):
            continue
        if any(step in reached or step.owner in written for step in _operands(op)):
            reached.add(op)
            written.update(owner for owner in op.writes if owner is result or owner not in stops)
            yield op


def _operands(op: TensorStep) -> list[Step]:
    return steps_in((op.args, op.kwargs))


def _zeros(step: Step, shape: Sequence[int] | None) -> torch.Tensor:
    spec = step.spec
    assert spec is not None
    order = sorted(range(len(spec.shape)), key=lambda dim: -spec.stride[dim])
    shape = spec.shape if shape is None else shape
    return torch.empty_permuted(shape, order, dtype=spec.dtype, device=spec.device).zero_()


def _filled(value: Any, values: dict[Step, Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_filled(item, values) for item in value)
    if type(value) is slice:
        return slice(*_filled((value.start, value.stop, value.step), values))
    return values[value] if isinstance(value, Step) else value
