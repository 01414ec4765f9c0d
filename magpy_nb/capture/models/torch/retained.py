"""`retain_grad` of a result. Autograd does the work, and the graph reads `.grad` after a pass."""

from __future__ import annotations

from magpy_nb import torch_compat
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.reader import is_dense
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, nodes, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import TensorStep

_RETAIN, _GRAD = Op("method", "retain_grad"), Op("attribute", "grad")


@models(torch_compat.TensorBase.retain_grad)
def _retain_grad(r: Recorder, value: Shadow, /) -> None:
    if not isinstance(value, Tensor) or r.autograd.is_in_backward:
        raise Cut(Reason.TENSOR_OP, "this retain_grad()")
    tensor = tensor_values.guarded(r, value)
    if not tensor.requires_grad:
        raise Cut(Reason.RAISES, "retain_grad()")
    if not value.is_new:
        r.pin(classes.member(r, value, torch_compat.TensorBase, "is_leaf") or NONE)
    if tensor.is_leaf or value.node in r.autograd.retained:
        return
    if not value.is_new or "grad" in value.fields:
        raise Cut(Reason.TENSOR_OP, "this retain_grad()")
    r.recomputed.refuse("its function calls retain_grad()")
    r.recomputed.note_change(r, value.node, "retains_grad")
    r.steps.append(TensorStep(_RETAIN, (value.node,), {}, r.grad_mode, r.frame.origin()))
    r.put(r.autograd.retained, value.node, value)
    nodes.count_operation(r)


def read_gradients(r: Recorder) -> None:
    """After a pass, which has given a new `.grad` to each such tensor that it has reached."""
    for shadow in r.autograd.retained.values():
        tensor, known = shadow.reference(), shadow.fields.get("grad")
        real = None if tensor is None else tensor.grad
        if real is None or (isinstance(known, Tensor) and known.reference() is real):
            continue
        if not is_dense(real):
            raise Cut(Reason.BACKWARD, "a gradient is sparse")
        node = TensorStep(_GRAD, (shadow.node,), {}, r.grad_mode, r.frame.origin())
        r.steps.append(node)
        gradient = nodes.new_result(r, node, real)
        gradient.real = real  # Python may hold no reference to it.
        r.snapshots.append(gradient)
        dispatch.set_grad(r, shadow, gradient)
