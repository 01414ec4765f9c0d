"""One trace in the making: its steps, the outside objects it has met, and an undo log."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.frames import Checkpoint, Frame, OpenLoop
from magpy_nb.capture.memory import Memory
from magpy_nb.capture.output import Output
from magpy_nb.capture.paths import Paths
from magpy_nb.capture.shadows import (
    BOOLEANS,
    FLOATS,
    INTEGERS,
    NULL,
    Cut,
    Obj,
    Plain,
    Raised,
    Shadow,
    Shape,
    Tensor,
    Transient,
    Unread,
    is_fixed_class,
    is_plain,
    is_tensor_class,
    unmodelled,
)
from magpy_nb.capture.sizes import Sizes
from magpy_nb.capture.witness import Witness
from magpy_nb.trace.reasons import Reason
from magpy_nb.trace.steps import Kind, Step, tested_tensor

if TYPE_CHECKING:
    from magpy_nb.capture.histories import Link
    from magpy_nb.capture.scalars import Twin

# A value that has been this many things is not worth a record for each.
MAX_PINNED_VALUES = 4
MAX_REVERSALS = 32
_MODEL_PARTS = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer
_ABSENT = object()

# Old gradients this large are freed before the graph makes new ones, though that takes time.
EARLY_RELEASE_BYTES = 8 << 20


class Lessons:
    """What earlier captures from the same place have shown."""

    def __init__(self, wild_recursions: set[Any], prompt_outputs: set[tuple[Any, int]]) -> None:
        self.paths = Paths(wild_recursions)
        # Instructions whose output is left to Python. All places share this, since a trace that
        # starts after one of them would only find the next.
        self.prompt_outputs = prompt_outputs
        # The values that were seen at the end of each path of reads.
        self.values: dict[int, set[Any]] = {}
        # Instructions, as (routine, index).
        self.unstable_branches: set[tuple[Any, int]] = set()
        self.raising: Counter[tuple[Any, int]] = Counter()
        self.warning_places: set[tuple[Any, int]] = set()
        # How often another thread has changed what a capture had read.
        self.races = 0
        # The headers of loops that could not be unrolled.
        self.rolled_loops: set[tuple[Any, int]] = set()
        # Blocks that turned out to hold a cut, so that no trace can cover them.
        self.split_blocks: set[tuple[Any, int]] = set()
        # Whether something that was read shared its memory with something that was written.
        self.has_aliases = False
        # The sizes and strides that were seen of the tensor at the end of each path of reads.
        self.layouts: dict[int, set[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
        # Whether sizes are symbolic from the start, never, or else once they have changed.
        self.dynamic: bool | None = None
        # Whether a backend has turned down a graph with symbolic sizes.
        self.needs_fixed_sizes = False
        # Instructions before which a trace ends, so that what it has dropped is freed.
        self.memory_exits: set[tuple[Any, int]] = set()
        self.has_doubted_drops = False
        # Under `fullgraph`, no trace ends for the sake of memory or output.
        self.wants_one_graph = False


class Span(NamedTuple):
    """An address and a size in bytes."""

    real: tuple[int, int]
    operands: tuple[Any, ...]


class Autocast:
    def __init__(self) -> None:
        # For a setter and its first arguments: the value before the trace, and now.
        self.changes: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.depth = 0
        self.block: Transient | None = None


class Recorder:
    __slots__ = """
        arguments autocast calls changes cleared_bytes computed distinct dropped entry_grad_mode
        fixed_lookups frame frames grad_mode handled has_backward inputs inputs_must_be_distinct
        instructions known_subclasses last_operation lasting_guards lessons links memory
        model_parts must_be_distinct numbers obligations open_paths operations outputs outside
        read_paths released_bytes results results_by_owner reversals should_retry sizes snapshots
        state_reads steps trailing_branch twins unaliased unaliased_groups uses_gpu witness
        work_seconds written written_fields written_inputs
    """.split()
    frame: Frame  # the one that is running

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.frames = Step(Kind.FRAMES, None, ())
        self.steps: list[Step] = []
        self.lasting_guards: list[Step] = []  # which no rewinding takes back
        # Each is a function and its arguments, and takes back one change to a shadow.
        self.changes: list[tuple[Any, ...]] = []
        self.outside: dict[int, Obj] = {}
        self.snapshots: list[Shadow] = []
        self.fixed_lookups: dict[Any, Shadow | None] = {}
        self.state_reads: dict[Any, Shadow] = {}
        self.computed: dict[Any, Shadow] = {}
        self.known_subclasses: set[tuple[Any, Any]] = set()
        # Objects whose overlays, or whose use as keys, assume that they are not one another.
        self.distinct: dict[Obj, None] = {}
        self.must_be_distinct = self.inputs_must_be_distinct = False
        self.written: dict[Obj, None] = {}
        # For each slot or cell that was written, its descriptor.
        self.written_fields: dict[tuple[Obj, str], Shadow] = {}
        # Effects that are calls, each a function and its operands.
        self.calls: list[tuple[Any, ...]] = []
        self.outputs: list[Output] = []  # those of them that show something
        self.work_seconds = 0.0  # in ops, since the first output
        # New objects that have to exist after a replay, even if nothing refers to them.
        self.obligations: dict[Obj, bool] = {}
        self.handled: Shadow | None = None  # the exception in hand

        self.entry_grad_mode = self.grad_mode = torch.is_grad_enabled()
        self.operations = 0
        self.last_operation = 0  # the number of steps, just after it
        self.instructions = 0
        # The memory of inputs that the graph has written to, and of those read in spite of that.
        self.written_inputs: dict[Step, Span] = {}
        self.unaliased: dict[Step, Span] = {}
        self.unaliased_groups: dict[frozenset[Step], None] = {}
        self.twins: dict[Step, Twin | None] = {}
        # Of old gradients that were dropped before the first op, and of each leaf's since then.
        self.released_bytes = 0
        self.cleared_bytes: dict[Tensor, int] = {}
        self.has_backward = False
        self.links: dict[int, Link] = {}  # autograd's nodes, once a pass has freed some
        self.dropped: set[Step | None] = set()
        self.autocast = Autocast()
        self.results: list[Tensor] = []
        self.results_by_owner: dict[Step, list[Tensor]] = {}
        self.uses_gpu = False
        self.inputs: dict[Step, torch.Tensor] = {}
        self.numbers: dict[Step, Step] = {}
        self.sizes = Sizes(self)
        # For each unrolled loop, and each frame that a recursion starts from.
        self.open_paths: dict[OpenLoop | Frame, list[int]] = {}
        self.witness = Witness()
        self.memory = Memory(self)
        # The first branch on a result of the graph, if no tensor op has followed it.
        self.trailing_branch: Checkpoint | None = None
        self.read_paths: dict[Step, int] = {}
        # For each branch on a result: its last outcome, how often that has changed, and when.
        self.reversals: dict[Any, tuple[Any, int, int]] = {}
        # The reads that gave a module, a parameter or an optimiser.
        self.model_parts: set[Step] = set()
        # Whether the capture has learnt something that makes this trace not worth keeping.
        self.should_retry = False
        # The steps that read a call's arguments, which its caller holds until it returns.
        self.arguments: set[Step | None] = set()

    # Changing shadows.

    def assign(self, target: Any, name: str, value: Any) -> None:
        self.changes.append((setattr, target, name, getattr(target, name)))
        setattr(target, name, value)

    def put(self, table: dict[Any, Any], key: Any, value: Any = None) -> None:
        old = table.get(key, _ABSENT)
        undo = (table.pop, key) if old is _ABSENT else (table.__setitem__, key, old)
        self.changes.append(undo)
        table[key] = value

    def remove(self, table: dict[Any, Any], key: Any) -> None:
        is_last = next(reversed(table)) == key
        position = len(table) - 1 if is_last else operator.indexOf(table, key)
        self.changes.append((_insert, table, position, key, table.pop(key)))

    def push(self, items: list[Any], value: Any) -> None:
        self.changes.append((items.pop,))
        items.append(value)

    def rewind(self, checkpoint: Checkpoint) -> None:
        del self.steps[checkpoint.steps :]
        while len(self.changes) > checkpoint.changes:
            undo, *arguments = self.changes.pop()
            undo(*arguments)

    def keep_guards_of_absence(self, checkpoint: Checkpoint) -> None:
        """What made the trace go back may have been set-up on first use, and so not recur."""
        self.lasting_guards = [
            step
            for step in self.steps[checkpoint.steps :]
            if step.function is _C.is_same and step.args[1] is _C.MISSING and not step.late
        ]

    def release(self) -> None:
        """Let go of the user's objects now: shadows may refer to each other in cycles."""
        self.witness.stop()
        for shadow in (*self.outside.values(), *self.snapshots):
            shadow.real = None
            if isinstance(shadow, Obj):
                shadow.content = None
        self.outside.clear()
        self.inputs.clear()
        self.changes.clear()
        self.memory.release()

    # Reading.

    def read(self, real: Any, function: Callable[..., Any], *args: Any) -> Shadow:
        """The shadow of `real`, which is what `function(*args)` gives."""
        return self.wrap(real, Step(Kind.HOST, function, args))

    def find(self, real: Any, function: Callable[..., Any], *args: Any) -> Shadow | None:
        """As `read`, for a function that may give MISSING."""
        step = Step(Kind.HOST, function, args)
        if real is _C.MISSING:
            self.guard(_C.is_same, step, real)
            return None
        self.guard(_C.is_present, step)
        return self.wrap(real, step)

    def wrap(self, real: Any, step: Step) -> Shadow:
        known = self.outside.get(id(real))
        if known is not None:
            self.guard(_C.is_same, step, known.step)
            return known
        if is_plain(real):
            return Plain(real, step, step.late)
        kind = type(real)
        made: Obj
        if is_tensor_class(kind) and is_dense(real):
            made = Tensor(real, step, is_result=False)
        else:
            made = Obj(_C.native_base(kind), None, real, step)
        if kind is tuple or kind is frozenset or kind is slice:
            self.snapshots.append(made)  # immutable, so which one it is doesn't matter
        else:
            self.outside[id(real)] = made
            if self.lessons.dynamic and any(_C.is_subtype(kind, cls) for cls in _MODEL_PARTS):
                self.model_parts.add(step)
        return made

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
        step = Step(Kind.GUARD, function, args, note)
        if step.late and self.sizes.check_in_graph(step):
            return
        if step.late:
            step.note = self.frame.routine, self.frame.index
            self._before_late_guard(step.note)
            self._count_reversal(step)
            # An op that eager would have branched away from may assert, which ends a GPU's work.
            if tested_tensor(step) is None and self.uses_gpu:
                raise Cut(Reason.NUMBER_FROM_TENSOR, "a branch")
        self.steps.append(step)

    def _before_late_guard(self, place: tuple[Any, int]) -> None:
        for frame in self.frame.chain():
            for unrolled in frame.open_loops:
                # The test of a `while` loop may be in a function that it calls.
                is_while = unrolled.loop.header == unrolled.loop.body
                if unrolled.loop.can_exit_early and (frame is self.frame or is_while):
                    raise Cut(Reason.LOOP, checkpoint=unrolled.entry)
        if place in self.lessons.unstable_branches:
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
            self.lessons.unstable_branches.add(guard.note)
            self.should_retry = True
            raise Cut(Reason.UNSTABLE_BRANCH)

    def prefer_to_end_here(self) -> None:
        """A replay could fail here, after its graph. If no tensor op follows, it needn't try."""
        checkpoint = self.frame.checkpoint()
        if self.trailing_branch is None and checkpoint.steps >= self.last_operation:
            self.assign(self, "trailing_branch", checkpoint)

    def expect(self, outcome: bool, function: Callable[..., Any], *args: Any) -> bool:
        """Guard that a native test, which gives a bool, comes out as it does now."""
        if any(isinstance(arg, Step) for arg in args):
            if outcome:
                self.guard(function, *args)
            else:
                self.guard(_C.is_falsy, Step(Kind.HOST, function, args))
        return outcome

    def pin(self, value: Shadow) -> Any:
        """The value as a constant."""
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
            if (
                type(value.real) in (*INTEGERS, *FLOATS, str)
                and self.count_values(value) > MAX_PINNED_VALUES
            ):
                raise Cut(Reason.CHANGING_VALUE)
            self.guard(_C.is_equal, value.step, value.real)
            value.is_pinned = value.is_typed = True
        return value.real

    def waits_for_values(self, value: Plain) -> bool:
        """Whether it is known only after the graph, which can't compute it as it can a size."""
        is_late = value.step is not None and value.step.late and not value.is_pinned
        return is_late and not self.sizes.includes(value)

    def varies(self, value: Plain) -> bool:
        if value.is_pinned:
            return False
        value.is_volatile = value.is_volatile or self.count_values(value) > 1
        return value.is_volatile

    def count_values(self, value: Plain) -> int:
        """How many it has had in the captures from this place."""
        assert value.step is not None
        seen = self.lessons.values.setdefault(self.path_of(value.step), set())
        if len(seen) <= MAX_PINNED_VALUES:
            seen.add(repr(value.real))
        return len(seen)

    def path_of(self, root: Step) -> int:
        """The same in each capture from this place, for a value that is read in the same way."""
        paths, pending = self.read_paths, [root]
        while pending:
            step = pending[-1]
            if step in paths:
                pending.pop()
                continue
            unknown = [arg for arg in step.args if isinstance(arg, Step) and arg not in paths]
            if unknown and step.kind is Kind.HOST:
                pending += unknown
                continue
            parts = [paths.get(arg) if isinstance(arg, Step) else repr(arg) for arg in step.args]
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
        if isinstance(value, Obj):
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
            return Plain(self.kind(value))
        if value.cls is None:
            cls = type(value.real)
            if is_fixed_class(cls):
                self.guard(_C.has_type, value.step, cls)
                value.cls = Plain(cls)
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
            self.guard(_C.is_same, Step(Kind.HOST, _C.native_base, (cls.step,)), base)
        return base

    def drop(self, real: Any, step: Step | None, has_known_size: bool = False) -> None:
        """An outside value loses a reference. A replay frees it at the end, so no code may run."""
        if not _C.dies_quietly(real):
            raise Cut(Reason.FINALIZER)
        self.guard(_C.dies_quietly, step)
        known = self.outside.get(id(real))
        self.dropped.add(step if known is None else known.step)
        if step not in self.arguments:
            self.memory.note_drop(real, step, has_known_size)

    def assume_unaliased(self, source: Step, span: Span) -> None:
        """It is read before the graph, though the graph has written to inputs by this point."""
        if self.written_inputs and source not in self.unaliased:
            self.put(self.unaliased, source, span)

    def begin_block(self, base: type) -> Transient:
        """Stands for a stretch of code that a trace has to cover whole, or not at all."""
        birth = self.frame.checkpoint()
        if (birth.frame.routine, birth.position) in self.lessons.split_blocks:
            raise Cut(Reason.UNMODELLED, "the start of this block")
        block = Transient(base, birth)
        block.fields["<block>"] = None
        self.put(self.obligations, block, True)
        return block

    def touch(self, outside: Obj) -> None:
        if not outside.is_new and outside not in self.distinct:
            self.put(self.distinct, outside)

    def mark_written(self, outside: Obj) -> None:
        if outside not in self.written:
            self.touch(outside)
            self.put(self.written, outside)
            self.assign(self, "must_be_distinct", True)

    def error(self, cls: type[BaseException]) -> Raised:
        return Raised(Transient(cls, self.frame.checkpoint()))


def _insert(table: dict[Any, Any], position: int, key: Any, value: Any) -> None:
    later = {other: table.pop(other) for other in list(table)[position:]}
    table[key] = value
    table |= later


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether sizes and strides describe it, and it holds data."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not special and torch_compat.has_storage(tensor)


def name_of_type(value: Shadow) -> str:
    cls = value.cls.real if isinstance(value, Obj) and value.cls else type(value.real)
    return _C.class_name(cls)
