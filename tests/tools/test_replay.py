"""Replay finds a changed pass, and nothing where nothing has changed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tools import saving

import magpy_nb
from magpy_nb.backends.parts import Part
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.reasons import Origin
from magpy_nb.tools import cli, generating, recordings, replay
from magpy_nb.tools.recordings import Recording, Settings

PROGRAMS = {
    "norms": "def norms():\n return torch._foreach_norm([x, x * 2])\nrun = norms",
    "history": "w = torch.ones(4, requires_grad=True)\n"
    "def history():\n return ((w * x).sin().exp() + 1).log().cos().sum()\nrun = history",
    "declined": "def declined():\n return x.as_strided((2,), (2,)) + 1\nrun = declined",
}
CHANGED_PASS = """
def _norms(tensors, order, dtype):
    return [tensor.abs().sum() for tensor in tensors]

# Inductor has state like this. It must not pass from one recording to the next.
_met, _unroll_norms = set(), unroll_norms
def unroll_norms(graph):
    _met.update(name for name in ("aten.sin", "aten._foreach_norm") if name in str(graph))
    assert len(_met) < 2
    _unroll_norms(graph)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name, source in PROGRAMS.items():
        saving.captured(source, dynamic=name == "history")
    outcome = saving.tool("save", folder, "--jobs", 1)
    magpy_nb.reset()
    assert outcome.exit_status == 0, outcome.text
    return folder


def by_function(rows):
    return {row["origin"].rpartition(" ")[2]: row for row in rows}


def test_the_code_is_saved_with_its_backward_pass_or_else_the_reason(saved):
    found = {one.origin.function: one for one in recordings.read_folder(saved)}
    assert {"kernel_0", "call"} <= {part.name for part in found["norms"].code}
    assert "unroll norms" in dict(found["norms"].passes)
    assert "backward 0: kernel_0" in [part.name for part in found["history"].code]
    assert "as_strided addresses" in found["declined"].no_code


def test_unchanged_code_gives_no_diff(saved, tmp_path):
    # In the opposite order, so that nothing may depend on what a process has lowered before.
    for recording in recordings.read_folder(saved):
        place = list(PROGRAMS)[::-1].index(recording.origin.function)
        shutil.copy(recording.path, tmp_path / f"{place}.magpy.json")
    outcome = saving.tool("replay", tmp_path, "--assert-same", "--jobs", 1)
    assert (outcome.text, outcome.exit_status) == ("3 graphs: 3 same, 0 changed", 0)


def test_a_changed_pass_is_caught_and_named(saved, tmp_path):
    package = shutil.copytree(Path(magpy_nb.__file__).parent, tmp_path / "magpy_nb")
    with (package / "backends/inductor/passes/norms.py").open("a") as file:
        file.write(CHANGED_PASS)
    process = subprocess.run(
        [sys.executable, "-m", "magpy_nb", "replay", saved, "--assert-same", "--json", "--jobs=1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (1, "")
    rows = by_function(json.loads(process.stdout)["rows"])
    results = {name: row["result"] for name, row in rows.items()}
    assert results == {"norms": "changed", "history": "same", "declined": "same"}
    assert rows["norms"]["first_pass"] == "unroll norms"
    diff = rows["norms"]["diff"].splitlines()
    assert any(line[0] == "-" and "sqrt" in line for line in diff)
    assert any(line[0] == "+" and "abs" in line for line in diff)


def numbered(number, **changes):
    graph = Graph((), (Node(Op("torch", "zeros"), (number,), {}, False),), (), ())
    code = (Part("call", "python", "\n".join(f"line {at}" for at in range(200))),)
    recording = Recording(graph, graph.key, Origin("In[7]", number, "step"), "y = f(x)", code=code)
    return replace(recording, **changes)


def test_a_graph_that_takes_too_long_fails_alone(tmp_path):
    calls = {"add": (5, 5), "pow": (Ref(0), 10**10), "neg": (Ref(1),)}
    nodes = (Node(Op("operator", name), args, {}, False) for name, args in calls.items())
    graph = Graph((), tuple(nodes), (), ())
    written = recordings.write(numbered(0, graph=graph, key=graph.key), tmp_path)
    written.path.rename(tmp_path / "0.magpy.json")
    declined = replace(numbered(1).graph, overlapping=True)
    recordings.write(Recording(declined, declined.key, Origin("", 1, ""), no_code="no"), tmp_path)
    outcome = saving.tool("replay", tmp_path, "--timeout", 1, "--jobs", 1)
    assert [row["result"] for row in outcome.rows] == ["failed", "same"]
    assert "took over 1 s" in outcome.text and outcome.exit_status == 1


# The rest is about the report. A function stands in for the processes that generate code.


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    def run(saved, today, *words):
        for recording in saved:
            recordings.write(recording, tmp_path)
        monkeypatch.setattr(generating.Generators, "_lower", lambda self, old: today(old))
        return saving.tool("replay", tmp_path, *words)

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    return run


def edited(before, after):
    def today(recording):
        (part,) = recording.code
        return replace(recording, code=(part._replace(text=part.text.replace(before, after)),))

    return today


def test_a_diff_has_its_origin_and_fails_only_if_asked(replayed, monkeypatch):
    recording, today = numbered(3), edited("line 150", "line \x1b[2J")
    outcome = replayed([recording], today)
    assert outcome.text.splitlines()[:2] == [
        f"changed: graph {recording.name} at In[7], line 3, in step",
        "  y = f(x)",
    ]
    assert "@@ call\n line 148\n line 149\n-line 150\n+line \\x1b[2J\n line 151" in outcome.text
    assert (outcome.exit_status, outcome.failure) == (0, None)
    monkeypatch.setenv("FORCE_COLOR", "1")
    outcome = replayed([], today, "--assert-same")
    assert "\x1b[31m-line 150\x1b[0m\n\x1b[32m+line" in outcome.text
    assert outcome.exit_status == 1 and "1 changed" in outcome.failure


def test_a_long_diff_is_shortened_but_the_row_has_it_all(replayed):
    today = edited("line", "x" * 500)
    outcome = replayed([numbered(1)], today)
    assert len(outcome.text.splitlines()) < 70 and "341 more (+200 -200 in all)" in outcome.text
    assert len(outcome.rows[0]["diff"].splitlines()) == 401
    assert max(map(len, replayed([], today, "--max-lines", 300).text.splitlines())) == 200
    assert replayed([], today, "--max-lines", 0).text.count("x" * 500) == 200


@pytest.mark.parametrize(("words", "changed"), [((), 5), (("50%",), 11), (("0",), 3), (("1",), 20)])
def test_it_stops_early_past_a_share_of_changed_graphs(replayed, words, changed):
    words = ("--max-changed", *words) if words else ()
    outcome = replayed(map(numbered, range(20)), edited("line 9\n", ""), *words)
    results = [row["result"] for row in outcome.rows]
    assert results == ["changed"] * changed + ["not run"] * (20 - changed)
    assert ("Stopped early" in outcome.text) == (changed < 20)


def test_a_bad_file_is_one_line_and_the_others_are_replayed(replayed, tmp_path, capsys):
    (bad := tmp_path / "bad.magpy.json").write_text("{}")
    replayed([numbered(1), numbered(2)], lambda same: same)
    assert cli.main(["replay", str(tmp_path)]) == 2
    printed = capsys.readouterr()
    assert printed.out == "2 graphs: 2 same, 0 changed; 1 file could not be read\n"
    assert printed.err == f"{bad}: it is not a recording of magpy_nb\n"


def test_what_was_not_compared_does_not_pass_for_the_same(replayed):
    outcome = replayed([numbered(1, code=())], None, "--assert-same")
    assert outcome.rows[0]["result"] == "skipped" and outcome.exit_status == 1


def test_a_graph_that_no_longer_compiles_has_changed(replayed):
    outcome = replayed([numbered(1)], lambda old: replace(old, code=(), no_code="it can't"))
    assert outcome.rows[0]["result"] == "changed" and "now has no code: it can't" in outcome.text


def test_another_torch_is_mentioned(replayed):
    outcome = replayed([numbered(1, environment={"torch": "1.0"})], edited("line 9\n", ""))
    assert "The code was saved with torch 1.0 (now 2." in outcome.text


def test_saving_without_code_keeps_the_earlier_code(tmp_path):
    first = numbered(1, settings=Settings(target="sm_80"))
    for recording in (first, numbered(1, code=(), runs=5)):
        recordings.write(recording, tmp_path)
    kept = saving.only_recording(tmp_path)
    assert (kept.code, kept.settings.target, kept.runs) == (first.code, "sm_80", 5)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("a1 b1 c1", "a1 b2 c2", "b"),
        ("a1 b1 c1", "a1 c2", "b"),
        ("a1 c1", "a1 b1 c2", "b"),
        ("a1 b1 d1", "a1 c1 d2", "b or c"),
        ("a1 z1", "a1 z1", "z"),
    ],
)
def test_the_first_pass_that_differs(old, new, named):
    assert replay._first_pass(*(list(map(tuple, one.split())) for one in (old, new))) == named
