"""Real signals, sent at each point of a capture and of a replay in turn."""

import _thread
import contextlib
import gc
import itertools
import signal
import sys
import threading

import pytest
import torch
from harness import counts, define
from torch.utils._python_dispatch import TorchDispatchMode

import magpy_nb
from magpy_nb import _C
from magpy_nb.builds.client import Worker
from magpy_nb.builds.compiler import Compiler
from magpy_nb.capture.tracer.instructions import HANDLERS
from magpy_nb.capture.tracer.monitor import Monitor
from magpy_nb.interrupts import import_slow_module
from magpy_nb.runtime.driver import Driver
from magpy_nb.runtime.runners import Runner
from magpy_nb.verify import exact

# Plain Python handles a signal only at a call or a loop's end, so never between `a` and `b`.
COUNTING = """
a = b = entered = cleaned = 0
def helper(t):
    return t.sin()
def run():
    global a, b, entered, cleaned
    for turn in (n for n in range(3)):
        try:
            entered += 1
            a += 1
            y = x * 2
            b += 1
            y = [helper(y) for _ in range(2)]
        finally:
            cleaned += 1
"""
STEP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 128), nn.BatchNorm1d(128), nn.Dropout(), nn.Linear(128, 128))
model.double()
optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
data, losses = torch.randn(128, 4).double(), []
def run():
    optimiser.zero_grad()
    loss = model(data).square().mean()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
run()
"""


@pytest.fixture(autouse=True)
def nothing_of_ours_is_left_on():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)  # It raises while signals are held.
    assert not _C.is_installed() and gc.isenabled() and not torch._C._len_torch_dispatch_stack()


@contextlib.contextmanager
def interrupting(owner, methods, at):
    """Sends SIGINT from within one call of these methods of ours, or of a handler."""
    calls = itertools.count()

    def patched(original):
        def method(*args):
            if next(calls) == at:
                _thread.interrupt_main()
            return original(*args)

        return method

    with pytest.MonkeyPatch.context() as patch:
        for name in methods.split():
            patch.setattr(owner, name, patched(getattr(owner, name)))
        for name in HANDLERS if owner is Monitor else ():  # Most run with no event.
            patch.setitem(HANDLERS, name, patched(HANDLERS[name]))
        yield


def is_interrupted(function):
    try:
        function()
        time_for_handlers()
    except KeyboardInterrupt:
        return True
    return False


def time_for_handlers():
    pass


def test_interrupt_at_any_instruction_of_a_capture_lands_where_pythons_would():
    for at in itertools.count():
        magpy_nb.reset()
        names = define(COUNTING)
        run = magpy_nb.compile(names["run"], backend="eager", wait=True)
        with interrupting(Monitor, "step enter leave", at):
            if not is_interrupted(run):
                break
        assert (names["a"], names["entered"]) == (names["b"], names["cleaned"])
        run(), run()
        hits = counts()["hits"]
        run()
        assert (counts()["hits"] - hits, counts()["breaks"]) == (1, 0)
    assert at > 100


def test_interrupted_captures_do_not_make_a_region_give_up():
    run = magpy_nb.compile(define(COUNTING)["run"], backend="eager", wait=True)
    for _ in range(20):
        with interrupting(Monitor, "step enter leave", 5):
            assert is_interrupted(run)
    run(), run()
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_interrupted_captures_do_not_pass_for_other_paths_through_a_loop():
    source = "def run():\n y = x\n for _ in range(20):\n  y = y.sin()\n return y"
    run = magpy_nb.compile(define(source)["run"], backend="eager", wait=True)
    for at in range(20, 100, 10):
        with interrupting(Monitor, "step enter leave", at):
            assert is_interrupted(run)
    run(), run()
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}


@pytest.mark.parametrize("method", ["_serve", "_after_hit"])
def test_interrupt_between_replayed_turns_loses_no_item(method):
    names = define("""
items, total = iter(range(100)), torch.zeros((), dtype=torch.int64)
def run():
    global item
    for item in items:
        total.add_(item)
        total.float().sum().tolist() and os.getpid()
""")
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    with interrupting(Driver, method, 30):
        assert is_interrupted(run)
    last = names["item"]
    assert counts()["hits"] > 5
    assert next(names["items"]) == last + 1
    assert names["total"] in (sum(range(last)), sum(range(last + 1)))


class SignalAtOp(TorchDispatchMode):
    def __init__(self, at):
        super().__init__()
        self.at, self.ops = at, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.ops == self.at:
            _thread.interrupt_main()
        self.ops += 1
        return op(*args, **(kwargs or {}))


def snapshot(names):
    state = names["model"].state_dict(), names["optimiser"].state_dict()["state"]
    copies = torch.utils._pytree.tree_map(torch.clone, state)
    return copies, torch.get_rng_state(), len(names["losses"])


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.usefixtures("unchecked")
def test_interrupt_at_any_op_of_a_graph_leaves_a_whole_step_or_none(backend, monkeypatch):
    mode = SignalAtOp(-1)

    def watching(function):
        def watched(*inputs):
            with mode:
                return function(*inputs)

        vars(watched).update(vars(function))
        return watched

    def run_with(runner, function, original=Runner.run_with):
        original(runner, watching(function) if hasattr(function, "__code__") else function)

    monkeypatch.setattr(Runner, "run_with", run_with)
    monkeypatch.setattr(exact, "link", lambda *args, link=exact.link: watching(link(*args)))
    names, plain = define(STEP), define(STEP)
    run = magpy_nb.compile(names["run"], backend=backend, wait=True)

    def plain_step(random_state):
        torch.set_rng_state(random_state)
        plain["run"]()

    for _ in range(4):
        mode.ops, random_state = 0, torch.get_rng_state()
        run()
        plain_step(random_state)
    ops, ops_run = mode.ops, []
    for at in range(ops):
        mode.at, mode.ops, before = at, 0, snapshot(names)
        assert is_interrupted(run)
        after = snapshot(names)
        ops_run.append(mode.ops)
        if after[-1] == before[-1]:
            torch.testing.assert_close(after, before, rtol=0, atol=0)
        else:
            plain_step(before[1])
            torch.testing.assert_close(after, snapshot(plain))
    assert min(ops_run) < ops  # It did not wait for the graph's end.
    mode.at, hits = -1, counts()["hits"]
    run()
    assert counts() == {"hits": hits + 1, "graphs": 1, "breaks": 0}
    assert magpy_nb.stats().to_frame("graphs")["state"].tolist() == ["compiled"]


def test_handler_that_returns_sees_the_users_frame_and_leaves_no_break():
    seen = []
    signal.signal(signal.SIGINT, lambda _, frame: seen.append(frame.f_code.co_filename))
    names = define(COUNTING)
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    with interrupting(Monitor, "step enter leave", 40):
        run()
    run()
    with interrupting(Driver, "_serve", 0):
        run()
    hits = counts()["hits"]
    run()
    assert seen[0].startswith("<program") and len(seen) == 2
    assert not any("runtime/driver" in name or "capture" in name for name in seen)
    assert (names["a"], counts()["hits"] - hits, counts()["breaks"]) == (12, 1, 0)


def test_handlers_own_exception_is_not_taken_for_an_ops():
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGINT, time_out)
    run = magpy_nb.compile(define(COUNTING)["run"], backend="eager", wait=True)
    for owner, method in (Monitor, "step enter leave"), (Driver, "_serve"):
        with interrupting(owner, method, 0), pytest.raises(TimeoutError):
            run()
        run(), run()
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}


def test_frequent_signals_keep_nothing_from_being_captured_or_replayed():
    calls = []
    previous = signal.signal(signal.SIGALRM, lambda *_: calls.append(None))
    source = "big = torch.ones(500, 500)\ndef run():\n for _ in range(9):\n  y = big @ big @ big"
    run = magpy_nb.compile(define(source + "\n  os.getpid()")["run"], backend="eager", wait=True)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        run(), run()
        hits, handled = counts()["hits"], len(calls)
        run()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert counts()["hits"] - hits >= 9 and counts()["graphs"] == 1 and len(calls) - handled >= 8


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("moment", ["compile", "run"])
def test_what_a_handler_raises_within_a_backend_reaches_the_users_frames(moment, error):
    def handler(*_):
        raise error

    def maybe_signal(now):
        if moments and now == moments[0]:
            moments.pop()
            signal.raise_signal(signal.SIGINT)

    def backend(module, _):
        maybe_signal("compile")
        return lambda *inputs: maybe_signal("run") or module(*inputs)

    signal.signal(signal.SIGINT, handler)
    moments, names = [moment], define("def run(lock):\n with lock: return x * 2")
    run, lock = magpy_nb.compile(names["run"], backend=backend, wait=True), threading.Lock()
    with pytest.raises(error):
        run(lock), run(lock), time_for_handlers()
    assert not lock.locked() and not moments
    run(lock)
    hits = counts()["hits"]
    assert run(lock).tolist() == [0, 2, 4, 6] and counts()["hits"] == hits + 1
    assert magpy_nb.stats().to_frame("graphs")["state"].tolist() == ["compiled"]


@pytest.mark.inductor
def test_waiting_for_the_compiler_can_be_interrupted(monkeypatch):
    may_go_on, compile_graph = threading.Event(), Worker.compile

    def compile_later(*args):
        may_go_on.wait()
        return compile_graph(*args)

    monkeypatch.setattr(Worker, "compile", compile_later)
    run = magpy_nb.compile(define("def run(): return x.cos() * 1.25")["run"], wait=True)
    try:
        for action in run, run, magpy_nb.wait:
            with interrupting(Compiler, "wait", 0):
                assert is_interrupted(action)
    finally:
        may_go_on.set()
    torch.testing.assert_close(run(), torch.arange(4.0).cos() * 1.25)
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}
    assert magpy_nb.stats().to_frame("graphs")["state"].tolist() == ["compiled"]


@pytest.fixture
def slow_module(tmp_path, monkeypatch):
    """Its import is interrupted half way."""
    source = "import _thread, time\n_thread.interrupt_main()\ntime.sleep(0.3)\nis_whole = True"
    (tmp_path / "slow_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "slow_module"
    sys.modules.pop("slow_module", None)


def test_import_of_ours_outlives_an_interrupt(slow_module):
    assert is_interrupted(lambda: import_slow_module(slow_module))
    assert import_slow_module(slow_module).is_whole  # A second import would interrupt again.


def test_backend_can_be_interrupted_but_not_within_an_import(slow_module):
    finished = []

    def backend(module, _):
        assert __import__(slow_module).is_whole
        time_for_handlers()
        finished.append(module)
        return module

    run = magpy_nb.compile(define("def run(): return x * 2")["run"], backend=backend, wait=True)
    assert is_interrupted(run) and not finished
    run(), run()
    assert (len(finished), counts()) == (1, {"hits": 2, "graphs": 1, "breaks": 0})


@pytest.mark.inductor
def test_interrupt_waits_for_the_end_of_a_compiled_backward_pass():
    names = define("""
first, second = nn.Linear(4, 64), nn.Linear(64, 64)
def run():
    hidden = first(x.expand(128, 4)).tanh().sin() * 2
    return hidden, (second(hidden).tanh().sin() * 2).sum()
""")
    run = magpy_nb.compile(names["run"], wait=True)
    run()
    loss = run()[1]
    assert hasattr(loss.grad_fn, "magpy_kept")
    with interrupting(type(loss.grad_fn.magpy_kept), "backward", 0):
        assert is_interrupted(loss.backward)
    assert names["first"].weight.grad is not None
