"""Runs Inductor's code for a GPU on a tape, which gives its schedule."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.eager.tape import Tape
from magpy_nb.ir.schedule import Call


def on_tape(
    call: Any, tape: Tape, triton_kernels: Collection[str], written_early: Collection[int]
) -> Callable[[list[Any]], Sequence[Any]]:
    """A copy of the module's `call`, which tells the tape of all that passes the dispatcher by."""
    names: Mapping[str, Any] = call.__globals__

    def allocate_on_gpu(*args: Any) -> Tensor:
        tensor: Tensor = names["empty_strided_cuda"](*args)
        tape.add_buffer(tensor)
        return tensor

    def run_on_cpu(function: Callable[..., Any], *args: Any) -> Any:
        result, noted = function(*args), Call(function, args, {}, needs_host=True)
        tape.note(noted, result)
        noted.written = [view.buffer for view in noted.operands]
        return result

    def launch(kernel: Any, *args: Any, stream: int) -> None:
        with torch_compat.without_innermost_mode():
            kernel.run(*args, stream=stream)
        device = next(one.get_device() for one in args if isinstance(one, Tensor))
        noted = Call(functools.partial(_launch, kernel, device), args, {})
        tape.note(noted)
        # Any other input is written to only once nothing can fail.
        noted.written = [view.buffer for view in noted.operands if view.buffer in written_early]

    noting: dict[str, Any] = {"empty_strided_cuda": allocate_on_gpu}
    for name, value in names.items():
        if name in triton_kernels:
            noting[name] = types.SimpleNamespace(run=functools.partial(launch, value))
        elif name == "empty_strided_cpu" or name.startswith("cpp_"):
            noting[name] = functools.partial(run_on_cpu, value)
    return types.FunctionType(call.__code__, {**names, **noting})


def _launch(kernel: Any, device: int, *args: Any) -> None:
    kernel.run(*args, stream=torch_compat.current_raw_stream(device))
