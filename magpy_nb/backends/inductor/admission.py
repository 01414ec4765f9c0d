"""What Inductor is not asked to compile. These tests are cheap, and start no worker."""

from __future__ import annotations

import os
import shutil
import sys

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.ir.graph import RECURRENT_OPS, STORAGE_OPS, Graph
from magpy_nb.ir.reasons import Reason


def admit(graph: Graph) -> None:
    check_graph(graph)
    # Fake tensors can't enter cuDNN, and without it such a layer is a loop of many small kernels.
    if dict(graph.settings).get("cudnn") and any(n.op.name in RECURRENT_OPS for n in graph.nodes):
        raise DeclinedError(reason=Reason.CUDNN)
    # Triton needs one too, for its launchers, so this holds for every device.
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler) is None:
        raise DeclinedError(reason=Reason.NO_COMPILER)


def check_graph(graph: Graph) -> None:
    torch_compat.INDUCTOR.require()
    if any(spec.requires_grad for spec in graph.output_specs):
        torch_compat.HISTORY.require()
        if not graph.histories:
            raise DeclinedError("a leaf that it makes is a result", Reason.NEEDS_AUTOGRAD)
        if graph.has_own_generator:
            raise DeclinedError("it draws from a Generator", Reason.NEEDS_AUTOGRAD)
        if graph.has_backward:
            raise DeclinedError("a history outlives its backward pass", Reason.NEEDS_AUTOGRAD)
    if graph.overlapping:
        raise DeclinedError("it writes to an input that shares memory with another")
    if any(spec.is_conj or spec.is_neg for spec in (*graph.inputs, *graph.output_specs)):
        raise DeclinedError("it takes or returns a lazily conjugated or negated tensor")
    for node in graph.all_nodes:
        if node.op.name in STORAGE_OPS:
            raise DeclinedError(f"{node.op.name} addresses a tensor's storage")
