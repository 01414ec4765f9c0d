"""Each row of the table of reasons is provoked, and reaches the statistics with its hint."""

import time

import pytest
import torch
from compiler.stand_ins import sine_artifact
from harness import Pair
from safety.test_threads import racing

import magpy_nb
from magpy_nb import torch_compat
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.builds.client import Worker
from magpy_nb.builds.compiler import Compiler
from magpy_nb.capture.tracer import instructions, loops
from magpy_nb.capture.tracer.monitor import Monitor
from magpy_nb.ir import torch_settings
from magpy_nb.ir.reasons import Reason
from magpy_nb.policy import account
from magpy_nb.report.explanations import hint_for
from magpy_nb.runtime import capturing, graphs
from magpy_nb.runtime.reviews import Reviewer
from magpy_nb.runtime.runners import Runner
from magpy_nb.runtime.session import session
from magpy_nb.verify import gate

SETUP = """
import random
from torch.utils.checkpoint import checkpoint
w = nn.Parameter(torch.ones(4))
calls = itertools.count(1)
class Mortal:
    def __del__(self): pass
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t * 2)
    backward = staticmethod(lambda ctx, g: g * 2)
def walk(depth): return x.sin() if not depth else walk(depth - 1) * walk(depth // 2)
"""
# What stands between two tensor ops, and a change that is made before each call.
BREAKS = {
    Reason.UNKNOWN_CALL: ("os.getpid()", ""),
    Reason.UNMODELLED: ("w.requires_grad = not w.requires_grad", ""),
    Reason.FINALIZER: ("Mortal()", ""),
    Reason.TENSOR_OP: ("h.to_sparse()", ""),
    Reason.DATA_DEPENDENT: ("h = h + 1 if len(h[h > 0]) % 2 else h * 2", "x = torch.randn(40)"),
    Reason.NUMBER_FROM_TENSOR: ("h = h / h.sum().item()", ""),
    Reason.UNSTABLE_BRANCH: ("h = h + 1 if h.sum() > 0 else h * 2", "x = 0.5 - x"),
    Reason.RANDOM_BRANCH: ("h = h + 1 if random.random() < 0.5 else h * 2", ""),
    Reason.CHANGING_VALUE: ("h = F.dropout(h, rate)", "rate = random.random()"),
    Reason.BACKWARD: ("(w * h).sum().backward(inputs=[w])", ""),
    Reason.CUSTOM_FUNCTION: ("h = h + Twice.apply(w)", ""),
    Reason.CHECKPOINT: ("h = h + checkpoint(torch.sin, w, use_reentrant=True)", ""),
    Reason.TRANSFORM: ("h = torch.func.grad(lambda t: t[t > 0].sum())(h)", ""),
    Reason.RAISES: ("try: h @ h[:2]\n except RuntimeError: pass", ""),
    Reason.RECURSION: ("h = h + walk(depth)", "depth = next(calls) % 6"),
}


def reasons():
    stats = magpy_nb.stats()
    log = stats._log
    causes = [*log.breaks, *(r.gave_up for r in log.regions), *(g.cause for g in log.graphs)]
    frames = [stats.to_frame(kind) for kind in ("breaks", "regions", "graphs")]
    shown = {pair for frame in frames for pair in zip(frame.reason, frame.hint)}
    assert all((cause.message, hint_for(cause)) in shown for cause in filter(None, causes))
    return {cause.reason for cause in filter(None, causes)}


def repeat(function, *arguments, times=3, **options):
    compiled = magpy_nb.compile(function, **{"wait": True} | options)
    for _ in range(times):
        compiled(*arguments)


def at_a_break(statement, change):
    pair = Pair(f"{SETUP}def run():\n h = x.sin()\n {statement}\n return h.cos()")
    for _ in range(20):
        pair.change(change).run(1)


# Each hint for a break, and the two steps before and after following it.
STEP = "def run():\n w.grad = None\n h = w * x\n {}\n loss = h.sum()\n {}"
BACKWARD = "loss.backward()"
FIXES = {
    "Move the call before": (("os.getpid()", BACKWARD), ("", BACKWARD + "; os.getpid()")),
    "Keep it out of the hot code": (("Mortal()", BACKWARD), ("", BACKWARD)),
    "Write .detach() in place of .item()": (
        ("h = h / h.sum().item()", BACKWARD),
        ("h = h / h.sum().detach()", BACKWARD),
    ),
    "Try torch.where.": (
        ("h = h + 1 if h.sum() > 0 else h * 2", BACKWARD),
        ("h = torch.where(h.sum() > 0, h + 1, h * 2)", BACKWARD),
    ),
    "Multiply by a mask": (
        ("for _ in range(4): h = h * 2 if random.random() < 0.5 else h", BACKWARD),
        ("for _ in range(4): h = h * (1 + (torch.rand(()) < 0.5))", BACKWARD),
    ),
    "Change it once an epoch": (
        ("h = F.dropout(h, step / 100)", BACKWARD),
        ("h = F.dropout(h, step // 10 / 100)", BACKWARD),
    ),
    "Test for the condition": (
        ("try: h @ h[:2]\n except RuntimeError: pass", BACKWARD),
        ("if len(h) == 2: h @ h[:2]", BACKWARD),
    ),
    "Pass use_reentrant=False": (
        ("h = checkpoint(torch.sin, h, use_reentrant=True)", BACKWARD),
        ("h = checkpoint(torch.sin, h, use_reentrant=False)", BACKWARD),
    ),
    "Write it with torch's own ops": (
        ("h = Noisy.apply(h)", BACKWARD),
        ("h = h * torch.rand_like(h)", BACKWARD),
    ),
    "Give it a function that only computes": (
        ("h = torch.vmap(lambda t: t * x.sum().item())(h)", BACKWARD),
        ("h = torch.vmap(lambda t: t * x.sum())(h)", BACKWARD),
    ),
    "Use torch.autograd.grad": (
        ("", "loss.backward(inputs=[w])"),
        ("", "(w.grad,) = torch.autograd.grad(loss, [w])"),
    ),
    "Do the hook's work on .grad": (
        ("h = h * hooked", BACKWARD + "; hooked.grad = None"),
        ("", BACKWARD + "; w.grad.sign_()"),
    ),
    "detach what earlier steps pass on": (
        ("h = h + carried", BACKWARD),
        ("h = h + carried.detach()", BACKWARD),
    ),
}
BEFORE_FIXES = """
checkpoint(torch.sin, w, use_reentrant=False)  # The first call imports TorchDynamo.
hooked = nn.Parameter(torch.ones(4))
hooked.register_hook(torch.sign)
class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t * 1)
    backward = staticmethod(lambda ctx, g: g * torch.rand_like(g))
"""


@pytest.mark.parametrize("hint", FIXES)
def test_following_a_hint_mends_its_break(hint):
    def hints_for(parts):
        magpy_nb.reset()
        pair = Pair(SETUP + BEFORE_FIXES + STEP.format(*parts))
        for step in range(20):
            pair.change(f"step, x, carried = {step}, 0.5 - x, w * 2").run(1)
        return list(magpy_nb.stats().to_frame("breaks").hint)

    broken, mended = FIXES[hint]
    assert hint in hints_for(broken)[0]
    assert hints_for(mended) == [] and magpy_nb.stats().hits >= 15


def too_long(monkeypatch):
    monkeypatch.setattr(loops, "MAX_OPERATIONS", 10)
    Pair("def run():\n h = x\n" + " h = h.sin()\n" * 400 + " return h").run()


def too_many_records(monkeypatch):
    step = magpy_nb.compile(lambda x: x * 2, backend="eager", wait=True, dynamic=False)
    for size in range(1, 12):
        step(torch.ones(size))


def no_gain(monkeypatch):
    run_with = Runner.run_with

    def slow_down(runner, function):
        run_with(runner, lambda *inputs: (time.sleep(0.03), function(*inputs))[1])

    monkeypatch.setattr(Runner, "run_with", slow_down)
    repeat(lambda x: x * 2, torch.ones(2), times=100, backend="eager", wait=False)


def awaits_code(monkeypatch):
    monkeypatch.setattr(Compiler, "_wake", lambda _: None)
    slowly = lambda function: lambda *inputs: (time.sleep(0.03), function(*inputs))[1]
    monkeypatch.setattr(graphs, "uncompiled", lambda graph: slowly(uncompiled(graph)))
    repeat(lambda x: x * 2, torch.ones(2), times=100, wait=False)


def in_debt(monkeypatch):
    monkeypatch.setattr(account, "STAKE_SECONDS", -1)
    magpy_nb.reset()
    monkeypatch.setattr(Reviewer, "backs_off", lambda *_: False)  # That sleeps by the clock.
    repeat(lambda x: x * 2, torch.ones(2), backend="eager", wait=False)


def intercepted(monkeypatch):
    with torch.profiler.profile():
        repeat(lambda x: x * 2, torch.ones(2), backend="eager")


def fault(monkeypatch):
    monkeypatch.setenv("MAGPY_STRICT", "0")
    monkeypatch.setitem(instructions.HANDLERS, "BINARY_OP", None.__eq__)
    repeat(lambda x: x * 2, torch.ones(2), backend="eager")


def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no such compiler")
    repeat(lambda x: x * 2, torch.ones(2))


def needs_autograd(monkeypatch):
    slope = lambda x: torch.autograd.grad(x.square().sum(), x, create_graph=True)
    repeat(slope, torch.ones(2, requires_grad=True))


def not_compilable(monkeypatch):
    repeat(lambda x: x.as_strided((1,), (1,)) * 2, torch.ones(2))


def worker_died(monkeypatch):
    session.close()
    monkeypatch.setattr("sys.executable", "/bin/false")
    repeat(lambda x: x * 2, torch.ones(2))


def no_gpu_memory(monkeypatch):
    """The simulator's tests starve a real worker."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Worker, "compile", fail)
    repeat(lambda x: x * 2, torch.ones(2))


def cudnn(monkeypatch):
    """Only a GPU's graphs carry this setting."""
    monkeypatch.setitem(torch_settings.SETTINGS, "cudnn", lambda: True)
    repeat(torch.nn.GRU(2, 2).requires_grad_(False), torch.ones(3, 2))


def wrong_answer(monkeypatch):
    backend = lambda module, examples: lambda x: (x * 3,)
    with pytest.warns(RuntimeWarning, match="failed verification"):
        repeat(lambda x: x * 2, torch.ones(2), backend=backend, verify=True)


def unchecked_code(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Worker, "compile", lambda *_: sine_artifact())
    monkeypatch.setattr(gate, "Rehearsal", fail)
    repeat(lambda x: x.sin(), torch.rand(3), times=gate.MAX_CALLS + 1)


def cache_full(monkeypatch):
    monkeypatch.setattr(capturing, "MAX_GRAPHS", 0)
    repeat(lambda x: x * 2, torch.ones(2), backend="eager")


def race(monkeypatch):
    with racing("value = value + 1", monkeypatch) as names:
        repeat(names["run"], backend="eager", times=4)


def missing(monkeypatch):
    monkeypatch.setattr(torch_compat.REPLAY, "missing", ["torch._C._gone"])
    repeat(lambda x: x * 2, torch.ones(2), backend="eager")


def too_large(monkeypatch):
    repeat(lambda x: x.add_(1), torch.ones(7 << 20), backend="eager")


def late_output(monkeypatch):
    repeat(lambda x: (print(x * 2), x + 1), torch.ones(9 << 20), backend="eager")


def deterministic(monkeypatch):
    torch.use_deterministic_algorithms(True)
    try:
        repeat(lambda x: x * 2, torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)


OTHERS = {
    Reason.DETERMINISTIC: deterministic,
    Reason.CUDNN: cudnn,
    Reason.TOO_LARGE: too_large,
    Reason.OUTPUT: late_output,
    Reason.MISSING: missing,
    Reason.CACHE_FULL: cache_full,
    Reason.RACE: race,
    Reason.TOO_LONG: too_long,
    Reason.TOO_MANY_RECORDS: too_many_records,
    Reason.NO_GAIN: no_gain,
    Reason.AWAITS_CODE: awaits_code,
    Reason.IN_DEBT: in_debt,
    Reason.INTERCEPTED: intercepted,
    Reason.FAULT: fault,
    Reason.NO_COMPILER: no_compiler,
    Reason.NEEDS_AUTOGRAD: needs_autograd,
    Reason.NOT_COMPILABLE: not_compilable,
    Reason.WORKER_DIED: worker_died,
    Reason.WRONG_ANSWER: wrong_answer,
    Reason.UNCHECKED: unchecked_code,
    Reason.NO_GPU_MEMORY: no_gpu_memory,
}


def long_loop(x):
    for _ in range(3):
        (x * WEIGHT).sum().backward()


def freeing_step(x):
    BIG.grad = None
    (BIG * x).sum().backward()


WEIGHT, BIG = torch.ones(2, requires_grad=True), torch.ones(3 << 20, requires_grad=True)
# These end a trace where no tensor work is split, so they are no breaks.
SILENT = {Reason.LOOP: long_loop, Reason.MEMORY: freeing_step}


@pytest.mark.parametrize("reason", Reason, ids=lambda reason: reason.name)
def test_it_is_provoked(reason, monkeypatch, dropped):
    if reason in SILENT:
        cuts, cut = [], Monitor._cut
        monkeypatch.setattr(Monitor, "_cut", lambda *a: (cuts.append(a[2].reason), cut(*a)))
        repeat(SILENT[reason], torch.ones(()), backend="eager")
        assert reason in cuts and magpy_nb.stats().hits and not reasons()
        return
    if reason in BREAKS:
        at_a_break(*BREAKS[reason])
    else:
        OTHERS[reason](monkeypatch)
    assert reason in reasons()
    if reason is Reason.UNCHECKED:
        dropped.pop()
