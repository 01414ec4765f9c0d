"""Eager's kernels from a schedule: the same bits, and nothing baked in that may change."""

import threading

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.backends.eager import arithmetic, linking, planning
from magpy_nb.backends.outputs import are_identical
from magpy_nb.errors import InternalError
from magpy_nb.ir.reasons import Reason
from magpy_nb.runtime.scheduled import MAX_ATTEMPTS
from magpy_nb.runtime.session import session
from magpy_nb.verify import exact

TRAINING = """
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 3)
)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
decay = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.999)
data, labels, losses = torch.randn(640, 8), torch.randint(3, (640,)), []
def run(at):
    optimiser.zero_grad()
    loss = F.cross_entropy(model(data[at : at + 16]), labels[at : at + 16])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimiser.step()
    decay.step()
    losses.append(loss.item())
"""


def schedules():
    return sum(graph.schedules for graph in session.log.graphs)


def causes():
    return [graph.schedule_cause.detail for graph in session.log.graphs if graph.schedule_cause]


def trained(steps, wrap):
    names = define(TRAINING)
    run = wrap(names["run"])
    for step in range(steps):
        run(step * 16 % 640)
    state = names["model"].state_dict(), names["optimiser"].state_dict()["state"]
    return [*torch.utils._pytree.tree_leaves(state), torch.get_rng_state()], names["losses"]


def assert_trains_as_eager(steps, **options):
    want, wanted_losses = trained(steps, lambda function: function)
    got, losses = trained(steps, magpy_nb.compile(**options))
    assert losses == wanted_losses and all(map(are_identical, want, got))
    assert counts()["hits"] > steps / 2 and counts()["breaks"] == 0 and schedules()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_training_is_eagers_bit_for_bit(deterministic, clock):
    clock.plain_seconds = 1
    assert_trains_as_eager(1500)
    magpy_nb.wait()
    reasons = {graph.cause.reason for graph in session.log.graphs if graph.cause}
    assert reasons == {Reason.DETERMINISTIC} and magpy_nb.stats().compiles == 0


def test_it_needs_no_compiler(monkeypatch, clock):
    clock.plain_seconds = 1
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_trains_as_eager(60)


def test_buffers_that_the_arena_has_no_room_for_are_allocated(monkeypatch):
    planning.arena()
    monkeypatch.setattr(planning, "ARENA_BYTES", 8192)
    assert_trains_as_eager(20, backend="eager", wait=True)


SCHEDULED = {
    "broadcasts": "(a * a[0] + a[:, :1] - 2 / a.t().abs().sqrt().t()).neg()",
    "views of inputs": "a[1:, 2:].t() @ a[:-1, ::2] + a[3, 1]",
    "a literal": "a[:, [0, 2]] * torch.tensor([1.0, 2.0])",
    "writes to a result": "(h := a.clone(), h.__setitem__(1, 0.5), h[2].mul_(h[3]))[0]",
    "several results": "torch.cat([part.sort(1).values for part in a.chunk(2)]).max(0)",
    "other types": "(a.double() * 3).to(torch.bfloat16).sin(), (a > 0).sum(), a.long() // 2",
    "random numbers": "F.dropout(a) + torch.randn_like(a) * torch.randint(5, (1,))",
    "a gradient's gradient": "second(a)",
    "changing numbers": "torch.add(a, a, alpha=n).lerp(a, n).clamp(max=n) / n + torch.full((), n)",
    "tensors as factors": "torch.add(a, a, alpha=a[0, 0]).sub_(a, alpha=-a.sum()) * n",
    "one factor for a list": "torch._foreach_add([a, a[0]], [a, a[1]], alpha=a[1, 1])",
    "factors of 0 and 1": "torch.add(a, a, alpha=(a[0, 0] > 0).float())",
    "a factor in double": "torch.addcdiv(a.double(), a, a + 9, value=a.double().mean())",
    "a changing integer": "(a * k, a.long() + k, a < k)",
    "a stand-in's value": "(a.long() * k * 999) % 10_459 + torch.ones(10_459).sum()",
    "a size that values decide": "(h := a[a > -9]) * len(h), (a < 9).nonzero().sum(0)",
    "a Cholesky factor": "torch.autograd.grad(whitened(a * w).square().sum(), w)",
    "no elements": "a[:0] * 2 + a[:0].sum()",
}
DECLINED = {
    "(w * a).sum()": "autograd must see its ops",
    "torch.autograd.grad((w * a).prod(), w)": "it holds the gradient of prod",
    "torch.autograd.grad((w * a).max(), w)": "it holds the gradient of max",
    "torch.autograd.grad(((w * a).abs() ** n).sum(), w)": "pow computes with a changing number",
    "torch.full((10_459,), k)": "a changing number can't be told from a constant",
    "torch.autograd.grad(torch.add(a, w, alpha=a[0, 0]).sum(), w)": (
        "aten::_local_scalar_dense depends on the values in a tensor"
    ),
    "torch.norm(a, 'nuc')": "it holds aten::_linalg_svd",
    "a + torch.tensor(n)": "tensor computes with a changing number",
    "a.view(torch.int32) + 1": "it views a tensor as another type",
    "torch.complex(a, a).conj() * a": "it holds a tensor that is more than its memory",
    "torch.ones(3 << 20).sum() + a": "its tensors are large",
}


def with_changing_inputs(expression):
    pair = Pair(f"""
        w = nn.Parameter(torch.ones(6))
        def second(a):
            (slope,) = torch.autograd.grad((a * w).tanh().sigmoid().sum(), w, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), w)
        def whitened(a):
            factor, _ = torch.linalg.cholesky_ex(a @ a.T + torch.eye(4))
            return torch.linalg.solve_triangular(factor, a, upper=False)
        def run(): return {expression}
    """)
    for turn in range(8):
        pair.change(f"a, n, k = torch.randn(9, 6)[{turn % 3}:][:4], {0.23 * (turn + 1)}, {turn}")
        pair.run(1)
    assert counts()["hits"] >= 4


def test_a_size_that_values_have_changed_is_not_the_recorded_one():
    pair = Pair("""
        keep, total = torch.tensor([True, False, True, True]), torch.zeros(())
        def run():
            total.add_(1)
            h = x[keep] + torch.rand(())
            return h.mean() * len(h), keep.nonzero()
    """).run(5)
    assert schedules() == 1
    pair.change("keep[:2] = torch.tensor([False, True])").run(1)
    assert schedules() == 1
    pair.change("keep[3] = False").run(2).expect(hits=7)
    assert schedules() == 0


def test_an_unused_division_of_integers_still_raises():
    pair = Pair("n = torch.tensor([1, 2])\ndef run():\n n + 1, 4 // n\n return x * 2").run(4)
    assert schedules() == 1
    pair.change("n[0] = 0").run(1, raises=RuntimeError).expect(hits=3)


@pytest.mark.parametrize("dtype, k", [("int32", 2**40), ("float32", 1e300)])
def test_an_unused_op_still_raises_for_a_number_that_does_not_fit(dtype, k):
    pair = Pair(f"n, k = torch.ones(2, dtype=torch.{dtype}), {type(k)(1)}")
    pair.change("def run():\n torch.add(n, n, alpha=k)\n return x * 2")
    for _ in range(6):
        pair.change("k += 1").run(1)
    assert schedules() == 1
    pair.change(f"k = {k}").run(1, raises=RuntimeError)


def test_a_factor_may_be_special_or_too_large():
    pair = Pair("def run(): return torch.add(x, x, alpha=factor)")
    for value in ("0.", "1.", "-0.", "float('nan')", "float('inf')", "1e-40", "-3."):
        pair.change(f"factor = torch.tensor({value}, dtype=torch.float64)").run(2)
    pair.expect(hits=13)
    assert schedules() == 1
    pair.change("factor.fill_(1e300)").run(1, raises=RuntimeError)


@pytest.mark.parametrize("name", SCHEDULED)
def test_it_follows_its_inputs(name):
    with_changing_inputs(SCHEDULED[name])
    assert schedules() and not causes()


@pytest.mark.parametrize("expression", DECLINED)
def test_a_graph_with_a_hazard_runs_as_written(expression):
    with_changing_inputs(expression)
    assert DECLINED[expression] in causes()


def test_inputs_that_shared_memory_when_it_was_recorded_need_not_later():
    pair = Pair("base = torch.randn(8)\na, b = base[:4], base[2:6]\ndef run(): return a - b[1:2]")
    pair.run(4).change("a, b = torch.randn(4), torch.randn(4)").run(1).expect(hits=4)
    assert schedules() == 1


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_gradient_by_a_tensor_that_turns_out_to_be_another_input_too(backend):
    source = """
        a, b = nn.Parameter(x + 1), nn.Parameter(x + 2)
        def run(): return torch.autograd.grad((a * b).sum(), a)
    """
    Pair(source, backend).run(4).change("b = a").run(2).expect(hits=4, graphs=2)


def test_a_write_to_a_neighbour_of_a_saved_tensor_fails_the_pass():
    pair = Pair("""
        w, a, b = nn.Parameter(x + 1), x + 2, x + 3
        def run():
            y = (w * a).sum()
            b.add_(1)
            return torch.autograd.grad(y, w)
    """)
    pair.run(4).change("a, b = torch.randn(8).split(4)").run(1, raises=RuntimeError)
    assert schedules() == 1 and counts()["hits"] == 3


def test_it_serves_inference_mode_and_counts_its_writes():
    source = "@torch.inference_mode()\ndef run(): return F.linear(x.add_(1), x[None]).relu()"
    Pair(source).run(5).expect(hits=4)
    assert schedules() == 1


def test_each_size_that_recurs_gets_its_own():
    pair = Pair("def run(): return (x[1:] * len(x)).view(-1, 1).softmax(0)", dynamic=True)
    for size in (5, 6, 7) * 4:
        pair.change(f"x = torch.randn({size})").run(1)
    pair.expect(hits=11)
    assert schedules() == 3


def test_bad_data_raises_as_in_eager_with_earlier_writes_made_once():
    pair = Pair("at = torch.tensor([1])\ndef run():\n x.add_(torch.rand(4))\n return x[at] * 2")
    pair.run(4).change("at[0] = 9").run(2, raises=IndexError).change("at[0] = 2").run(1)
    pair.expect(hits=4)
    assert schedules() == 1


def test_a_branch_that_goes_the_other_way_takes_the_writes_back():
    pair = Pair("def run():\n x.add_(1)\n if x[0] < 6: x.mul_(1.01)\n return x * 2").run(8)
    assert schedules() and counts()["hits"] >= 5 and pair.error is None


def test_a_number_that_a_loop_cannot_hold_is_left_to_torch():
    pair = Pair("def run(): return x.add_(torch.rand(4)) * n")
    for number in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5):
        pair.change(f"n = {number}").run(1)
    assert schedules() == 1
    hits = counts()["hits"]
    pair.change("n = 1e300").run(2)
    assert counts()["hits"] == hits + 2 and "too large" in causes()[0]


def test_a_wrong_schedule_is_never_used(monkeypatch):
    monkeypatch.setattr(arithmetic, "_formula", lambda *_: "div")
    Pair("def run(): return x * 3").run(5).expect(hits=4)
    assert not schedules() and causes() == ["its calls don't give eager's very bits"]


def test_a_formula_that_is_not_torchs_is_not_chosen():
    kinds = ("values", "values")
    assert arithmetic._formula(torch.ops.aten.div.Tensor, kinds, ()) == "div"
    floor = (("rounding_mode", "floor"),)
    assert arithmetic._formula(torch.ops.aten.div.Tensor_mode, kinds, floor) is None


def test_a_fault_of_ours_costs_only_the_schedule(monkeypatch):
    monkeypatch.setattr(exact, "link", None)
    with pytest.raises(InternalError):
        Pair("def run(): return x * 3").run(3)
    monkeypatch.setenv("MAGPY_STRICT", "0")
    magpy_nb.reset()
    Pair("def run(): return x * 3").run(5).expect(hits=4)
    assert not schedules()


def test_threads_do_not_share_the_arena(monkeypatch):
    """One is held within its schedule, with a value in the arena, while the other runs."""
    inside, may_go, add = threading.Event(), threading.Event(), linking._Linker._add

    def pause():
        if threading.current_thread().name == "held":
            inside.set()
            may_go.wait(60)

    monkeypatch.setattr(linking._Linker, "_add", lambda s, c: (add(s, c), s._steps.call(pause)))
    fast = magpy_nb.compile(lambda t: (t * 2 + 1).sin(), backend="eager", wait=True)
    ones, zeros, results = torch.ones(4), torch.zeros(4), []
    for _ in range(3):
        fast(ones)
    held = threading.Thread(target=lambda: results.append(fast(ones)), name="held")
    held.start()
    assert inside.wait(60) and fast(zeros).equal(ones.sin())
    may_go.set()
    held.join()
    assert results[0].equal((ones * 3).sin()) and counts()["hits"] == 4 and schedules() == 1


@pytest.mark.parametrize(
    "expression",
    [
        "rnn.pack_padded_sequence(data, lengths).data * 2",
        "rnn.pad_packed_sequence(packed)[0] * 2",
        "layer(packed)[0].data * 2",
        "layer(packed, torch.ones(1, 3, 2))[0].data * 2",
    ],
)
def test_the_lengths_of_packed_sequences_are_not_baked_in(expression):
    pair = Pair(f"""
        from torch.nn.utils import rnn
        layer, data, lengths = nn.GRU(2, 2), torch.randn(4, 3, 2), torch.tensor([4, 2, 2])
        packed = rnn.pack_padded_sequence(data, lengths)
        run = torch.no_grad()(lambda: {expression})
    """).run(5)
    pair.change("lengths[:] = torch.tensor([4, 3, 1])")
    pair.change("packed = rnn.pack_padded_sequence(data, lengths)").run(2).expect(hits=6)


def test_sizes_whose_schedules_keep_failing_get_no_more(monkeypatch):
    attempts, record = [], exact.recorded
    monkeypatch.setattr(exact, "recorded", lambda *args: (attempts.append(None), record(*args))[1])
    pair = Pair("def run(): return x[x > 0].sum()", dynamic=True)
    for size in range(2, 12):
        for kept in (1, 2, 1, 2):
            pair.change(f"x = (torch.arange({size}) < {kept}).float()").run(1)
    assert counts()["hits"] > 30 and not schedules() and len(attempts) == MAX_ATTEMPTS
