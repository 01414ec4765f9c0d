"""The tools, from a notebook. What they do is tested in tests/tools."""

import json

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError

from magpy_nb.tools import cli


@pytest.fixture
def saved(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook.run("%magpy on --backend eager --wait --quiet\nname = 'my graphs'")
    notebook.run("y = x + 1", times=3)
    return notebook.run("%magpy save '{name}' --no-code")


def test_save_prints_a_line_and_returns_a_table(notebook, saved):
    assert saved.stdout == "Saved 1 graph to my graphs.\n"
    assert saved.value[["origin", "runs"]].values.tolist() == [["In[3], line 1, in <module>", 2]]
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}


def test_json_takes_the_place_of_the_table(notebook, saved):
    outcome = notebook.run("%magpy replay 'my graphs' --json")
    assert json.loads(outcome.stdout)["rows"][0]["result"] == "skipped" and outcome.value is None


def test_a_bad_file_is_shown_beside_the_table(notebook, saved, tmp_path):
    (tmp_path / "my graphs" / "bad.magpy.json").write_text("")
    outcome = notebook.run("%magpy replay 'my graphs'")
    assert outcome.stderr.startswith("my graphs/bad.magpy.json: it is not valid JSON")
    assert len(outcome.value) == 1 and outcome.value.attrs["status"] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("save", "%magpy save: the following arguments are required: DIR"),
        ("replay nowhere", "nowhere: there is no such folder"),
        ("replay 'my graphs' --assert-same", "--assert-same: 1 graph: 0 same"),
    ],
)
def test_a_failure_stops_the_cell_with_one_line(notebook, saved, line, message):
    outcome = notebook.attempt(f"%magpy {line}\nran = True")
    assert isinstance(outcome.error, UsageError) and "ran" not in notebook.variables
    assert message in outcome.stderr and outcome.stderr.count("\n") == 1


@pytest.mark.parametrize("name", cli.MAGICS)
def test_help_leaves_the_kernel_running(notebook, name):
    assert notebook.run(f"%magpy {name} --help").stdout.startswith(f"usage: %magpy {name} ")


@pytest.mark.parametrize(
    ("line", "rest"),
    [("%magpy rep", "lay"), ("%magpy replay . --as", "sert-same"), ("%magpy replay sa", "ved/")],
)
def test_completion(notebook, tmp_path, monkeypatch, line, rest):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved").mkdir()
    notebook.shell.Completer.use_jedi = False
    with provisionalcompleter():
        found = list(notebook.shell.Completer.completions(line, len(line)))
    assert line + rest in [line[: each.start] + each.text for each in found]


def test_a_kernel_shows_the_bar_apart_from_the_text(start_kernel, tmp_path):
    kernel = start_kernel()
    kernel.run("%%magpy --backend eager --quiet\ny = x + 1")
    kernel.run(f"%magpy save {tmp_path} --no-code")
    outputs = kernel.run(f"table = %magpy replay {tmp_path}")
    (bar,) = (shown["data"] for shown in outputs["display_data"])
    assert "application/vnd.jupyter.widget-view+json" in bar
    assert bar["text/plain"].startswith("replay:")
    text = "".join(stream["text"] for stream in outputs["stream"])
    assert text.startswith("\x1b[1mskipped: graph") and "it/s" not in text
