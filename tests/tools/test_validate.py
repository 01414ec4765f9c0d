"""`validate`. Most tests call what its subprocess calls, and so start none."""

import argparse
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from versions import needs_script

import magpy_nb
from magpy_nb.backends.cuda.retarget import on_gpu
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.builds import compiler as builds
from magpy_nb.ir.reasons import Origin
from magpy_nb.tools import cli, recordings, validate
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.validate import report
from magpy_nb.tools.validate.checks import Checker
from magpy_nb.tools.validate.messages import Request

PLANTED = Path(__file__).with_name("planted.py")
VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def save(tmp_path):
    """Saves the graph of a function's last call, and returns its recording."""

    def saved(function, *arguments, calls=2, inputs=False, **options):
        magpy_nb.reset()
        compiled = magpy_nb.compile(function, backend="eager", wait=True, **options)
        for _ in range(calls):
            compiled(*arguments)
        words = [str(tmp_path), "--no-code", *["--inputs"] * inputs]
        row = cli.run("save", words, {}).outcome.rows[-1]
        if inputs:
            compiled(*arguments)
        assert magpy_nb.stats().breaks == 0
        return recordings.read(Path(row["file"]))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield saved


def check(recording, *words, backend="eager", **variables):
    parser = argparse.ArgumentParser()
    validate.add_arguments(parser)
    backend = f"{PLANTED}:{backend[1:]}" if backend.startswith(":") else backend
    arguments = parser.parse_args([str(recording.path), "--backend", backend, *words])
    checker = Checker(validate.request_for(arguments, variables))
    try:
        return checker.check(recording, lambda stage: None)
    finally:
        checker.referee.compiler.close()


def training(optimiser=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 5))
    optimiser = optimiser(model.parameters())

    def step(x, y):
        optimiser.zero_grad()
        F.cross_entropy(model(x).tanh(), y).backward()
        optimiser.step()

    return step, torch.randn(16, 6), torch.randint(5, (16,))


def layers(x, w):
    hidden = (x @ w).sin()
    return (hidden.tanh() + hidden).sum(1).exp()


def branching(x, mask):
    return x.cos() if (x * mask).sum() > 0 and (mask + 0 * x).all() else x


def masked(scores, mask):
    return scores.masked_fill(~mask[:, None], -torch.inf).softmax(1)


X, W, LABELS = torch.randn(4, 6), torch.randn(6, 6), torch.tensor([0, 1, 2, 1])
FROZEN_NORM = nn.BatchNorm1d(6).eval().requires_grad_(False)
DEMANDING = {
    "a generator": (lambda x, rng: x * torch.rand(x.shape, generator=rng), X, torch.Generator()),
    "indices": (lambda t, i, j: t[i, j] + F.embedding(i, t).sum(1), X, LABELS, LABELS + 1),
    "classes": (lambda x, y: F.cross_entropy(x, y) + F.one_hot(y, 6), X, LABELS),
    "divisors": (lambda a, b: a // b, torch.arange(90), torch.ones(90, dtype=torch.long)),
    "domains": (lambda a, b: a.log() + b.acos(), X.abs(), X.tanh()),
    "a variance behind an index": (lambda x: FROZEN_NORM(x).argmax(1), X),
    "a factorisation": (lambda a: torch.linalg.cholesky(a), W @ W.T + torch.eye(6)),
    "probabilities": (lambda p: torch.multinomial(p, 2), X.abs()),
    "branches": (branching, X.abs(), torch.ones(4, 6, dtype=torch.bool)),
    "a mask": (masked, torch.randn(40, 3), torch.ones(40, dtype=torch.bool)),
    "sizes from data": (lambda x: x[x > 0].sum(), X),
    "odd layouts": (lambda a, b: a * b, X.t().to(torch.complex64).conj(), X[0, :1].expand(4)),
}


@pytest.mark.parametrize("case", DEMANDING)
def test_inputs_are_found_that_the_graph_takes(case, save):
    finding = check(save(*DEMANDING[case]))
    assert (finding.verdict, finding.checks, finding.inputs) == ("pass", 3, "seeded"), finding
    assert finding.eager_seconds > 0 and finding.compiled_seconds > 0


def test_a_training_step_passes_and_a_wrong_one_is_named(save):
    assert check(save(*training(), calls=4)).checks == 3
    recording = save(*training(torch.optim.RMSprop), calls=4)
    assert ", tanh in " in check(recording, backend=":rough_tanh").first_node
    # Only the backward pass shows this one.
    assert ", backward in " in check(recording, backend=":steep_tanh").first_node


def test_a_wrong_answer_has_its_size_and_its_first_node(save):
    finding = check(save(layers, X, W), backend=":rough_tanh")
    line = layers.__code__.co_firstlineno + 2
    assert finding.verdict == "wrong answer"
    assert finding.first_node.startswith("node 2, tanh in ")
    assert finding.first_node.endswith(f"test_validate.py, line {line}")
    assert f"output 0 is off by {finding.largest_difference:.3g} at" in finding.detail


def test_gradients_count(save):
    finding = check(save(layers, X, W.clone().requires_grad_()), backend=":steep_tanh")
    assert finding.detail.startswith("gradient of input 1") and "2, tanh" in finding.first_node


def test_writes_count(save):
    finding = check(save(lambda x: x.mul_(2).numel(), X.clone()), backend=":lost_write")
    assert finding.detail.startswith("input 0 is off") and "0, mul_" in finding.first_node


def test_a_missing_output_is_not_zeros(save):
    finding = check(save(lambda x: x * 0, X), backend="lazy", lazy=lambda *_: lambda x: [])
    assert (finding.verdict, finding.detail) == ("wrong answer", "output 0 is missing")


def test_indices_reach_the_whole_table(save):
    recording = save(lambda t, i: t.index_select(0, i), torch.randn(100, 3), LABELS)
    assert check(recording, backend=":short_table").verdict == "wrong answer"


def test_symbolic_sizes_are_varied(save):
    recording = save(lambda x: x.sin(), X, dynamic=True)
    finding = check(recording, backend=":wrong_when_longer")
    assert (finding.verdict, finding.checks) == ("wrong answer", 2)
    assert check(recording, backend="aot_eager").verdict == "pass"  # at fixed sizes


def test_the_seed_decides_the_inputs(save):
    recording = save(layers, X, W)
    details = [check(recording, "--seed", s, backend=":rough_tanh").detail for s in "112"]
    assert details[0] == details[1] != details[2]


def test_a_backend_that_raises_and_one_that_refuses(save):
    recording = save(layers, X, W)
    raised, refused = (check(recording, backend=name) for name in (":raising", ":refusing"))
    assert raised.verdict == refused.verdict == "exception"
    assert raised.detail == "while running the compiled code, ArithmeticError: no kernel"
    assert "NotImplementedError: not today" in refused.detail


@needs_script
def test_a_backend_that_declines(save):
    declined = check(save(*training(), calls=3), backend="script")
    assert declined.verdict == "skipped" and "can't trace a backward pass" in declined.detail


def rare(x):
    return x.tanh() if x.sum() == 12345 else x


def test_what_proves_nothing_is_no_pass(save):
    lost = check(save(lambda x: (-1 - x.abs()).sqrt(), X))
    assert lost.verdict == "skipped" and "all NaN" in lost.detail
    unreached = check(save(lambda x: rare(x * 1).add_(x.mul_(1)), torch.tensor([12345.0])))
    assert unreached.verdict == "skipped" and "a branch goes the other way" in unreached.detail


def test_it_says_when_every_graph_was_skipped(save, tmp_path):
    lost = save(lambda x: (-1 - x.abs()).sqrt(), X)
    request = Request(tmp_path)
    skipped, passed = ((lost, check(one)) for one in (lost, save(layers, X, W)))
    outcome = report.outcome(request, [skipped], 0, [])
    assert "so nothing was validated" in outcome.text.splitlines()[-1] and outcome.exit_status == 0
    assert "nothing was validated" not in report.outcome(request, [skipped, passed], 0, []).text


def test_saved_inputs_come_first(save):
    recording = save(lambda x: rare(x * 1).add_(x.mul_(1)), torch.tensor([12345.0]), inputs=True)
    finding = check(recording)
    assert (finding.verdict, finding.checks, finding.inputs) == ("pass", 1, "saved")
    recording.saved_inputs.path.write_bytes(b"1234")
    assert "damaged" in str(check(recording).problem)


def test_a_generator_gives_some_inputs_or_all(save):
    recording = save(layers, X, W)
    run = lambda make: check(recording, "--generator", "make", backend=":rough_tanh", make=make)
    # The two kinds of tanh agree near zero.
    finding = run(lambda specs, seed: [torch.randn(specs[0].shape) * 1e-5, None])
    assert (finding.verdict, finding.inputs) == ("pass", "generator's")
    assert run(lambda specs, seed: None).verdict == "wrong answer"
    assert "input 1 is not a tensor of the shape [6, 6]" in run(lambda *_: [None, X]).detail
    assert "must return None, or a list of 2" in run(lambda *_: X).detail
    assert "the generator raised ZeroDivisionError" in run(lambda *_: 1 / 0).detail


def test_tolerances_and_a_metric(save):
    recording = save(lambda x: x.tanh(), X)
    run = lambda *words, **names: check(recording, *words, backend=":rough_tanh", **names)
    assert run("--atol", "0.25").verdict == run("--rtol", "0.32", "--atol", "0").verdict == "pass"
    assert run("--atol", "0.2").verdict == "wrong answer"
    assert run("--metric", "m", m=lambda want, got: want.sign() == got.sign()).verdict == "pass"
    assert run("--metric", "torch:equal").verdict == "wrong answer"
    assert run("--metric", "torch:dist").detail == "the metric returned Tensor, not a bool"


def test_float64_shows_eagers_own_error(save):
    recording = save(lambda x, w: layers(x.float(), w).to(torch.float32), X, W)
    exactly = "--rtol", "0", "--atol", "0"
    assert check(recording, *exactly).verdict == "pass"
    assert 0 < check(recording, "--baseline", "float64", *exactly).largest_difference < 1e-2
    finding = check(recording, "--baseline", "float64")
    assert (finding.verdict, finding.baseline) == ("pass", "float64")
    assert check(save(F.dropout, X), "--baseline", "float64").baseline == "eager"


def test_a_recording_from_a_gpu_runs_on_the_cpu(save, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    recording = save(lambda x: x.tanh() + torch.rand(6), X)
    recording = replace(recording, graph=on_gpu(recording.graph))
    assert check(recording).detail == "this machine has no cuda:0; try --device cpu"
    assert check(recording, "--device", "cpu").verdict == "pass"
    assert check(recording, "--device", "cpu", backend=":rough_tanh").verdict == "wrong answer"


def test_inductors_training_step_raises_no_alarm(save):
    """The gradient of a bias before a batch norm is all rounding error, and Adam acts on it."""
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
    optimiser = torch.optim.Adam([model[0].bias], 1e-2)

    def step(x):
        model.zero_grad()
        model(x).relu().sum().backward()
        optimiser.step()

    finding = check(save(step, torch.randn(32, 6), calls=3, inputs=True), backend="inductor")
    assert (finding.verdict, finding.checks, finding.inputs) == ("pass", 3, "saved, seeded")
    assert "within what rounding can do" in finding.detail and finding.compile_seconds > 0


def test_a_backward_graph_without_code_is_no_silent_pass(save, monkeypatch):
    recording = save(lambda x: x.sin().exp().tanh(), X.clone().requires_grad_())

    def with_a_backward_that(fails):
        def check_graph(graph):
            if not graph.histories:
                raise fails

        monkeypatch.setattr(builds, "check_graph", check_graph)
        return check(recording, backend="inductor")

    crashed = with_a_backward_that(KeyError("planted"))
    assert crashed.verdict == "exception" and crashed.compile_seconds > 0
    assert crashed.detail == "a backward graph has no code: internal error: KeyError: 'planted'"
    declined = with_a_backward_that(DeclinedError("not today"))
    assert declined.verdict == "pass" and declined.detail.endswith("compile it: not today")
    assert declined.compile_seconds is None  # Its code came from the disk cache.


def test_a_cells_name_is_no_encoding_for_a_script(save):
    recording = save(layers, X, W)
    recording = replace(recording, origin=Origin("coding: notes.py", 1, "f"))
    script = Path(check(recording, backend=":rough_tanh").script).read_bytes()
    assert b"coding: notes.py" in script and compile(script, "script", "exec")


@pytest.mark.parametrize("path", sorted(VERSION_1.glob("*.json")), ids=lambda path: path.name[:8])
def test_recordings_of_version_1_can_be_checked(path):
    finding = check(recordings.read(path))
    assert (finding.verdict, finding.checks) == ("pass", 3), finding


BAD_OPTIONS = {
    "--backend nothing": "--backend: unknown backend 'nothing'",
    "--backend missing.py:f": "missing.py:f: there is no file",
    f"--backend {PLANTED}:not_a_function": "it is int, not a function",
    "--generator make": "make: there is no variable 'make'",
    "--generator locked": "locked: it can't be sent to another process",
    "--metric os:nothing": "os:nothing: it can't be loaded: AttributeError",
    "--metric torch:equal --rtol 1": "give one or the other",
    "--device cuda:99": "this machine has no cuda:99",
}


@pytest.mark.parametrize("words", BAD_OPTIONS, ids=lambda words: words[-20:])
def test_a_bad_option_gets_one_line(words, save):
    lock = threading.Lock()
    with pytest.raises(BadInput, match=BAD_OPTIONS[words]):
        check(save(layers, X, W), *words.split(), locked=lambda: lock)


@pytest.mark.parametrize("words", ["--rtol -1", "--atol nan", "--timeout 0", "--device tpu"])
def test_a_bad_number_is_refused(words, capsys):
    assert cli.main(["validate", "anywhere", *words.split()]) == 2
    assert f"argument {words.split()[0]}: must be" in capsys.readouterr().err


def test_a_crash_and_a_hang_are_named_and_the_rest_go_on(save, tmp_path, capsys):
    functions = (lambda x: x.erf()), (lambda x: x.erfc()), (lambda x: x.sin().tanh().exp())
    crash, hang, wrong, right = (save(one, X).name for one in (*functions, lambda x: x.sin()))
    (tmp_path / "damaged.magpy.json").write_text("{")
    options = "--backend", f"{PLANTED}:dangerous", "--timeout", "5", "--json"
    assert cli.main(["validate", str(tmp_path), *options]) == 2
    printed = capsys.readouterr()
    rows = {row["graph"]: row for row in json.loads(printed.out)["rows"]}
    verdicts = [rows[name]["verdict"] for name in (crash, hang, wrong, right)]
    assert verdicts == ["exception", "exception", "wrong answer", "pass"]
    assert "running the compiled code, the process died: Segmentation" in rows[crash]["detail"]
    assert "running the compiled code, the time limit of 5 s ran out" in rows[hang]["detail"]
    assert "damaged.magpy.json" in printed.err


def test_a_subprocess_that_cannot_load_its_backend_gets_one_line(save, tmp_path):
    save(lambda x: x.sin(), X)
    (tmp_path / "dies.py").write_text("import os\nos._exit(3)")
    causes = {
        "nothing": "unknown backend 'nothing'",
        f"{tmp_path}/dies.py:f": "while loading, the process died: exit status 3",
    }
    for backend, cause in causes.items():
        (problem,) = cli.run("validate", [str(tmp_path), "--backend", backend], {}).outcome.problems
        assert problem.cause.startswith(cause)


def test_the_script_stands_alone_and_reproduces_it(save, tmp_path, tmp_path_factory):
    often, elsewhere = save(layers, X, W, calls=200), tmp_path_factory.mktemp("elsewhere")
    save(lambda x: x.tanh(), X)

    def mine(module, examples):
        for node in module.graph.find_nodes(op="call_method", target="tanh"):
            node.target = os.environ.get("TANH", "sigmoid")
        module.recompile()
        return module

    words = [str(tmp_path), "--backend", "mine", "--top-k", "1", "--scripts", str(elsewhere)]
    outcome = cli.run("validate", words, {"mine": mine}, cli.MAGIC).outcome
    (row,) = outcome.to_frame().itertuples()
    assert (outcome.exit_status, row.graph, row.verdict) == (1, often.name, "wrong answer")
    assert f"python {row.script}" in outcome.text and "--top-k left out 1" in outcome.text

    often.path.unlink()
    for tanh, status, said in (("sigmoid", 1, "wrong answer: output"), ("tanh", 0, "pass")):
        root = str(Path(magpy_nb.__file__).parents[1])
        environment = os.environ | {"TANH": tanh, "PYTHONPATH": root}
        ran = subprocess.run([sys.executable, row.script], env=environment, capture_output=True)
        assert ran.returncode == status and ran.stdout.decode().startswith(said), ran.stderr
