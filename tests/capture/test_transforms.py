"""`torch.func`: a transform leaves only the ATen calls that it makes, as nodes of the graph."""

import pytest
import torch
from harness import Pair, check, counts, explanations

import magpy_nb

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SETUP = """
from torch.func import *
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
params = {name: value.detach() for name, value in net.named_parameters()}
data, labels, x = torch.randn(5, 4).double(), torch.tensor([0, 1, 2, 0, 1]), x.double()
scale, log = 2.0, []
def loss(params, row, label):
    return F.cross_entropy(functional_call(net, params, (row[None],)), label[None])
def f(v): return (v.sin() * v * scale).sum()
@torch.autocast('cpu')
def mixed(function, v): return function(v)
def filled(v):
    h = v.clone()
    h[0] = 1.0
    h[1:].mul_(v[[0, 2, 1]] + torch.tensor([1.0, 2.0, 3.0]))
    return h
@torch.no_grad()
def quietly(function, v): return function(v)
class Steep(torch.autograd.Function):
    forward = staticmethod(lambda v: v * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient * 3)
def logged(v):
    log.append(v.shape)
    return v * 2
grad(f)(x), jvp(f, (x,), (x,))  # They import much of torch.
"""
PER_SAMPLE = "vmap(grad(loss), in_dims=(None, 0, 0))(params, data, labels)"
WHOLE = {
    "functional_call": "functional_call(net, params, (data,))",
    "vmap": "vmap(f)(data), vmap(torch.dot, (1, None))(data.T, x)",
    "nested vmap": "vmap(vmap(lambda a, b: {'sum': a + b}), out_dims=1)(data, data)",
    "in chunks": "vmap(f, chunk_size=2)(data)",
    "views of inputs": "vmap(lambda v: (v, v[1:], v[None].T, x))(data)",
    "no rows": "vmap(lambda v: (v * 2, *v[:0].unbind()))(data)",
    "writes and literals": "vmap(filled)(data)",
    "a write to an input": "vmap(lambda v: v.mul_(0.5))(data)",
    "random numbers": "vmap(lambda v: F.dropout(v) + torch.rand(4), randomness='different')(data)",
    "grad": "grad(grad(f))(x[1]), grad_and_value(lambda v: (f(v), v * 2), has_aux=True)(x)",
    "an unused argument": "grad(lambda a, b: f(a), argnums=(0, 1))(x, x)",
    "no_grad": "quietly(vmap(net), data), quietly(grad(f), x)",
    "per-sample gradients": PER_SAMPLE,
    "vjp": "vjp(torch.sin, x)[1](x)",
    "jacrev": "jacrev(torch.sin)(x)",
    "jvp": "jvp(f, (x,), (x,))",
    "hessian": "hessian(f)(x)",
}


def pair_of(expression, **options):
    return Pair(f"{SETUP}def run(): return {expression}", **options)


def causes():
    return [graph.cause for graph in magpy_nb.stats()._log.graphs if graph.cause]


@pytest.mark.parametrize("case", WHOLE)
def test_one_graph(case):
    pair = pair_of(WHOLE[case]).run()
    for _ in range(3):
        pair.change("data, x = torch.randn_like(data), torch.rand_like(x)").run(1)
    pair.expect(hits=5)


def test_compiled():
    expressions = (WHOLE[case] for case in WHOLE if case != "a write to an input")
    pair_of(", ".join(expressions), backend="inductor").run(4).expect(hits=3)
    assert not causes() and magpy_nb.stats().compiles == 1


def test_with_default_options(clock):
    clock.plain_seconds = 1
    pair_of(PER_SAMPLE, backend="inductor", wait=False).run(12)
    assert counts()["hits"] and counts()["graphs"] == 1 and not counts()["breaks"]


@pytest.mark.parametrize(
    "change",
    [
        "scale = 3.0",
        "net[1] = nn.ReLU()",
        "data, labels = data[:3], labels[:3]",
        "data = data.T.contiguous().T",
        "params['0.bias'] = params['0.bias'].clone().requires_grad_()",
    ],
)
def test_what_its_function_reads_is_guarded(change):
    pair = pair_of(f"{PER_SAMPLE}, vmap(f)(data)").run().change(change).run()
    pair.expect(hits=4, graphs=2)


def test_effects_of_its_function():
    pair_of("vmap(logged)(data), grad(lambda v: logged(v).sum())(x)").run().expect(hits=2)


STEPS = {
    "a derivative in the loss": "vmap(jacrev(net))(data).square().mean()",
    "a batched model": "vmap(net)(data).sum()",
    "an inner step": "loss({k: v - grad(loss)(own, data[0], labels[0])[k] for k, v in own.items()}"
    ", data[1], labels[1])",
}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("case", STEPS)
def test_a_backward_pass_through_it(case, backend):
    source = f"""{SETUP}
own = dict(net.named_parameters())
def run():
    net.zero_grad()
    total = {STEPS[case]}
    total.backward()
    return total
"""
    pair = Pair(source, backend).run(5)
    assert counts()["hits"] >= 3 and not counts()["breaks"] and not causes(), explanations()
    pair.change("def run(inner=run): inner().backward()").run(raises=RuntimeError)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("case", STEPS)
def test_a_history_that_outlives_the_graph(case, backend):
    pair = pair_of(STEPS[case], backend=backend).change("own = dict(net.named_parameters())")
    pair.run().expect(hits=2)
    gradients = []
    for side in pair.plain, pair.jitted:
        total, leaves = side.wrap(side.names["run"])(), list(side.names["own"].values())
        gradients.append((total.grad_fn.name(), torch.autograd.grad(total, leaves[:3])))
    assert gradients[0][0] == gradients[1][0]
    torch.testing.assert_close(gradients[0][1], gradients[1][1])


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("grad(lambda v: f(v) if v.sum() > 0 else -f(v))(x)", "reads a tensor's values"),
        ("grad(lambda v: v[v > 1].sum())(x)", "reads a tensor's values"),
        ("vmap(lambda v: v * x[1].item())(data)", "reads a tensor's values"),
        ("vmap(lambda v: v * torch.tensor([x[0], x[1]]).sum())(data)", ""),
        ("vmap(lambda v: v * len(os.getcwd()))(data)", "getcwd"),
        ("grad(lambda v: filled(v).sum())(x)", "as_strided"),
        ("grad(lambda v: Steep.apply(v).sum())(x)", ""),
        ("mixed(vmap(f), data)", "autocast"),
    ],
)
def test_what_is_left_to_eager(expression, why):
    pair = pair_of(f"x * 2, {expression}, x * 3")
    for _ in range(6):
        pair.change("x = x.flip(0) - 1").run(1)
    assert any("torch.func" in text and why in text for text in explanations()), explanations()


def test_a_quantile_among_equal_values_gives_its_gradient_to_eagers_choice():
    source = f"""{SETUP}
w = torch.ones(4, dtype=torch.float64, requires_grad=True)
def run(): vmap(lambda v: v * w.quantile(0.3))(data).sum().backward()
"""
    Pair(source).run(5)
    assert any("torch.func" in text and "quantile" in text for text in explanations())


def test_a_tangent_that_has_no_memory():
    pair_of("jvp(lambda v: torch.ldexp(v, x), (x,), (x,)), jvp(x.dot, (x,), (x,))").run(5)


def test_errors_are_eagers():
    pair = pair_of(PER_SAMPLE).run().expect(hits=2)
    pair.change("labels[0] = 7").run(raises=RuntimeError)
    pair.change("labels = labels[1:]").run(4, raises=ValueError)
    assert not torch._C._are_functorch_transforms_active()


def test_the_result_of_vjp_may_outlive_the_trace():
    pair = Pair(f"{SETUP}def run():\n global _back\n y, _back = vjp(f, x * 2)\n return y + 1")
    pair.run(4).change("seen = _back(x[1])")


def test_sizes_that_keep_changing():
    pair = pair_of("vmap(f)(data * 2) + 1")
    for rows in range(2, 10):
        pair.change(f"data = torch.randn({rows}, 4)").run(2)
    assert counts()["hits"] >= 8


def test_wraps_of_a_new_function():
    check("""
        def run():
            def inner(a: int, b: str = "") -> list:
                "Its text."
            y = x * 2
            outer = functools.wraps(inner)(lambda: None)
            labels = outer.__name__, outer.__qualname__, outer.__doc__, outer.__module__
            return y + 1, outer, labels, outer.__annotations__ is inner.__annotations__
    """)
