"""Replaces torch's CUDA kernels with the CPU's, which work on the same memory."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import os
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
runtime = ctypes.CDLL(os.environ["LD_PRELOAD"])
captured_graph = ctypes.c_size_t.in_dll(runtime, "captured_graph")
# What tests may ask about: counts by kind, and the streams that kernels were put on.
events, streams = collections.Counter(), set()

NATIVE = (
    "empty empty_strided resize_ set_ as_strided view _reshape_alias unfold view_as_real "
    "view_as_complex _local_scalar_dense record_stream is_set_to is_pinned _efficientzerotensor "
    "_fused_sdp_choice"
).split()
ATTENTION = aten._scaled_dot_product_efficient_attention.default
ATTENTION_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
LAUNCH_FAILURE = 719
COMPOSITE = ["copy_", "convolution"]
MIXES_DEVICES = ("copy_", "index", "_index_put_impl_", "_foreach_addcdiv_", "_foreach_addcmul_")

# A graph is a list of functions, which hold addresses and no tensors.
graphs = collections.defaultdict(list)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)
def replay(graph):
    events["graph launch"] += 1
    try:
        with bare():
            for action in graphs[graph]:
                action()
    except Exception:
        traceback.print_exc()
        return LAUNCH_FAILURE
    return 0


ctypes.c_void_p.in_dll(runtime, "replay").value = ctypes.cast(replay, ctypes.c_void_p).value


@contextlib.contextmanager
def bare():
    with torch._C._DisableAutocast(), torch.inference_mode(False), torch.no_grad():
        with torch._C.DisableTorchFunction():
            yield


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not is_on_gpu(value):
        return value
    whole, host = value.untyped_storage(), torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return host.new_empty_strided(value.shape, value.stride())
    memory = torch._C._construct_storage_from_data_pointer(
        whole.data_ptr(), host.device, whole.nbytes()
    )
    return host.set_(memory, value.storage_offset(), value.shape, value.stride())


def launch(action, device, kind="kernel"):
    streams.add(torch.cuda.current_stream(device).cuda_stream)
    if captured_graph.value:
        graphs[captured_graph.value].append(action)
    else:
        events[kind] += 1
        action()


@contextlib.contextmanager
def drawing_from(device, is_random):
    if not is_random:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        if not captured_graph.value:
            generator = torch.cuda.default_generators[device.index]
            generator.set_offset(generator.get_offset() + 4)
            torch.default_generator.manual_seed(generator.initial_seed() + generator.get_offset())
        yield


def run(op, function, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    places = [x if isinstance(x, torch.device) else getattr(x, "device", None) for x in given]
    device = next(place for place in places if place is not None and place.type == "cuda")
    device = torch.device("cuda", torch.cuda._utils._get_device_index(device, optional=True))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    strangers = [x for x in tensors if x.device != device and (x.dim() or x.is_cuda)]
    if strangers and op.overloadpacket.__name__ not in MIXES_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    kind = "kernel"
    if op is aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
        kind = "upload" if args[0].is_cuda else "download"
        if captured_graph.value:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during graph capture")
        if not (args[2:] and args[2]):
            torch.cuda.current_stream(device).synchronize()
    elif torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        torch.cuda.current_stream(device).synchronize()
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)

    def compute(operands):
        with drawing_from(device, is_random):
            return function(*operands[0], **operands[1])

    with bare():
        hosted = tree_map(on_host, (args, kwargs))
        if captured_graph.value:  # Nothing may change yet, and what is in memory means nothing.
            hosted = tree_map(lambda x: x.clone() if is_on_cpu(x, given) else x, hosted)
        trial = tree_map(blank_copy, hosted) if captured_graph.value else hosted
        trial = dict(zip(map(id, tree_leaves(trial)), given, strict=True)), trial
        originals, results = trial[0], compute(trial[1])

    def on_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in originals:
            original = originals[id(result)]
            return original if original.shape == result.shape else original.resize_(result.shape)
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)

    outputs = tree_map(on_device, results)
    with bare():
        targets = tree_leaves(tree_map(on_host, outputs))
        if captured_graph.value:
            launch(lambda: store(targets, compute(hosted)), device)
        else:
            launch(lambda: store(targets, results), device, kind)
    # As in torch, attention's seed is on the GPU only in a recording.
    if op is ATTENTION and not captured_graph.value:
        outputs = (*outputs[:2], *(torch.tensor(0, device="cpu") for _ in range(2)))
    if op is ATTENTION_BACKWARD and args[9]:
        assert args[7].is_cuda == bool(captured_graph.value), "it would read the wrong memory"
    if op.overloadpacket.__name__.startswith("_foreach") and op._schema.arguments[0].is_write:
        torch._C._increment_version(args[0])
    return outputs if op._schema.returns else None


# The JIT sees no frame of its own package, as it sees none of a real kernel.
hidden = os.path.join(os.path.dirname(importlib.util.find_spec("magpy_nb").origin), "kernel.py")
run.__code__ = run.__code__.replace(co_filename=hidden)


def is_on_cpu(value, given):
    """A graph bakes in the value of such a tensor."""
    return isinstance(value, torch.Tensor) and any(value is one for one in given)


def blank_copy(value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).fill_(
        value.is_floating_point()
    )


def store(targets, results):
    for target, result in zip(targets, tree_leaves(results), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
            target.copy_(result)


# What only a GPU has.


def attention(query, key, value, bias, needs_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    """Dropout is left out, here and in the backward pass."""
    meta = [None if x is None else x.to("meta") for x in (query, key, value, bias)]
    shapes = aten._scaled_dot_product_efficient_attention(*meta, needs_sums)
    outputs = [torch.zeros_like(shape, device="cpu") for shape in shapes]
    outputs[0].copy_(
        F.scaled_dot_product_attention(query, key, value, bias, 0, is_causal, scale=scale)
    )
    return tuple(outputs)


def attention_backward(seed, query, key, value, bias, *rest, scale=None):
    is_causal = len(rest) > 6 and rest[6]
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0, is_causal, attn_mask=bias, scale=scale
    )
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        seed, query, key, value, out, sums, 0, is_causal, attn_mask=bias, scale=scale
    )
    return *gradients, None


def lstm_cell(input_gates, hidden_gates, cell, *biases):
    """This and the next leave out what a backward pass would need."""
    gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates)
    entry, forget, candidate, exit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
    return exit.sigmoid() * cell.tanh(), cell, torch.zeros_like(gates)


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (reset, update, new), (reset_h, update_h, new_h) = (
        input_gates.chunk(3, 1),
        hidden_gates.chunk(3, 1),
    )
    new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return new + (update + update_h).sigmoid() * (hidden - new), hidden.new_zeros(
        hidden.shape[0], 5 * hidden.shape[1]
    )


def widening(op):
    return lambda input, dim, to_float: op(input.float() if to_float else input, dim, False)


def narrowing(op):
    return lambda seed, out, dim, dtype: op(seed, out, dim, out.dtype).to(dtype)


def assertion(flag, *message):
    """Within a capture, what is in memory means nothing."""
    if not captured_graph.value and not flag:
        raise RuntimeError("CUDA error: device-side assert triggered")


SUBSTITUTES = {
    aten._assert_async.msg: assertion,
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_gru_cell.default: gru_cell,
    ATTENTION: attention,
    ATTENTION_BACKWARD: attention_backward,
    **{op.default: widening(op) for op in (aten._softmax, aten._log_softmax)},
    **{
        op.default: narrowing(op)
        for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
}


def replace_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        space, _, full = name.partition("::")
        family, _, overload = full.partition(".")
        is_wanted = family in COMPOSITE or (has_kernel(name, "CUDA") and family not in NATIVE)
        if space == "aten" and is_wanted:
            op = getattr(getattr(aten, family), overload or "default")
            is_on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
            function = SUBSTITUTES.get(op) or (op if is_on_cpu else decomposition_table.get(op, op))
            library.impl(op, functools.partial(run, op, function), "CUDA", allow_override=True)


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    replace_kernels()
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
