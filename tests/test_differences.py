"""The known differences from eager, as docs/differences.md lists them.

Each test shows what eager does, and then what a replay does.
"""

import contextlib
import cProfile
import gc
import sys
import threading

import pytest
import torch
from compiler.conftest import plans_with_tails  # noqa: F401
from harness import PRELUDE, compile_source, counts
from torch.utils._python_dispatch import TorchDispatchMode

import magpy_nb
from magpy_nb.capture.state.op_observer import OpObserver

SETUP = """
data = torch.linspace(-1, 1, 15).view(5, 3).clone().requires_grad_()
first, second = nn.Linear(3, 4), nn.Linear(4, 2)
grad, log = torch.autograd.grad, []
class Mortal:
    def __del__(self): log.append('freed')
"""
compiled_history = pytest.mark.usefixtures("plans_with_tails")


class Side:
    def __init__(self, source, backend=None):
        self.names = {"__name__": "program"}
        exec(compile_source(PRELUDE + SETUP), self.names)
        exec(compile_source(source), self.names)
        self.backend, self.function = backend, self.names["run"]
        if backend is not None:
            self.function = magpy_nb.compile(self.function, backend=backend, wait=True)

    def __call__(self, source):
        """Run the lines, and return the value of the last."""
        *statements, last = source.split("\n")
        exec("\n".join(statements), self.names)
        return eval(last, self.names)

    def run(self):
        """On our side this has to be a hit, with no break."""
        before = counts()["hits"]
        result = self.function()
        assert counts()["hits"] - before == (self.backend is not None)
        assert counts()["graphs"] and not counts()["breaks"]
        return result


def sides(source, backend="eager", before="None"):
    """Eager's and ours, each after a call that is a hit on ours. `before` precedes each call."""
    ours, eager = Side(source, backend), Side(source)
    for side in ours, eager:
        for call in side.function, side.function, side.run:
            side(before)
            call()
    assert [graph.cause for graph in magpy_nb.stats()._log.graphs if graph.cause] == []
    return eager, ours


def history(body):
    return sides(f"def run():\n global h, out\n {body}", "inductor")


class Meanwhile(TorchDispatchMode):
    """Stands for what may happen while `sin` runs: as a mode for eager, and as a backend."""

    action = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.sin.default:
            self.action()
        return op(*args, **kwargs or {})

    def backend(self, module, examples):
        def function(*inputs):
            results = module(*inputs)
            if self.action is not None:
                self.action()
            return results

        return function


def test_dropped_object_is_freed_at_the_end_of_the_trace():
    meanwhile = Meanwhile()
    source = "import weakref\ndef run():\n global held\n held = None\n return x.sin()"
    renew = "held = set(); reference = weakref.ref(held)\nNone"
    eager, ours = sides(source, meanwhile.backend, renew)
    for side, mode in (eager, meanwhile), (ours, contextlib.nullcontext()):
        side(renew)
        meanwhile.action = lambda: side("log.append(reference() is None)")
        with mode:
            side.run()
        assert side("reference()") is None
    assert (eager("log"), ours("log")) == ([True], [False])


DROP = "def run():\n global held\n held = None\n log.append('dropped')\n return x * 2"


def test_finalizer_is_late_past_256_objects():
    source = DROP.replace("log.append('dropped')", "log.append(len(log))")
    eager, ours = Side(source), Side(source, "eager")
    ours("held = []\nNone"), ours.function()
    for side in eager, ours:
        side("held = [[None] * 300, Mortal(), [None] * 300]\nlog.clear()")
        side.run()
    assert eager("log") == ["freed", 1]
    assert sorted(ours("log"), key=str) == [0, "freed"]


def test_another_threads_update_is_lost_unless_it_is_a_sum():
    meanwhile = Meanwhile()
    source = "total = 1\ndef run():\n global total\n y = x.sin()\n total *= 2\n return y"
    eager, ours = sides(source, meanwhile.backend)

    def update(side):
        thread = threading.Thread(target=side, args=["total += 10\nNone"])
        thread.start()
        thread.join()

    for side, mode in (eager, meanwhile), (ours, contextlib.nullcontext()):
        meanwhile.action = lambda: update(side)
        with mode:
            side.run()
    assert (eager("total"), ours("total")) == (36, 16)


def test_compiled_code_adds_in_another_order():
    source = "values = torch.linspace(0, 9, 64_000).sin().view(64, -1)\n"
    eager, ours = sides(source + "def run(): return (values * 2).sum(1)", "inductor")
    assert not torch.equal(ours.run(), eager.run())
    torch.testing.assert_close(ours.run(), eager.run())


def test_view_of_a_reshaped_tensor_has_another_base():
    eager, ours = sides("def run():\n h = x * 2\n return h[:2], h.unsqueeze_(0)")
    view, whole = eager.run()
    assert view._base is whole
    view, whole = ours.run()
    assert view._base is not whole and view.data_ptr() == whole.data_ptr()
    before = view._version
    assert whole.add_(1)._version == view._version == before + 1


def test_version_after_an_ops_own_writes():
    eager, ours = sides("def run(): return F.one_hot(x.long(), 4)")
    assert (eager.run()._version, ours.run()._version) == (2, 1)


@compiled_history
def test_version_after_autograds_own_writes():
    eager, ours = history("out = (data.sin() * data.cos() * data).exp().tanh().sum()")
    source = "out.backward()\ndata.grad._version"
    assert (eager(source), ours(source)) == (2, 0)


@compiled_history
@pytest.mark.parametrize("rest", ["h.sin().cos().exp().tanh().sin()", "F.rms_norm(h, [4]).sin()"])
def test_error_about_a_modified_tensor_does_not_name_the_op(rest):
    eager, ours = history(f"h = first(data); out = {rest}.sum()")
    with pytest.raises(RuntimeError, match=r"\[5, 4\]\], which is output 0 of Add\w*, is at vers"):
        eager("h.add_(1)\nout.backward()")
    with pytest.raises(RuntimeError, match=r"\[5, 4\]\] is at version 1"):
        ours("h.add_(1)\nout.backward()")


def test_spent_result_shows_fewer_nodes():
    eager, ours = sides("def run():\n global out\n out = data.sin().exp().sum()\n out.backward()")
    source = "type(out.grad_fn.next_functions[0][0].next_functions[0][0]).__name__"
    assert (eager(source), ours(source)) == ("SinBackward0", "AccumulateGrad")


LAYERS = "out = second(first(data).tanh()).sin().sum()"
TANH = "node = out.grad_fn.next_functions[0][0].next_functions[0][0].next_functions[1][0]\n"


@compiled_history
def test_inner_node_is_no_gradient_edge():
    eager, ours = history(LAYERS)
    source = TANH + "grad(out, torch.autograd.graph.GradientEdge(node, 0))[0].shape"
    assert eager(source) == (5, 4)
    with pytest.raises(RuntimeError, match="GradientEdge"):
        ours(source)


@compiled_history
def test_hook_on_an_inner_node_runs_before_those_on_parameters():
    eager, ours = history(LAYERS)
    source = TANH + "node.register_hook(lambda *_: log.append('node'))\n"
    source += "second.bias.register_hook(lambda _: log.append('bias'))\nout.backward()\nlog"
    assert (eager(source), ours(source)) == (["bias", "node"], ["node", "bias"])


def test_other_threads_find_the_collectors_threshold_raised_during_a_capture(monkeypatch):
    seen, start, usual = [], OpObserver.start, gc.get_threshold()

    def look(observer):
        thread = threading.Thread(target=lambda: seen.append(gc.get_threshold()))
        thread.start()
        thread.join()
        start(observer)

    monkeypatch.setattr(OpObserver, "start", look)
    Side("def run(): return x * 2", "eager").function()
    assert seen[0] > usual == gc.get_threshold() and counts()["graphs"] == 1


def test_guards_call_the_eq_of_a_key_with_the_same_hash():
    eager, ours = sides("""
        class Key:
            def __hash__(self): return hash('a')
            def __eq__(self, other): return log.append('eq')
        table = {'a': 2}
        def run(): return x * table['a']
    """)
    for side in eager, ours:
        side("table = {Key(): 0, 'a': 3}\nlog.clear()")
        side.function()
    # The guard that misses looks the key up, as do the new capture and the real run.
    assert 0 < len(eager("log")) < len(ours("log"))


def profiled(side):
    with cProfile.Profile() as profile:
        side.function()
    return {getattr(entry.code, "co_name", None) for entry in profile.getstats()}


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs sys.monitoring")
def test_profiler_does_not_see_replayed_calls():
    eager, ours = sides("def double(t): return t * 2\ndef run(): return double(x)")
    assert "double" in profiled(eager)
    assert "double" not in profiled(ours)
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}


@compiled_history
def test_error_about_a_view_from_no_grad_has_other_words():
    eager, ours = history("with torch.no_grad(): v = data[0]\n out = (v * first.bias[:3]).sum()")
    with pytest.raises(RuntimeError, match="A view was created in no_grad mode"):
        eager("data.detach().add_(1)\nout.backward()")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ours("data.detach().add_(1)\nout.backward()")


def test_under_a_trace_function_code_is_plain_python():
    _, ours = sides("def run(): return x * 2")
    previous, entered = sys.gettrace(), []
    sys.settrace(lambda frame, *_: entered.append(frame.f_code.co_name))
    try:
        ours.function()
    finally:
        sys.settrace(previous)
    assert "run" in entered
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}


def test_in_very_deep_recursion_code_is_plain_python():
    source = """
        def down(depth): return down(depth - 1) if depth else x * 2
        def run(): return down(depth)
    """
    for depth, graphs in (600, 0), (10, 1):
        ours = Side(f"{source}\n        depth = {depth}", "eager")
        for _ in range(3):
            assert torch.equal(ours.function(), torch.arange(4.0) * 2)
        assert counts()["graphs"] == graphs
    assert counts()["hits"] == 2


def test_the_collector_lists_our_objects_too():
    source = """
        import gc
        def run():
            before = gc.get_objects()
            y = x * 2
            return before, gc.get_objects()
    """

    def new_objects_of_capture(backend):
        """A count of all objects would depend on other threads."""
        before, after = Side(source, backend).function()
        known = set(map(id, before))
        modules = (str(type(one).__module__) for one in after if id(one) not in known)
        return sum(module.startswith("magpy_nb.capture") for module in modules)

    assert new_objects_of_capture(None) == 0 < new_objects_of_capture("eager")
    assert counts()["graphs"] == 1


def test_under_a_default_device_a_captured_warning_names_the_users_line():
    def is_users(side):
        with torch.device("cpu"), pytest.warns(UserWarning, match="copy construct") as given:
            side.function()
        return given[0].filename.startswith("<program")

    source = "def run(): return torch.tensor(x * 2) + 1"
    eager, ours = Side(source), Side(source, "eager")
    assert not is_users(eager) and is_users(ours)
    assert [is_users(ours) for _ in range(4)][-1] is False and counts()["hits"]
