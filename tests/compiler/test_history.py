"""Results that leave a compiled graph with a history behave as eager's do, in any later pass."""

import gc
import weakref

import pytest
import torch
from harness import Pair

import magpy_nb
from magpy_nb.backends.autograd import stages
from magpy_nb.runtime.session import session

SETUP = """
torch.manual_seed(0)
data = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
first, second = nn.Linear(3, 4).double(), nn.Linear(4, 2).double()
grad = torch.autograd.grad
"""
RESET_VERSIONS = """
for _leaf in data, *first.parameters(), *second.parameters():
    _leaf.grad = None if _leaf.grad is None else _leaf.grad.clone()
"""
LAYERS = """
def run():
    global hidden, out
    hidden = first(data).tanh()
    out = second(hidden).square().sum(1)
"""


def replayed(source, reason=None):
    """The program's results are now those of a replay."""
    pair = Pair(SETUP, backend="inductor").change(source).run(2).expect(hits=1)
    (graph,) = magpy_nb.stats()._log.graphs
    assert (graph.cause and graph.cause.detail) == reason
    return pair


def afterwards(pair, source):
    """Exceptions are compared too. A new gradient's version is not: autograd's sums move it."""
    lines = "".join(f"    {line}\n" for line in source.splitlines())
    pair.change(f"try:\n{lines}except RuntimeError as error:\n    print(error)\n{RESET_VERSIONS}")


def differentiate_twice(pair):
    pair.change("out.square().sum().backward(retain_graph=True)" + RESET_VERSIONS)
    pair.change("g, = grad(out.square().sum(), data, create_graph=True); g.sin().sum().backward()")


ORDINARY_PASSES = [
    "out.sum().backward()",
    "hidden.sum().backward()",
    "(out.sum() + hidden.exp().sum()).backward()",
    "out.sum().backward(); out.sum().backward()",
    "out.sum().backward(); hidden.sum().backward()",
    "out.sum().backward(retain_graph=True); out.mean().backward()",
    "g = grad(out.sum(), hidden); hidden.sum().backward()",
    "g = grad(out.sum(), data); g = grad(out.sum(), data)",
    "g = grad(hidden.sum(), [first.bias, second.bias], allow_unused=True)",
    "g = grad(hidden.sum(), second.bias)",
    "out.sum().backward(inputs=[second.weight])",
    "hidden.retain_grad(); out.sum().backward(); g = hidden.grad",
    "hidden.register_hook(lambda g: g * 2); out.sum().backward()",
    "out += 1; out.sum().backward()",
    "first.bias.data += 1; second.weight.data *= 2; out.sum().backward()",
    "with torch.no_grad(): first.bias += 1\nout.sum().backward()",
    "second.weight.data = second.weight.data * 2; out.sum().backward()",
    "second.weight.requires_grad_(False); out.sum().backward()",
    "print(out.grad_fn.name(), hidden[:0], type(hidden.grad_fn).__name__)",
]
UNUSUAL_PASSES = [
    "g, = grad(out.sum(), data, create_graph=True); g.square().sum().backward()",
    "g, = grad(out.sum(), hidden, create_graph=True); h = grad(g.square().sum(), hidden)",
    "g, = grad(out.sum(), data, create_graph=True); h, = grad(g.sum(), data, create_graph=True)\n"
    "h.square().sum().backward()",
    "first.bias.detach().add_(1); g, = grad(out.sum(), data, create_graph=True)\n"
    "g.sum().backward()",
    "g, = grad(out.sum(), data, create_graph=True); first.weight.detach().add_(1)\n"
    "g.sum().backward()",
    "with torch.no_grad(): second.weight += 1\nout.sum().backward()",
    "with torch.no_grad(): data += 1\nout.sum().backward()",
    "with torch.no_grad(): data += 1\ng = grad(out.sum(), second.weight); data.grad\n"
    "hidden.sum().backward()",
    "data.data = data.data * 2; out.sum().backward()",
    "hidden.data = hidden.data * 2; out.sum().backward()",
    "g, = grad(out.sum(), data, create_graph=True); h = grad(g.square().sum(), hidden)",
    "hidden.register_hook(lambda g: g * 2); g, = grad(out.sum(), data, create_graph=True)\n"
    "g.square().sum().backward()",
    "first.requires_grad_(False); g, = grad(out.sum(), data, create_graph=True)\n"
    "first.requires_grad_(); g.square().sum().backward()",
    "g = grad(out, data, torch.eye(5).double(), is_grads_batched=True)",
    "g = torch.func.vmap(lambda v: grad(out, data, v)[0])(torch.eye(5).double())",
    "with torch.autocast('cpu'): out.sum().backward()",
    "with torch.autograd.detect_anomaly(False): out.sum().backward()",
]


@pytest.mark.parametrize("source", ORDINARY_PASSES)
def test_ordinary_passes_use_the_backward_graphs(plans, rebuilds, source):
    afterwards(replayed(LAYERS), source)
    assert [len(plan.stages) for plan in plans] == [2]
    assert not rebuilds


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("source", UNUSUAL_PASSES)
def test_unusual_passes_get_eagers_nodes(plans, rebuilds, source):
    afterwards(replayed(LAYERS), source)
    assert rebuilds


def test_a_saved_result_that_is_changed_in_place_spoils_the_pass(plans):
    names = replayed(LAYERS).jitted.names
    names["hidden"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        names["out"].sum().backward()


def test_a_write_spoils_only_passes_that_need_the_tensor(plans):
    pair = replayed("def run():\n global out\n out = second(first(data).tanh()).sum()")
    pair.change("with torch.no_grad(): data += 1\ng = grad(out, second.weight)")


def test_results_that_share_nothing_have_separate_passes(plans):
    pair = replayed("def run():\n global a, b\n a, b = data.sin().sum(), first.bias.cos().sum()")
    pair.change("a.backward(); assert first.bias.grad is None; b.backward()")


def test_a_shared_intermediate_is_freed_by_the_first_pass(plans):
    pair = replayed("def run():\n global a, b\n h = data.sin()\n a, b = h.cos(), h.exp()")
    afterwards(pair, "a.sum().backward(); b.sum().backward()")
    assert len(plans[0].stages) == 3


def test_partial_passes_free_only_their_own_terms(plans):
    pair = replayed("def run():\n global a\n a = data.sin().sum() + first.bias.cos().sum()")
    pair.change("g = grad(a, data), grad(a, first.bias)")
    afterwards(pair, "grad(a, data)")


def test_a_history_that_saves_nothing_allows_any_number_of_passes(plans):
    pair = replayed("def run():\n global a\n a = (data + first.weight[0]).sum()")
    pair.change("a.backward(); a.backward()")


def test_an_input_with_a_history_may_be_changed_afterwards(plans, rebuilds):
    pair = replayed("h = first(data)\ndef run():\n global a\n a = (h + 1).sin()")
    pair.change("h *= 3; g, = grad(a.sum(), data, create_graph=True); g.square().sum().backward()")
    assert rebuilds


def test_an_unused_result_of_an_op_gets_no_gradient(plans):
    pair = replayed(
        "a = torch.eye(3, requires_grad=True)\n"
        "def run():\n global s, v\n s, v = torch.linalg.eigh(a * 2)"
    )
    pair.change("s.sum().backward(); assert a.grad.isfinite().all()")


@pytest.mark.parametrize(
    "source",
    [
        "print(a._is_view(), a._base is b._base, a._base.shape)",
        "a += 1",
        "c.register_hook(lambda g: g * 2); c.relu_(); c.sum().backward()",
        "c.detach_()",
    ],
)
def test_views_stay_views(plans, source):
    program = "def run():\n global a, b, c\n a, b = first(data).chunk(2)\n c = first(data[None])"
    afterwards(replayed(program), source)


def test_hooks_on_parameters_keep_their_order(plans):
    pair = replayed("def run():\n global out\n out = second(first(data).tanh()).sum()")
    pair.change(
        "for name, p in nn.Sequential(first, second).named_parameters():\n"
        " p.register_hook(lambda g, name=name: print(name))"
    )
    pair.run(1).expect(hits=2).change("out.backward()")


def test_an_unused_history_frees_its_tensors_without_the_collector(plans):
    names = replayed("h = first(data)\ndef run():\n return (h + 1).sin()").jitted.names
    gc.disable()
    try:
        result = magpy_nb.compile(names["run"], wait=True)()
        kept = weakref.ref(result.grad_fn.magpy_kept._saved[0])
        source = weakref.ref(names["h"])
        names.pop("h").add_(result)
        assert source() is None
        del result
        assert kept() is None
    finally:
        gc.enable()


def test_a_large_history_is_freed_in_stages(plans, monkeypatch):
    monkeypatch.setattr(stages, "SMALL_STAGE_BYTES", 0)
    pair = replayed("def run():\n global out\n out = second(first(data).tanh()).sin().sum()")
    assert len(plans[0].stages) > 3
    pair.change("out.backward()")


PROGRAMS = {
    "in place": ("", "h = first(data.view(1, 5, 3)).relu_(); h = h + 1; h *= h.sum(); out = h"),
    "accumulator": ("", "out = torch.zeros(5, 3).double(); out += data.sin(); out += data"),
    "dropout": ("", "out = F.dropout(first(data), 0.5).sin()"),
    "mask": ("", "global m; m = torch.zeros(5, 1).double(); m[1] = 2; out = (data * m).sin()"),
    "literal": ("", "out = (data * torch.tensor([1.0, 2.0, 3.0])).sin() * 2"),
    "detached": ("", "h = first(data); out = h.sin() * h.detach() + h.data"),
    "no_grad": ("", "\n with torch.no_grad(): t = first(data)\n out = first(data).sin() * t"),
    "split": ("", "global b; a, b = first(data).chunk(2, 1); b = b.sin(); out = a.exp() * b"),
    "sorted": ("", "global at; out, at = first(data).sin().sort(1)"),
    "view": ("", "out = first(data).sin()[1:, ::2]"),
    "vector": ("", "out = first(data[0]).softmax(-1)"),
    "shared weights": ("", "global h; h = first(data).sin(); out = first(h[:, :3]).sin()"),
    "embedding": ("at = torch.tensor([0, 2, 0])", "out = F.embedding(at, data).sin()"),
    "loss": ("at = torch.tensor([0, 2, 0, 1, 1])", "out = F.cross_entropy(first(data), at)"),
    "batch norm": ("norm = nn.BatchNorm1d(4).double()", "out = norm(first(data).sin()).sin()"),
    "layer norm": ("norm = nn.LayerNorm(4).double()", "out = F.silu(norm(first(data)))"),
    "convolution": (
        "conv = nn.Conv2d(1, 2, 2).double()",
        "out = F.max_pool2d(conv(data[None, None]), 2).sin()",
    ),
    "solve": ("", "out = torch.linalg.solve(data[:3] * 2, first.weight[:3].T).sin()"),
    "logdet": ("", "out = (data.T @ data).logdet().sin()"),
    "views": ("", "global h, row; h = first(data).sin(); row = h[0]; out = row.exp()"),
    "view of an input": ("", "global t; t = data.t(); out = t.sin()"),
    "cell": ("cell = nn.GRUCell(3, 2).double()", "out = cell(data).sin()"),
}
CELL_WRITES_THROUGH_VIEWS = "autograd records a write that is then read through another view"


@pytest.mark.parametrize("name", PROGRAMS)
def test_first_and_second_derivatives(plans, name):
    setup, body = PROGRAMS[name]
    reason = CELL_WRITES_THROUGH_VIEWS if name == "cell" else None
    pair = replayed(f"{setup}\ndef run():\n global out\n {body}", reason)
    differentiate_twice(pair)


@pytest.mark.parametrize(
    "body, reason",
    [
        ("return data.t()", "it only takes views"),
        ("h = data * 2; a = h.data * first.weight[0]; h += 1; return a", "it writes to a tensor"),
        ("h = data.sin(); h[0] = data[1]; return h", "autograd records a write that is then read"),
        ("h = data.exp(); h += 1; return h", "RuntimeError: one of the variables needed"),
        ("return F.embedding(x.long(), data, sparse=True)", "a gradient is sparse"),
        ("return F.layer_norm(data.bfloat16(), [3], x[1:])", "torch can't predict what native_l"),
        ("a = data * x[1:]; torch._foreach_add_([x], 1); return a", "it writes to a tensor"),
        ("return data * x.data[1:]", "autograd records an op on the `.data`"),
        ("h = data.sin(); return h, h * h.data", "autograd records an op on the `.data`"),
        ("return torch.ones(3, requires_grad=True).sin()", "a history starts at a tensor that"),
    ],
)
def test_what_stays_uncompiled(plans, body, reason):
    Pair(SETUP, backend="inductor").change(f"def run(): {body}").run(2).expect(hits=1)
    (graph,) = magpy_nb.stats()._log.graphs
    assert graph.cause.detail.startswith(reason)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("source", ORDINARY_PASSES + UNUSUAL_PASSES)
def test_passes_through_a_tail(plans_with_tails, source):
    afterwards(replayed(LAYERS), source)
    assert [len(plan.stages) for plan in plans_with_tails] == [1]


# What follows the result `h`, and how many stages the whole program is left with.
ENDINGS = {
    "two tails": ("global p; p = h.softmax(1); out = p * h", 1),
    "used without a history": ("global p, at; p = h.softmax(1); at = p.argmax(1); out = p * 2", 1),
    "view": ("out = h.exp()[1:, ::2]", 1),
    "of a view": ("global row; row = h[1]; out = row.exp()", 1),
    "constant": ("out = h.gather(1, h.argmax(1, keepdim=True)).exp()", 1),
    "detached result": ("out = h * h.detach()", 1),
    "detached input": ("out = h[:, :3] * data.detach()", 1),
    "detached inside": ("t = h.exp(); out = t * t.detach()", 1),
    "literal": ("out = h * torch.tensor([1.0, 2.0, 3.0, 4.0])", 1),
    "long": ("out = h.sin().cos().exp().tanh().sin()", 2),
    "large": ("out = (h[..., None] * torch.ones(1000)).sum(2)", 2),
    "random": ("out = h * torch.normal(h, 1.0)", 2),
    "followed by a stage": ("global p; p = h.exp(); out = p.sin().cos().exp().tanh().sin()", 3),
    "operand written later": ("m = torch.ones(4); out = h + m; m += 1", 2),
    "written": ("out = h + 1; out *= 2", 2),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_which_stages_are_tails(plans_with_tails, name):
    body, count = ENDINGS[name]
    pair = replayed(f"def run():\n global h, out\n h = first(data).sin()\n {body}")
    assert len(plans_with_tails[0].stages) == count
    differentiate_twice(pair)


def test_a_tail_notices_a_write_to_a_result_that_it_saved(plans_with_tails):
    names = replayed(
        "def run():\n global h, at, out\n h = first(data).sin(); at = h.argmax(1)\n"
        " out = h.gather(1, at[:, None])"
    ).jitted.names
    assert len(plans_with_tails[0].stages) == 1
    names["at"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        names["out"].sum().backward()


def test_a_tail_with_a_bad_index_raises_as_in_eager(plans_with_tails):
    pair = replayed(
        "at = torch.zeros(5, 1).long()\n"
        "def run():\n global h, out\n h = first(data).sin()\n"
        " try: out = h.gather(1, at)\n except RuntimeError as error: print(error)"
    )
    assert len(plans_with_tails[0].stages) == 1
    pair.change("at += 9").run(1)


def test_a_tail_without_a_derivative_stays_uncompiled(plans_with_tails):
    pair = replayed(
        "def run():\n global h, out\n"
        " h = data.sin(); t = torch.zeros(5, 3); t[:] = h; out = t.sum()",
        "RuntimeError: derivative for aten::copy is not implemented",
    )
    pair.change("out.backward()" + RESET_VERSIONS)


def test_a_tail_under_autocast(plans_with_tails):
    pair = replayed(
        "first.float(); second.float()\n"
        "def run():\n global h, out\n"
        " with torch.autocast('cpu'): h = first(data.float()).sin(); out = h @ h.T"
    )
    assert len(plans_with_tails[0].stages) == 1
    pair.change("out.sum().backward()" + RESET_VERSIONS)


def test_a_view_of_an_input_that_has_been_written_to(plans_with_tails):
    pair = replayed(
        "with torch.no_grad(): data += 1\ndef run():\n global t, out\n t = data.t(); out = t.sin()"
    )
    pair.change("out.sum().backward()" + RESET_VERSIONS)


def test_a_tail_has_the_very_values_that_the_graph_used():
    pair = replayed(
        "def run():\n global h, p, copy\n"
        " h = first(data).sin(); p = h.softmax(1); copy = p.detach() * 2"
    )
    (build,) = session._compiler._builds.values()
    assert build.function._plan.recomputed
    assert torch.equal(pair.jitted.names["p"] * 2, pair.jitted.names["copy"])


def test_with_inductor(rebuilds):
    pair = replayed(
        """
        model = nn.Sequential(first, nn.LayerNorm(4), nn.GELU(), nn.Dropout(), second).double()
        def run():
            global dist, action, score
            dist = torch.distributions.Categorical(logits=model(data))
            action = dist.sample()
            score = dist.log_prob(action) + dist.entropy()
        """
    )
    for _ in range(4):
        pair.change("score.sum().backward()").run(1)
        magpy_nb.wait()
    assert not rebuilds
    pair.change("g, = grad(score.sum(), data, create_graph=True); g.square().sum().backward()")
    pair.expect(hits=5)
    builds = session._compiler._builds.values()
    assert len(builds) > 1 and all(build.function for build in builds)
