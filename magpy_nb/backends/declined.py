"""How any stage of compiling says that a graph will stay uncompiled."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.torch_compat import MissingError

MAX_DETAIL = 300
# How Python, torch and the C++ compiler say that they got no memory.
NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|Cannot allocate memory|bad_alloc|virtual memory exhausted"
)
COMPILER_KILLED = re.compile(r"signal terminated program|unable to execute command: Killed")
NO_ROOM = re.compile("No space left on device|Disk quota exceeded")


class DeclinedError(Exception):
    def __init__(self, detail: str = "", reason: Reason = Reason.NOT_COMPILABLE) -> None:
        super().__init__(detail)
        self.cause = Cause(reason, detail)


def summary(error: BaseException) -> str:
    """One line about an error, for a `Cause`."""
    lines = str(error).strip().splitlines() or [""]
    # A C++ compiler's complaint comes after its command line.
    line = next((line.partition(" error: ")[2] for line in lines if " error: " in line), lines[0])
    return f"{type(error).__name__}: {line}"[:MAX_DETAIL]


@contextlib.contextmanager
def blaming_the_backend() -> Iterator[None]:
    """What goes wrong in here is a limit of the backend, and no fault of ours."""
    try:
        yield
    except DeclinedError:
        raise
    except MissingError as error:
        raise DeclinedError(str(error), Reason.MISSING) from error
    except Exception as error:
        raise DeclinedError(summary(error), _reason(error, Reason.NOT_COMPILABLE)) from error


def cause_of(error: Exception) -> Cause:
    if isinstance(error, DeclinedError):
        return error.cause
    if isinstance(error, MissingError):
        return Cause(Reason.MISSING, str(error))
    return Cause(_reason(error, Reason.FAULT), summary(error))


def cause_in_worker(error: Exception) -> Cause:
    """Tells what the machine lacked, and might have for the next worker, from a graph's flaw."""
    cause = cause_of(error)
    original = error.__cause__ if isinstance(error, DeclinedError) else error
    if original is None or cause.reason is Reason.NO_GPU_MEMORY:
        return cause
    if is_out_of_memory(original):
        return Cause(Reason.WORKER_DIED, "it ran out of memory")
    if COMPILER_KILLED.search(str(original)):
        return Cause(Reason.WORKER_DIED, "its C++ compiler was killed")
    if NO_ROOM.search(str(original)):
        return Cause(Reason.WORKER_DIED, "the disk is full")
    return cause


def is_out_of_memory(error: object) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, Exception) and bool(NO_MEMORY.search(str(error)))


def _reason(error: Exception, otherwise: Reason) -> Reason:
    """The allocator, the driver and Triton each have a class of their own, which Inductor wraps."""
    text = str(error)
    return Reason.NO_GPU_MEMORY if "CUDA" in text and "out of memory" in text else otherwise
