"""Sizes that change. Each test runs a program at many sizes, and compares every run with eager."""

import pytest
from harness import Pair, counts, explanations
from versions import SCRIPT

import magpy_nb


def at_sizes(source, sizes, make="x = torch.randn(n, 3)", **options):
    pair = Pair(source, **options)
    for size in sizes:
        pair.change(f"n = {size}\n{make}").run(1)
    return pair


def one_graph(source, make="x = torch.randn(n, 3)", sizes=(5, 4, 9, 7)):
    return at_sizes(source, sizes, make, dynamic=True).expect(hits=len(sizes) - 1)


def test_sizes_are_symbolic_from_the_third_shape():
    at_sizes("def run(): return x.sum(1) * 2", range(2, 12)).expect(hits=7, graphs=3)


def test_a_size_that_changes_later_needs_no_further_graph():
    sizes = [(2, 8), (3, 8), (4, 8), (4, 9), (7, 30)]
    at_sizes("def run(): return x.sum(1)", sizes, "x = torch.randn(n)").expect(hits=2, graphs=3)


def test_dynamic_false_keeps_sizes_constant():
    source = "def run(): return x * 2"
    at_sizes(source, (2, 3), dynamic=True).expect(hits=1)
    at_sizes(source, range(2, 6), dynamic=False).expect(hits=1, graphs=5)


def test_dynamic_is_a_bool():
    with pytest.raises(TypeError, match="dynamic is True, False or None"):
        magpy_nb.compile(len, dynamic="yes")


def test_sizes_that_a_user_edits_now_and_then_stay_constant():
    pair = Pair("def run(): return x * 2")
    for size in (2, 3, 4, 5):
        pair.change(f"x = torch.ones({size})").run(70)
    pair.expect(hits=4 * 69, graphs=4)


@pytest.mark.parametrize("tensor", ["x", "(x * 2)", "torch.cat([x, x[1:]])"])
@pytest.mark.parametrize(
    "use",
    [
        "t.view(t.size(0) * 3), t.reshape(len(t), -1), t.numel(), t.nbytes, t.dim(), t.ndim",
        "t.shape, t.size(), t.shape[:1] + (2,), (2,) + t.shape, list(t.shape), t.shape.numel()",
        "t.new_ones(*t.shape), torch.zeros(t.shape[::-1]), torch.ones(torch.Size([len(t), 2]))",
        "t[: len(t) // 2], t[len(t) - 1], t[-(len(t) - 2) :], t.narrow(0, 1, len(t) - 2)",
        "t / len(t), t * len(t) ** -0.5, t / math.sqrt(len(t)), t + float(len(t))",
        "torch.arange(len(t)), torch.full((len(t),), len(t)), torch.eye(min(len(t), 6))",
        "t[: int(len(t) * 0.6)], t[: math.ceil(len(t) / 2)], t[: max(t.shape) % 3]",
        "t * math.prod(t.shape), t * sum(t.shape), f'{t.shape} {len(t):3d}', str(t.size(0))",
        "t + (t.shape == t.abs().shape), t + (len(t) > 2), t + (t.shape != (2, 3))",
        "t.sum().item() * t.size(0), t.is_contiguous(), t.contiguous() is t, t.stride(1)",
        "torch.equal(t, t + 0), t.is_same_size(t.abs()), t.to(t.device).float() + 1",
    ],
)
def test_uses_of_a_size(tensor, use):
    one_graph(f"def run():\n t = {tensor}\n return {use}, t.sin()")


def test_sizes_are_stored_and_printed():
    one_graph("""
        total, shapes = 0, []
        def run():
            global total
            h = x.relu()
            total += h.size(0)
            shapes.append(h.shape)
            print(h.shape, len(x))
            return h
    """)


@pytest.mark.parametrize("tensor", ["x", "x.exp()"])
def test_a_branch_on_a_size_has_a_record_for_each_way(tensor):
    source = f"""
        def run():
            total.add_(1)
            h = {tensor} + torch.rand(3)
            return h.sum(0) if len({tensor}) > 5 else h.mean(1)
        total = torch.zeros(2)
    """
    at_sizes(source, (3, 8, 4, 9, 3, 8, 4, 9, 2, 20), dynamic=True).expect(hits=8, graphs=2)


@pytest.mark.parametrize("first", [0, 1, 5])
@pytest.mark.parametrize(
    "body",
    [
        "(x + torch.ones(1, 3)).squeeze()",
        "(x[1:] * 2).squeeze(), x[2:].exp().squeeze(0).dim()",
        "x[1:].exp().t().contiguous().add_(1), x[1:].t().reshape(-1)",
        "x[1:].t().contiguous().mul_(2)",
        "x[1:].t().flatten().mul_(2)",
        "x[:, 0][1:].squeeze() * torch.ones(2, 1).half()",
        "torch.broadcast_tensors(x[1:], x[:2][-1:])",
        "(x * 2).split(2), x.chunk(4), list(x.exp()), x.tolist()",
        "[row * 2 for row in x], [x[i] + 1 for i in range(len(x.exp()))]",
        "x.new(x.shape).shape, x.exp().stride()",
        "x[1:].sum_to_size(1, 3).add_(1)",
    ],
)
def test_what_changes_with_the_size_stays_right(first, body):
    at_sizes(f"def run(): return {body}", (first, 4, 3, 2, 1, 0, 4, 3, 2, 1, 0), dynamic=True)
    assert counts()["hits"] >= 3, explanations()


@pytest.mark.parametrize(
    "make",
    [
        "x = torch.randn(3, n).t()",
        "x = torch.randn(20, 20)[:3, :n]",
        "x = torch.randn(3, n + 1)[:, :-1]",
        "x = torch.randn(1, n + 2)[:, -1:]",
        "x = torch.randn(1, 3).expand(n, 3)",
        "x = torch.randn(2, 3, n, 4).contiguous(memory_format=torch.channels_last)",
    ],
)
def test_strides_that_change(make):
    one_graph("def run(): return x * 2, x.reshape(-1), x.contiguous()", make)


def test_another_layout_is_a_miss():
    pair = one_graph("def run(): return x * 2")
    pair.change("x = torch.randn(3, 6).t()").run(2).expect(hits=4, graphs=2)


def test_a_wrong_size_gives_eagers_error():
    pair = one_graph("def run():\n log.append(len(x))\n return x @ torch.ones(3, 2)\nlog = []")
    pair.change("x = torch.randn(4, 5)").run(2, raises=RuntimeError)
    pair.change("x = torch.randn(6, 3)").run(1).expect(hits=4)


def test_a_changing_integer_is_a_size():
    source = "def run(): return torch.arange(n, 2 * n), x.exp()[:n], x.exp().topk(n).values"
    at_sizes(source, range(2, 10), "x = torch.randn(12)").expect(hits=5, graphs=3)


def test_a_limit_that_a_size_is_held_against_may_change():
    source = "def run():\n h = x.exp()\n return h * (len(h) < limit)"
    one_graph(source, "x, limit = torch.randn(n), 2 * n")


def test_ragged_batches_from_a_list():
    source = """
        data = [torch.randn(3 + at % 7) for at in range(60)]
        def run(): return nn.utils.rnn.pad_sequence(data[n : n + 4], batch_first=True).sum(1)
    """
    pair = at_sizes(source, range(0, 56, 4), make="").expect(hits=10, graphs=4)
    pair.change("n = 58").run(2).expect(hits=11, graphs=5)


def test_a_growing_cache():
    pair = Pair("""
        cache = torch.zeros(2, 4)
        def run():
            global cache
            cache = torch.cat([cache, (cache.mean(0, keepdim=True) + len(cache)).sin()])
    """)
    pair.run(12).expect(hits=9, graphs=3)


def test_inputs_that_overlap_at_some_sizes():
    source = "whole = torch.zeros(12)\ndef run():\n a.add_(1)\n return b.sum()"
    at_sizes(source, (3, 4, 5, 8, 9, 3), "a, b = whole[:n], whole[6:]", dynamic=True).expect(4, 2)


def test_training_on_graphs_of_any_size():
    source = """
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(3, 8), nn.Linear(8, 2)])
        optimiser = torch.optim.Adam(layers.parameters())
        def run():
            h = layers[0](x).relu()
            h = torch.zeros(h.shape).index_add(0, edges[1], h[edges[0]]) / h.size(0)
            loss = F.cross_entropy(layers[1](F.dropout(h, 0.2)), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss.item()
    """
    make = "x, y, edges = torch.randn(n, 3), torch.randint(2, (n,)), torch.randint(n, (2, 3 * n))"
    at_sizes(source, range(4, 14), make).expect(hits=7, graphs=3)


@pytest.mark.parametrize(
    "body",
    [
        "x[x > 0].sum() + 1",
        "x.masked_select(x > 0).exp(), (x > 0).nonzero().shape, torch.where(x > 0)",
        "x.round().unique(return_counts=True)",
        "x[x[:, 0] > 0].mean(0) * len(x[x > 0])",
        "x.repeat_interleave((x[:, 0] > 0) + 1, dim=0)",
        "x[: (x > 0).sum() // 3] * 2, x[x[:, 0].argmax()]",
        "F.one_hot(x.argmax(1)) * 2",
    ],
)
def test_sizes_that_depend_on_data(body):
    at_sizes(f"def run(): return {body}", [20] * 6).expect(hits=5)


@pytest.mark.parametrize(
    "body",
    [
        "return torch.distributions.Normal(torch.zeros(1, 1), kept).rsample()",
        "return torch.broadcast_tensors(torch.ones(2, 1), kept[None])[0] * 2",
        "return F.dropout(kept) * 1",
        "h = norm(kept.repeat(2)[:, None]).detach(); return h.mean() if len(h) else h.sum()",
        "return torch.autograd.grad((kept.requires_grad_() + bias).square().sum(), (kept, bias))",
    ],
)
@pytest.mark.parametrize("first", [0, 1])
def test_what_an_op_does_at_size_0_or_1_is_not_assumed_of_others(body, first):
    source = f"""
        norm, bias = nn.BatchNorm1d(1), torch.ones(1, requires_grad=True)
        def run():
            kept = x[x > 0]
            {body}
    """
    at_sizes(source, [first, 3, 3, 2, first, 3], "x = n - torch.arange(4.0)")
    assert counts()["hits"] >= 3


def test_the_lesser_of_two_sizes_is_a_size():
    one_graph("def run(): return x[: min(len(x), 6)] * max(len(x) - 2, 3, 4)")


def test_a_size_from_data_that_decides_a_branch_ends_the_graph():
    source = """
        def run():
            kept = x[x > 0]
            return kept.sum() if len(kept) % 2 else kept.exp().sum()
    """
    at_sizes(source, [20] * 40)
    assert counts()["hits"] >= 25
    assert "__getitem__() depends on the values in a tensor" in explanations()


def test_a_view_keeps_the_bound_that_it_was_taken_with():
    source = "def run():\n k = (x > 0).sum() // 3\n h = x.exp()[:k]\n k += 1\n return h"
    at_sizes(source, [20] * 3).expect(hits=2, graphs=1, breaks=1)


def test_a_tensor_that_holds_a_size_is_that_size():
    one_graph("""
        def run():
            span = torch.tensor(min(len(x.exp()), 6))
            return x.sum(1)[span - 2 : span * 2], torch.arange(9).clamp(0, span + 1)
    """)


@pytest.mark.parametrize("backend", [SCRIPT, "aot_eager"])
def test_a_backend_that_traces_gets_constant_sizes(backend):
    source = "def run(): return x.view(len(x) * 3) / len(x)"
    at_sizes(source, (2, 3, 4, 5, 6, 5, 6), backend=backend)
    assert counts()["hits"] >= 2


def test_a_size_that_is_joined_to_a_constant_shape_stays_symbolic():
    pair = Pair("def run():\n return x.new_ones(x.size()[:0] + (len(x),) + x.size()[1:]) + x")
    for length in range(2, 10):
        pair.change(f"x = torch.ones({length})").run(1)
    pair.expect(hits=5, graphs=3)
