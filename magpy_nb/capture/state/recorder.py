"""One trace in the making: beside its reads, what it writes and what its tensor ops have made."""

from __future__ import annotations

from typing import Any

from magpy_nb import _C
from magpy_nb.capture.state.cuts import Cut, Raised, Transient
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import Checkpoint, Frame, OpenLoop
from magpy_nb.capture.state.memory import Memory
from magpy_nb.capture.state.op_observer import OpObserver
from magpy_nb.capture.state.owners import Owners
from magpy_nb.capture.state.parts import Autocast, Autograd, EarlyReads, Effects, Memos
from magpy_nb.capture.state.reader import Reader, Span
from magpy_nb.capture.state.recomputed import Recomputed
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow, Tensor
from magpy_nb.capture.state.sizes import Sizes
from magpy_nb.ir import default_device
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

# Old gradients this large are freed before the graph makes new ones, though that takes time.
EARLY_RELEASE_BYTES = 8 << 20


class Recorder(Reader):
    __slots__ = """
        arguments autocast autograd class_writes default_device dropped early_reads effects frames
        handled has_unnamed_arguments inputs_must_be_distinct lasting_guards memory memos
        must_be_distinct op_observer open_paths owners recomputed results results_by_owner sizes
        weight_shapes written_results
    """.split()

    def __init__(self, feedback: Feedback) -> None:
        super().__init__(feedback)
        self.effects, self.memos, self.early_reads = Effects(), Memos(), EarlyReads()
        self.autograd, self.autocast, self.recomputed = Autograd(), Autocast(), Recomputed()
        self.sizes, self.memory, self.op_observer = Sizes(self), Memory(self), OpObserver()
        self.owners, self.default_device = Owners(), default_device.aside()

        self.frames = Step(Kind.FRAMES, None, ())
        self.lasting_guards: list[Step] = []  # which no rewinding takes back
        self.must_be_distinct = self.inputs_must_be_distinct = False
        self.has_unnamed_arguments = False
        self.handled: Shadow | None = None  # the exception in hand
        self.class_writes: dict[str, Obj] = {}  # the class, by the name that was written
        self.dropped: set[Step | None] = set()
        self.results: list[Tensor] = []
        self.results_by_owner: dict[Step, list[Tensor]] = {}
        self.written_results: dict[Step, None] = {}
        self.weight_shapes = 0  # a hash of those that have been guarded so far
        # For each unrolled loop, and each frame that a recursion starts from.
        self.open_paths: dict[OpenLoop | Frame, list[int]] = {}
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
        self.read_objects.clear()
        del self.owners
        self.inputs.clear()
        self.changes.clear()
        self.memory.release()

    def drop(self, real: Any, step: Step | None, has_known_size: bool = False) -> None:
        """An outside value loses a reference. A replay frees it at the end, so no code may run."""
        parts = self.owners.parts_read(self, real)
        if not _C.dies_quietly(real, *(part.real for part in parts)):
            raise Cut(Reason.FINALIZER)
        self.guard(_C.dies_quietly, step, *(part.step for part in parts))
        known = self.outside.get(id(real))
        self.dropped.add(step if known is None else known.step)
        if step not in self.arguments:
            self.memory.note_drop(real, step, has_known_size)

    def assume_unaliased(self, source: Step, span: Span) -> None:
        """It is read before the graph, though the graph has written to inputs by this point."""
        if self.written_inputs and source not in self.early_reads.unaliased:
            self.put(self.early_reads.unaliased, source, span)

    def require_no_default_device(self, what: str) -> None:
        """For a call that would notice that one has been set aside."""
        if default_device.aside() is not None:
            raise Cut(Reason.UNMODELLED, f"{what} under a default device")

    def begin_block(self, base: type) -> Transient:
        """Stands for a stretch of code that a trace has to cover whole, or not at all."""
        birth = self.frame.checkpoint()
        if (birth.frame.routine, birth.position) in self.feedback.split_blocks:
            raise Cut(Reason.UNMODELLED, "the start of this block")
        block = Transient(base, birth)
        block.fields["<block>"] = None
        self.put(self.effects.obligations, block, True)
        return block

    def touch(self, outside: Obj) -> None:
        if not outside.is_new and outside not in self.distinct:
            self.rely_on_identity(outside.step)
            self.put(self.distinct, outside)

    def mark_written(self, outside: Obj) -> None:
        self.recomputed.refuse("its function has an effect")
        if outside not in self.effects.written:
            self.touch(outside)
            self.put(self.effects.written, outside)
            self.assign(self, "must_be_distinct", True)

    def error(self, cls: type[BaseException]) -> Raised:
        return Raised(Transient(cls, self.frame.checkpoint()))
