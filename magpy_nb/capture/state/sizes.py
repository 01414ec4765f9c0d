"""Sizes that change, and numbers that are computed from them.

Each is a number like any other, with a host step. It also has a *term*, which says how the graph
computes it. That becomes nodes when an op takes the number, or when the number is tested and only
the graph knows it.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.reader import Reader
from magpy_nb.capture.state.shadows import INTEGERS, Plain, Shadow, Shape
from magpy_nb.ir import sizes
from magpy_nb.ir.graph import PART, Op
from magpy_nb.ir.specs import Varies
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in
from magpy_nb.policy.widening import widens

_SHIFTS = operator.add, operator.sub, operator.iadd, operator.isub
SIZE = Op("method", "size")
_TESTS: dict[Any, Op] = {
    _C.is_equal: Op("operator", "eq"),
    **{getattr(operator, name): Op("operator", name) for name in "lt le eq ne gt ge".split()},
}


class Term(NamedTuple):
    op: Op
    operands: tuple[Any, ...]  # `Plain`s, the steps of tensors, and constants


class Sizes:
    def __init__(self, r: Reader) -> None:
        self._r = r
        self.terms: dict[Step, Term] = {}
        # The owners of tensors whose values have given an op its sizes.
        self.sources: dict[Step, None] = {}
        # The values of 0-d tensors: see `size_tensors`.
        self.held: dict[Step, Plain] = {}
        self._nodes: dict[Step, TensorStep] = {}
        # Terms with an operand that is no size, and is not known to be constant either.
        self._mixed: dict[Step, list[Plain]] = {}

    def includes(self, value: Shadow) -> bool:
        if not isinstance(value, Plain) or value.is_pinned:
            return False
        return isinstance(value, Shape) or value.step in self.terms

    def is_pure(self, value: Plain) -> bool:
        """Whether it is computed from sizes and from numbers that have never changed."""
        if not self.includes(value) or value.step is None:
            return False
        return not any(self._r.varies(other) for other in self._mixed.get(value.step, ()))

    def new(self, real: Any, step: Step, op: Op, *operands: Any) -> Plain:
        self.terms[step] = Term(op, operands)
        others: dict[Plain, None] = {}
        for operand in operands:
            if self.includes(operand):
                others |= dict.fromkeys(self._mixed.get(operand.step, ()))
            elif isinstance(operand, Plain) and not operand.is_pinned:
                others[operand] = None
        if others:
            self._mixed[step] = list(others)
        size = Plain(real, step, is_volatile=True)
        size.is_typed = True
        return size

    def of_result(self, tensor: Step, dim: int, real: int) -> Plain:
        """If Python still needs it after the graph, it leaves that as a tensor's length."""
        r = self._r
        node = self._add_size(SIZE, tensor, dim)
        carrier = self._add_size(Op("size", "carry"), node)
        carrier.spec = sizes.carrier_spec(real)
        node.host = Step(Kind.HOST, torch_compat.TensorBase.size, (carrier, 0), "a size")
        r.read_paths[node.host] = hash((r.operations, r.instructions, dim))
        self._nodes[node.host] = node
        return self.new(real, node.host, SIZE, tensor, dim)

    def operand(self, value: Plain, is_limit: bool = False) -> Any:
        """What stands for a number among a node's arguments: a node, or else a constant.

        A limit, which a size is only held against, makes no code faster by being constant.
        """
        r = self._r
        if not value.is_pinned and value.step is not None:
            if value.step in self.terms or value.step in self._nodes:
                return self._node(value.step)
            if self._may_become_a_size(value, is_limit):
                return self._carry_in(value)
        real = r.pin(value)
        return real.item() if hasattr(real, "item") else real

    def check_in_graph(self, guard: Step) -> bool:
        """Return whether this late guard tests only sizes, and so has become a node."""
        outcome, test = True, guard
        if guard.function is _C.is_falsy:
            outcome, test = False, guard.args[0]
        elif guard.function is operator.truth:
            test = guard.args[0]
        elif guard.function is _C.is_equal and type(guard.args[1]) is bool:
            test, outcome = guard.args
        if test in self.terms:
            self.check("expect", self._node(test), outcome)
            return True
        steps = [arg for arg in test.args if isinstance(arg, Step)]
        if test.function not in _TESTS or not all(step in self.terms for step in steps):
            return False
        arguments = [self._node(arg) if isinstance(arg, Step) else arg for arg in test.args]
        self.check("expect", self._add_size(_TESTS[test.function], *arguments), outcome)
        return True

    def check(self, name: str, *arguments: Any) -> None:
        self.add_node(Op("size", name), arguments, {})

    def add_node(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorStep:
        r = self._r
        node = TensorStep(op, args, kwargs, r.grad_mode, r.frame.origin())
        r.steps.append(node)
        return node

    def _node(self, step: Step) -> TensorStep:
        if step not in self._nodes:
            op, operands = self.terms[step]
            is_limit = op.name in ("lt", "le", "gt", "ge")
            arguments = [
                self.operand(one, is_limit) if isinstance(one, Plain) else one for one in operands
            ]
            self._nodes[step] = self._add_size(op, *arguments)
            self._nodes[step].host = step
        return self._nodes[step]

    def _add_size(self, op: Op, *arguments: Any) -> TensorStep:
        node = self.add_node(op, arguments, {})
        node.varies, node.is_incidental = Varies.SIZES, True
        return node

    def _may_become_a_size(self, value: Plain, is_limit: bool) -> bool:
        r = self._r
        if r.feedback.dynamic is False or r.kind(value) not in INTEGERS or value.real < 0:
            return False
        is_expected = is_limit or (bool(r.feedback.dynamic) and r.varies(value))
        assert value.step is not None
        is_expected |= value.step.function in _SHIFTS and self.follows_a_size(value.step)
        return is_expected or r.widens(value, r.feedback.size_limit)

    def follows_a_size(self, step: Step) -> bool:
        """Whether just one of its operands has varied enough to be a size.

        While that was a constant, so was the result, which therefore has no observations yet.
        """
        feedback = self._r.feedback
        paths = (self._r.path_of(arg) for arg in step.args if isinstance(arg, Step))
        return sum(widens(feedback.values.at(path), feedback.size_limit) for path in paths) == 1

    def _carry_in(self, value: Plain) -> TensorStep | int:
        r, step, real = self._r, value.step, int(value.real)
        assert step is not None
        if real < sizes.SMALLEST:  # Pinning it would end the trace, since it keeps changing.
            r.guard(_C.is_equal, step, value.real)
            value.is_pinned = True
            return real
        number = step if type(value.real) is int else Step(Kind.HOST, int, (step,))
        r.guard(operator.ge, number, sizes.SMALLEST)
        carrier = Step(Kind.HOST, sizes.carry, (number,))
        carrier.spec, carrier.varies = sizes.carrier_spec(real), Varies.SIZES
        r.inputs[carrier] = sizes.carry(real)
        self._nodes[step] = self._add_size(SIZE, carrier, 0)
        self._nodes[step].host = number
        return self._nodes[step]


def watch(tensor: Step) -> None:
    """From now on the trace relies on whose memory this tensor has."""
    while isinstance(tensor, TensorStep) and not tensor.is_watched:
        tensor.is_watched = True
        if tensor.base is None:
            return
        call = tensor.args[0] if tensor.function == PART else tensor
        viewed = (step for step in steps_in((call.args, call.kwargs)) if step.owner is tensor.base)
        tensor = next(viewed, tensor.base)
