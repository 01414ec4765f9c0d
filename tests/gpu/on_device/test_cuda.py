"""What only a GPU has: streams, several devices, and waits for the device."""

import functools

import pytest
import torch
import torch.nn.functional as F
from gpu import programs
from gpu.comparing import WARM_UP, Sides, waits_in

import magpy_nb
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.runtime.session import session
from magpy_nb.verify.rounding import other_rounding


def doubling(device):
    x = torch.randn(4, 4).to(device)
    return lambda call: (x @ x).sin() * 2


@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_neither_a_step_nor_inference_waits(gpu, cuda_graphs):
    for make in programs.Training, doubling:
        side = Sides(make, gpu, cuda_graphs=cuda_graphs).run(WARM_UP).jitted
        hits = magpy_nb.stats().hits
        assert waits_in(lambda: side.step(WARM_UP)) == 0
        assert magpy_nb.stats().hits == hits + 1
    assert (magpy_nb.stats().compiles, magpy_nb.stats().breaks) == (3, 0)


def test_an_index_that_rounding_could_move_is_tested_before_any_write(gpu):
    def make(device):
        table, places = torch.rand(4).to(device), torch.rand(8).to(device)
        return lambda call: table[(places * 4).long()] * 2

    side = Sides(make, gpu).run(WARM_UP).expect(WARM_UP - 1, compiles=1).jitted
    assert waits_in(lambda: side.step(WARM_UP)) == 1


def test_an_index_that_the_cpu_refuses_first_never_reaches_the_gpu(gpu):
    table, rows = torch.rand(4), torch.tensor([1, 2])
    on_gpu = table.to(gpu)
    step = magpy_nb.compile(lambda: (table[rows], on_gpu[rows.to(gpu)]), wait=True)
    for _ in range(WARM_UP):
        step()
    rows[1] = 4
    with pytest.raises(IndexError):
        step()
    assert magpy_nb.stats().hits == WARM_UP - 1 and on_gpu.sum().item() > 0


def test_freeing_old_gradients_costs_no_wait(gpu, monkeypatch):
    monkeypatch.setattr("magpy_nb.capture.models.torch.autograd.EARLY_RELEASE_BYTES", 1)
    side = Sides(programs.Training, gpu).run(WARM_UP).expect(hits=WARM_UP - 2, compiles=2).jitted
    assert "cleared" in repr(session.graphs.distinct()[-1].graph.nodes)
    assert waits_in(lambda: side.step(WARM_UP)) == 0


def test_choosing_the_faster_way_never_waits(gpu):
    step = magpy_nb.compile(doubling(gpu))
    step(0), step(0), magpy_nb.wait()
    for call in range(WARM_UP):  # The checks have to read results.
        step(call)
    assert waits_in(lambda: [step(0) for _ in range(100)]) == 0
    assert magpy_nb.stats().compiles == 1 and magpy_nb.stats().hits > 2


def test_a_record_serves_any_stream(gpu):
    sides, stream = Sides(doubling, gpu).run(2), torch.cuda.Stream(gpu)
    stream.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.stream(stream):
        sides.run(2)
    sides.expect(hits=3, compiles=1)


def test_another_device_is_another_graph(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    for index in range(2):
        Sides(doubling, torch.device("cuda", index)).run(3).expect(2 * index + 2, index + 1)
    assert torch.cuda.current_device() == 0


def test_a_device_with_no_index_is_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    step = magpy_nb.compile(lambda: torch.ones(3, device="cuda") * 2, wait=True)
    for index in (0, 0, 1, 1, 0):
        with torch.cuda.device(index):
            assert step().device.index == index
    assert (magpy_nb.stats().hits, magpy_nb.stats().compiles) == (3, 2)


def test_tf32_is_a_guard(gpu):
    sides = Sides(doubling, gpu, tolerance=0.05).run(2)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        sides.run(2).expect(hits=2, compiles=2)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("test", ["p.min() >= 0", "p.min().item() >= 0"])
def test_no_op_runs_that_eager_branches_away_from(gpu, backend, test):
    """It would assert on the device."""
    names = {"torch": torch, "x": torch.rand(4).to(gpu)}
    exec(f"def run():\n p = x * 2\n return torch.multinomial(p, 1) if {test} else p + 1", names)
    step = magpy_nb.compile(names["run"], backend=backend, wait=True)
    assert [step().shape for _ in range(3)] == [(1,)] * 3
    names["x"].neg_()
    assert torch.equal(step(), names["x"] * 2 + 1)
    assert magpy_nb.stats().hits >= 2
    torch.cuda.synchronize()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("rows", ["on_gpu", "on_cpu.to(table.device)"])
def test_no_op_runs_past_a_branch_on_a_number_of_the_cpus(gpu, backend, rows):
    names = {"x": torch.rand(3), "table": torch.rand(4).to(gpu), "on_cpu": torch.tensor([1, 2])}
    names["on_gpu"] = names["on_cpu"].to(gpu)
    exec(f"def run(): return table[{rows}] if (x * 2).sum().item() > 0 else x + 1", names)
    step = magpy_nb.compile(names["run"], backend=backend, wait=True)
    assert [len(step()) for _ in range(3)] == [2] * 3
    graphs = [{node.op.name for node in one.graph.nodes} for one in session.graphs.distinct()]
    assert not any({"sum", "__getitem__"} <= ops for ops in graphs) and len(graphs) == 2
    names["x"].neg_(), names["on_cpu"].fill_(9), names["on_gpu"].fill_(9)
    assert torch.equal(step(), names["x"] + 1) and magpy_nb.stats().hits >= 2
    torch.cuda.synchronize()


def test_under_the_users_own_capture_code_is_plain_python(gpu):
    table, tokens = torch.randn(5, 2).to(gpu), torch.tensor([1, 4]).to(gpu)
    step = magpy_nb.compile(lambda: F.embedding(tokens, table) * 2, wait=True)
    step(), step()
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        result = step()
    tokens.fill_(0), recording.replay()
    assert torch.equal(result, table[[0, 0]] * 2)
    assert magpy_nb.stats().hits == 1


def test_wrong_code_is_dropped_before_it_is_used(gpu, monkeypatch, dropped):
    load = Artifact.load

    def load_wrong_code(*arguments):
        function = load(*arguments)
        return lambda *inputs: tuple(one + 1 for one in function(*inputs))

    monkeypatch.setattr(Artifact, "load", load_wrong_code)
    x = torch.rand(5).to(gpu)
    step = magpy_nb.compile(lambda x: x.sin(), wait=True)
    assert all(torch.equal(step(x), x.sin()) for _ in range(4))
    assert "output 0 (sin) is off by 1" in dropped.pop().message


def test_noise_that_takes_an_index_out_of_range_raises_on_the_host(gpu):
    table, places = torch.rand(4).to(gpu), torch.full((64,), 3.9999998).to(gpu)
    with other_rounding(0), pytest.raises(IndexError):
        table[(places * 1).long()]


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_default_tensor_type_is_followed(gpu):
    step = magpy_nb.compile(lambda: torch.ones(3) * 2, wait=True)
    assert step().is_cpu and step().is_cpu
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        assert step().is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert magpy_nb.stats().hits == 1


def test_scalars_on_the_host_stay_there(gpu):
    def make(device):
        x, scale = torch.randn(4).to(device), torch.ones(())
        return lambda call: (x * (scale.mul_(0.9) + 1).exp(), scale * 3)

    side = Sides(make, gpu).run(WARM_UP).expect(WARM_UP - 1, compiles=1).jitted
    assert waits_in(lambda: side.step(5)) == 0


def test_an_upload_that_does_not_block_has_a_source_of_its_own(gpu):
    def make(device):
        first, second = torch.randn(2, 64)
        send = functools.partial(torch.Tensor.to, device=device, non_blocking=True)
        return lambda call: send(first / 255) @ send(second / 255)

    Sides(make, gpu).run(3).expect(hits=2, compiles=1)
    assert "pinned" not in magpy_nb.graphs()[0].source()
