"""`data_ptr`. Attention layers compare two of them, to tell whether query and key are one."""

from __future__ import annotations

from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import operators
from magpy_nb.capture.state.builder import Builder, Rebuildable
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Plain, Shadow, Tensor
from magpy_nb.capture.tensors import layouts, scalars, tensor_values
from magpy_nb.capture.values import host
from magpy_nb.capture.values.identity import identical
from magpy_nb.ir.graph import Op
from magpy_nb.ir.steps import Kind, Step

_DATA_PTR: Any = torch_compat.TensorBase.data_ptr


class _Address(Rebuildable):
    """It differs at each replay, so it is no number to any other model."""

    __slots__ = ("node", "target")

    def __init__(self, r: Recorder, target: Tensor) -> None:
        super().__init__(object, r.frame.checkpoint(), Plain(int))
        self.target = target
        self.node = target.node

    def rebuild(self, escape: Builder) -> Step | None:
        return None if self.node.kind is Kind.TENSOR else Step(Kind.HOST, _DATA_PTR, (self.node,))


@models(_DATA_PTR)
def _address(r: Recorder, tensor: Shadow, /) -> Shadow:
    if not isinstance(tensor, Tensor):
        raise unmodelled("the address of this tensor")
    tensor_values.guarded(r, tensor)
    return _Address(r, tensor)


def _are_equal(r: Recorder, left: _Address, right: _Address) -> bool:
    nodes = left.node, right.node
    if nodes[0] is nodes[1]:
        return True
    reals = [side.target.reference() for side in (left, right)]
    # Memory that has been freed is used again, and all empty tensors have one address.
    is_unchanged = left.target.node is nodes[0] and right.target.node is nodes[1]
    if not is_unchanged or any(real is None or not real.numel() for real in reals):
        raise unmodelled("comparing these addresses")
    if all(node.kind is not Kind.TENSOR for node in nodes):
        steps = (Step(Kind.HOST, _DATA_PTR, (node,)) for node in nodes)
        return r.expect(_DATA_PTR(reals[0]) == _DATA_PTR(reals[1]), _C.is_equal, *steps)
    identical(r, left.target, right.target)
    count = layouts.query(r, Op("method", "numel"), [left.target], {}, None)
    if isinstance(count, Plain):
        operators.truth_of_plain(r, count)
    owners = [node.owner for node in nodes]
    if any(owner.kind is Kind.TENSOR for owner in owners):
        are_apart = owners[0] is not owners[1]
    else:
        first, second = (scalars.span_of(r, owner) for owner in owners)
        are_apart = _C.are_disjoint(1, *first.real, *second.real)
        r.expect(are_apart, _C.are_disjoint, 1, *first.operands, *second.operands)
    if not are_apart:
        raise unmodelled("comparing addresses within one tensor")
    return False


def _model_comparison(method: Any, if_equal: bool) -> None:
    @models(method)
    def _compare(r: Recorder, left: Shadow, right: Shadow, /) -> Shadow:
        if isinstance(left, _Address) and isinstance(right, _Address):
            return boolean(_are_equal(r, left, right) == if_equal)
        return host.compute(r, method, [left, right])


_model_comparison(int.__eq__, True)
_model_comparison(int.__ne__, False)
