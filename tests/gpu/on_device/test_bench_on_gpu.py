"""`bench` with CUDA tensors: its timers, its dump, and the configurations of Triton kernels."""

import json
from unittest import mock

import pytest
import torch

for needed in ("cloudpickle", "pandas", "yaml"):
    pytest.importorskip(needed)

from tools.benching import column, files_in, run  # noqa: E402

from magpy_nb.tools.bench import timers  # noqa: E402

SOURCE = """
def wave(x):
    return x.sin() * 2

def waiting(x):
    return x * x.sum().item()
"""


@pytest.fixture(autouse=True)
def stream_kept(gpu):
    """Sides that share this process leave their streams in any order."""
    with torch.cuda.stream(torch.cuda.current_stream(gpu)):
        yield


def text(gpu, target, ours="{backend: eager}"):
    sides = f"sides: {{eager: , magpy: {ours}}}"
    return f"{sides}\ndevice: '{gpu}'\ncases: code.py:{target}\nshapes: 8x64"


@pytest.mark.parametrize(
    ("target", "more", "timer", "fallback"),
    [
        ("wave", "", "cuda graph", None),
        ("wave", "backward: true", "cuda graph", None),
        ("wave", "timer: events", "events", None),
        ("waiting", "", "events", "eager waits for the device; magpy waits for the device"),
    ],
)
def test_timers(target, more, timer, fallback, gpu, tmp_path):
    outcome = run(tmp_path, f"{text(gpu, target)}\n{more}", source=SOURCE)
    assert outcome.exit_status == 0, outcome
    assert (column(outcome, "timer"), column(outcome, "fallback")) == ([timer] * 2, [fallback] * 2)
    assert outcome.rows[1]["ran_as"] == ("partly compiled" if target == "waiting" else "compiled")
    assert ("Fell back to events" in outcome.text) == bool(fallback)


def test_a_side_with_cuda_graphs_replays_them(gpu, tmp_path, replays):
    before, ours = len(replays), "{backend: eager, cuda_graphs: true}"
    source = "def waves(x):\n    return x.sin().cos().exp() * 2"
    outcome = run(tmp_path, text(gpu, "waves", ours), source=source)
    assert column(outcome, "fallback") == ["magpy replays CUDA graphs of its own"] * 2, outcome
    assert len(replays) > before


def test_one_failed_recording_puts_all_sides_on_events(gpu, tmp_path, monkeypatch):
    record = mock.Mock(side_effect=[mock.Mock(), RuntimeError("not permitted")])
    monkeypatch.setitem(timers.TIMERS, timers.CUDA_GRAPH, record)
    outcome = run(tmp_path, text(gpu, "wave"), source=SOURCE)
    assert (outcome.exit_status, column(outcome, "timer")) == (0, ["events"] * 2)
    assert "Fell back to events: magpy can't be recorded: RuntimeError: not per" in outcome.text


def test_a_kernel_runs_with_its_recorded_configuration(gpu, tmp_path):
    path, file = tmp_path / "tuning.json", text(gpu, "wave", ours="{}")
    first = run(tmp_path, file, "--record-tuning", path, source=SOURCE)
    assert column(first, "ran_as") == ["eager", "compiled"], first
    assert (column(first, "timer"), column(first, "choices_tuned")) == (["cuda graph"] * 2, [0, 1])

    recording = json.loads(path.read_text())
    (configuration,) = recording["choices"].values()
    configuration["XBLOCK"] //= 4
    path.write_text(json.dumps(recording))
    again = run(tmp_path, file, "--replay-tuning", path, "--dump", tmp_path / "out", source=SOURCE)
    assert (again.exit_status, column(again, "choices_replayed")) == (0, [0, 1]), again
    folder = tmp_path / "out/wave/8x64/magpy"
    name = "triton_poi_fused_mul_sin_0"
    assert {"graph_0/call.py", f"graph_0/{name}.py"} <= set(files_in(folder))
    assert json.loads((folder / f"launched/00_{name}.json").read_text()) == configuration
