"""What only a GPU has: streams, several devices, waits for the device, and CUDA graphs."""

import contextlib
import functools
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from gpu import programs
from gpu.comparing import Sides
from torch import nn

import magpy_nb
from magpy_nb.backends.cuda import cuda_graphs
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.runtime.session import session
from magpy_nb.verify import gate
from magpy_nb.verify.rounding import other_rounding

# Enough calls for the captures, and for the check against eager, which waits for the device.
WARM_UP = 2 + gate.MAX_CALLS


def waits_in(action):
    with warnings.catch_warnings(record=True, action="always") as given:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in given)


def doubling(device):
    x = torch.randn(4, 4).to(device)
    return lambda call: (x @ x).sin() * 2


def test_a_step_waits_once_and_inference_never(gpu):
    for make, waits in (programs.Training, 1), (doubling, 0):
        side = Sides(make, gpu).run(WARM_UP).jitted
        assert waits_in(lambda: side.step(WARM_UP)) == waits


def test_freeing_old_gradients_costs_no_further_wait(gpu, monkeypatch):
    monkeypatch.setattr("magpy_nb.capture.models.torch.autograd.EARLY_RELEASE_BYTES", 1)
    side = Sides(programs.Training, gpu).run(WARM_UP).expect(hits=WARM_UP - 2, compiles=2).jitted
    assert "cleared" in repr(session.graphs.distinct()[-1].graph.nodes)
    assert waits_in(lambda: side.step(WARM_UP)) == 1


def test_choosing_the_faster_way_never_waits(gpu):
    step = magpy_nb.compile(doubling(gpu))
    step(0), step(0), magpy_nb.wait()
    step(0)  # The check against eager has to read results.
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


@contextlib.contextmanager
def counting_replays(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
        yield replays


def test_a_training_step_is_two_cuda_graphs(gpu, monkeypatch):
    sides = Sides(programs.Training, gpu, cuda_graphs=True).run(5)
    with counting_replays(monkeypatch) as replays:
        sides.run(3)
    assert len(replays) == 2 * 3  # before the test of the flag, and after it


def test_cuda_graphs_follow_the_parameters(gpu, monkeypatch):
    class Layer:
        def __init__(self, device):
            self.layer, self.x = nn.Linear(4, 4).to(device), torch.randn(2, 4).to(device)

        @torch.no_grad()
        def __call__(self, call):
            return self.layer(self.x).tanh()

    def replace_weight(program):
        program.old = program.layer.weight
        program.layer.weight = nn.Parameter(program.old.detach() + 1)

    sides = Sides(Layer, gpu, cuda_graphs=True).run(4)
    with counting_replays(monkeypatch) as replays:
        sides.change(lambda program: program.layer.weight.data.mul_(2)).run(1)
        sides.change(replace_weight).run(3)
        sides.change(lambda program: setattr(program, "x", program.x * 3)).run(1)
    assert len(replays) >= 4
    sides.expect(hits=8, compiles=1)


@pytest.mark.parametrize("with_graphs", [False, True], ids=["launches", "cuda graphs"])
def test_wrong_code_is_dropped_before_it_is_used(gpu, monkeypatch, dropped, with_graphs):
    """With CUDA graphs, only the replay is wrong, and not the warm-up or the recording."""
    load, runs = Artifact.load, []

    def load_wrong_code(*arguments):
        def wrong(*inputs):
            runs.append(None)
            return tuple(
                one + (len(runs) >= (3 if with_graphs else 1)) for one in function(*inputs)
            )

        function = load(*arguments)
        return wrong

    monkeypatch.setattr(Artifact, "load", load_wrong_code)
    x = torch.rand(5).to(gpu)
    step = magpy_nb.compile(lambda x: x.sin(), wait=True, cuda_graphs=with_graphs)
    assert all(torch.equal(step(x), x.sin()) for _ in range(4))
    assert "output 0 (sin) is off by 1" in dropped.pop().message


def test_noise_that_takes_an_index_out_of_range_raises_on_the_host(gpu):
    table, places = torch.rand(4).to(gpu), torch.full((64,), 3.9999998).to(gpu)
    with other_rounding(0), pytest.raises(IndexError):
        table[(places * 1).long()]


def test_cuda_graphs_on_another_thread(gpu):
    sides, failures = Sides(doubling, gpu, cuda_graphs=True).run(4), []

    def elsewhere():
        try:
            sides.run(4)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=elsewhere)
    thread.start(), thread.join()
    assert failures == []
    sides.run(1).expect(hits=8, compiles=1)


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


def test_scalars_on_the_host_stay_there_under_cuda_graphs(gpu):
    def make(device):
        x, scale = torch.randn(4).to(device), torch.ones(())
        return lambda call: (x * (scale.mul_(0.9) + 1).exp(), scale * 3)

    side = Sides(make, gpu, cuda_graphs=True).run(5).expect(hits=4, compiles=1).jitted
    assert waits_in(lambda: side.step(5)) == 0


def test_an_upload_that_does_not_block_has_a_source_of_its_own(gpu):
    def make(device):
        first, second = torch.randn(2, 64)
        send = functools.partial(torch.Tensor.to, device=device, non_blocking=True)
        return lambda call: send(first / 255) @ send(second / 255)

    Sides(make, gpu).run(3).expect(hits=2, compiles=1)
    assert "pinned" not in magpy_nb.graphs()[0].source()


def test_recordings_are_bounded_where_addresses_keep_changing(gpu, monkeypatch, unchecked):
    monkeypatch.setattr(cuda_graphs, "MAX_RECORDINGS", 4)
    step = magpy_nb.compile(lambda x: x.div_(2).sin(), wait=True, cuda_graphs=True)
    batches = [torch.ones(4, device=gpu) for _ in range(12)]
    with counting_replays(monkeypatch) as replays:
        results = list(map(step, batches))
    torch.testing.assert_close(torch.stack(results), torch.stack(batches).sin())
    assert torch.stack(batches).unique().tolist() == [0.5]
    assert 0 < len(replays) <= 4 and magpy_nb.stats().hits == 11


def test_running_out_of_memory_in_a_warm_up_spoils_no_other_graph(
    gpu, monkeypatch, tmp_path, unchecked
):
    def fail(partition, arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(cuda_graphs._Partition, "_record", fail)
        Sides(doubling, gpu, cuda_graphs=True).run(3)
    assert "ran out of memory" in magpy_nb.stats().to_frame("graphs")["reason"][0]
    magpy_nb.reset()
    monkeypatch.setenv("MAGPY_CACHE_DIR", str(tmp_path))  # or it would be loaded, not compiled
    Sides(doubling, gpu, cuda_graphs=True).run(5).expect(hits=4, compiles=1)
