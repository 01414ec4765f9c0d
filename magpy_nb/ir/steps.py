"""A trace: what one stretch of a real run read, checked, computed and changed.

Steps form a dependency graph. An argument of a step is another step, or else a constant. Every
read sees the state from before the stretch began, because reads of its own writes were answered
during capture. So reads are listed nowhere: they run when a listed step first needs them.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from magpy_nb import _C
from magpy_nb.ir.graph import Node, Op, Ref, Scope
from magpy_nb.ir.reasons import Cause, Origin
from magpy_nb.ir.specs import TensorSpec, Varies


class Kind(enum.Enum):
    FRAMES = enum.auto()  # the suspended frames that a replay starts from
    HOST = enum.auto()  # a native call with no effect: a read, or arithmetic
    GUARD = enum.auto()  # a native call that must return True
    TENSOR = enum.auto()  # a node of the graph
    BUILD = enum.auto()  # makes or fills an object that escapes
    EFFECT = enum.auto()  # changes what was there before


Step = _C.Step
_C.set_unvarying(Varies.NOTHING)
is_step = Step.__instancecheck__


class Window(NamedTuple):
    """The rows from `base + offset` on, where `base` is a 0-d tensor."""

    base: Step
    offset: int
    length: int


class TensorStep(Step):
    """Its arguments may be nested in tuples, lists and slices.

    A step among them is a tensor, a node that computes a size, or else a changing number, whose
    function is `float` or `int`.
    """

    __slots__ = (
        "block",
        "callers",
        "edge",
        "grad_enabled",
        "grad_fn_name",
        "host",
        "is_incidental",
        "is_watched",
        "kwargs",
        "origin",
        "random_device",
        "scope",
        "sized_at",
        "version",
        "window",
        "writes",
    )

    def __init__(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        grad_enabled: bool,
        origin: Origin | None,
    ) -> None:
        super().__init__(Kind.TENSOR, op, args)
        self.late = True
        self.kwargs = kwargs
        self.grad_enabled = grad_enabled
        self.origin = origin
        self.scope: Scope = ()
        self.callers: tuple[Origin, ...] = ()
        for operand in steps_in((args, kwargs)):
            if operand.varies > self.varies:
                self.varies = operand.varies
        # For a size: the step that gives the same number outside the graph.
        self.host: Step | None = None
        # If its result's size depends on the values in a tensor: the place of its instruction.
        self.sized_at: tuple[Any, int] | None = None
        # Of such a slice, if only its start does. It then fails where the slice would be shorter.
        self.window: Window | None = None
        # Whether the graph can do without it, unless its result is used.
        self.is_incidental = False
        # Whether the trace relies on its result being a view, or on its being none.
        self.is_watched = False
        # The owners of the memory that it writes to.
        self.writes: tuple[Step, ...] = ()
        self.random_device: Any = None
        # The number of the checkpointed block that it lies in.
        self.block: int | None = None
        # Of its result: autograd's state. The edge is its node's number, and which output it is.
        self.version = 0
        self.grad_fn_name: str | None = None
        self.edge: tuple[int, int] | None = None


@dataclass(slots=True)
class Trace:
    frames: Step
    # Guards, host ops that can raise, and tensor ops, in the order they ran.
    steps: list[Step]
    builds: list[Step]
    effects: list[Step]
    # Whether a host op on one of the graph's results may raise.
    can_fail_late: bool
    # Calls that put torch's modes back, if the graph stops half way.
    restores: list[tuple[Any, ...]]
    # What the outermost frame returns, if the trace goes that far.
    result: Any
    returns: bool
    # Whether it is a whole run of its region: it returns, or ends where a loop turns.
    is_whole: bool
    origin: Origin
    settings: tuple[tuple[str, Any], ...]
    default_device: torch.device | None
    grad_enabled: bool
    # The tensor ops that the user's code called.
    operations: int
    instructions: int
    # The most that the run added to the memory in use, and the old gradients that it had freed by
    # its backward passes.
    peak_bytes: int
    released_bytes: int
    # Why it ends, unless it returns.
    cause: Cause | None = None


def steps_in(tree: Any) -> list[Step]:
    found: list[Step] = []
    _collect_steps((tree,), found)
    return found


def _collect_steps(values: Iterable[Any], found: list[Step]) -> None:
    for value in values:
        kind = type(value)
        if kind is tuple or kind is list:
            _collect_steps(value, found)
        elif kind is dict:
            _collect_steps(value.values(), found)
        elif kind is slice:
            _collect_steps((value.start, value.stop, value.step), found)
        elif issubclass(kind, Step):
            found.append(value)


def as_node(step: TensorStep, refs: Mapping[Step, Ref]) -> Node:
    def refer(value: Any) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            return kind(map(refer, value))
        if kind is slice:
            return slice(*refer((value.start, value.stop, value.step)))
        return refs[value] if isinstance(value, Step) else value

    kwargs = {name: refer(value) for name, value in step.kwargs.items()}
    shown = step.origin, step.scope, None if step.spec is None else step.spec.shape
    return Node(step.function, refer(step.args), kwargs, step.grad_enabled, *shown)


def extent_of(tensor: Step) -> Step | int:
    """The bytes that an input spans."""
    assert tensor.spec is not None
    return Step(Kind.HOST, _extent, (tensor,)) if tensor.varies else tensor.spec.extent


def _extent(tensor: Any) -> int:
    return int(tensor.nbytes) if tensor.is_contiguous() else TensorSpec.of(tensor).extent


def gpu_of(steps: Iterable[Step]) -> torch.device | None:
    devices = (step.spec.device for step in steps if step.spec is not None)
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def tested_tensor(guard: Step) -> tuple[TensorStep, bool] | None:
    """The result whose truth this late guard tests, if that is all it does, and the outcome."""
    test = guard.args[0]
    if guard.function is _C.is_equal and getattr(test, "function", None) is bool:
        outcome = guard.args[1]
    elif guard.function is operator.truth or guard.function is _C.is_falsy:
        outcome = guard.function is operator.truth
        # A sum of one number starts at 0, as in `GradScaler.step`.
        if getattr(test, "function", None) is operator.add and type(test.args[0]) is int:
            test = None if test.args[0] else test.args[1]
        if getattr(test, "function", None) is not torch.Tensor.item:
            return None
    else:
        return None
    return (test.args[0], outcome) if isinstance(test.args[0], TensorStep) else None
