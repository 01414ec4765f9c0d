"""Makes a GPU's schedule into a launch, and holds that against launching its kernels one by one.

Both work on a call's own inputs, since a launch is for their addresses. Some kernels add in another
order at each run, so only deterministic algorithms are held to the very bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from magpy_nb.backends.cuda.linking import Launch, link
from magpy_nb.backends.cuda.pool import may_disturb_a_thread
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend, is_out_of_memory, summary
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.memory import allowance, megabytes
from magpy_nb.ir.schedule import Schedule
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat import version_or_zero
from magpy_nb.verify.exact import UnsuitableInputsError, counted_writes
from magpy_nb.verify.rehearsal import Rehearsal, RunError

Recorder = Callable[[Sequence[Tensor]], Schedule]


def recorded(
    graph: Graph, record: Recorder, plain: GraphFunction, inputs: Sequence[Tensor], is_bounded: bool
) -> Schedule:
    written = sum(TensorSpec.of(inputs[index]).extent for index in graph.mutated)
    if is_bounded and written > 2 * allowance(0):
        raise DeclinedError(f"checking a CUDA graph would copy {megabytes(written)}")
    # A library makes its handles for each thread, and can't do that within a capture.
    with torch.autograd.set_multithreading_enabled(False), _rehearsing(graph, plain, inputs) as one:
        return one.try_out(lambda *aliases: record(aliases))


def checked(
    graph: Graph,
    schedule: Schedule,
    plain: GraphFunction,
    inputs: Sequence[Tensor],
    moving: Collection[int],
    is_bounded: bool,
) -> Launch:
    def count_writes(*aliases: Tensor) -> list[int]:
        before = list(map(version_or_zero, aliases))
        return counted_writes(graph, before, aliases, plain(*aliases))

    def run(*aliases: Tensor) -> tuple[Tensor, ...]:
        with blaming_the_backend():
            outputs = launch.function(*aliases)
        if outputs is None:
            raise UnsuitableInputsError("another thread was running a schedule")
        return outputs

    if may_disturb_a_thread():
        raise UnsuitableInputsError("another thread may be using the GPU")
    with _rehearsing(graph, plain, inputs) as rehearsal:
        writes = rehearsal.try_out(count_writes)
        with blaming_the_backend():
            launch = link(graph, schedule, inputs, moving, writes, is_bounded)
        difference = rehearsal.difference(run, is_exact=graph.is_deterministic)
    if difference is not None:
        raise DeclinedError(f"in a CUDA graph, {difference}")
    return launch


@contextlib.contextmanager
def _rehearsing(
    graph: Graph, plain: GraphFunction, inputs: Sequence[Tensor]
) -> Iterator[Rehearsal]:
    try:
        with Rehearsal(graph, plain, inputs, keeps_addresses=True) as rehearsal:
            yield rehearsal
    except RunError as error:
        if isinstance(error.__cause__, DeclinedError | UnsuitableInputsError):
            raise error.take_cause() from None
        raise UnsuitableInputsError from error.__cause__
    except NotImplementedError as error:  # Torch can't compare every type.
        raise DeclinedError(summary(error)) from error
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise UnsuitableInputsError from error
        raise
