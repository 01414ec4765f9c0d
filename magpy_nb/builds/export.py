"""A graph's generated code as text, for any target. A subprocess does the work."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import signal
from typing import NamedTuple

import torch

from magpy_nb.backends.inductor.steps import Version
from magpy_nb.backends.parts import Part
from magpy_nb.builds.processes import Child, ChildEnded, child_environment, serving
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause

OLDEST_CAPABILITY = 70


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    ttgir: str


class ExportedCode(NamedTuple):
    parts: list[Part]  # the kernels, and last the function that calls them
    kernels: dict[str, Binary] | None  # None unless they were asked for
    # The graph as text, after each pass that changed it.
    versions: list[Version]


class Request(NamedTuple):
    graph: Graph
    with_binaries: bool = False
    # Also list what runs beside the kernels: backward graphs, eager calls and conditions.
    # Only such requests may follow one another.
    is_complete: bool = False
    limit_seconds: int = 0  # 0 for none


def own_target(graph: Graph) -> str:
    if graph.gpu is None:
        return "cpu"
    return "sm_{}{}".format(*torch.cuda.get_device_capability(graph.gpu))


def export(graph: Graph, target: str, with_binaries: bool) -> ExportedCode:
    check_target(graph, target)
    with contextlib.closing(Lister(target)) as lister:
        result = lister.ask(Request(graph, with_binaries))
    if isinstance(result, Cause):
        raise RuntimeError(f"this graph has no code for {target}: {result.message}")
    return result


def check_target(graph: Graph, target: str) -> None:
    capability = capability_of(target)
    if capability is None and graph.gpu is not None:
        raise ValueError('this graph was captured on a GPU: give a target such as "sm_90"')
    if capability is not None and importlib.util.find_spec("triton") is None:
        raise ImportError("GPU code needs Triton. Install it with: pip install triton")


class Lister(Child):
    """A process that lists graphs for one target. It lowers each anew, and reads no cache."""

    def __init__(self, target: str) -> None:
        self.target, capability = target, capability_of(target)
        # With a fixed seed for hashes, sets of names have the same order in every process.
        fixed = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTHONHASHSEED": "0"}
        super().__init__(serving("magpy_nb.builds.listing"), child_environment() | fixed)
        self.send(capability)

    def ask(self, request: Request) -> ExportedCode | Cause:
        """Raises `RuntimeError` if that crashes, or takes too long."""
        self.send(request)
        try:
            answer: ExportedCode | Cause | int = self.receive()
        except ChildEnded as ending:
            raise RuntimeError(f"generating code stopped: {ending}") from None
        if not isinstance(answer, int):
            return answer
        if answer == -signal.SIGALRM:
            raise RuntimeError(f"generating code took over {request.limit_seconds} s")
        raise RuntimeError(f"generating code stopped: {self.account_of_fork(answer)}")


def capability_of(target: object) -> int | None:
    if target == "cpu":
        return None
    found = re.fullmatch(r"sm_([0-9]{2,3})a?", target) if isinstance(target, str) else None
    if found is None or int(found[1]) < OLDEST_CAPABILITY:
        raise ValueError(f'unknown target {target!r}; give "cpu", or "sm_70" or newer, as "sm_90"')
    return int(found[1])
