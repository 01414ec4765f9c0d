"""Methods that change a tensor's shape in place. To the graph, the tensor becomes another value."""

from __future__ import annotations

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state import sizes
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.capture.values.stores import new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in

_DATA = Op("attribute", "data")


def count_write(r: Recorder, tensor: Tensor) -> None:
    """Advance the tensor's version, where no node of the graph does."""
    node, owner = tensor.node, tensor.node.owner
    while isinstance(node, TensorStep) and node is not owner:
        if node.function == _DATA:
            raise unmodelled("changing what .data gave")
        sources = list(steps_in((node.args, node.kwargs)))
        node = next((source for source in sources if source.owner is owner), sources[0])
    if tensor.tensor.is_inference():
        return
    if isinstance(owner, TensorStep):
        r.assign(owner, "version", owner.version + 1)
    else:
        bump = torch_compat.required(torch_compat.bump_versions)
        r.push(r.effects.calls, (bump, Step(Kind.HOST, _C.make_tuple, (owner,))))


def _own(r: Recorder, tensor: Shadow, name: str) -> Tensor:
    """Autograd may have saved the tensor, and would notice the change."""
    has_history = any(getattr(result.node, "grad_fn_name", None) for result in r.results)
    if not isinstance(tensor, Tensor) or not tensor.is_new or tensor.tensor.requires_grad:
        raise Cut(Reason.TENSOR_OP, f"{name}(), which reshapes in place,")
    if any(written.fields.get(tensor_values.REBOUND) is tensor for written in r.effects.written):
        raise Cut(Reason.TENSOR_OP, f"{name}() of what was assigned to .data")
    if has_history:
        raise Cut(Reason.TENSOR_OP, f"{name}() under autograd")
    return tensor


def _become(r: Recorder, tensor: Tensor, result: Shadow) -> Tensor:
    assert isinstance(result, Tensor)
    old, new = tensor.node, result.node
    sizes.watch(old)
    r.assign(tensor, "node", new)
    r.assign(tensor, "shape", None)
    r.assign(result, "node", old)
    unseen.forget([result])
    count_write(r, tensor)
    return tensor


def _model_view(name: str) -> None:
    @models(vars(torch_compat.TensorBase)[f"{name}_"])
    def _reshape(r: Recorder, value: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        tensor = _own(r, value, f"{name}_")
        result = view = unseen.run(r, Op("method", name), [tensor, *args], kwargs)
        if not torch_compat.is_view(tensor.tensor):  # So it has to leave the trace as no view.
            result = unseen.run(r, Op("method", "detach"), [view], {})
            unseen.forget([view])
        return _become(r, tensor, result)


for _name in ("unsqueeze", "squeeze", "t", "transpose"):
    _model_view(_name)


def _allocate(r: Recorder, value: Shadow, size: Shadow) -> Run[Shadow]:
    """Old code makes a tensor by resizing an empty one."""
    tensor = _own(r, value, "resize_")
    is_shared = any(result.node.base is tensor.node for result in r.results)
    shape = r.pin((yield from dispatch.get_field(r, tensor, "shape", False)))
    if tensor.node.base is not None or is_shared or shape != (0,):
        raise Cut(Reason.TENSOR_OP, "resize_(), which reshapes in place,")
    return _become(r, tensor, unseen.run(r, Op("method", "new_empty"), [tensor, size], {}))


@models(torch_compat.TensorBase.resize_)
def _resize(r: Recorder, tensor: Shadow, first: Shadow, /, *others: Shadow) -> Run[Shadow]:
    is_sequence = not others and issubclass(r.kind(first), tuple | list)
    size = first if is_sequence else new_sequence(tuple, [first, *others])
    return (yield from _allocate(r, tensor, size))


@models(torch_compat.TensorBase.resize_as_)
def _resize_as(r: Recorder, tensor: Shadow, other: Shadow, /) -> Run[Shadow]:
    size = yield from dispatch.get_field(r, other, "shape", False)
    return (yield from _allocate(r, tensor, size))


@models(torch_compat.TensorBase.detach_)
def _detach(r: Recorder, tensor: Shadow, /) -> Shadow:
    if not isinstance(tensor, Tensor) or not tensor.is_new or tensor.tensor.requires_grad:
        raise Cut(Reason.TENSOR_OP, "detach_()")
    return tensor
