"""Under default flags, a miscompile never reaches the user, and right code is kept.

The code is Inductor's own, compiled once for this file. Faults are planted as it is loaded.
"""

import dataclasses
import errno
import signal
import warnings

import pytest
import torch
from harness import Pair, define

import magpy_nb
from magpy_nb import _C
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.builds import disk_cache
from magpy_nb.builds.client import Worker
from magpy_nb.ir.reasons import Reason
from magpy_nb.runtime import runners
from magpy_nb.runtime.session import session
from magpy_nb.verify import gate, pieces, rehearsal, rounding, stash

FORWARD = """
x = torch.tensor([0.5, -1.0, 2.0, 3.0, 0.25])
def run(): return x.log() * 2, (x * 3).sin()
"""
STEP = """
model = nn.Sequential(
    nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3)
)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
data, labels = torch.randn(16, 4), torch.randint(3, (16,))
def run():
    scores = model(data)
    loss = F.cross_entropy(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach(), scores.argmax(1), scores.detach().softmax(1).multinomial(1)
"""
HISTORY = """
w = nn.Parameter(torch.linspace(0.1, 1, 5000))
def run(): return (w * 2).sin().exp().tanh()
"""
ARTIFACTS = {}


class Planter:
    """`spoil` gets the inputs and the outputs of each run of the graphs that `picks` chooses."""

    def __init__(self):
        self.spoil, self.picks = (lambda inputs, outputs: None), (lambda artifact, graph: True)
        self.edit = lambda artifact, graph: artifact
        self.compiles = self.runs = 0


@pytest.fixture(autouse=True)
def planter(monkeypatch):
    planter, compile_graph, load = Planter(), Worker.compile, Artifact.load

    def compile_once(worker, graph):
        planter.compiles += 1
        if graph.key not in ARTIFACTS:
            ARTIFACTS[graph.key] = compile_graph(worker, graph)
        return planter.edit(ARTIFACTS[graph.key], graph)

    def load_spoiled(artifact, graph, *rest):
        function = load(artifact, graph, *rest)

        def spoiled(*inputs):
            planter.runs += 1
            outputs = function(*inputs)
            with torch.no_grad():
                planter.spoil(inputs, outputs)
            return outputs

        spoiled.is_atomic = True
        return spoiled if planter.picks(artifact, graph) else function

    monkeypatch.setattr(Worker, "compile", compile_once)
    monkeypatch.setattr(Artifact, "load", load_spoiled)
    return planter


@pytest.fixture
def as_if_large(monkeypatch):
    """Nothing is copied: inputs are used where they lie, and go to a file in many pieces."""
    monkeypatch.setattr(runners, "allowance", lambda peak: 0)
    monkeypatch.setattr(rehearsal, "COPIED_BYTES", 0)
    monkeypatch.setattr(stash, "MEMORY_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_VALUES", 7)
    monkeypatch.setattr("magpy_nb.capture.models.torch.autograd.EARLY_RELEASE_BYTES", 1)


def warmed(source, **options):
    """Its code has arrived, and has not run yet."""
    pair = Pair(source, "inductor", **{"wait": False} | options)
    while not any(shared.build for shared in session.graphs.distinct()):
        pair.run(1)
    magpy_nb.wait()
    return pair


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    """Code arrives when a test waits for it, and not in the middle of a call."""
    monkeypatch.setattr("magpy_nb.builds.compiler.HEAD_START_SECONDS", 3600)


def last_graph():
    return magpy_nb.stats().to_frame("graphs").iloc[-1]


def assert_dropped(dropped, words):
    assert [cause.reason for cause in dropped] == [Reason.WRONG_ANSWER]
    graphs, message = magpy_nb.stats().to_frame("graphs"), dropped.pop().message
    assert list(graphs.state[graphs.reason == message]) == ["uncompiled"] and words in message


def nudge(inputs, outputs):
    outputs[1][-1] *= 1.001


FORWARD_FAULTS = {
    "output": (nudge, "output 1 (sin) is off by 0.000682 at [4]"),
    "lost NaN": (lambda i, o: o[0].nan_to_num_(), "at [1]: 0, not nan"),
    "new infinity": (lambda i, o: o[1][2:3].div_(0), "at [2]: -inf, not"),
    "stray write": (lambda i, o: i[0].data.add_(1), "input 0 is off by 1"),
}


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("fault", FORWARD_FAULTS)
def test_a_wrong_result_reaches_nobody(planter, dropped, fault, wait):
    planter.spoil, words = FORWARD_FAULTS[fault]
    with warnings.catch_warnings(action="error"):
        warmed(FORWARD, wait=wait).run(4)
    assert_dropped(dropped, words)
    assert planter.runs == 1 and magpy_nb.stats().hits >= 4


def test_rounding_is_allowed_for_behind_a_test_of_equality(planter):
    """The trials' noise differs between the two sides of such a test."""
    source = """
    total, y = torch.zeros(()), torch.linspace(0.1, 1, 1000)
    def run():
        if torch.equal(y.sin(), y.sin()):
            total.add_(1)
            return (y - y.mean()).sum()
    """
    planter.spoil = lambda inputs, outputs: outputs[-1].add_(1e-6)
    run = magpy_nb.compile(define(source)["run"], wait=True)
    assert len({run().item() for _ in range(3)}) == 2
    assert planter.runs > 1 and last_graph().state == "compiled"


def first_of_shape(tensors, *shape):
    return next(tensor for tensor in tensors if tensor.shape == shape)


STEP_FAULTS = {
    "write": (lambda i, o: first_of_shape(i, 3, 8).data[2, 7:].add_(1e-4), "at [2, 7]"),
    "gradient": (lambda i, o: first_of_shape(o, 8, 4).mul_(1.01), "(backward) is off"),
    "random state": (lambda i, o: torch.rand(1), "the random state ends elsewhere"),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("fault", STEP_FAULTS)
def test_a_wrong_step_trains_nothing(planter, dropped, request, fault, is_large):
    if is_large:
        request.getfixturevalue("as_if_large")
    planter.spoil, words = STEP_FAULTS[fault]
    warmed(STEP).run(4)
    assert_dropped(dropped, words)
    assert planter.runs == 1


@pytest.mark.parametrize("is_large", [False, True])
def test_a_right_step_is_kept_and_the_check_leaves_no_mark(planter, monkeypatch, request, is_large):
    if is_large:
        request.getfixturevalue("as_if_large")

    def train(checks_code):
        magpy_nb.reset()
        monkeypatch.setattr(session._compiler, "checks_code", checks_code)
        torch.manual_seed(0)
        names, planter.runs = define(STEP), 0
        step = magpy_nb.compile(names["run"], wait=True)
        results = [step() for _ in range(6)]
        weights = [*names["model"].parameters(), *names["model"].buffers()]
        versions = [torch.tensor(weight._version) for weight in weights]
        return planter.runs, [results, weights, versions, torch.get_rng_state()]

    (runs, checked), (unchecked_runs, unchecked) = train(True), train(False)
    torch.testing.assert_close(checked, unchecked, rtol=0, atol=0)
    assert runs > unchecked_runs >= 3 and last_graph().state == "compiled"


def test_code_is_checked_once_for_all_records_and_then_runs_bare(planter):
    names = define(FORWARD + "def other(): return run()")
    for function in (names["run"], names["other"]):
        for _ in range(4):
            magpy_nb.compile(function, wait=True)()
    (shared,) = session.graphs.distinct()
    assert planter.runs == magpy_nb.stats().hits + 1 == 7
    assert [runner.function for runner in shared.runners] == [shared.build.unchecked] * 2


def test_zeros_prove_nothing(planter, dropped):
    planter.spoil = lambda inputs, outputs: outputs[1].data.mul_(2)
    pair = warmed(FORWARD + "x = torch.zeros(5)").run(3)
    assert last_graph().state == "compiled"
    pair.change("x += torch.arange(5)").run(2)
    assert_dropped(dropped, "output 1")


def test_inputs_that_stay_uniform_end_the_check_in_time(planter):
    warmed(FORWARD + "x = torch.ones(5) / 4", wait=True).run(gate.MAX_CALLS)
    assert session.graphs.distinct()[0].build.is_trusted and planter.runs == gate.MAX_CALLS + 1


def test_the_verdict_takes_the_place_of_a_wrong_entry(planter, dropped):
    warmed(FORWARD)
    magpy_nb.reset()
    planter.spoil = nudge
    warmed(FORWARD).run(2)
    assert last_graph().loads == 1
    assert_dropped(dropped, "output 1")

    magpy_nb.reset()
    warmed(FORWARD).run(2)
    assert "failed verification: output 1" in last_graph().reason
    assert (planter.compiles, planter.runs) == (1, 1)

    magpy_nb.reset()
    assert disk_cache.clear() == 1
    planter.spoil = lambda inputs, outputs: None
    warmed(FORWARD)
    assert (planter.compiles, last_graph().state) == (2, "compiled")


def test_each_variant_is_checked(planter, dropped):
    def serve_one_size(artifact, graph):
        return dataclasses.replace(artifact, condition=f"n[0] == {graph.example[0]}")

    planter.edit, planter.picks = serve_one_size, lambda _, graph: graph.example == (6,)
    planter.spoil = nudge
    function = magpy_nb.compile(lambda x: (x + 1, x * 2), dynamic=True)
    for _ in range(2):  # The second time, the verdict is on disk.
        magpy_nb.reset()
        for size in (5, 5, 5, 5, 6, 6, 6, 5):
            x = torch.rand(size)
            assert torch.equal(function(x)[1], x * 2)
            magpy_nb.wait()
        assert "failed verification: output 1" in last_graph().reason
    assert_dropped(dropped, "at [5]")
    assert (planter.compiles, planter.runs) == (2, 1)


def train_through_a_history(hook=None):
    names = define(HISTORY)
    function, weight = magpy_nb.compile(names["run"]), names["w"]
    if hook is not None:
        weight.register_hook(hook)
    for _ in range(6):
        results = function(), names["run"]()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(one.sum(), weight) for one in results))
        magpy_nb.wait()


@pytest.mark.parametrize("position", [0, -1], ids=["result", "saved for backward"])
def test_a_wrong_forward_pass_with_a_history(planter, dropped, position):
    planter.picks = lambda artifact, _: artifact.plan is not None
    planter.spoil = lambda inputs, outputs: outputs[position].mul_(1.01)
    train_through_a_history()
    assert_dropped(dropped, "is off by")
    assert planter.runs == 1


def test_a_wrong_backward_graph(planter, dropped):
    planter.picks = lambda artifact, _: artifact.plan is None
    planter.spoil = lambda inputs, outputs: outputs[0].mul_(1.01)
    for _ in range(2):  # The second time, the verdict is on disk.
        magpy_nb.reset()
        train_through_a_history()
        assert last_graph().state == "compiled"
        assert last_graph().note == f"backward pass uncompiled: {dropped[0].message}"
    assert dropped.pop().reason is Reason.WRONG_ANSWER and planter.runs == 1


def test_the_check_calls_no_hook(planter):
    calls = []
    train_through_a_history(hook=calls.append)
    assert len(calls) == 12 and planter.runs == 1


def out_of_memory(*_):
    raise MemoryError


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


SETBACKS = {
    "memory": (rehearsal, "tolerance", out_of_memory),
    "disk": (stash, "_nameless_file", disk_full),
}


@pytest.mark.parametrize("setback", SETBACKS)
def test_a_lack_of_room_is_no_verdict(planter, dropped, as_if_large, setback):
    planter.spoil, words = STEP_FAULTS["write"]
    pair = warmed(STEP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*SETBACKS[setback])
        pair.run(2)
    assert last_graph().state == "compiled"
    pair.run(2)
    assert_dropped(dropped, words)


def test_code_that_can_never_be_checked_is_given_up_for_the_session(planter, dropped, monkeypatch):
    monkeypatch.setattr(rehearsal, "clones", out_of_memory)
    warmed(FORWARD).run(gate.MAX_CALLS + 1)
    assert dropped.pop().reason is Reason.UNCHECKED and not planter.runs
    assert last_graph().reason.startswith("its code could not be checked: MemoryError")
    magpy_nb.reset()
    warmed(FORWARD)
    assert (last_graph().state, last_graph().loads) == ("compiled", 1)


def test_an_interrupt_is_no_verdict(planter, dropped, as_if_large):
    def interrupt(inputs, outputs):
        signal.raise_signal(signal.SIGINT)
        _C.poll_interrupt()

    names = define(STEP)
    step, planter.spoil = magpy_nb.compile(names["run"]), interrupt
    while not any(shared.build for shared in session.graphs.distinct()):
        step()
    magpy_nb.wait()
    state = lambda: [[one, one.grad] for one in names["model"].parameters()]
    before = [[one.clone() for one in pair] for pair in state()], torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        step()
    torch.testing.assert_close((state(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert last_graph().state == "compiled"
    planter.spoil, words = STEP_FAULTS["write"]
    step()
    assert_dropped(dropped, words)


def test_a_fault_in_the_check_lets_no_code_through(planter, dropped, monkeypatch):
    planter.spoil = nudge
    monkeypatch.setattr(rehearsal, "tolerance", lambda *_: 1 / 0)
    pair = warmed(FORWARD)
    with pytest.raises(magpy_nb.errors.InternalError, match="checking compiled code raised Zero"):
        magpy_nb.compile(pair.jitted.names["run"])()
    pair.run(2)
    assert dropped.pop().reason is Reason.FAULT


@pytest.mark.parametrize("replaces_old_gradients", [False, True])
def test_new_gradients_in_place_of_old_ones_make_no_room_for_copies(
    monkeypatch, replaces_old_gradients
):
    copied, copy = [], rounding.copy_with_strides
    monkeypatch.setattr("magpy_nb.ir.memory.SLACK_BYTES", 0)
    monkeypatch.setattr(rounding, "copy_with_strides", lambda *a: copied.append(1) or copy(*a))
    weight = torch.rand(100)
    with rounding.other_rounding(0, freed_bytes=4000 * replaces_old_gradients):
        gradients = torch.zeros(1000)
        weight.sin()
    assert gradients.nbytes == 4000 and bool(copied) != replaces_old_gradients
