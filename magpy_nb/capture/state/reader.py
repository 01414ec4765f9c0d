"""Reads of outside values, and the guards that say what a trace has learnt of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.code.bytecode.dialect import LAZY_IMPORT
from magpy_nb.capture.state.cuts import Cut, DrawCut, unmodelled
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import Checkpoint, Frame
from magpy_nb.capture.state.journal import Journal
from magpy_nb.capture.state.shadows import (
    BOOLEANS,
    NULL,
    NUMBERS_AND_TEXT,
    Obj,
    Plain,
    Shadow,
    Shape,
    Tensor,
    Unread,
    class_shadow,
    is_fixed_class,
    is_plain,
    is_tensor_class,
)
from magpy_nb.capture.state.turns import may_repeat
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, is_step, tested_tensor
from magpy_nb.policy import widening

# A value that has been this many things is not worth a record for each.
MAX_REVERSALS = 32
MAX_DRAWN_BRANCHES = 2
_HOST, _GUARD = Kind.HOST, Kind.GUARD
_TESTS = operator.truth, _C.is_equal
_MODEL_PARTS = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer


class Span(NamedTuple):
    """An address and a size in bytes."""

    real: tuple[int, int]
    operands: tuple[Any, ...]


class Reader(Journal):
    __slots__ = """
        entry_grad_mode frame grad_mode inputs instructions last_operation feedback model_parts
        operations outside read_paths reversals should_retry snapshots trailing_branch uses_gpu
        written_inputs has_number_branch repeats duplicates distinct drawn drawn_branches
        read_objects wide_draws
    """.split()
    frame: Frame  # the one that is running

    def __init__(self, feedback: Feedback) -> None:
        super().__init__()
        self.feedback = feedback
        self.outside: dict[int, Obj] = {}
        self.snapshots: list[Shadow] = []
        self.read_objects: list[Obj] = []  # of both, in the order of their reads
        # Objects whose overlays, or whose use as keys, assume that they are not one another.
        self.distinct: dict[Obj, None] = {}
        # The reads of an item that gave a tensor which the trace knew. Once those have varied, each
        # gets a shadow of its own. The steps of such duplicates are kept by their tensor's `id`.
        self.repeats: list[Step] = []
        self.duplicates: dict[int, set[Step | None]] = {}
        self.inputs: dict[Step, torch.Tensor] = {}
        # The memory of inputs that the graph has written to, and of those read in spite of that.
        self.written_inputs: dict[Step, Span] = {}
        self.read_paths: dict[Step, int] = {}
        # The reads that gave a module, a parameter or an optimiser.
        self.model_parts: set[Step] = set()
        self.entry_grad_mode = self.grad_mode = torch.is_grad_enabled()
        self.operations = 0
        self.last_operation = 0  # the number of steps, just after it
        self.instructions = 0
        self.uses_gpu = False
        # Whether there is a late guard that the graph can't test, and so runs on past.
        self.has_number_branch = False
        # The first branch on a result of the graph, if no tensor op has followed it.
        self.trailing_branch: Checkpoint | None = None
        # For each branch on a result: its last outcome, how often that has changed, and when.
        self.reversals: dict[Any, tuple[Any, int, int]] = {}
        # Random numbers of Python's and what is computed from them, and the places that test one.
        self.drawn: set[Step] = set()
        self.drawn_branches: list[tuple[Any, int]] = []
        # The draws that have many possible values, and the inputs that follow from earlier ones.
        self.wide_draws: set[Step] = set()
        # Whether the capture has learnt something that makes this trace not worth keeping.
        self.should_retry = False

    def is_size(self, value: Plain) -> bool:
        """Whether the graph can compute this number from the sizes of its tensors."""
        raise NotImplementedError

    def check_in_graph(self, guard: Step) -> bool:
        """Return whether this late guard has become a node of the graph."""
        raise NotImplementedError

    # Reading.

    def read(self, real: Any, function: Callable[..., Any], *args: Any) -> Shadow:
        """The shadow of `real`, which is what `function(*args)` gives."""
        return self.wrap(real, Step(_HOST, function, args))

    def find(self, real: Any, function: Callable[..., Any], *args: Any) -> Shadow | None:
        """As `read`, for a function that may give MISSING."""
        step = Step(_HOST, function, args)
        if real is _C.MISSING:
            self.guard(_C.is_same, step, real)
            return None
        if type(real) is LAZY_IMPORT:
            # Using the name runs the import, so the next capture mostly finds its result.
            place = self.frame.routine, self.frame.index
            self.should_retry |= place not in self.feedback.lazy_imports
            self.feedback.lazy_imports.add(place)
            raise unmodelled("a lazy import")
        self.guard(_C.is_present, step)
        return self.wrap(real, step)

    def wrap(self, real: Any, step: Step) -> Shadow:
        made: Obj
        known = self.outside.get(id(real))
        if known is not None:
            if type(known) is Tensor and self._may_be_duplicated(known, step):
                if self.feedback.do_repeats_vary:
                    self.duplicates.setdefault(id(real), {known.step}).add(step)
                    made = Tensor(real, step, is_result=False)
                    self.snapshots.append(made)
                    self.read_objects.append(made)
                    return made
                self.repeats.append(step)
            self.guard(_C.is_same, step, known.step)
            return known
        if is_plain(real):
            return Plain(real, step, step.late)
        kind = type(real)
        if is_tensor_class(kind) and is_dense(real):
            made = Tensor(real, step, is_result=False)
        else:
            made = Obj(_C.native_base(kind), None, real, step)
        self.read_objects.append(made)
        if kind is tuple or kind is frozenset or kind is slice:
            self.snapshots.append(made)  # immutable, so which one it is doesn't matter
        else:
            self.outside[id(real)] = made
            if self.feedback.dynamic and any(_C.is_subtype(kind, cls) for cls in _MODEL_PARTS):
                self.model_parts.add(step)
        return made

    def _may_be_duplicated(self, known: Tensor, step: Step) -> bool:
        """Whether it is data in a sequence, which the trace has only read."""
        if step.function is not _C.item_at or step.note is not None:
            return False
        is_written = known in self.distinct or known.step in self.written_inputs
        return not (is_written or known.real.requires_grad or self.feedback.needs_identities)

    def rely_on_identity(self, tensor: Step | None) -> None:
        """For code that could tell whether two inputs are one tensor."""
        if any(tensor in steps for steps in self.duplicates.values()):
            self.feedback.needs_identities = self.should_retry = True
            raise unmodelled("a tensor that is there twice")

    def unread(self, real: Any, step: Step) -> Unread:
        made = Unread(real, step)
        self.snapshots.append(made)
        return made

    def resolve(self, local: Shadow) -> Shadow:
        """A local's value, which is NULL if it is unbound."""
        if not isinstance(local, Unread):
            return local
        if local.shadow is None:
            assert local.step is not None
            is_bound = local.real is not _C.MISSING
            self.guard(
                *(_C.is_present, local.step) if is_bound else (_C.is_same, local.step, NULL.real)
            )
            local.shadow = self.wrap(local.real, local.step) if is_bound else NULL
        return local.shadow

    # Guards.

    def guard(self, function: Callable[..., Any], *args: Any, note: Any = None) -> None:
        step = Step(_GUARD, function, args, note)
        if step.late and self.check_in_graph(step):
            return
        if step.late:
            step.note = self.frame.routine, self.frame.index
            self._before_late_guard(step.note)
            self._count_reversal(step)
            # An op that eager would have branched away from may assert, which ends a GPU's work.
            if tested_tensor(step) is None:
                if self.uses_gpu:
                    raise Cut(Reason.NUMBER_FROM_TENSOR, "a branch")
                self.assign(self, "has_number_branch", True)
        elif self.drawn and function is not _C.has_type and self.is_drawn(args):
            self._before_drawn_branch((self.frame.routine, self.frame.index))
        self.steps.append(step)

    def is_drawn(self, operands: Iterable[Any]) -> bool:
        """Whether any of them follows from a random number of Python's."""
        steps = [one for one in operands if isinstance(one, Step)]
        inner = (one.args for one in steps if one.function in _TESTS)
        return not self.drawn.isdisjoint(steps) or any(map(self.is_drawn, inner))

    def follows_a_wide_draw(self, step: Step | None) -> bool:
        """By arithmetic. What is read from a randomly chosen object may be the same for all."""
        pending, seen = [step] if step and self.wide_draws else [], set()
        while pending:
            if (one := pending.pop()) in self.wide_draws:
                return True
            if one.kind is _HOST and one not in seen and not _is_a_read(one):
                seen.add(one)
                pending += [arg for arg in one.args if isinstance(arg, Step)]
        return False

    def cut_if_drawn(self, value: Plain) -> None:
        """Before a model has begun, a cut costs less than a record for each random value does."""
        if self.follows_a_wide_draw(value.step) and not self.feedback.wants_one_graph:
            inputs = self.inputs.values()
            if not any(one.requires_grad or type(one) is torch.nn.Parameter for one in inputs):
                raise DrawCut(Reason.RANDOM_BRANCH)

    def _before_drawn_branch(self, place: tuple[Any, int]) -> None:
        """Each doubles the records. That is worth it only to keep a backward pass in the graph."""
        self.drawn_branches.append(place)
        if len(self.drawn_branches) > MAX_DRAWN_BRANCHES:
            self.feedback.unstable_branches.update(self.drawn_branches)
            self.should_retry = True
        has_history = any(getattr(step, "grad_fn_name", None) for step in self.steps)
        if not has_history or place in self.feedback.unstable_branches:
            raise Cut(Reason.RANDOM_BRANCH)

    def _before_late_guard(self, place: tuple[Any, int]) -> None:
        for frame in self.frame.chain():
            for unrolled in frame.open_loops:
                # The test of a `while` loop may be in a function that it calls.
                is_while = unrolled.loop.header == unrolled.loop.body
                may_end = unrolled.loop.can_exit_early and (frame is self.frame or is_while)
                if may_end and may_repeat(frame, unrolled):
                    raise Cut(Reason.LOOP, checkpoint=unrolled.entry)
        if place in self.feedback.unstable_branches:
            raise Cut(Reason.UNSTABLE_BRANCH)
        self.prefer_to_end_here()

    def _count_reversal(self, guard: Step) -> None:
        """A branch that keeps turning within one run won't take the same turns in the next."""
        outcome = guard.function, guard.args[-1] is True
        site = guard.note, *(frame.caller_index for frame in self.frame.chain())
        earlier, count, time = self.reversals.get(site, (outcome, 0, 0))
        if time != self.instructions:  # `in` makes several tests at once.
            self.reversals[site] = outcome, count + (outcome != earlier), self.instructions
        if count >= MAX_REVERSALS:
            self.feedback.unstable_branches.add(guard.note)
            self.should_retry = True
            raise Cut(Reason.UNSTABLE_BRANCH)

    def prefer_to_end_here(self) -> None:
        """A replay could fail here, after its graph. If no tensor op follows, it needn't try."""
        checkpoint = self.frame.checkpoint()
        if self.trailing_branch is None and checkpoint.steps >= self.last_operation:
            self.assign(self, "trailing_branch", checkpoint)

    def expect(self, outcome: bool, function: Callable[..., Any], *args: Any) -> bool:
        """Guard that a native test, which gives a bool, comes out as it does now."""
        if any(map(is_step, args)):
            if outcome:
                self.guard(function, *args)
            else:
                self.guard(_C.is_falsy, Step(_HOST, function, args))
        return outcome

    def pin(self, value: Shadow) -> Any:
        """The value as a constant."""
        if type(value) is Plain and value.is_pinned:
            return value.real
        if not isinstance(value, Plain):
            raise unmodelled(f"this use of a {name_of_type(value)}")
        if isinstance(value, Shape):
            for part in value.parts:
                self.pin(part)
            value.is_pinned = True
        elif not value.is_pinned:
            assert value.step is not None
            if self.waits_for_values(value) and type(value.real) not in BOOLEANS:
                raise Cut(Reason.NUMBER_FROM_TENSOR, "Python")
            if type(value.real) in NUMBERS_AND_TEXT:
                if self.widens(value, widening.CONSTANTS):
                    raise Cut(Reason.CHANGING_VALUE)
                self.cut_if_drawn(value)
            self.guard(_C.is_equal, value.step, value.real)
            value.is_pinned = value.is_typed = True
        return value.real

    def waits_for_values(self, value: Plain) -> bool:
        """Whether it is known only after the graph, which can't compute it as it can a size."""
        is_late = value.step is not None and value.step.late and not value.is_pinned
        return is_late and not self.is_size(value)

    def varies(self, value: Plain) -> bool:
        if value.is_pinned:
            return False
        value.is_volatile = value.is_volatile or self.widens(value, widening.NUMBERS)
        value.is_volatile = value.is_volatile or self.follows_a_wide_draw(value.step)
        return value.is_volatile

    def widens(self, value: Plain, limit: int) -> bool:
        """Whether it has had more values than this, in the captures from this place."""
        assert value.step is not None
        seen = self.feedback.values.add(self.path_of(value.step), repr(value.real))
        return widening.widens(seen, limit)

    def path_of(self, root: Step) -> int:
        """The same in each capture from this place, for a value that is read in the same way."""
        paths, pending = self.read_paths, [root]
        while pending:
            step = pending[-1]
            if step in paths:
                pending.pop()
                continue
            unknown = [arg for arg in step.args if isinstance(arg, Step) and arg not in paths]
            if unknown and step.kind is _HOST:
                pending += unknown
                continue
            parts = [paths.get(arg) if isinstance(arg, Step) else _mark(arg) for arg in step.args]
            paths[pending.pop()] = hash((repr(step.function), *parts))
        return paths[root]

    def operand(self, value: Shadow) -> Any:
        """What stands for a constant or an outside value among a step's arguments."""
        if isinstance(value, Plain) and value.is_pinned:
            return value.real
        if value.step is None:
            raise unmodelled(f"this use of a new {name_of_type(value)}")
        return value.step

    def kind(self, value: Shadow) -> type:
        """The native class of a value, guarded."""
        if type(value) is not Plain and isinstance(value, Obj):
            if value.cls is None:
                self.class_of(value)
            return value.base
        assert isinstance(value, Plain)
        if not value.is_typed:
            self.guard(_C.has_type, value.step, type(value.real))
            value.is_typed = True
        return type(value.real)

    def class_of(self, value: Shadow) -> Shadow:
        if not isinstance(value, Obj):
            return class_shadow(self.kind(value))
        if value.cls is None:
            cls = type(value.real)
            if is_fixed_class(cls):
                self.guard(_C.has_type, value.step, cls)
                value.cls = class_shadow(cls)
            else:
                value.cls = self.read(cls, _C.type_of, value.step)
                self.layout_of(value.cls)
        return value.cls

    def layout_of(self, cls: Shadow) -> type:
        """The native base of a class, guarded."""
        if isinstance(cls, Plain):
            return _C.native_base(self.pin(cls))
        assert isinstance(cls, Obj)
        base = _C.native_base(cls.real)
        if "<layout>" not in cls.fields:
            cls.fields["<layout>"] = None
            self.guard(_C.is_same, Step(_HOST, _C.native_base, (cls.step,)), base)
        return base


def _is_a_read(step: Step) -> bool:
    function = step.args[0] if step.function is _C.call_with_keywords else step.function
    is_ours = getattr(function, "__self__", None) is _C
    return is_ours or getattr(function, "__name__", "") in ("getattr", "getitem", "__getitem__")


def _mark(constant: Any) -> Any:
    """A dict is a namespace, such as that of `sys`, whose text is long and changes."""
    return id(constant) if type(constant) is dict else repr(constant)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether sizes and strides describe it, and it holds data on the CPU or a CUDA device.

    No guard reads another device's settings, such as its autocast.
    """
    special = tensor.is_nested or tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda)
    return tensor.layout is torch.strided and not special and torch_compat.has_storage(tensor)


def name_of_type(value: Shadow) -> str:
    cls = value.cls.real if isinstance(value, Obj) and value.cls else type(value.real)
    if cls is torch.Tensor and not (value.real is None or value.real.is_cpu or value.real.is_cuda):
        return f"Tensor on {value.real.device.type}"
    return _C.class_name(cls)
