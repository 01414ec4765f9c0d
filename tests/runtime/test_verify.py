"""`verify=True`: wrong code is caught on the call that it goes wrong, and right code never is."""

import copy
import pickle
import warnings

import pytest
import torch
from compiler.stand_ins import sine_artifact
from harness import Pair
from torch.autograd import grad

import magpy_nb
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.builds.client import Worker
from magpy_nb.runtime import verifying


class Spoiled:
    """A backend whose code is right until it is told otherwise."""

    def __init__(self, spoil, is_on=True):
        self.spoil, self.is_on, self.runs = spoil, is_on, 0

    def __call__(self, module, examples):
        def run(*inputs):
            self.runs += 1
            outputs = module(*inputs)
            return (self.spoil(inputs, outputs) or outputs) if self.is_on else outputs

        return run


def off_by_a_little(inputs, outputs):
    return [outputs[0] + 1e-3, *outputs[1:]]


def graphs():
    return magpy_nb.stats().to_frame("graphs")


def caught(pair, words, times=3):
    with pytest.warns(RuntimeWarning, match=words) as shown:
        pair.run(times)
    assert len(shown) == 1
    (row,) = graphs().itertuples()
    assert row.state == "uncompiled" and row.reason in str(shown[0].message)
    return pair


def scribble(inputs, outputs):
    inputs[0].data[0] += 1


def steeper(inputs, outputs):
    return [outputs[0] + (outputs[0] - outputs[0].detach()) * 0.01]


def failing_backward(inputs, outputs):
    outputs[0].register_hook(lambda gradient: 1 / 0)


def draw(inputs, outputs):
    torch.rand(1)


FAULTS = {
    "output": ("x.sin() * 2", off_by_a_little, r"output 0 \(mul in .*, line 3\) is off by 0.001"),
    "one of several": ("x.max(0).values", off_by_a_little, r"output 0 \(max in"),
    "not a number": ("x.sin()", lambda i, o: [o[0] / 0 * 0], "off by inf at .0.: nan, not 0"),
    "tiny values": ("x.cos() * 1e-12", lambda i, o: [o[0] * 1.01], "output 0 .*is off"),
    "index": ("x.argmax()", lambda i, o: [o[0] - 1], "off by 1: 2, not 3"),
    "large integer": ("x.long() + 2**60", lambda i, o: [o[0] + 1], "off by 1 "),
    "beside a mask": ("x.masked_fill(x < 3, -1e30)", off_by_a_little, r"at \[3\]"),
    "write": ("x.mul_(1.5).numel()", scribble, r"input 0 \(mul_ in .*\) is off by 1 at \[0\]"),
    "stray write": ("x.sin()", scribble, "input 0 is off by 1"),
    "gradient": ("(w * x).sin()", steeper, "gradient of input 0 is off"),
    "lost gradient": ("(w * x).sin()", lambda i, o: [o[0].detach()], "gradient of input 0"),
    "backward pass": ("(w * x).sin()", failing_backward, "backward pass raised ZeroDivision"),
    "random state": ("x + torch.rand(4)", draw, "the random state ends elsewhere"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_the_call_gets_eagers_result(fault):
    expression, spoil, words = FAULTS[fault]
    source = f"w = nn.Parameter(torch.full((4,), 0.3))\ndef run():\n return {expression}"
    backend = Spoiled(spoil)
    caught(Pair(source, backend, verify=True), words, times=4).expect(hits=3)
    assert backend.runs == 1


def test_every_call_is_checked_and_nothing_trains_twice():
    backend = Spoiled(off_by_a_little, is_on=False)
    source = """
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer, data = torch.optim.SGD(model.parameters(), 0.125), torch.randn(6, 4)
        def run():
            optimizer.zero_grad()
            loss = model(data).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()
    """
    pair = Pair(source, backend, wait=False, verify=True).run(5)
    hits = magpy_nb.stats().hits
    assert list(graphs().verified) == [hits] and hits >= 3
    backend.is_on = True
    caught(pair, "is off by").expect(hits=hits + 3)
    assert list(graphs().verified) == [hits]


def test_code_from_before_the_flag_is_checked_and_then_dropped_everywhere():
    backend, x = Spoiled(off_by_a_little), torch.ones(3)
    first, other = (lambda t: t.sin()), (lambda u: (u.sin(), None)[0])
    plain = [magpy_nb.compile(one, backend=backend, wait=True) for one in (first, other)]
    assert not any(torch.equal([one(x) for _ in range(3)][-1], x.sin()) for one in plain)
    with pytest.warns(RuntimeWarning, match="failed verification"):
        assert torch.equal(magpy_nb.compile(first, backend=backend, verify=True)(x), x.sin())
    assert all(torch.equal(one(x), x.sin()) for one in reversed(plain))
    stats = magpy_nb.stats()
    assert (stats.hits, stats.misses, stats.graphs) == (7, 2, 1)


def test_a_region_without_the_flag_does_not_swallow_a_function_with_it():
    backend, x, sine = Spoiled(off_by_a_little, is_on=False), torch.ones(3), lambda t: t.sin()
    outer = magpy_nb.compile(lambda inner: inner(x + 1) * 2, backend=backend, wait=True)
    for verify in (False, True):
        inner = magpy_nb.compile(sine, backend=backend, wait=True, verify=verify)
        assert all(torch.equal(outer(inner), (x + 1).sin() * 2) for _ in range(4))
        assert graphs().verified.sum() == 3 * verify
    assert list(magpy_nb.stats().to_frame("breaks").reason) == [
        "verified_call() can't be seen into"
    ]


def test_without_the_flag_nothing_is_checked(monkeypatch):
    function, x = (lambda t: t.sin()), torch.ones(3)
    for _ in range(2):
        magpy_nb.compile(function, backend="eager", verify=True)(x)
    monkeypatch.setattr(verifying, "Comparison", None)
    magpy_nb.compile(function, backend="eager", wait=True)(x)
    assert magpy_nb.stats().hits == 2 and list(graphs().verified) == [1]


def test_a_warning_that_is_an_error_changes_nothing():
    with warnings.catch_warnings(action="error"):
        Pair("def run(): return x.add_(1) * 2", Spoiled(scribble), verify=True).run().expect(2)
    assert "failed verification" in graphs().reason[0]


def test_code_that_cannot_be_checked_is_not_used(monkeypatch):
    monkeypatch.setenv("MAGPY_STRICT", "0")
    monkeypatch.setattr(verifying, "left_behind", lambda *_: 1 / 0)
    Pair("def run(): return x.add_(1) * 2", Spoiled(scribble), verify=True).run().expect(2)
    assert "verifying raised ZeroDivisionError" in graphs().reason[0]


def test_a_graph_with_changing_sizes():
    backend = Spoiled(lambda i, o: len(i[0]) == 7 and off_by_a_little(i, o))
    pair = Pair("def run(): return x.sin()", backend, verify=True, dynamic=True)
    for size in (4, 5, 6):
        pair.change(f"x = torch.ones({size})").run(1)
    caught(pair.change("x = torch.ones(7)"), "output 0 .*is off").expect(hits=5)


def test_eagers_exception_is_the_users():
    pair = Pair("i = torch.tensor([1])\ndef run(): return x.add_(1)[i]", verify=True).run()
    pair.change("i = torch.tensor([9])").run(raises=IndexError).expect(hits=2)
    assert list(graphs().state) == ["compiled"]


ODD_INPUTS = {
    "overlap": ("a, b = x[:3], x[1:]", "a.add_(1).sum() + b.sum()"),
    "one array twice": ("a = torch.from_numpy(x.numpy())", "a.add_(1) + x"),
    "strides": ("a, b = x.view(2, 2).t(), x[:1].expand(2)", "(a + b).as_strided((4,), (1,)) * 1"),
    "storage": ("a = x[2:]", "a.as_strided((3,), (1,), 0) * 2"),
    "conjugate": ("a = torch.complex(x, x).conj()", "a * a"),
    "empty": ("a = x[:0]", "a.sum() + x"),
    "inference": ("with torch.inference_mode(): a = x + 1", "infer(lambda: a.add_(1) * x)"),
    "hooks": ("a = nn.Parameter(x + 1); a.register_hook(print)", "(a * x).sum()"),
    "history": ("a = nn.Parameter(x + 1) * 2", "(a * a).sum()"),
}


@pytest.mark.parametrize("case", ODD_INPUTS)
def test_clones_stand_for_any_input(case):
    setup, expression = ODD_INPUTS[case]
    infer = "def infer(f):\n with torch.inference_mode(): return f()"
    Pair(f"{infer}\n{setup}\ndef run(): return {expression}", verify=True).run(4)
    assert graphs().verified.sum() >= 2 and set(graphs().state) == {"compiled"}


def test_inductors_first_run_warns_too(monkeypatch, dropped):
    wrong = sine_artifact(source="def call(inputs): return [inputs[0].cos()]")
    monkeypatch.setattr(Worker, "compile", lambda *_: wrong)
    caught(Pair("def run(): return x.sin()", "inductor", verify=True), "output 0 .*is off")
    assert dropped.pop() and list(graphs().verified) == [0]


def test_a_module_keeps_the_flag():
    model = magpy_nb.compile(torch.nn.Linear(2, 2), backend="eager", verify=True)
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        one(torch.ones(2))
    assert list(graphs().verified) == [2]


def test_inductors_backward_pass_is_checked_before_it_is_used(monkeypatch):
    weight, load = torch.full((5000,), 0.3, requires_grad=True), Artifact.load

    def load_a_wrong_backward(artifact, *arguments):
        function = load(artifact, *arguments)
        return function if artifact.plan else lambda *inputs: (function(*inputs)[0] * 2,)

    monkeypatch.setattr(Artifact, "load", load_a_wrong_backward)
    plain = lambda: (weight * 2).sin().exp().tanh()
    function, slope = magpy_nb.compile(plain, verify=True), lambda y: grad(y.sum(), weight)[0]
    with pytest.warns(RuntimeWarning, match="gradient of input 0 is off"):
        assert all(torch.equal(slope(function()), slope(plain())) for _ in range(3))
    assert magpy_nb.stats().hits == 2
