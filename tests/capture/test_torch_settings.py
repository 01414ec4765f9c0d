"""State that only torch's C++ reads, and that only some ops or some versions of torch have."""

import pytest
import torch
from harness import Pair, check, counts, define, explanations

import magpy_nb


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this torch has no {name}")


TRAINING = """
w = nn.Parameter(torch.rand(2, 3, 4).permute(2, 0, 1))
c = torch.rand(4, 2, 3)
w.grad = torch.zeros_like(w)
def run():
    w.grad = None
    (w.flatten() * c.flatten()).sum().backward()
"""


def gave_up():
    return set(magpy_nb.stats().to_frame("regions").reason)


@needs(torch.autograd.graph, "node_creation_hook")
def test_a_node_creation_hook_sees_eagers_nodes():
    pair = Pair(TRAINING).run().expect(hits=2)
    with torch.autograd.graph.node_creation_hook(lambda node: print(node.name())):
        pair.run().expect(hits=2)
    assert "a node creation hook is active" in gave_up()
    pair.run().expect(hits=5)


@needs(torch.autograd, "enforce_grad_layout_policy")
def test_gradients_keep_their_own_strides_where_the_layout_is_not_enforced():
    pair = Pair(TRAINING).run().expect(hits=2)
    with torch.autograd.enforce_grad_layout_policy(False):
        pair.run().expect(hits=2)
    pair.run().expect(hits=5)


@needs(torch.autograd.graph, "node_creation_hook")
def test_code_that_makes_no_node_is_not_guarded_on_those_hooks():
    pair = Pair("def run(): return x.sin()").run()
    with torch.autograd.graph.node_creation_hook(print):
        pair.run().expect(hits=5)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions have no such argument")
def test_a_backward_pass_that_may_not_accumulate_raises():
    pair = Pair("""
        w, is_strict = nn.Parameter(x + 1), False
        def run(): (w.sin() + w.cos()).sum().backward(disallow_implicit_grad_accumulation=is_strict)
    """)
    pair.change("w.grad = x * 0").run().expect(hits=2)
    pair.change("is_strict = True").run(raises=RuntimeError)


def test_the_choice_of_attention_kernels_is_guarded_on_the_cpu():
    pair = Pair("""
        q = torch.rand(2, 5, 3, 8).transpose(1, 2)
        def run():
            y = F.scaled_dot_product_attention(q, q, q)
            return y, y.is_contiguous()
    """).run()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        pair.run().expect(hits=4, graphs=2)
    assert any("flash attention" in why for why in explanations())


def test_asking_for_apples_gpu_is_no_break(monkeypatch):
    """On a Mac, each optimiser's step does."""
    monkeypatch.setattr(torch._C, "_has_mps", True)
    check("def run(): return x * 2, torch.mps.device_count(), x + 1")


def test_an_op_on_another_kind_of_device_is_a_break_that_names_it():
    names = define("m = x.to('meta')\ndef run(): return x * 2, m.sin().device.type, x + 1")
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    assert [run()[1] for _ in range(3)] == ["meta"] * 3
    assert counts() == {"hits": 2, "graphs": 2, "breaks": 1}
    assert explanations()[-1] == "sin() of a Tensor on meta can't be part of a graph"
