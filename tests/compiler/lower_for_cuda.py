"""Prints the code that a graph gets on a made-up GPU. A script, since the stubs leave marks."""

import dataclasses
import types

import torch
import torch.nn.functional as F
from compiler.recording import record
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.runtime import triton_helpers
from torch.utils import _triton

from magpy_nb.compiler.inductor import lowering
from magpy_nb.compiler.inductor.products import product_kernels
from magpy_nb.compiler.inductor.wrapper import trim

GPU = types.SimpleNamespace(
    name="made up",
    gcnArchName="made up",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


def pretend_to_have_a_gpu():
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = staticmethod(lambda *_: GPU)
        owner.current_device = staticmethod(lambda: 0)
    CudaInterface.is_available = staticmethod(lambda: True)
    CudaInterface.raise_if_triton_unavailable = staticmethod(lambda *_: None)
    scheduler.has_triton = _triton.has_triton = lambda *_, **__: True
    _triton.triton_hash_with_backend = lambda: "made up"
    triton_helpers.set_driver_to_gpu = lambda: None
    # These run kernels while compiling.
    lowering.OPTIONS.update(joint_graph_constant_folding=False, shape_padding=False)


def run(tokens, table, total, mean):
    total += 1
    scores = (F.embedding(tokens, table) @ table.T).softmax(-1) + torch.rand_like(total)
    torch._foreach_add_([mean, table], [scores.sum(0), table.square()], alpha=0.1)
    return scores, mean.flip(0)


if __name__ == "__main__":
    graph, _ = record(run, torch.arange(3), torch.randn(4, 8), torch.randn(4), torch.randn(4))
    inputs = (dataclasses.replace(spec, device=torch.device("cuda", 0)) for spec in graph.inputs)
    pretend_to_have_a_gpu()
    code = lowering.lower(dataclasses.replace(graph, inputs=tuple(inputs))).code
    print(trim(code.source, code.constants, product_kernels(code.products)).source)
