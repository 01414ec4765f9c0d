"""Compiled code gives what eager gives, on any device, with and without CUDA graphs."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from gpu import programs
from gpu.comparing import WARM_UP, Sides
from models.families import FAMILIES, build, inputs
from torch import nn
from torch.utils._pytree import tree_leaves

import magpy_nb
from magpy_nb.backends.inductor.eager_call import BadDataError
from magpy_nb.runtime.session import session

either_way = pytest.mark.parametrize("cuda_graphs", [False, None], ids=["launches", "cuda graphs"])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@either_way
@pytest.mark.parametrize("program", [programs.attention, programs.convolutions])
def test_inference(program, device, cuda_graphs):
    misses = 1 + (program is programs.convolutions)  # Its offset into the images starts constant.
    sides = Sides(program, device, cuda_graphs=cuda_graphs).run(6)
    sides.expect(6 - misses, compiles=misses).launch(cuda_graphs)


@either_way
def test_training(device, cuda_graphs):
    sides = Sides(programs.Training, device, cuda_graphs=cuda_graphs).run(WARM_UP)
    sides.expect(hits=WARM_UP - 2, compiles=2)
    if device.type == "cuda" and cuda_graphs is None:
        sides.expect_launches(1, replays=1)


def test_dynamic_batch(device):
    sides = Sides(programs.dynamic_batch, device, dynamic=True)
    sides.run(8).expect(hits=6, compiles=1)  # The index into the list starts constant.


@either_way
def test_a_wrong_branch_writes_nothing(device, cuda_graphs):
    sides = Sides(programs.Rollback, device, cuda_graphs=cuda_graphs).run(5).expect(4, compiles=1)
    hits = sides.launch(cuda_graphs).calls - 1
    sides.change(lambda program: program.table[5].fill_(torch.inf)).run(2)
    sides.expect(hits + 1, compiles=2)


@either_way
def test_a_bad_index_raises_with_nothing_written(device, cuda_graphs):
    """The compiled function is called directly: on a GPU, eager's own error ends the process."""

    program = Sides(programs.Rollback, device, cuda_graphs=cuda_graphs).run(4).jitted.program
    (shared,) = session.graphs.distinct()
    operands = program.total, program.table, program.tokens.fill_(6)
    before = [tensor.clone() for tensor in operands]
    with pytest.raises(BadDataError):
        shared.compiled(*operands)
    assert all(map(torch.equal, operands, before))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_training_under_autocast(device, dtype):
    make = functools.partial(programs.Training, dtype=dtype, fused=dtype is torch.float16)
    Sides(make, device, tolerance=0.03).run(4).expect(hits=2, compiles=2)


def test_a_gradient_scaler_skips_a_step(device):
    class Scaled:
        def __init__(self, device):
            self.layer, self.x = nn.Linear(4, 2).to(device), torch.ones(3, 4).to(device)
            self.optimiser = torch.optim.SGD(self.layer.parameters(), lr=0.1)
            self.scaler = torch.amp.GradScaler(device.type, init_scale=8.0)

        def __call__(self, call):
            self.optimiser.zero_grad()
            with torch.autocast(self.x.device.type, torch.float16):
                loss = self.layer(self.x).float().square().mean()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimiser)
            self.scaler.update()
            return self.layer.weight.detach().clone(), self.scaler.get_scale()

    sides = Sides(Scaled, device, tolerance=0.01).run(4)
    sides.change(lambda program: program.x.fill_(6e4)).run(1)
    sides.change(lambda program: program.x.fill_(1)).run(2)
    assert sides.jitted.program.scaler.get_scale() == 4
    stats = magpy_nb.stats()
    assert stats.hits >= 4 and stats.breaks == 0


def test_work_on_the_host_and_the_device(device):
    def make(device):
        weight, count = torch.randn(4, 4).to(device), torch.zeros(())

        def step(call):
            count.add_(1)
            noise = torch.randn(3, 4).exp().to(device) + torch.rand(3, 4, device=device)
            h = (noise @ weight * count).clamp(max=call / 2 + 1) + torch.full_like(noise, call)
            return h, h.cpu().sin().sum() + count, count * 3

        return step

    Sides(make, device).run(7).expect(hits=5, compiles=2)


@either_way
def test_a_history_that_outlives_its_graph(device, cuda_graphs):
    def train(wrap):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)).to(device)
        forward, gradients = wrap(net), []
        for x in torch.randn(4, 2, 3, 4).to(device):
            first, second = forward(x[0]), forward(x[1])
            gradients.append(torch.autograd.grad(F.mse_loss(first, second), [*net.parameters()]))
            magpy_nb.wait()
        return gradients

    got = train(magpy_nb.compile(wait=True, cuda_graphs=cuda_graphs))
    torch.testing.assert_close(got, train(lambda net: net), atol=1e-4, rtol=1e-4)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.compiles, stats.breaks) == (7, 1, 0)


@either_way
def test_parts_of_a_result_that_are_made_around_other_work(device, cuda_graphs):
    def make(device):
        x, weight = torch.randn(2, 4).to(device), torch.randn(4, 4).to(device)

        def step(call):
            h = x @ weight
            drawn = torch.normal(h * 2, 1.0)
            drawn[:, 1] = h[:, 0]
            token = torch.multinomial(drawn.softmax(1), 1)
            return torch.cat([h, drawn @ weight, weight[token[:, 0]] @ weight]), drawn + 1

        return step

    sides = Sides(make, device, cuda_graphs=cuda_graphs).run(6)
    sides.expect(hits=5, compiles=1).launch(cuda_graphs)


@either_way
@pytest.mark.parametrize(("dropout", "is_whole"), [(0.0, False), (0.1, False), (0.1, True)])
def test_training_through_attention(device, cuda_graphs, dropout, is_whole):
    def train(wrap):
        torch.manual_seed(0)
        weight, x = (
            torch.randn(8, 8).to(device).requires_grad_(),
            torch.randn(1, 2, 8, 8).to(device),
        )

        def loss():
            h = (x @ weight).tanh()
            return (F.scaled_dot_product_attention(h * 2, h, h, dropout_p=dropout) @ weight).std()

        forward = loss if is_whole else wrap(loss)
        step = (wrap if is_whole else lambda f: f)(lambda: torch.autograd.grad(forward(), weight))
        return [(step(), magpy_nb.wait())[0] for _ in range(6)]

    got = train(magpy_nb.compile(wait=True, cuda_graphs=cuda_graphs))
    torch.testing.assert_close(got, train(lambda function: function), atol=1e-4, rtol=1e-3)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.compiles, stats.breaks) == (5, 1, 0)


# The simulator lacks cuDNN's recurrent layers, and is too slow for a whole model's kernels.
IS_SIMULATED = "simulated_kernels" in sys.modules
RECURRENT = {"built_in_lstm", "decoder_step"}
COMPILED = set() if IS_SIMULATED else {"resnet", "bert", "llama", *RECURRENT}


@pytest.mark.parametrize("name", sorted(FAMILIES))
@torch.no_grad()
def test_a_model_family_is_one_graph(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", not (IS_SIMULATED and name in RECURRENT))
    model, backend = build(name).to(device), "inductor" if name in COMPILED else "eager"
    compiled = magpy_nb.compile(model, backend=backend, wait=True)
    calls = WARM_UP if backend == "inductor" else 7  # The last ones replay a CUDA graph.
    for _ in range(calls):
        given = {key: tensor.to(device) for key, tensor in inputs(name).items()}
        got, wanted = (tree_leaves(one(**given)) for one in (compiled, model))
        got, wanted = ([*filter(torch.is_tensor, one)] for one in (got, wanted))
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.graphs, stats.breaks) == (calls - 1, 1, 0), stats._log.breaks
    (graph,) = stats._log.graphs
    assert graph.schedules or device.type == "cpu", graph.schedule_cause


@pytest.mark.parametrize("name", "SGD Adam AdamW Adagrad Adamax NAdam RAdam RMSprop".split())
def test_each_optimisers_default_form_is_in_the_graph(name, device):
    def make(device):
        layer, x = nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device)
        optimiser = getattr(torch.optim, name)(layer.parameters(), lr=0.1)

        def step(call):
            optimiser.zero_grad()
            layer(x).square().mean().backward()
            optimiser.step()
            return layer.weight.detach().clone()

        return step

    Sides(make, device, tolerance=1e-6, backend="eager").run(4)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.breaks) == (2, 0), stats._log.breaks
