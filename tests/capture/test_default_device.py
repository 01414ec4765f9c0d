"""Code under `torch.set_default_device`."""

import ast
import inspect

import pytest
import torch
from capture.default_devices import by_default, training_step
from harness import Pair, check, counts, define

import magpy_nb
from magpy_nb import torch_compat

STEP = training_step()


@pytest.fixture(autouse=True)
def on_the_cpu():
    with by_default("cpu"):
        yield


@pytest.mark.parametrize("wait", [True, False])
def test_a_training_step_is_one_graph(wait):
    Pair(STEP, wait=wait).run(6).expect(hits=4)


def test_the_same_graph_serves_without_it():
    pair = Pair("def run(): return x * torch.ones(4)").run(2)
    torch.set_default_device(None)
    pair.run(2)
    torch.set_default_device("cpu")
    pair.run(1).expect(hits=3)


def test_a_fast_path_that_it_turns_off_stays_off():
    torch.set_default_device(None)
    pair = Pair("""
        net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
        data, padding = torch.randn(1, 3, 4), torch.tensor([[False, False, True]])
        def run():
            with torch.no_grad():
                return net.layers[0](data), torch.overrides.has_torch_function((x,))
    """).run(3)
    hits = counts()["hits"]
    torch.set_default_device("cpu")
    pair.run(3).change("def run():\n with torch.no_grad(): return net(data, None, padding)").run(3)
    assert counts()["hits"] > hits > 0


def test_code_that_asks_for_the_modes_finds_it():
    source = "def run(): return x * 2, len(torch.overrides._get_current_function_mode_stack())"
    check(source, breaks=0)


@pytest.mark.parametrize("default", ["cpu", None])
@pytest.mark.parametrize("wait", [True, False])
def test_a_block_with_another_device_ends_where_it_should(default, wait):
    torch.set_default_device(default)
    source = """
        def run():
            y = x * 2
            with torch.device("meta"):
                inside = torch.ones(1).device, torch.get_default_device()
            return y, inside, torch.ones(1).device
    """
    assert Pair(source, wait=wait).run(3) and counts()["hits"] == 2
    assert torch.ones(1).is_cpu
    torch.set_default_device("cpu")


def test_another_device_leaves_the_code_to_python():
    run = magpy_nb.compile(lambda: torch.ones(1) * 2, backend="eager", wait=True)
    assert run().is_cpu and run().is_cpu
    with torch.device("meta"):
        assert run().is_meta
    assert counts()["hits"] == 1


def test_it_outlasts_an_error():
    pair = Pair("at = torch.tensor([1])\ndef run(): return x[at] * 2").run(2).expect(hits=1)
    pair.change("at += 9").run(1, raises=IndexError)
    Pair("def run(): return (x * 2).view(3)").run(4, raises=RuntimeError)


def test_it_outlasts_python_that_the_engine_calls():
    names = define("""
        w, seen = torch.ones(4, requires_grad=True), []
        def run():
            loss = (w * x).sum()
            loss.backward()
        w.register_hook(seen.append)
    """)
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    for _ in range(3):
        run()
    assert len(names["seen"]) == 3 and counts()["hits"] == 2


def test_under_one_with_an_index_as_tensor_copies():
    torch.set_default_device("cpu:0")
    check("def run(): return x * 2, torch.as_tensor(x)")


@pytest.mark.parametrize("wait", [True, False])
def test_a_hook_runs_without_it_as_in_eager(wait):
    source = """
        w, seen = torch.ones(4, requires_grad=True), []
        w.register_hook(lambda _: seen.append(torch._C._len_torch_function_stack()))
        def run():
            (w * x).sum().backward()
            return torch._C._len_torch_function_stack()
    """
    pair = Pair(source, wait=wait).run(4)
    assert pair.jitted.names["seen"] == [0] * 4 and counts()["hits"] == 3


OVERRIDABLE = """
    import time
    __name__ = "{module}"
    from torch.overrides import handle_torch_function, has_torch_function
    modes, limit = torch._C._len_torch_function_stack, 9
    def overridable(x):
        {before}
        if has_torch_function((x,)):
            return handle_torch_function(overridable, (x,), x)
        x = torch.as_tensor(x) * 2
        {within}
        return x, torch.as_tensor(x), modes()
    def run():
        y = x + 1
        try:
            return overridable(y), torch.as_tensor(y), modes()
        except KeyError:
            return y, torch.as_tensor(y), modes()
"""


@pytest.mark.parametrize("before", ["pass", "time.time()"])
@pytest.mark.parametrize(
    "within",
    ["pass", "time.time()", "for _ in range(20): x = x + 1; time.time()", "time.time(), {}[0]"],
)
def test_torchs_function_that_asks_for_overrides_runs_without_it(before, within):
    torch.set_default_device("cpu:0")
    Pair(OVERRIDABLE.format(module="torch.made_up", before=before, within=within)).run(4)
    assert counts()["hits"] >= 3


def test_the_users_function_that_asks_for_overrides_is_called_twice_as_in_eager():
    Pair(OVERRIDABLE.format(module="program", before="torch.rand(1)", within="pass")).run(4)
    assert counts()["hits"] >= 3


def test_an_argument_that_torch_keeps_from_a_mode_is_lost_as_in_eager():
    check("def run(): return F.l1_loss(x * 2, x)")
    Pair("def run(): return F.l1_loss(x * 2, x, weight=x)").run(4)


@pytest.mark.parametrize("module", [torch.nn.functional, torch.functional, torch.nn.init])
def test_no_other_argument_is_kept_from_a_mode(module):
    for function in ast.parse(inspect.getsource(module)).body:
        for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(call, ast.Call) and "handle_torch_function" in ast.unparse(call.func):
                given = ast.Tuple([*call.args[2:], *call.keywords])
                passed = {node.id for node in ast.walk(given) if isinstance(node, ast.Name)}
                lost = {one.arg for one in function.args.args + function.args.kwonlyargs} - passed
                assert lost <= {torch_compat.LOST_UNDER_A_MODE.get(function.name)}


def test_a_custom_backward_is_in_the_graph():
    check("""
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 1)
            backward = staticmethod(lambda ctx, seed: seed * torch.full((4,), 2.0))
        w = torch.ones(4, requires_grad=True)
        def run(): return torch.autograd.grad(Twice.apply(w * x).sum(), w)
    """)


def test_a_constructor_that_raises_leaves_it_on():
    torch.set_default_device("cpu:0")
    pair = Pair("size = 2\ndef run(): return x * 2, torch.ones(size)").run(2).expect(hits=1)
    pair.change("size = -1").run(4, raises=RuntimeError)
