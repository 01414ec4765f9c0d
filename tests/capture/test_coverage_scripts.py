"""TorchScript code is part of the graph around it, unless it has an effect or a history."""

import pytest
from harness import Pair, check
from versions import needs_script

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def scripted(source, call, mode="torch.no_grad()"):
    return f"""
m, w = torch.rand(4, 4), torch.ones(4, requires_grad=True)
_script = torch.jit.CompilationUnit({source!r} + "\\n").f
def run():
    with {mode}:
        h = x + 1
        result = {call}
        return h, result, h * 2
"""


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("def f(t): return t.mul(torch.tanh(torch.exp(t)))", "_script(h)"),
        ("def f(t, k: float = 2.0): return t * k / t.size(0)", "_script(w), _script(x, k=3)"),
        ("def f(t): return t, t[1:], t.max(0)[1], t.dim()", "_script(h)"),
        ("def f(t): return torch.ones([2], dtype=t.dtype).add_(t[:2]).relu_()", "_script(h)"),
        ("def f(t): return torch.dropout(t, 0.5, False) * 2", "_script(h)"),
        ("def f(t, k: int): return t[: min(max(t.size(0), 1), k)] * 2", "_script(h, 3)"),
        ("def f(ts: List[Tensor]): return torch.cat(ts).chunk(2)", "_script([h, x])"),
        ("def f(a, b: Optional[Tensor]): return -a if b is None else a @ b", "_script(h, m)"),
        ("def f(a, b: Optional[Tensor]): return -a if b is None else a @ b", "_script(h, None)"),
        (
            "def f(t):\n rows = [t[0]]\n for i in range(len(t)):\n  rows.append(rows[-1] * t[i])\n"
            " return torch.stack(rows)",
            "_script(m)",
        ),
    ],
)
def test_functions(source, call):
    check(scripted(source, call))


def test_another_function_under_the_same_name():
    pair = Pair(scripted("def f(t): return t * 2", "_script(h)")).run()
    pair.change("_script = torch.jit.CompilationUnit('def f(t): return t * 3\\n').f").run()
    pair.expect(hits=4, graphs=2)


@pytest.mark.parametrize(
    ("source", "call", "mode"),
    [
        ("def f(t): return t.add_(1)", "_script(h)", "torch.no_grad()"),
        ("def f(t): return t[:2].zero_()", "_script(x)", "torch.no_grad()"),
        ("def f(t): return torch.rand_like(t)", "_script(h)", "torch.no_grad()"),
        ("def f(t): return torch.dropout(t, 0.5, True)", "_script(h)", "torch.no_grad()"),
        ("def f(t): return t * float(t[0])", "_script(h)", "torch.no_grad()"),
        ("def f(t): return t.sin()", "_script(w)", "torch.enable_grad()"),
    ],
)
def test_what_is_left_to_torchscript(source, call, mode):
    Pair(scripted(source, call, mode)).run().expect(hits=2, graphs=2, breaks=1)


@needs_script
def test_a_module_is_read_at_each_replay():
    pair = Pair("""
        _net = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())).eval()
        m = torch.rand(2, 4)
        _net(m)
        run = torch.no_grad()(lambda: _net(m * 2) + 1)
    """).run()
    pair.change("getattr(_net, '0').bias = nn.Parameter(x + 1)").run().expect(hits=5)
    pair.change("_net.train()").run().change("mean = getattr(_net, '1').running_mean.tolist()")


@needs_script
def test_running_statistics_are_updated_once():
    Pair("""
        _norm = torch.jit.script(nn.InstanceNorm1d(1, track_running_stats=True))
        def run(): return _norm(x[None, None] * 2) + _norm.running_mean
    """).run().expect(hits=2, graphs=2, breaks=1)
