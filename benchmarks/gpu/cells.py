"""The training workloads and the models as functions on a device, under each engine."""

from __future__ import annotations

import functools
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import magpy_nb
from magpy_nb.backends import choice

# What is measured is the default to come: CUDA graphs, within the bound on memory.
choice.CUDA_GRAPHS_BY_DEFAULT = True

Run = Callable[[], Any]
Engine = Callable[[Any], Any]

TRAINING = ("mlp_train", "pinn_train", "cnn_train")
EAGER, NO_COMPILER, DEFAULT, ANY_MEMORY = "eager", "--backend eager", "magpy_nb", "--cuda-graphs"
PEERS = COMPILE, REDUCE_OVERHEAD = "torch.compile", "reduce-overhead"
ENGINES: dict[str, Engine] = {
    EAGER: lambda function: function,
    NO_COMPILER: magpy_nb.compile(wait=True, backend="eager"),
    DEFAULT: magpy_nb.compile(wait=True),
    ANY_MEMORY: magpy_nb.compile(wait=True, cuda_graphs=True),
    COMPILE: functools.partial(torch.compile, dynamic=False),
    REDUCE_OVERHEAD: functools.partial(torch.compile, dynamic=False, mode="reduce-overhead"),
}


def training_run(name: str, device: torch.device, wrap: Engine, is_peer: bool = False) -> Run:
    """A peer gets the cell that was restructured for it. The others get the unchanged one."""
    path = Path(__file__).parents[1] / "workloads" / f"{name}.py"
    parts = re.split(r"^# %% (\S+)\n", path.read_text(), flags=re.MULTILINE)
    cells, names = dict(zip(parts[1::2], parts[2::2], strict=True)), dict[str, Any]()
    with device:
        exec(cells["setup"], names)
    if is_peer:
        with mock.patch.object(torch, "compile", _marking_steps(wrap)):
            exec(cells["peer-setup"], names)
    body = textwrap.indent(cells["peer" if is_peer else "run"], "    ")
    exec(compile(f"def cell():\n{body}\n    return result", path, "exec"), names)
    cell: Run = names["cell"] if is_peer else wrap(names["cell"])
    return cell


def _marking_steps(wrap: Engine) -> Engine:
    """A step begins with the first function that a cell compiles. CUDA graphs need to be told."""
    compiled: list[Any] = []

    def begin_step(*args: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled[0](*args)

    def compile_function(function: Any) -> Any:
        compiled.append(wrap(function))
        return begin_step if len(compiled) == 1 else compiled[-1]

    return compile_function


def model_run(model: torch.nn.Module, inputs: dict[str, torch.Tensor], wrap: Engine) -> Run:
    return torch.no_grad()(functools.partial(wrap(model), **inputs))


def make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
