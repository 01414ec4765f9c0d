"""The signals that models send, and the objects that a trace may have to end before."""

from __future__ import annotations

from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow
from magpy_nb.ir.reasons import Reason


class Transient(Obj):
    """A new object that a replay may be unable to make. The trace then ends before its birth."""

    __slots__ = ("birth",)

    def __init__(self, base: type, birth: Checkpoint, cls: Shadow | None = None) -> None:
        super().__init__(base, cls or Plain(base))
        self.birth = birth


class Identity(Transient):
    """What `id` gives. It differs at each replay, but works as a key."""

    __slots__ = ("target",)

    def __init__(self, target: Obj, birth: Checkpoint) -> None:
        super().__init__(int, birth)
        self.target = target


class Address(Transient):
    """What `id` gives for plain data, of which equal values may or may not be one object.

    Its one use is `memo[id(value)] = value`, which tells `deepcopy` what it would do anyway.
    """

    __slots__ = ("target",)

    def __init__(self, target: Plain, birth: Checkpoint) -> None:
        super().__init__(int, birth)
        self.target = target


class Cut(Exception):
    """Ends the trace, at `checkpoint` or else before the current instruction."""

    def __init__(
        self, reason: Reason, detail: str = "", checkpoint: Checkpoint | None = None
    ) -> None:
        self.reason = reason
        self.detail = detail
        self.checkpoint = checkpoint


class DrawCut(Cut):
    """At an instruction that makes or uses a random number of many possible values."""


class Raised(Exception):
    """The user's program raises, and the guards so far imply that it does."""

    def __init__(self, exception: Transient) -> None:
        self.exception = exception


def unmodelled(what: str) -> Cut:
    return Cut(Reason.UNMODELLED, what)
