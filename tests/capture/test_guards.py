"""A change to anything that a run read gives a miss, a reason in the user's names, then hits."""

import pytest
import torch
from harness import Pair, explanations

import magpy_nb

SETUP = """
    class Config:
        rate = 2
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.drop = nn.Linear(4, 2), nn.Dropout()
        def forward(self, t):
            return self.drop(self.linear(t))
    def act(t, power=2):
        return t ** power
    def make(offset):
        return lambda t: t + offset
    config, net, shift, sizes, table = Config(), Net().eval(), make(1), [1], {"k": "a"}
    def run():
        y = shift(act(x * config.rate)) * abs(-1)
        for size in sizes:
            y = y.repeat(size)
        if getattr(config, "flip", False) or table["k"] == "b":
            y = y.flip(0)
        return net(y)
"""


@pytest.mark.parametrize(
    "change, reason",
    [
        ("x = x.double(); net.double()", "`x.dtype` was torch.float32, now torch.float64"),
        ("x = torch.arange(8.0)[::2]", "`x.stride` was (1,), now (2,)"),
        ("x.requires_grad_()", "`x.requires_grad` was False, now True"),
        ("net.linear = nn.Linear(4, 3)", "`net.linear.weight.shape[0]` was 2, now 3"),
        ("net.train()", "`net.drop.training` was False, now True"),
        ("Config.rate = 3", "`type(config).rate` was 2, now 3"),
        ("Config.rate = 2.0", "`type(config).rate` was 2, now 2.0"),
        ("config.rate = 5", "`config.rate` didn't exist, and is now 5"),
        ("Config.flip = True", "`type(config).flip` didn't exist, and is now True"),
        ("def act(t): return -t", "`act` was redefined in <program"),
        ("act.__defaults__ = (3,)", "`act.__defaults__[-1]` was 2, now 3"),
        ("shift = make(7)", "`shift.__closure__[0]` was 1, now 7"),
        ("sizes.append(1)", "`len(sizes)` was 1, now 2"),
        ("table['k'] = 'b'", "`table['k'] == 'b'` was False, now True"),
        ("abs = lambda n: 9", "`abs` didn't exist, and is now <lambda>"),
        ("net.register_forward_hook(lambda m, a, y: -y)", "`len(net._forward_hooks)` was"),
    ],
)
def test_change_is_a_miss(change, reason):
    Pair(SETUP).run(2).change(change).run(2)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.misses, stats.breaks) == (2, 2, 0)
    assert explanations()[-1].startswith(reason)


@pytest.mark.parametrize(
    "change",
    [
        "x = x + 1",
        "x.data[0] = 9",
        "net = Net().eval()",
        "config = Config()",
        "table['z'] = 1",
        SETUP,
    ],
)
def test_change_that_was_not_read_is_a_hit(change):
    Pair(SETUP).run(1).change(change).run(1).expect(hits=1)
    assert magpy_nb.stats().compiles == 1


def test_removed_global_raises():
    Pair(SETUP).run(2).change("del sizes").run(1, raises=NameError).expect(
        hits=1, graphs=2, breaks=0
    )


def test_old_record_serves_again():
    pair = Pair(SETUP).run(1).change("net.train()").run(1)
    pair.change("net.eval()").run(1).change("net.train()").run(1).expect(hits=2, graphs=2)


@pytest.mark.parametrize("make", ["[1.0]", "{0: 1.0}"])
def test_written_object_becomes_one_that_is_read(make):
    source = f"a, b = {make}, {make}\ndef run():\n a[0] = 5.0\n return x * b[0]"
    Pair(source).run(2).change(f"a = b = {make}").run(2).expect(hits=2, graphs=2)


def test_one_object_becomes_two():
    source = "a = b = [1.0]\ndef run():\n a[0] = 5.0\n return x * b[0]"
    Pair(source).run(2).change("b = [1.0]").run(2).expect(hits=2, graphs=2)


def test_written_tensor_starts_to_overlap_another():
    source = "a, b = torch.ones(2), torch.ones(2)\ndef run():\n a.add_(1)\n return b * 2"
    Pair(source).run(2).change("a, b = x[:2], x[1:3]").run(2).expect(hits=2, graphs=2)


def test_guards_call_no_code_of_the_users():
    Pair("""
        calls = []
        class Noisy:
            def __eq__(self, other): calls.append("eq"); return False
            def __hash__(self): calls.append("hash"); return 0
            def __bool__(self): calls.append("bool"); return True
            def __repr__(self): calls.append("repr"); return ""
        scale = 2
        def run():
            return x * 2 if scale is None or scale == 2 else x * 3
    """).run(2).change("scale = Noisy()").run(2).expect(hits=2, graphs=2)


def test_settings_of_torch_are_guarded():
    pair = Pair("def run():\n return torch.ones(2) * 2").run(2)
    try:
        pair.change("torch.set_default_dtype(torch.float64)").run(2).expect(hits=2, graphs=2)
    finally:
        pair.change("torch.set_default_dtype(torch.float32)")
    assert explanations()[-1] == "`default dtype` was torch.float32, now torch.float64"


@pytest.mark.parametrize(
    "source, change",
    [
        ("a, b = 1.0, 2.0\ndef run(): return x + (a in [b])", "a = b = math.nan"),
        (
            "span = range(0, 1, 2)\ndef run(): return [x + k for k in span], span.step",
            "span = range(0, 1, 5)",
        ),
        ("a, b = {1, 2}, {1}\ndef run(): return x + 1, [*a & b]", "b = {1.0}"),
        (
            "cuts = torch.tensor([1])\ndef run(): return x * len(x.tensor_split(cuts)[0])",
            "cuts += 2",
        ),
        (
            "sizes = torch.tensor([1, 1])\ndef run(): return x * len("
            "nn.utils.rnn.pack_padded_sequence(x.view(2, 2), sizes).data)",
            "sizes += 1",
        ),
    ],
    ids=["nan", "range", "set", "tensor_split", "packed sequence"],
)
def test_change_that_equality_or_metadata_would_hide(source, change):
    Pair(source).run(2).change(change).run(3)
    assert magpy_nb.stats().hits >= 2


@pytest.mark.parametrize(
    "change, error",
    [("size = -1", ValueError), ("Sized.__abstractmethods__ = frozenset('f')", TypeError)],
)
def test_change_that_makes_python_itself_raise(change, error):
    pair = Pair("""
        size = 1
        class Sized:
            def __len__(self): return size
        def run(): return x + 1, len(Sized())
    """)
    pair.run(2).change(change).run(2, raises=error)
    assert magpy_nb.stats().hits >= 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_fails_the_guard_of_a_dense_one():
    double = magpy_nb.compile(lambda t: t * 2, backend="eager", wait=True)
    for _ in range(8):
        double(torch.ones(2, 3, 4))
    parts = [torch.ones(2, 4), torch.ones(3, 4)]
    doubled = double(torch.nested.nested_tensor(parts))
    assert [part.tolist() for part in doubled.unbind()] == [(part * 2).tolist() for part in parts]
    assert magpy_nb.stats().hits == 7


def test_a_miss_names_the_variable_that_a_loops_item_is_unpacked_to():
    Pair("""
        batches = [(torch.ones(n), torch.ones(n)) for n in (4, 4, 4, 3)]
        w = torch.ones(2, requires_grad=True)
        def run():
            for i, (inputs, labels) in enumerate(batches):
                y = labels + 1
                w.sum().backward()
    """).run(1)
    assert "`labels.shape[0]` was 4, now 3" in explanations()
