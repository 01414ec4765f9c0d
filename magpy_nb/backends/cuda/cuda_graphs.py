"""Replays compiled code's launches as CUDA graphs, through Inductor's `cudagraph_trees`.

Inductor has cut the code into *partitions*, between which lies all that a graph can't hold: work
on the CPU, copies from it, and the test of the flags. A partition is warmed up at its first call
and recorded at its second, on the caller's thread.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.outputs import empty_like_spec, may_be_a_seed
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat.gpu import cuda_graph_trees

# Each new address or size costs a recording, which waits for the device and is kept.
MAX_RECORDINGS = 32

# Inductor's entry point, or a part of it. It empties the list that it is given.
Call = Callable[[list[Any]], Sequence[Any]]


class Signature(NamedTuple):
    # For each of a partition's arguments, which of the graph's inputs it is, if any.
    inputs: tuple[int | None, ...]
    results: int


class Recordings:
    """Takes the place of `call`, and puts stand-ins for its partitions into its module."""

    def __init__(self, module: Any, signatures: Mapping[str, Signature], graph: Graph) -> None:
        self._call: Call = module.call
        self._specs = specs = graph.output_specs
        on_gpu = [at for at, spec in enumerate(specs) if spec.device.type == "cuda"]
        self._fixed = [at for at in on_gpu if _has_fixed_layout(specs[at])]
        self._others = [at for at in on_gpu if at not in self._fixed]
        # These inputs are used where they lie, and a new address is a new recording. The others
        # are copied in.
        self._static = set(graph.mutated)
        self._begin_step: Callable[[], None] | None = None
        for name, signature in signatures.items():
            function = getattr(module, name)
            setattr(module, name, _Partition(function, signature, graph, self._static))

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._begin_step is None:
            self._static.update(
                at for at, one in enumerate(inputs) if isinstance(one, torch.nn.Parameter)
            )
            self._begin_step = cuda_graph_trees().mark_step_begin
        self._begin_step()
        # The next replay overwrites a recording's results, so the user gets copies. Their memory
        # is taken first, so that nothing can fail once the inputs have been written to.
        copies = [empty_like_spec(self._specs[at]) for at in self._fixed]
        results = list(self._call(inputs))
        if copies:
            torch_compat.copy_each(copies, [results[at] for at in self._fixed])
        for at, copy in zip(self._fixed, copies, strict=True):
            results[at] = copy
        for at in self._others:
            results[at] = results[at].clone()
        return results


def _has_fixed_layout(spec: TensorSpec) -> bool:
    return spec.free is None and all(spec.stride) and not may_be_a_seed(spec)


class _Partition(threading.local):
    def __init__(
        self, function: Call, signature: Signature, graph: Graph, static: set[int]
    ) -> None:
        self._function = function
        self._signature = signature
        assert graph.gpu is not None
        self._gpu, self._mutated = graph.gpu, graph.mutated
        self._recordings = 0
        self._static = static
        self._replay: Call | None = None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if self._replay is None:
            self._replay = self._prepare(arguments)
        try:
            return self._replay(arguments)
        except BaseException:
            # Torch 2.11 would keep a warm-up that never ended, and fail on it in every later graph.
            manager = cuda_graph_trees().get_manager(self._gpu.index, create_if_none_exists=False)
            if manager is not None and manager.in_warmup:
                manager.current_node = None
            raise

    def _record(self, arguments: list[Any]) -> Sequence[Any]:
        """Only warm-ups and recordings get here."""
        self._recordings += 1
        if self._recordings >= MAX_RECORDINGS:
            self._replay = self._function
        return self._function(arguments)

    def _prepare(self, arguments: list[Any]) -> Call:
        gpu, inputs = self._gpu, list(enumerate(self._signature.inputs))
        # A recording would keep the value of a scalar on the CPU.
        if any(one.device != gpu for one in arguments if isinstance(one, torch.Tensor)):
            return self._function
        replay: Call = cuda_graph_trees().cudagraphify_impl(
            self._record,
            arguments,
            [at for at, index in inputs if index in self._static],
            device_index=gpu.index,
            is_backward=False,
            is_inference=True,
            stack_traces=[None] * self._signature.results,
            mutated_input_idxs=tuple(at for at, index in inputs if index in self._mutated),
        )
        return replay
