"""What is saved comes back as it was, today and in every later release."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tools import saving

from magpy_nb.backends.cuda.retarget import on_gpu
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.capture.values import size_arithmetic
from magpy_nb.capture.values.operator_table import OPERATORS
from magpy_nb.ir import branches, gradients, sizes, torch_settings
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.reasons import Origin
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.tools import recordings
from magpy_nb.tools.recordings import Recording, graphs, operators, tensors, values

VERSION_1 = Path(__file__).with_name("version_1")
ORIGIN = Origin("In[1]", 1, "run")

PROGRAMS = {
    "inference": saving.INFERENCE,
    "training": saving.TRAINING,
    "history": "w = torch.ones(4, requires_grad=True)\ndef run():\n h = (w * x).exp()\n"
    " return h, h.sum()",
    "double backward": "w = torch.ones(4, requires_grad=True)\ndef run():\n"
    " (g,) = torch.autograd.grad(w.sin().sum(), w, create_graph=True)\n g.sum().backward()",
    "autocast": "def run():\n with torch.autocast('cpu', torch.bfloat16, cache_enabled=False):\n"
    "  return x[None] @ x[:, None]",
    "changing numbers": "n = [0]\ndef run():\n n[0] += 1\n return x * (n[0] / 7) + n[0]",
    "branch": "def run():\n h = x + 1\n if h.sum() > 0:\n  h = h * 2\n return h",
    "sizes from data": "def run():\n return x[x > 1].sum()",
    "random": "def run():\n return x + torch.randn(4)",
    "indexing": "def run():\n h = x.view(2, 2).clone()\n h[..., None, 1:] = -0.0\n"
    " return h.mT[[0, 1], range(2)] + h.new(torch.Size([0])).sum()",
    "constants": "def run():\n h = x.clamp(-math.inf, math.inf).nan_to_num(math.nan) * (1 + 2j)\n"
    " z = torch.zeros(4, dtype=torch.half, layout=torch.strided, device=x.device)\n"
    " e = torch.einsum('...i, j -> ...ij', x, x).type('torch.DoubleTensor')\n"
    " return h.conj().imag * 2, z.clone(memory_format=torch.contiguous_format), e.long() << 2",
    "other namespaces": "def run():\n"
    " return torch.fft.rfft(x, norm='ortho'), torch.linalg.norm(x), torch.special.erf(x)",
    "script": "f = torch.jit.CompilationUnit('def f(a): return a.relu() + 1\\n').f\n"
    "def run():\n return f(x)",
}


def round_trip(graph, folder):
    path = recordings.write(Recording(graph, graph.key, ORIGIN), folder).path
    loaded = recordings.read(path)
    assert loaded.graph == graph or "nan" in repr(graph)
    assert loaded.graph.key == loaded.key == graph.key
    assert loaded.graph.example == graph.example
    assert [(n.origin, n.scope, n.shape) for n in loaded.graph.nodes] == [
        (n.origin, n.scope, n.shape) for n in graph.nodes
    ]
    return loaded


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graph_comes_back_with_its_key(name, dynamic, tmp_path):
    for graph in saving.captured(PROGRAMS[name], times=4, dynamic=dynamic):
        round_trip(graph, tmp_path)


def test_a_gpus_graph_comes_back_on_any_machine(tmp_path):
    graph = on_gpu(saving.captured(saving.TRAINING)[-1])
    settings = torch_settings.CUDA_SETTINGS | {"current cuda device": lambda: 0}
    on_cuda = torch_settings.read() + tuple((name, getter()) for name, getter in settings.items())
    loaded = round_trip(dataclasses.replace(graph, settings=on_cuda), tmp_path)
    assert loaded.graph.gpu == loaded.graph.random_devices[0] == torch.device("cuda", 0)


def test_equal_constants_of_other_types_stay_apart():
    constants = [1, 1.0, True, (1,), [1], torch.Size([1]), -0.0, 2**70, b"a", "a", ..., Ref(0)]
    loaded = values.decoder(1)(json.loads(json.dumps(values.encode(constants))))
    assert repr(loaded) == repr(constants)


def test_line_ends_and_a_byte_order_mark_do_no_harm(tmp_path):
    (graph,) = saving.captured(saving.INFERENCE)
    path = round_trip(graph, tmp_path).path
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert recordings.read(path).graph == graph


def test_a_copy_of_a_recording_counts_once(tmp_path):
    (graph,) = saving.captured(saving.INFERENCE)
    path = round_trip(graph, tmp_path).path
    (tmp_path / "copy.magpy.json").write_bytes(path.read_bytes())
    assert saving.only_recording(tmp_path).graph == saving.only_recording(path).graph == graph


def test_saved_tensors_keep_their_layout_and_their_sharing(tmp_path):
    whole, wide = torch.arange(24.0).view(4, 6), torch.randn(3, dtype=torch.complex128)
    inputs = [
        *(whole.T, whole[1:, 1::2], whole[3].view(torch.int32), wide.conj(), wide.conj().imag),
        *(torch.ones(3, 1, dtype=torch.bfloat16).expand(3, 5), torch.ones(0, 2), whole[:0]),
        *(torch.tensor(True), torch.ones(2, requires_grad=True), sizes.carry(9)),
    ]
    inputs[-1].fill_(False)
    node = Node(Op("method", "clone"), (Ref(0),), {}, False)
    graph = Graph(tuple(map(TensorSpec.of, inputs)), (node,), (), ())
    written = recordings.write(
        Recording(graph, graph.key, ORIGIN), tmp_path, tensors.snapshot(inputs)
    )
    loaded = recordings.read(written.path).load_inputs()
    assert tuple(map(TensorSpec.of, loaded)) == graph.inputs
    assert all(map(torch.equal, loaded, inputs))
    loaded[0].zero_()
    assert not loaded[1].any() and not loaded[2].any() and whole.any()


def test_a_batch_brings_nothing_else_of_its_data_set(tmp_path):
    data = torch.full((1000, 4), 7, dtype=torch.uint8)
    data[500:502, :2] = 1
    saved = tensors.snapshot([data[500:502, :2]]).save(tmp_path, "batch")
    assert saved.path.read_bytes() == bytes([1, 1, 0, 0, 1, 1])


# What users have stored. Nothing here may ever be edited to make a test pass.

NAMES_OF_VERSION_1 = {
    "autograd": "grad backward",
    "branch": "expect",
    "size": "expect expect_rank expect_empty expect_count expect_same expect_view carry minimum "
    "maximum to_int to_float sqrt floor ceil",
    "mode": "set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled "
    "clear_autocast_cache",
    "attribute": "T mT H mH real imag data",
    "operator": "add iadd and_ iand or_ ior xor neg pos abs invert getitem eq matmul",
    "method": "add_ float new type tolist size stride __getitem__ __setitem__ __radd__",
    "torch": "tensor as_tensor asarray _foreach_add_ _fused_adam_",
    "nn": "linear",
    "fft": "fft_rfft",
    "linalg": "linalg_norm",
    "special": "special_erf",
    "aten": "add.Tensor relu.default",
}
SETTINGS_OF_VERSION_1 = """inference_mode default_dtype threads deterministic mkldnn
    mkldnn_matmul_precision cpu_autocast cpu_autocast_dtype cuda_autocast cuda_autocast_dtype
    cuda_matmul_precision cuda_conv_precision cudnn flash_attention efficient_attention
    cudnn_attention math_attention cuda_device"""


@pytest.mark.parametrize("namespace", NAMES_OF_VERSION_1)
def test_no_op_loses_its_name(namespace):
    for name in (f"{namespace}.{name}" for name in NAMES_OF_VERSION_1[namespace].split()):
        op = operators.named(name)
        assert callable(op.resolve()) and operators.name_of(op) == name


def test_every_op_of_ours_has_a_name():
    ours = {
        Op(namespace, name)
        for namespace, module in {"autograd": gradients, "branch": branches, "size": sizes}.items()
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }
    ours |= {Op("operator", op.function.__name__) for op in OPERATORS.values()}
    ours |= set(size_arithmetic._OPS.values())
    # The first two are no ops, and only the compiler makes the third.
    assert ours - set(operators.LISTED.values()) == {
        Op("branch", "as_captured"),
        Op("size", "carrier_spec"),
        Op("size", "evaluate"),
    }


def test_every_setting_has_a_name_and_keeps_it():
    assert set(graphs.SETTINGS) >= set(SETTINGS_OF_VERSION_1.split())
    assert {ours for ours, _ in graphs.SETTINGS.values()} == set(
        torch_settings.getters(uses_cuda=True)
    )


def of_version_1(function):
    found = list(recordings.read_folder(VERSION_1))
    assert all(isinstance(recording, Recording) for recording in found), found
    (recording,) = (one for one in found if one.origin.function == function)
    assert "call" in [part.name for part in recording.code] and recording.passes
    return recording


def test_version_1_of_inference():
    recording = of_version_1("infer")
    x, weight, bias = inputs = recording.load_inputs()
    (result,) = uncompiled(recording.graph)(*inputs)
    torch.testing.assert_close(result, F.gelu(F.linear(x, weight, bias)).softmax(-1))
    assert recording.place == "In[2], line 4, in infer" and recording.runs == 3


def test_version_1_of_a_training_step():
    recording = of_version_1("train")
    x, weight, bias, *_ = inputs = recording.load_inputs()
    gradient, _ = torch.autograd.grad(F.linear(x, weight, bias).square().mean(), (weight, bias))
    expected = weight.detach() - 0.1 * gradient
    assert gradient.any() and recording.graph.numbers
    uncompiled(recording.graph)(*inputs)
    torch.testing.assert_close(weight, expected)


def test_version_1_of_a_dynamic_graph():
    recording = of_version_1("pool")
    assert recording.graph.is_dynamic and recording.load_inputs() is None
    for x in (torch.randn(5, 4), torch.randn(9, 6)):
        (result,) = uncompiled(recording.graph)(x)
        torch.testing.assert_close(result, x.view(len(x), -1, 2).sum(0) / len(x))


def test_version_1_of_a_history_under_autocast():
    recording = of_version_1("forward")
    x, weight, bias = inputs = recording.load_inputs()
    (result,) = uncompiled(recording.graph)(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(result, F.linear(x, weight, bias).tanh())
    assert [history.name for history in recording.graph.histories] == [result.grad_fn.name()]
