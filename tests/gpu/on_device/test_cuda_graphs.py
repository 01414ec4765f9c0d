"""Schedules on a GPU are launched as CUDA graphs: of eager's kernels, and then of Triton's."""

import functools
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from gpu import programs
from gpu.comparing import WARM_UP, Sides, waits_in
from torch import nn

import magpy_nb
from magpy_nb.backends import choice
from magpy_nb.backends.cuda import linking, memory
from magpy_nb.ir import memory as promise
from magpy_nb.ir.reasons import Reason
from magpy_nb.runtime import scheduled

either_tier = pytest.mark.parametrize("backend", ["eager", "inductor"])


def exactly(make, gpu, **options):
    return Sides(make, gpu, tolerance=0, backend="eager", **options).run(WARM_UP)


def reason():
    return magpy_nb.stats().to_frame("graphs")["schedule_reason"].iloc[-1]


class Layer:
    def __init__(self, device):
        self.layer, self.x = nn.Linear(4, 4).to(device), torch.randn(2, 4).to(device)

    @torch.no_grad()
    def __call__(self, call):
        return self.layer(self.x).tanh().sin() @ self.x.T @ self.x


class Descent:
    def __init__(self, device):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
        self.net = nn.Sequential(*layers).to(device)
        self.optimiser = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
        self.x, self.y = torch.randn(640, 4).to(device), torch.randint(3, (640,)).to(device)

    def __call__(self, call):
        rows = slice(call * 16, call * 16 + 16)
        loss = F.cross_entropy(self.net(self.x[rows]), self.y[rows])
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach(), [(p.grad, p._version) for p in self.net.parameters()]


@pytest.mark.parametrize("program", [programs.attention, programs.convolutions, Layer])
def test_eagers_kernels_give_eagers_bits_in_one_launch(gpu, program):
    exactly(program, gpu).expect_launches(1, replays=1)


def test_a_step_of_eagers_kernels_is_split_only_by_its_changing_numbers(gpu):
    sides = exactly(programs.Training, gpu).expect(WARM_UP - 2, compiles=2).expect_launches(1, 3)
    assert waits_in(lambda: sides.jitted.step(0)) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_within_the_launch(gpu, dtype):
    exactly(functools.partial(programs.Training, dtype=dtype), gpu).expect_launches(1, 3)


@either_tier
def test_a_scaler_and_pinned_batches_split_no_step(gpu, backend):
    def make(device):
        net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)
        optimiser, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cuda", 8)
        batch = torch.randn(5, 4).pin_memory(), torch.randint(3, (5,)).pin_memory()

        def step(call):
            x, y = (part.to(device, non_blocking=True) for part in batch)
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = F.cross_entropy(net(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            return loss.detach(), net[0].weight.detach().clone()

        return step

    sides = Sides(make, gpu, tolerance=0.01, backend=backend).run(WARM_UP)
    sides.expect(WARM_UP - 2, compiles=2).expect_launches(1, replays=2)  # Eager waits there too.


@pytest.mark.skipif("simulated_kernels" in sys.modules, reason="the simulator lacks cuDNN")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_training", [False, True])
def test_recurrent_layers_are_cudnns_within_a_launch(gpu, kind, is_training):
    def make(device):
        layer, x = kind(5, 7, num_layers=2).to(device), torch.randn(6, 3, 5).to(device)
        optimiser = torch.optim.SGD(layer.parameters(), 0.1)

        @torch.set_grad_enabled(is_training)
        def step(call):
            loss = layer(x)[0].square().mean()
            if is_training:
                optimiser.zero_grad(), loss.backward(), optimiser.step()
            return loss.detach()

        return step

    Sides(make, gpu, tolerance=1e-6).run(WARM_UP).expect_launches(1, replays=1)
    assert magpy_nb.stats()._log.graphs[-1].cause.reason is Reason.CUDNN


def test_batches_are_copied_in_and_draws_are_eagers(gpu):
    exactly(Descent, gpu).expect(WARM_UP - 2, compiles=2).expect_launches(1).run(3)


def test_deterministic_algorithms_get_a_launch(gpu, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        Sides(Layer, gpu, tolerance=0).run(WARM_UP).expect(WARM_UP - 1, compiles=0, uncompiled=1)
        assert magpy_nb.stats()._log.graphs[0].schedules == 1
    finally:
        torch.use_deterministic_algorithms(False)


@either_tier
def test_a_launch_follows_the_parameters_and_the_data(gpu, backend):
    def replace_weight(program):
        program.old = program.layer.weight
        program.layer.weight = nn.Parameter(program.old.detach() + 1)

    sides = Sides(Layer, gpu, backend=backend).run(WARM_UP).expect_launches(1, replays=1)
    sides.change(lambda program: program.layer.weight.data.mul_(2)).expect_launches(1, replays=1)
    sides.change(replace_weight).run(4).expect_launches(2, replays=1)
    sides.change(lambda program: setattr(program, "x", program.x * 3)).run(4)
    sides.expect_launches(3, replays=1)


def test_models_that_take_turns_each_get_a_launch(gpu):
    def make(device):
        nets = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device) for _ in "ab"]
        batches = [torch.randn(2, 4).to(device) for _ in range(2 * WARM_UP)]
        return torch.no_grad()(lambda call: nets[call % 2](batches[call]).sin())

    exactly(make, gpu).expect_launches(2, replays=1)


@either_tier
def test_a_launch_keeps_its_literals(gpu, backend):
    def make(device):
        x = torch.randn(3, 3).to(device)

        def step(call):
            h = x[:, [2, 0, 1]] @ x * torch.tensor([1.0, 2.0, 3.0], device=device)
            return (h @ x @ x).sin() + x.new_tensor(3.0)

        return step

    sides = Sides(make, gpu, backend=backend).run(WARM_UP)
    gc.collect()
    others = [torch.ones(3, dtype=torch.int64, device=gpu) for _ in range(200)]
    sides.expect_launches(1, replays=1)
    assert all(one.sum() == 3 for one in others)


def test_a_launch_keeps_no_tensor_of_the_users(gpu):
    sides = exactly(Layer, gpu).expect_launches(1)
    storage = weakref.ref(sides.jitted.program.layer.weight.untyped_storage())
    del sides
    gc.collect()
    assert storage() is None


def test_making_a_launch_keeps_no_callers_variables(gpu):
    def caller():
        held = torch.ones(4, device=gpu)
        sides.jitted.step(0)
        return weakref.ref(held)

    sides = Sides(Layer, gpu, backend="eager")
    gc.disable()
    try:
        assert all(caller()() is None for _ in range(WARM_UP))
    finally:
        gc.enable()
    sides.expect_launches(1)


@either_tier
def test_a_moving_input_that_is_written_to_is_copied_back(gpu, backend):
    def make(device):
        batches = [torch.randn(4, 4).to(device) for _ in range(2 * WARM_UP)]

        def step(call):
            x = batches[call]
            return (x.div_(2) @ x @ x).sin().exp(), x, x._version

        return step

    Sides(make, gpu, backend=backend).run(WARM_UP).expect_launches(1, replays=1)


def test_a_data_set_is_used_where_it_lies(gpu, monkeypatch):
    def make(device):
        data, weight = torch.randn(1000, 4).to(device), torch.randn(4, 4).to(device)
        rows = torch.randint(1000, (2 * WARM_UP, 8)).to(device)
        return lambda call: (data[rows[call].clone()] @ weight).sin()

    homes, make_home = [], memory.Places.make_home
    monkeypatch.setattr(
        memory.Places, "make_home", lambda *args: homes.append(make_home(*args)) or homes[-1]
    )
    exactly(make, gpu).expect_launches(1, replays=1)
    assert [home.shape for home in homes] == [(8,)]


@either_tier
def test_a_wrong_branch_takes_the_writes_before_it_back(gpu, backend):
    sides = Sides(programs.Rollback, gpu, backend=backend).run(WARM_UP).expect_launches(1, 2)
    sides.change(lambda program: program.table[5].fill_(torch.inf)).run(3)
    torch.testing.assert_close(sides.jitted.program.table, sides.plain.program.table)


@either_tier
def test_a_number_that_overflows_raises_as_in_eager(gpu, backend):
    def make(device):
        first, second = torch.randn(2, 4, 4).to(device).unbind()
        first, second = first.clone(), second.clone()

        def step(call):
            first.copy_((first @ second @ second / 64).sin().tanh())
            second.add_(first, alpha=1e300 if call == 100 else 1 / (call + 2))
            return first * 1, second * 1

        return step

    sides = Sides(make, gpu, backend=backend).run(WARM_UP).expect_launches(1)
    for side in sides.plain, sides.jitted:
        with pytest.raises(RuntimeError, match="overflow"):
            side(100)
    sides.expect_launches(1)


def test_an_op_that_waits_for_the_device_runs_between_two_graphs(gpu):
    def make(device):
        x, mask = torch.randn(4, 4).to(device), torch.tensor([1, 0, 1, 0]).bool().to(device)

        def step(call):
            h = (x @ x).sin().cos().exp()
            h[mask] = x[:2]
            return (h @ x).sin().cos().exp()

        return step

    exactly(make, gpu).expect_launches(1, replays=2)


def test_work_on_the_host_goes_first(gpu):
    def make(device):
        weight, count = torch.randn(4, 4).to(device), torch.zeros(())

        def step(call):
            h = (weight @ weight).sin() @ weight @ weight @ weight @ weight
            noise = torch.randn(4, 4).to(device, non_blocking=True)
            return (h @ noise @ weight).tanh(), count.add_(1) * 2

        return step

    exactly(make, gpu).expect_launches(1, replays=1)


def test_each_set_of_sizes_gets_a_launch(gpu):
    def make(device):
        batches = [torch.randn(size, 4).to(device) for size in (3, 5)]
        return lambda call: (batches[call % 2].sin().cos().exp() * 2).softmax(0)

    exactly(make, gpu, dynamic=True).expect_launches(2, replays=1)


def test_a_launch_that_is_wrong_is_never_used(gpu, monkeypatch):
    launch = memory.Places.launch

    def with_another_op(places, call):
        call.function = torch.cos if call.op is torch.ops.aten.sin.default else call.function
        launch(places, call)

    monkeypatch.setattr(memory.Places, "launch", with_another_op)
    exactly(Layer, gpu).expect(WARM_UP - 1, compiles=1)
    assert reason().startswith("in a CUDA graph, output 0")


def test_a_capture_that_fails_spoils_nothing(gpu, monkeypatch):
    launch = memory.Places.launch

    def with_a_wait(places, call):
        torch.cuda.set_sync_debug_mode("default")  # A library's own wait passes it by.
        torch.cuda.current_stream().synchronize()
        launch(places, call)

    with monkeypatch.context() as patch:
        patch.setattr(memory.Places, "launch", with_a_wait)
        exactly(Descent, gpu)
    assert reason().startswith("CUDA can't record it")
    magpy_nb.reset()
    exactly(Descent, gpu).expect_launches(1)


def test_running_out_of_memory_in_a_capture_costs_only_the_launch(gpu, monkeypatch):
    def fail(places, call):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(memory.Places, "launch", fail)
    exactly(Layer, gpu).expect(WARM_UP - 1, compiles=1)
    assert "out of memory" in reason()


def test_only_the_flag_lets_a_launch_take_much_memory(gpu, monkeypatch):
    monkeypatch.setattr(linking, "allowance", lambda peak: promise.allowance(peak) // 2**20)
    exactly(Layer, gpu)
    assert "of memory" in reason()
    exactly(Layer, gpu, cuda_graphs=True).expect_launches(1, replays=1)


@pytest.mark.parametrize(("default", "flag"), [(True, False), (False, None)])
def test_cuda_graphs_can_be_off(gpu, replays, monkeypatch, default, flag):
    monkeypatch.setattr(choice, "CUDA_GRAPHS_BY_DEFAULT", default)
    before = len(replays)
    exactly(Layer, gpu, cuda_graphs=flag).expect(WARM_UP - 1, compiles=1)
    assert (len(replays), reason()) == (before, "CUDA graphs are off")


def test_another_stream_gets_plain_launches(gpu):
    sides, stream = exactly(Layer, gpu), torch.cuda.Stream(gpu)
    stream.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.stream(stream):
        sides.expect_launches(1, replays=0)
    stream.synchronize()
    sides.expect_launches(1, replays=1)


def test_a_launch_serves_another_thread(gpu):
    sides, ended = exactly(Layer, gpu), []
    thread = threading.Thread(target=lambda: ended.append(sides.expect_launches(1, replays=1)))
    thread.start(), thread.join()
    assert ended == [sides]


def test_nothing_is_captured_beside_a_thread_that_may_use_the_gpu(gpu):
    is_over = threading.Event()
    thread = threading.Thread(target=lambda: is_over.wait())
    thread.start()
    try:
        exactly(Layer, gpu)
    finally:
        is_over.set(), thread.join()
    assert reason() == "another thread may be using the GPU"


def test_a_launch_made_under_inference_mode_leaves_the_generator_usable(gpu):
    def make(device):
        x = torch.randn(4).to(device)
        return lambda call: (x + torch.rand_like(x)).sin().cos().exp()

    with torch.inference_mode():
        exactly(make, gpu).expect_launches(1, replays=1)
    exactly(make, gpu).expect_launches(1, replays=1)


@pytest.mark.parametrize("limit", ["MAX_KEYS", "SLACK_BYTES"])
def test_the_launches_of_replaced_models_are_let_go(gpu, monkeypatch, limit):
    def make(device):
        nets = [
            nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device) for _ in "abc"
        ]
        batches = [torch.randn(2, 4).to(device) for _ in range(3 * WARM_UP)]
        return torch.no_grad()(lambda call: nets[call >= WARM_UP](batches[call]).sin())

    monkeypatch.setattr(scheduled, limit, 1)
    exactly(make, gpu).run(WARM_UP).expect_launches(1, replays=1)
