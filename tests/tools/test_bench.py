"""`bench`, from a file to its table."""

import contextlib
import io
import json
import random
import runpy
import sys
import types

import pytest
import torch
from tools.benching import column, files_in, run

import magpy_nb
from magpy_nb.backends import run_log
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.builds import compiler as builds
from magpy_nb.tools import cli
from magpy_nb.tools.bench import measurement, timers
from magpy_nb.tools.bench.agreement import compare
from magpy_nb.tools.bench.plan import Case
from magpy_nb.tools.bench.tuning import Tuning, read_choices, write_choices
from magpy_nb.tools.bench.workload import without_jit
from magpy_nb.torch_compat import tuning_hooks

SOURCE = """
def wave(x):
    return x.sin() * 2

def product(a, b):
    return a @ b

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.example_inputs = torch.ones(5, width).cumsum(0)

    def forward(self, x):
        return {"y": self.layers(x)}

def cosine_for_sine(module, inputs):
    for node in module.graph.find_nodes(op="call_method", target="sin"):
        node.target = "cos"
    module.recompile()
    return module

def declining(module, inputs):
    raise NotImplementedError("not today")
"""
SIDES = "sides: {eager: , magpy: {backend: eager}}\n"


def test_a_clean_run(tmp_path):
    text = f"""{SIDES}cases:
  - {{target: code.py:Net, init: [4], backward: true, dtypes: [float32, float64]}}
  - {{target: code.py:Net, init: {{width: 4}}, shapes: [2x4, [7, 4]]}}
"""
    outcome = run(tmp_path, text, source=SOURCE)
    assert outcome.exit_status == 0, outcome
    assert column(outcome, "shapes")[::2] == ["5x4", "5x4", "2x4", "7x4"]
    assert column(outcome, "ran_as") == ["eager", "compiled"] * 4
    assert column(outcome, "largest_difference") == [None, 0.0] * 4
    assert "Net 5x4 float64 on cpu: 3 rounds of 1 call, timer: clock" in outcome.text
    assert json.loads(outcome.to_json())["rows"][1]["baseline"] == "eager"


def test_sides_take_turns_and_a_ratio_is_taken_within_each_round(tmp_path, monkeypatch):
    # Two calibrations, then the rounds: eager first, magpy first, and magpy first again.
    times = iter([1, 1, 1, 1, 8, 4, 10, 30, 1, 6])
    monkeypatch.setattr(timers, "take_turn", lambda timer, calls: next(times))
    outcome = run(tmp_path, f"{SIDES}cases: code.py:wave\nshapes: 4", source=SOURCE)
    eager, ours = outcome.rows
    assert (eager["seconds"], ours["seconds"]) == (8, 4)
    assert [ours[f"speed_up{end}"] for end in ("_low", "", "_high")] == [2.5, 3, 4.5]
    assert "3.00x     2.50 to 4.50" in outcome.text and "differ widely" in outcome.text
    assert len({tuple(order) for order in measurement.turns("abc", 6)}) == 6


def test_the_seed_fixes_inputs_and_weights(tmp_path):
    def differences(seed):
        sides = "sides: {eager: , magpy: {backend: code.py:cosine_for_sine}}"
        source = SOURCE + "weight = torch.randn(4)\nf = lambda x: wave(x * weight)"
        text = f"{sides}\ncases: code.py:f\nshapes: 4\nseed: {seed}"
        return run(tmp_path, text, source=source).rows[1]["largest_difference"]

    assert differences(1) == differences(1) != differences(2)


def test_settings_reach_the_target_and_end_with_the_case(tmp_path):
    source = """
        class Strict(nn.Module):
            def forward(self, ids, mask, scale):
                assert not self.training and torch.get_num_threads() == 3 and scale == 0.1
                assert (ids.dtype, ids.unique().tolist()) == (torch.int64, [5, 6])
                assert mask.dtype == torch.bool and not torch.is_grad_enabled()
    """
    text = f"""{SIDES}cases:
      target: code.py:Strict
      shapes: {{ids: {{shape: 99, dtype: long, low: 5, high: 7}}, mask: {{shape: 2, dtype: bool}}}}
      kwargs: {{scale: 1e-1}}
      train: false
      threads: 3
    """
    threads = torch.get_num_threads()
    outcome = run(tmp_path, text, source=source)
    assert outcome.exit_status == 0 and torch.get_num_threads() == threads, outcome


def test_a_miscompiling_backend_is_found(tmp_path):
    sides = "sides: {eager: , bad: {use: magpy, backend: code.py:cosine_for_sine}}"
    outcome = run(tmp_path, f"{sides}\ncases: code.py:wave\nshapes: 2x3", source=SOURCE)
    assert (outcome.exit_status, column(outcome, "status")) == (1, ["ok", "disagrees"])
    assert "bad: against eager, result[" in outcome.text and "6 of 6 values differ" in outcome.text


@pytest.mark.parametrize(
    ("spoil", "backward", "found"),
    [
        ("xs[0].add_(1), module(*xs)", False, "input 0 after the call is on one side only"),
        ("0, tuple(2 * y - y.detach() for y in module(*xs))", True, "gradient of input 0["),
    ],
)
def test_writes_and_gradients_count(spoil, backward, found, tmp_path):
    source = f"""
        f = lambda x: x * 0 + 1 if not x.requires_grad else x * 3
        backend = lambda module, inputs: lambda *xs: ({spoil})[1]
    """
    sides = "sides: {eager: , torch.compile: {backend: code.py:backend}}"
    text = f"{sides}\ncases: code.py:f\nshapes: 4\nbackward: {backward}"
    outcome = run(tmp_path, text, source=source)
    assert outcome.exit_status == 1 and found in outcome.text, outcome


@pytest.mark.parametrize(
    ("body", "backend", "ran_as", "note"),
    [
        ("x.sin()", "code.py:declining", "uncompiled", "not today"),
        ("x", "eager", "plain Python", "no tensor work"),
        ("(y := x.sin(), os.getcwd(), y.cos())[2]", "eager", "partly compiled", "1 break; at line"),
    ],
)
def test_a_side_that_is_not_compiled_says_so(body, backend, ran_as, note, tmp_path):
    text = f"sides: {{eager: , magpy: {{backend: '{backend}'}}}}\ncases: code.py:f\nshapes: 4"
    outcome = run(tmp_path, text, source=f"{SOURCE}\nf = lambda x: {body}")
    assert (outcome.exit_status, outcome.rows[1]["ran_as"]) == (0, ran_as)
    assert note in outcome.text


def test_a_side_that_raises_is_found_and_the_next_is_the_baseline(tmp_path):
    source = """
        is_first = not os.path.exists(__file__ + "~")
        open(__file__ + "~", "w").close()
        def f(x):
            if is_first:
                raise NotImplementedError("not today")
    """
    text = "sides: {first: eager, eager: , magpy: {backend: eager}}\ncases: code.py:f\nshapes: 4"
    outcome = run(tmp_path, text, source=source)
    assert (outcome.exit_status, column(outcome, "status")) == (1, ["failed", "ok", "ok"])
    assert outcome.rows[0]["notes"] == ["NotImplementedError: not today"]
    assert outcome.rows[2]["baseline"] == "eager"


def mismatch():
    """How torch's message starts differs between versions."""
    with pytest.raises(RuntimeError) as raised:
        torch.ones(2, 3) @ torch.ones(2, 3)
    return str(raised.value).partition(" and ")[0]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (
            "{target: code.py:product, shapes: [[2x3, 2x3]]}",
            f"fails on 2x3,2x3: RuntimeError: {mismatch()}",
        ),
        ("{target: code.py:product, shapes: 2x3}", "can't take 2x3: TypeError: missing a required"),
        (
            "{target: code.py:Net, shapes: 2x3}",
            "can't be set up: TypeError: Net.__init__() missing",
        ),
        ("{target: code.py:wave}", "give `shapes`, since code.py:wave has no `example_inputs`"),
        ("{target: code.py:wav, shapes: 2}", "has no attribute 'wav'"),
        ("{target: os:sep, shapes: 2}", "gives a str, no function"),
        ("{target: code.py:wave, shapes: 2, device: 'cuda:99'}", "has no device cuda:99"),
        ("{target: code.py:wave, shapes: 2, dtypes: int64, backward: true}", "`backward` needs"),
        ("{target: code.py:wave, shapes: 2y}", "expected a shape"),
        ("{target: unpicklable, shapes: 2}", "unpicklable: it can't be sent to another process"),
    ],
)
def test_a_bad_case_gets_one_line_and_the_next_runs(case, cause, tmp_path):
    text = f"{SIDES}cases:\n- {case}\n- {{target: code.py:wave, shapes: 2}}"
    outcome = run(tmp_path, text, source=SOURCE, variables={"unpicklable": (x for x in ())})
    (problem,) = map(str, outcome.problems)
    assert problem.startswith(f"{tmp_path / 'bench.yaml'}: line 3: ") and cause in problem
    assert outcome.exit_status == 2 and column(outcome, "status")[-3:] == ["bad input", "ok", "ok"]


def test_an_unknown_backend_is_bad_input(tmp_path):
    text = "sides:\n  eager:\n  magpy: {backend: indcutor}\ncases: code.py:wave\nshapes: [2x2, 3x3]"
    (problem,) = run(tmp_path, text, source=SOURCE).problems
    assert "line 3: side magpy: ValueError: unknown backend 'indcutor'" in str(problem)


def test_a_notebook_is_left_as_it_was_even_by_sides_that_crash(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    fast = magpy_nb.compile(model, backend="eager")
    fast(torch.ones(2, 4))
    variables = {"fast": fast, "crash": lambda module, inputs: __import__("os")._exit(7)}

    def state():
        weights = {name: one.tolist() for name, one in model.state_dict().items()}
        return weights, magpy_nb.stats(), torch.get_rng_state().tolist(), random.getstate()

    before = state()
    text = """
        sides: {eager: , doomed: {use: magpy, backend: crash}}
        cases:
          - {target: fast, shapes: 8x4, dtypes: float64, backward: true}
          - {target: code.py:idle, shapes: 2}
    """
    source = "idle = lambda x: x"
    outcome = run(tmp_path, text, source=source, variables=variables, in_process=False)
    assert (outcome.exit_status, column(outcome, "status")) == (1, ["ok", "failed", "ok", "ok"])
    assert column(outcome, "notes")[:2] == [[], ["its process ended: exit status 7"]]
    assert state() == before and model[0].weight.dtype == torch.float32


def test_a_side_that_runs_out_of_time_is_ended(tmp_path):
    text = f"{SIDES}cases: code.py:f\nshapes: 2\ntimeout: 1"
    outcome = run(tmp_path, text, source="f = lambda x: time.sleep(600)", in_process=False)
    assert column(outcome, "notes") == [["it took over 1 s; `timeout` sets that"]] * 2
    assert outcome.exit_status == 1


def test_a_compiled_target_is_unwrapped():
    def function(x):
        return x

    module = torch.nn.ReLU()
    for wrap in (magpy_nb.compile, torch.compile):
        assert without_jit(wrap(function, backend="eager")) is function
        assert without_jit(wrap(module, backend="eager")) is module
    decorated = torch.no_grad()(function)
    assert without_jit(decorated) is decorated


@pytest.mark.parametrize(
    ("want", "got", "tolerances", "complaint"),
    [
        ([1.0, float("nan")], [1.00001, float("nan")], {}, ""),
        ([1.0, 2.0], [1.0, float("nan")], {}, "y[1] is nan, not 2"),
        ([1e-9, 2e-9], [1e-9, 3e-9], {}, "y[1] is 3e-09, not 2e-09"),
        ([-1e30, -1e30, 1.0, 1.0], [-1e30, -1e30, 1.0, 1.1], {}, "y[3] is 1.1, not 1"),
        ([1.0], [1.1], {"rtol": 0.2, "atol": 0}, ""),
        ([1.0], [1.00001], {"rtol": 0, "atol": 0}, "y[0] is 1.00001, not 1"),
        ([1], [1.0], {}, "y is float32[1], not int64[1]"),
        ([1.0], [[1.0]], {}, "y is float32[1, 1], not float32[1]"),
    ],
)
def test_what_counts_as_the_same(want, got, tolerances, complaint):
    case = Case("f", "f", **tolerances)
    found = compare({"y": torch.tensor(want)}, {"y": torch.tensor(got)}, case).complaint
    assert found.partition(" (")[0] == complaint


def test_a_dump_has_the_code_that_ran_for_each_shape(tmp_path):
    text = """
        sides: {eager: , torch.compile: {backend: eager}, a/b: magpy}
        cases: {target: code.py:wave, name: ..}
        shapes: [3x7, 3x7]
        dtypes: float64
    """
    outcome = run(tmp_path, text, "--dump", tmp_path / "out", source=SOURCE)
    assert column(outcome, "ran_as") == ["eager", "compiled", "compiled"] * 2, outcome.text
    folder = tmp_path / "out/_/3x7-float64"
    assert files_in(folder) == [
        *(f"a_b{n}/graph_0/{name}" for n in ("-2", "") for name in ("call.py", "kernel_0.cpp")),
        *(f"torch.compile{n}/graph_0/captured.py" for n in ("-2", "")),
    ]
    kernel = (folder / "a_b/graph_0/kernel_0.cpp").read_text()
    assert "sin" in kernel and "double" in kernel and "21" in kernel
    (problem,) = run(tmp_path, text, "--dump", tmp_path / "out").problems
    assert "it is not empty" in problem.cause


@pytest.mark.parametrize("has_code", [False, True])
def test_a_backward_graph_is_either_dumped_or_said_to_be_uncompiled(
    has_code, tmp_path, monkeypatch
):
    def check_graph(graph):
        if not (graph.histories or has_code):
            raise DeclinedError("not today")

    monkeypatch.setattr(builds, "check_graph", check_graph)
    text = "sides: [eager, magpy]\ncases: code.py:f\nshapes: 4\nbackward: true"
    source = "f = lambda x: x.sin().exp().tanh().cos().sigmoid()"
    outcome = run(tmp_path, text, "--dump", tmp_path / "out", source=source)
    calls = [name for name in files_in(tmp_path / "out") if name.endswith("call.py")]
    is_uncompiled = "magpy: 1 backward graph ran uncompiled" in outcome.text
    # Code that there is may still lose to the uncompiled graph.
    assert is_uncompiled or has_code, outcome.text
    assert len(calls) == (1 if is_uncompiled else 2) and not run_log.open_logs
    assert outcome.rows[1]["ran_as"] == ("partly compiled" if is_uncompiled else "compiled")


def test_an_algorithm_is_recorded_and_replayed(tmp_path):
    from torch._inductor import select_algorithm

    class Choice(types.SimpleNamespace):
        __hash__ = object.__hash__

        def hash_key(self):
            return self.name

    def choose(tuning, **seconds):
        choices = [Choice(name=name, description="BLOCK=1") for name in seconds]
        with (
            torch._inductor.config.patch(autotune_local_cache=False),
            tuning_hooks.choosing_algorithms(tuning),
        ):
            timings = select_algorithm.AlgorithmSelectorCache().lookup(
                choices, "mm", "[8, 8]", lambda given: {one: seconds[one.name] for one in given}
            )
        return min(timings, key=timings.get).name

    first = Tuning({})
    assert choose(first, blas=2, template_1=1) == "template_1"
    write_choices(tmp_path / "tuning.json", first.new)
    again, other = (Tuning(read_choices(tmp_path / "tuning.json")) for _ in range(2))
    assert choose(again, blas=1, template_8=2) == "template_8"
    assert (again.replayed, again.new) == ({"mm [8, 8]"}, {})
    assert choose(other, blas=1, third=2) == "blas" and other.unavailable == {"mm [8, 8]"}


@pytest.mark.parametrize("flag", ["--replay-tuning", "--record-tuning"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "it is damaged, or not JSON"),
        ("[" * 5000, "it is damaged, or not JSON"),
        ("[]", "--record-tuning did not write this"),
        ('{"format": "magpy_nb tuning", "version": 2}', "its version is not 1"),
        ('{"format": "magpy_nb tuning", "version": 1, "choices": {"a": 1}}', "its choices are"),
    ],
    ids=["cut", "nested", "other", "newer", "choices"],
)
def test_a_bad_tuning_file_is_refused_and_kept(flag, content, cause, tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(content)
    (problem,) = run(tmp_path, f"{SIDES}cases: f", flag, path).problems
    assert str(problem).startswith(f"{path}: {cause}") and path.read_text() == content


def test_choices_are_kept_if_nothing_ran(tmp_path):
    write_choices(path := tmp_path / "tuning.json", {"mm": "blas"})
    assert run(tmp_path, f"{SIDES}cases: absent", "--record-tuning", path).exit_status == 2
    assert read_choices(path) == {"mm": "blas"}


def test_a_tuning_file_that_cannot_be_looked_at_gets_one_line(tmp_path):
    text, path = f"{SIDES}cases: code.py:wave\nshapes: 4", tmp_path / ("a" * 300)
    (problem,) = run(tmp_path, text, "--record-tuning", path, source=SOURCE).problems
    assert problem.cause.endswith("name too long")


def test_agreeing_on_nothing_but_nan_is_said(tmp_path):
    source = "f = lambda x: (x.sin(), (-1 - x.abs()).sqrt())"
    outcome = run(tmp_path, f"{SIDES}cases: code.py:f\nshapes: 4", source=source)
    assert "eager: result[1] is all NaN, so agreeing with it proves nothing" in outcome.text


def test_python_floats_are_compared_at_their_own_range():
    assert compare({"result": 1e300}, {"result": 2e300}, Case("f", "f")).complaint
    assert compare({"result": 1e-60}, {"result": 2e-60}, Case("f", "f")).complaint
    assert not compare({"result": 0.5}, {"result": 0.5000001}, Case("f", "f")).complaint


def test_the_command_line(tmp_path, capsys):
    assert cli.main(["bench", "--help"]) == 0
    assert "--replay-tuning" in capsys.readouterr().out
    assert cli.main(["bench", str(tmp_path / "absent.yaml")]) == 2
    cause = "it can't be read: no such file or directory"
    assert capsys.readouterr().err == f"{tmp_path / 'absent.yaml'}: {cause}\n"
    (problem,) = run(tmp_path, f"{SIDES}cases: f", "--dump", "--dump-target", "cpu").problems
    assert "such as sm_90" in problem.cause


def test_a_name_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    path = tmp_path / "bench.yaml"
    path.write_text(f"{SIDES}cases: {{name: Café, target: f, shapes: 2y}}", encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["magpy_nb", "bench", str(path)])
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        with pytest.raises(SystemExit, match="2"):
            runpy.run_module("magpy_nb", run_name="__main__")
    assert b"Caf\\xe9" in terminal.buffer.getvalue()
