"""Every reason for a break or a give-up, with its message and hint.

A row here is a planned outcome: it never raises, even under `MAGPY_STRICT=1`. `FAULT` is the
exception, and stands for a bug of ours.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Origin(NamedTuple):
    """A place in the user's source."""

    filename: str
    line: int
    function: str

    @property
    def is_top_level(self) -> bool:
        """Older versions of IPython give a cell's code a name of their own."""
        return self.function.startswith(("<module>", "<cell line"))


class Reason(enum.Enum):
    # Where a trace ends, and the interpreter runs one instruction itself.
    UNKNOWN_CALL = "{} can't be seen into", "Move the call before or after the tensor work."
    UNMODELLED = "{} is left to Python", "Move it before or after the tensor work."
    FINALIZER = "an object with a finalizer is made or dropped", "Keep it out of the hot code."
    TENSOR_OP = "{} can't be part of a graph", "Move it before or after the other tensor work."
    DATA_DEPENDENT = "{} depends on the values in a tensor", "Try torch.where or a fixed size."
    NUMBER_FROM_TENSOR = (
        "a number read from a tensor is used in {}",
        "Write .detach() in place of .item().",
    )
    UNSTABLE_BRANCH = "a branch on a tensor's value keeps changing", "Try torch.where."
    RANDOM_BRANCH = "a random number decides what runs", "Multiply by a mask, or choose beforehand."
    CHANGING_VALUE = "a value that must be a constant keeps changing", "Change it once an epoch."
    BACKWARD = "the backward pass runs in eager: {}", "Nothing to do, if the step needs that."
    CUSTOM_FUNCTION = "a custom Function needs its own backward", "Write it with torch's own ops."
    CHECKPOINT = "a checkpoint runs in eager: {}", "Give it a function that only computes."
    TRANSFORM = "a torch.func transform runs in eager: {}", "Give it a function that only computes."
    MEMORY = "large tensors are freed before the next op", "Nothing to do."
    OUTPUT = "output can't wait for the end of the graph", "Show it after the tensor work."
    RAISES = "{} raises an exception", "Test for the condition instead of catching it."
    LOOP = "the loop is replayed one iteration at a time", "Nothing to do."
    RECURSION = "the recursion of {} is replayed one call at a time", "Batch the nodes of a level."
    TOO_LONG = "the trace passed its limit of {}", "Split the code into functions."

    # Why a region runs as plain Python.
    TOO_MANY_RECORDS = "its guards keep failing: {}", "Keep shapes and types steady."
    NO_GAIN = "replay was no faster than plain Python ({})", "Nothing to do."
    AWAITS_CODE = "its compiled code has not arrived yet", "Wait, or run %magpy wait."
    IN_DEBT = "a capture would not pay for itself yet", "Nothing to do, or use --wait."
    TOO_LARGE = "replay would need {} more memory than plain Python", "Nothing to do."
    CACHE_FULL = "the session's cache is full: {}", "Empty it with %magpy reset."
    RACE = "another thread keeps changing what it reads", "Read such state before the tensor work."
    INTERCEPTED = "{} is active", "Turn it off to get compiled code."
    MISSING = "this version of torch has no {}", "Upgrade magpy_nb, or install an older torch."
    FAULT = "internal error: {}", "Please report it; MAGPY_STRICT=1 shows the traceback."

    # Why a graph runs uncompiled.
    NO_COMPILER = "no C++ compiler was found", "Install g++ (for example: apt install g++)."
    DETERMINISTIC = "deterministic algorithms ask for eager's very bits", "Nothing to do."
    CUDNN = "its recurrent layers are left to cuDNN", "Nothing to do."
    NEEDS_AUTOGRAD = "autograd must see its ops: {}", "For inference, use torch.no_grad()."
    NOT_COMPILABLE = "the backend can't compile it: {}", "Try another backend."
    WRONG_ANSWER = "it failed verification: {}", "Run %magpy save and validate, to find the op."
    UNCHECKED = "its code could not be checked: {}", "Free some memory or disk space."
    NO_GPU_MEMORY = "the compile worker got no GPU memory", "Try torch.cuda.empty_cache()."
    WORKER_DIED = "the compile worker stopped: {}", "Check the machine's free memory."

    def __init__(self, message: str, hint: str) -> None:
        self.message = message
        self.hint = hint


REACHES_BACK = "it reaches back to before the graph"
# For the details that have a better hint than their reason's.
HINTS = {
    REACHES_BACK: "Run the forward pass in the same step, and detach what earlier steps pass on.",
    "a tensor has hooks": "Do the hook's work on .grad, after backward().",
    "it is given `inputs` or `create_graph`": "Use torch.autograd.grad.",
    "`use_reentrant` is not False": "Pass use_reentrant=False.",
}


@dataclass(frozen=True, slots=True)
class Cause:
    """A reason, filled in. It holds text only, never an object of the user's."""

    reason: Reason
    detail: str = ""
    origin: Origin | None = None
    # The cut that it is only a consequence of.
    first: Cause | None = field(default=None, compare=False)

    @property
    def message(self) -> str:
        return self.reason.message.format(self.detail)
