"""What the process of an `export.Lister` runs.

It is sent a GPU's capability, or None for the CPU, and then one request or any number of complete
ones. It answers with a listing, a cause, or the exit status of a fork that gave neither.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import os
import signal
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch
from torch import fx

from magpy_nb.backends import settings
from magpy_nb.backends.autograd.plan import Plan
from magpy_nb.backends.autograd.split import split
from magpy_nb.backends.cuda import absent
from magpy_nb.backends.cuda.retarget import on_gpu
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend, cause_of
from magpy_nb.backends.inductor import products
from magpy_nb.backends.inductor.admission import check_graph
from magpy_nb.backends.inductor.lowering import Lowered, lower, traceable_module
from magpy_nb.backends.inductor.steps import RecordedSteps, Version
from magpy_nb.backends.parts import Part, parts_of
from magpy_nb.backends.symbols import Symbols, example_of
from magpy_nb.builds.compiler import MIN_BACKWARD_NODES
from magpy_nb.builds.export import Binary, ExportedCode, Request
from magpy_nb.builds.messages import encode
from magpy_nb.ir.graph import RECURRENT_OPS, Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat.gpu import assemble_kernel

WARM_UP_SECONDS = 600


class _StepsWithBodies(RecordedSteps):
    """A pass may leave a call of its own function, which only a later trace spells out."""

    def note(self, step: str, graph: fx.Graph) -> None:
        known = len(self.versions)
        super().note(step, graph)
        if len(self.versions) > known:
            targets = (node.target for node in graph.nodes if inspect.isfunction(node.target))
            bodies = "".join(map(_body, dict.fromkeys(targets)))
            self.versions[-1] = Version(step, self.versions[-1].text + bodies)


@functools.cache
def _body(function: Callable[..., Any]) -> str:
    """Without comments or layout. Empty unless it is ours, and its source can be had."""
    if str(function.__module__).startswith("magpy_nb."):
        with contextlib.suppress(OSError, SyntaxError, TypeError):
            return "\n" + ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return ""


def list_code(request: Request, is_for_gpu: bool) -> ExportedCode:
    new_steps = _StepsWithBodies if request.is_complete else RecordedSteps
    graph, plan, steps, before_split = request.graph, None, new_steps(), new_steps()
    check_graph(graph)
    if is_for_gpu:
        if any(node.op.name in RECURRENT_OPS for node in graph.nodes):  # cuDNN's need the driver.
            graph = replace(graph, settings=(*graph.settings, ("cudnn", False)))
        graph = with_predicted_results(on_gpu(graph))
    if graph.histories:
        plan = split(graph, traceable_module(graph, before_split), has_device=not is_for_gpu)
        graph = plan.forward
    lowered = lower(graph, steps)
    parts, versions = _parts(lowered), steps.versions
    if request.is_complete:
        parts += _beside_the_kernels(lowered)
        if plan is not None:
            versions[:1] = *before_split.versions, Version("split the history", versions[0].text)
            parts += _backward_parts(plan, versions)
        if any(products.CALL in part.text for part in parts):
            parts.append(Part("matrix products", "cpp", products.SUPPORT.strip()))
    versions.append(Version("generate code", lowered.wrapper.source))
    if not is_for_gpu or not request.with_binaries:
        return ExportedCode(parts, None, versions)
    with blaming_the_backend():
        kernels = lowered.wrapper.triton_kernels.items()
        built = {name: Binary(*assemble_kernel(name, code)) for name, code in kernels}
    return ExportedCode(parts, built, versions)


def _parts(lowered: Lowered) -> list[Part]:
    wrapper = lowered.wrapper
    return parts_of(wrapper.source, wrapper.kernels, wrapper.triton_kernels)


def _beside_the_kernels(lowered: Lowered) -> list[Part]:
    """What the generated code is loaded with. A change here changes what it does."""
    lines = [
        f"condition = {lowered.condition}",
        f"version_bumps = {list(lowered.version_bumps)}",
        f"written_last = {sorted(lowered.code.written_last)}",
    ]
    for at, call in enumerate(lowered.eager_calls):
        lines.append(f"eager_call_{at} = {call.op}, {call.args}, {call.kwargs}")
    literals = {f"literal_{at}": literal for at, literal in enumerate(lowered.literals)}
    for name, tensor in (literals | lowered.code.constants).items():
        lines.append(f"{name} = {tensor.dtype}, {tensor.tolist()}")
    return [Part("loaded with", "python", "\n".join(lines))]


def _backward_parts(plan: Plan, versions: list[Version]) -> Iterator[Part]:
    """Of each distinct backward graph. Its versions are added to those given."""
    yield Part("history", "python", f"condition = {plan.condition}\nstages = {len(plan.stages)}")
    graphs = {stage.backward.key: stage.backward for stage in plan.stages}.values()
    for at, graph in enumerate(g for g in graphs if len(g.nodes) >= MIN_BACKWARD_NODES):
        steps = _StepsWithBodies()
        try:
            check_graph(graph)
            lowered = lower(graph, steps=steps)
            parts = _parts(lowered) + _beside_the_kernels(lowered)
        except DeclinedError:
            parts = [Part("call", "python", "# It runs uncompiled.")]
        yield from (part._replace(name=f"backward {at}: {part.name}") for part in parts)
        for position, (step, text) in enumerate(steps.versions):
            versions.append(Version(step if position else "split the history", text))


def with_predicted_results(graph: Graph) -> Graph:
    """On another device, an op's result may have another type or layout."""
    symbols = Symbols(graph)
    fakes = symbols.tracked_fakes(graph.inputs)
    with (
        blaming_the_backend(),
        symbols.mode,
        settings.applied(graph.settings),
        torch.set_grad_enabled(graph.grad_enabled),
    ):
        results = traceable_module(graph)(*fakes)
    specs = (
        replace(spec, dtype=made.dtype, stride=tuple(map(example_of, made.stride(), spec.stride)))
        for spec, made in zip(graph.output_specs, results, strict=True)
    )
    return replace(graph, output_specs=tuple(specs))


def _answer(request: Request, is_for_gpu: bool) -> bytes:
    signal.alarm(request.limit_seconds)  # It ends the process, even in native code.
    try:
        return encode(list_code(request, is_for_gpu))
    except Exception as error:
        return encode(cause_of(error))
    finally:
        signal.alarm(0)


def _answer_in_a_fork(request: Request, is_for_gpu: bool) -> bytes:
    """Inductor learns from each graph, as when it first meets an op, and then writes other code."""
    near_end, far_end = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            far_end.send_bytes(_answer(request, is_for_gpu))
        finally:
            os._exit(1)
    far_end.close()
    with near_end:
        try:
            answer = near_end.recv_bytes()
        except (EOFError, OSError):
            answer = None
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return answer or encode(status)


def _warm_up(is_for_gpu: bool) -> None:
    """Or each fork would import and set up most of Inductor again. This starts no threads."""
    spec = TensorSpec((2, 2), (2, 1), torch.float32, torch.device("cpu"), requires_grad=False)
    node = Node(Op("torch", "add"), (Ref(0), 1), {}, False)
    graph = Graph((spec,), (node,), (Ref(1),), (spec,))
    _answer(Request(graph, limit_seconds=WARM_UP_SECONDS), is_for_gpu)
    gc.freeze()  # A fork's collections would copy every page.


def serve(connection: Connection) -> None:
    capability: int | None = connection.recv()
    if capability:
        absent.pretend(capability)
    request: Request = connection.recv()
    if not request.is_complete:
        connection.send_bytes(_answer(request, bool(capability)))
        return
    _warm_up(bool(capability))
    while True:
        connection.send_bytes(_answer_in_a_fork(request, bool(capability)))
        request = connection.recv()
