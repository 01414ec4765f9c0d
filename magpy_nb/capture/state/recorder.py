"""One trace in the making: beside its reads, what it writes and what its tensor ops have made."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from magpy_nb import _C
from magpy_nb.capture.state.contexts import Context
from magpy_nb.capture.state.cuts import Cut, Raised, Transient
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import Checkpoint, Frame, OpenLoop
from magpy_nb.capture.state.host_copies import HostCopy
from magpy_nb.capture.state.links import Link
from magpy_nb.capture.state.memory import Memory
from magpy_nb.capture.state.op_observer import OpObserver
from magpy_nb.capture.state.reader import Reader, Span
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow, Tensor
from magpy_nb.capture.state.sizes import Sizes
from magpy_nb.ir import default_device
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

# Old gradients this large are freed before the graph makes new ones, though that takes time.
EARLY_RELEASE_BYTES = 8 << 20


class Output(NamedTuple):
    """An effect that shows something."""

    place: tuple[Any, int]
    work_seconds: float  # of the trace, so far


class Autocast:
    def __init__(self) -> None:
        # For a setter and its first arguments: the value before the trace, and now.
        self.changes: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.depth = 0
        self.block: Transient | None = None


class Recorder(Reader):
    __slots__ = """
        arguments autocast calls cleared_bytes computed dropped fixed_lookups frames
        handled has_backward host_copies inputs_must_be_distinct known_subclasses lasting_guards
        links memory must_be_distinct numbers obligations op_observer open_paths outputs
        released_bytes results results_by_owner sizes state_reads unaliased unaliased_groups
        work_seconds written written_fields written_results counter_reads functions inner_steps
        weight_shapes is_in_backward
    """.split()

    def __init__(self, feedback: Feedback) -> None:
        super().__init__(feedback)
        self.frames = Step(Kind.FRAMES, None, ())
        self.lasting_guards: list[Step] = []  # which no rewinding takes back
        self.fixed_lookups: dict[Any, Shadow | None] = {}
        self.state_reads: dict[Any, Shadow] = {}
        self.computed: dict[Any, Shadow] = {}
        self.known_subclasses: set[tuple[Any, Any]] = set()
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

        self.unaliased: dict[Step, Span] = {}
        self.unaliased_groups: dict[frozenset[Step], None] = {}
        self.host_copies: dict[Step, HostCopy | None] = {}
        self.counter_reads: dict[tuple[Step, int], Step] = {}
        # Of old gradients that were dropped before the first op, and of each leaf's since then.
        self.released_bytes = 0
        self.cleared_bytes: dict[Tensor, int] = {}
        self.has_backward = False
        self.links: dict[int, Link] = {}  # autograd's nodes, once a pass has freed some
        # The custom Functions that autograd has recorded, by the numbers of their nodes, and the
        # steps that exist only within a `backward` of theirs.
        self.functions: dict[int, Context] = {}
        self.inner_steps: dict[Step, None] = {}
        self.is_in_backward = False
        self.dropped: set[Step | None] = set()
        self.autocast = Autocast()
        self.results: list[Tensor] = []
        self.results_by_owner: dict[Step, list[Tensor]] = {}
        self.written_results: dict[Step, None] = {}
        self.numbers: dict[Step, Step] = {}
        self.sizes = Sizes(self)
        self.weight_shapes = 0  # a hash of those that have been guarded so far
        # For each unrolled loop, and each frame that a recursion starts from.
        self.open_paths: dict[OpenLoop | Frame, list[int]] = {}
        self.op_observer = OpObserver()
        self.memory = Memory(self)
        # The steps that read a call's arguments, which its caller holds until it returns.
        self.arguments: set[Step | None] = set()

    def is_size(self, value: Plain) -> bool:
        return self.sizes.includes(value)

    def check_in_graph(self, guard: Step) -> bool:
        return self.sizes.check_in_graph(guard)

    def keep_guards_of_absence(self, checkpoint: Checkpoint) -> None:
        """What made the trace go back may have been set-up on first use, and so not recur."""
        self.lasting_guards = [
            step
            for step in self.steps[checkpoint.steps :]
            if step.function is _C.is_same and step.args[1] is _C.MISSING and not step.late
        ]

    def release(self) -> None:
        """Let go of the user's objects now: shadows may refer to each other in cycles."""
        self.op_observer.stop()
        for shadow in (*self.outside.values(), *self.snapshots):
            shadow.real = None
            if isinstance(shadow, Obj):
                shadow.content = None
        self.outside.clear()
        self.inputs.clear()
        self.changes.clear()
        self.memory.release()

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

    def require_no_default_device(self, what: str) -> None:
        """For a call that would notice that one has been set aside."""
        read = Step(Kind.HOST, default_device.is_aside, (), "a default device")
        if self.expect(default_device.is_aside(), operator.truth, read):
            raise Cut(Reason.UNMODELLED, f"{what} under a default device")

    def begin_block(self, base: type) -> Transient:
        """Stands for a stretch of code that a trace has to cover whole, or not at all."""
        birth = self.frame.checkpoint()
        if (birth.frame.routine, birth.position) in self.feedback.split_blocks:
            raise Cut(Reason.UNMODELLED, "the start of this block")
        block = Transient(base, birth)
        block.fields["<block>"] = None
        self.put(self.obligations, block, True)
        return block

    def touch(self, outside: Obj) -> None:
        if not outside.is_new and outside not in self.distinct:
            self.rely_on_identity(outside.step)
            self.put(self.distinct, outside)

    def mark_written(self, outside: Obj) -> None:
        if outside not in self.written:
            self.touch(outside)
            self.put(self.written, outside)
            self.assign(self, "must_be_distinct", True)

    def error(self, cls: type[BaseException]) -> Raised:
        return Raised(Transient(cls, self.frame.checkpoint()))
