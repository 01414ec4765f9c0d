"""The ops of a custom Function's `backward`, which leave the trace as a subgraph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.reader import is_dense
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Tensor, is_tensor_class
from magpy_nb.ir.graph import Op, Ref, Subgraph
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Step, TensorStep, as_node, steps_in

_PARAMETER = Op("function", "parameter")  # No graph holds it.
_NOT_WITHIN = ("autograd", "function", "branch", "size", "mode")


def parameter(r: Recorder, real: torch.Tensor, like: Step) -> Tensor:
    """For a tensor that autograd hands over, whose sizes are those of `like`."""
    if not is_tensor_class(type(real)) or not is_dense(real):
        raise Cut(Reason.CUSTOM_FUNCTION)
    node = TensorStep(_PARAMETER, (), {}, r.grad_mode, None)
    node.spec, node.version = TensorSpec.of(real), torch_compat.version_or_zero(real)
    node.varies = like.varies
    r.put(r.autograd.inner_steps, node)
    return Tensor(real, node, is_result=True)


def take_subgraph(
    r: Recorder, first: int, parameters: Sequence[Iterable[Step]], outputs: Sequence[Step | None]
) -> tuple[Subgraph, list[Step]]:
    """Of the ops from step `first` on. Each parameter is given as the steps that stand for it.

    What else the ops use becomes further parameters, and is returned too.
    """
    inner = [step for step in r.steps[first:] if isinstance(step, TensorStep)]
    if any(step.late and not isinstance(step, TensorStep) for step in r.steps[first:]):
        raise Cut(Reason.CUSTOM_FUNCTION)
    made = set(inner)
    for step in inner:
        is_plain = step.function.namespace not in _NOT_WITHIN and not step.is_incidental
        # Whether attention's settings are guarded, and safe in a schedule, is decided by the node.
        is_plain &= "attention" not in step.function.name
        if not is_plain or step.random_device or step.sized_at or not made.issuperset(step.writes):
            raise Cut(Reason.CUSTOM_FUNCTION)
    refs = {step: Ref(at) for at, steps in enumerate(parameters) for step in steps}
    used = steps_in(([(step.args, step.kwargs) for step in inner], list(outputs)))
    operands = [step for step in dict.fromkeys(used) if step not in refs and step not in made]
    if any(isinstance(step, TensorStep) and step.spec is None for step in operands):
        raise Cut(Reason.CUSTOM_FUNCTION)  # a size
    count = len(parameters) + len(operands)
    refs |= {step: Ref(at) for at, step in enumerate([*operands, *inner], len(parameters))}
    r.steps[first:] = [step for step in r.steps[first:] if step not in made]
    r.results[:] = [shadow for shadow in r.results if shadow.node not in made]
    for step in inner:
        r.put(r.autograd.inner_steps, step)
    r.assign(r, "last_operation", len(r.steps))
    nodes = tuple(as_node(step, refs) for step in inner)
    results = tuple(None if step is None else refs[step] for step in outputs)
    return Subgraph(count, nodes, results), operands


def uses_inner_steps(r: Recorder, roots: Iterable[Step]) -> bool:
    """Whether something that a `backward` has seen or made is needed after it."""
    seen: set[Step] = set()
    pending = list(roots)
    while pending:
        step = pending.pop()
        if step in r.autograd.inner_steps:
            return True
        if step.late and step not in seen:
            seen.add(step)
            pending += steps_in((step.args, getattr(step, "kwargs", ())))
    return False
