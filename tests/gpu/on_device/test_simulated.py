"""What only the simulator can see, or cause."""

import os
import sys

import pytest
import torch
from compiler.stand_ins import eventually
from gpu.comparing import Sides

import magpy_nb
from magpy_nb.builds import client
from magpy_nb.runtime.session import session

kernels = sys.modules.get("simulated_kernels")
pytestmark = pytest.mark.skipif(kernels is None, reason="needs the simulator")


def scaling(device):
    x = torch.randn(4, 4).to(device)
    return lambda call: (x @ x * (call / 3)).clamp(max=call + 0.5) + x.long() * call


def test_floats_and_integers_that_change_arrive_in_one_copy(gpu):
    side = Sides(scaling, gpu).run(4).expect(hits=2, compiles=2).jitted
    assert len(session.graphs.distinct()[-1].graph.numbers) == 2
    kernels.events.clear()
    side.step(4)
    assert kernels.events["upload"] == 1 and kernels.events["triton"]

    magpy_nb.reset()  # Both graphs now come from disk.
    Sides(scaling, gpu).run(4).expect(hits=2, compiles=0)


def test_all_work_goes_on_the_current_stream(gpu):
    side, stream = Sides(scaling, gpu).run(3).jitted, torch.cuda.Stream(gpu)
    kernels.streams.clear()
    with torch.cuda.stream(stream):
        side.step(3)
    assert kernels.streams == {stream.cuda_stream}
    assert magpy_nb.stats().hits == 2


def test_a_worker_without_gpu_memory_says_so(gpu, monkeypatch):
    session.close()
    monkeypatch.setenv("SIMULATED_MEMORY_OWNER", str(os.getpid()))
    try:
        Sides(scaling, gpu).run(4)
    finally:
        session.close()
    stats = magpy_nb.stats()
    assert (stats.hits, stats.compiles) == (2, 0)
    assert set(stats.to_frame("graphs")["reason"]) == {"the compile worker got no GPU memory"}


def test_an_idle_worker_exits_and_the_next_graph_gets_another(gpu, monkeypatch, tmp_path):
    script, source = tmp_path / "worker.py", client.WORKER_SCRIPT.read_text()
    script.write_text(source.replace("patience = IDLE_SECONDS_ON_A_GPU", "patience = 0.1"))
    monkeypatch.setattr(client, "WORKER_SCRIPT", script)
    session.close()
    try:
        for compiles, size in enumerate((3, 4), 1):
            step = magpy_nb.compile(lambda x: x.sin() * 2, wait=True, dynamic=False)
            step(torch.rand(size).to(gpu))
            worker = session.graphs.compiler._threads.worker._process
            eventually(lambda: not worker.is_running)
            assert magpy_nb.stats().compiles == compiles
    finally:
        session.close()
    assert not magpy_nb.stats().to_frame("graphs")["retries"].any()
