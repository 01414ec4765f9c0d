"""Code under `torch.set_default_device("cuda")`."""

import pytest
import torch
from capture.default_devices import by_default, training_step
from gpu.comparing import WARM_UP
from harness import Pair, check, counts, define

import magpy_nb

STEP = training_step("nn.GELU(), nn.Dropout()", "lr=0.1, momentum=0.9")


@pytest.fixture(autouse=True)
def on_the_gpu(gpu):
    with by_default("cuda"):
        yield


@pytest.mark.parametrize("wait", [True, False])
def test_a_training_step_is_one_graph(wait):
    Pair(STEP, wait=wait).run(WARM_UP)
    stats = magpy_nb.stats()
    assert stats.hits >= (WARM_UP - 2 if wait else 3) and not stats.breaks
    assert not wait or stats._log.graphs[-1].schedules == 1


def test_inductor_compiles_such_a_step():
    def losses(wrap):
        torch.manual_seed(0)
        step = wrap(define(STEP)["run"])
        return [step() for _ in range(WARM_UP)]

    assert losses(magpy_nb.compile(wait=True)) == pytest.approx(losses(lambda f: f), abs=1e-4)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.compiles, stats.breaks) == (WARM_UP - 2, 2, 0)


@pytest.mark.parametrize(
    "made",
    [
        "torch.arange(3), torch.eye(2, device=None), torch.ones(2, device='cpu')",
        "torch.tensor([1.5, 2]), torch.tensor(len(x)), torch.as_tensor(on_cpu)",
        "torch.tensor(array), torch.as_tensor(array), torch.from_numpy(array) * 2",
        "torch.tensor(np.arange(3)), torch.zeros_like(on_cpu), torch.randint(9, (3,))",
    ],
)
def test_each_constructor_gets_eagers_device(made):
    check(f"""
        import numpy as np
        on_cpu, array = torch.ones(2, device="cpu"), np.ones(2)
        def run(): return [(one, one.device) for one in (x * 2, {made})]
    """)


def test_a_record_is_for_its_default_device():
    pair = Pair("def run(): return torch.ones(2).device, torch.as_tensor(x * 2).device").run(2)
    for default in "cpu", None, "cuda":
        torch.set_default_device(default)
        pair.run(2)
    pair.expect(hits=5, graphs=3)


def test_what_a_hook_constructs_is_on_the_cpu_as_in_eager():
    pair = Pair("""
        w, seen = torch.ones(4, requires_grad=True), []
        w.register_hook(lambda _: seen.append(torch.ones(1).device.type))
        def run():
            (w * x).sum().backward()
            return torch.ones(1).device
    """).run(4)
    assert pair.jitted.names["seen"] == ["cpu"] * 4 and counts()["hits"] == 3


def test_a_mode_that_is_disabled_moves_nothing():
    step = magpy_nb.compile(lambda: torch.ones(2) * 2, backend="eager", wait=True)
    assert step().is_cuda and step().is_cuda
    with torch._C.DisableTorchFunction():
        assert all(step().is_cpu for _ in range(3))
    assert counts()["hits"] == 1
