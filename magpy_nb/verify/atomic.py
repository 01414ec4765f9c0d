"""Makes a graph's uncompiled function safe to call where the caller keeps no copies."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.ir.graph import Graph
from magpy_nb.verify.stash import Stash, Stashed


def made_atomic(graph: Graph, function: GraphFunction) -> GraphFunction:
    """If it raises, no input has changed. Large copies go to a file, so it is for rare calls."""

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        written = [inputs[at] for at in graph.mutated]
        counted = [tensor for tensor in written if not tensor.is_inference()]
        versions = list(map(torch_compat.version, counted))
        with contextlib.closing(Stash()) as stash:
            with torch.no_grad():
                backups = [_put(stash, tensor.data) for tensor in written]
            try:
                return function(*inputs)
            except BaseException:
                with torch.no_grad():
                    for tensor, backup in zip(written, backups, strict=True):
                        stash.put_back(backup, tensor.data)
                torch_compat.set_versions(counted, versions)
                raise

    return run


def _put(stash: Stash, tensor: Tensor) -> Stashed:
    try:
        return stash.put(tensor)
    except OSError:  # A full disk is no reason to fail a step.
        return Stashed(tensor.shape, tensor.dtype, tensor.clone())
