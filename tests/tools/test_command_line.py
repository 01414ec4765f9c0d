"""What all tools share."""

import io
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from magpy_nb import torch_compat
from magpy_nb.tools import cli
from magpy_nb.tools.command import BadInput, Outcome
from magpy_nb.tools.display import progress
from magpy_nb.tools.recordings import operators


@pytest.mark.parametrize("name", cli.TOOLS)
def test_each_tool_has_help(name, capsys):
    assert cli.main(["--help"]) == cli.main([name, "--help"]) == 0
    printed = capsys.readouterr().out
    assert f"\n  {name} " in printed and f"usage: python -m magpy_nb {name}" in printed
    assert "--json" in printed


@pytest.mark.parametrize("name", cli.TOOLS)
def test_a_missing_file_is_one_line_even_with_json(name, tmp_path, capsys):
    missing = str(tmp_path / "missing")
    assert cli.main([name, missing, "--json"]) == 2
    printed = capsys.readouterr()
    assert printed.err.startswith(f"{missing}: ") and printed.err.count("\n") == 1
    result = json.loads(printed.out)
    assert (result["status"], result["rows"], result["problems"][0]["file"]) == (2, [], missing)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("repaly", "unknown tool 'repaly'; choose from"),
        ("save here", "save needs a notebook"),
        ("replay", "required: DIR"),
        ("replay here --assert", "unrecognized arguments: --assert"),
        ("replay here --jobs 0", "--jobs: must be at least 1"),
        ("replay here --jobs many", "--jobs: must be a whole number"),
        ("replay here --max-changed 20", "must be from 0 to 1"),
        ("replay here --max-changed nan", "must be from 0 to 1"),
    ],
)
def test_bad_usage_is_one_line(words, message, capsys):
    assert cli.main(words.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_a_private_name_that_a_tool_needs_is_one_line(monkeypatch, capsys):
    operators.named.cache_clear()
    monkeypatch.setattr(torch_compat, "aten_schemas", torch_compat.Missing("torch._C._gone"))
    assert cli.main(["replay", str(Path(__file__).with_name("version_1"))]) == 2
    printed = capsys.readouterr().err
    assert printed.startswith("torch._C._gone: this version of torch") and printed.count("\n") == 1


def test_json_is_strict():
    outcome = Outcome([{"difference": math.inf, "times": (math.nan, 1.5)}], "", 1)
    assert json.loads(outcome.to_json())["rows"] == [{"difference": "inf", "times": ["nan", 1.5]}]


def test_bad_input_is_always_one_line():
    assert str(BadInput("a\nb", "first\n  second")) == "a\\nb: first second"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_the_bar_is_only_for_a_terminal_and_is_cleared(stream, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress("replay", 2) as advance:
        advance("first")
        advance("done")
    drawn = sys.stderr.getvalue()
    if stream is Terminal:
        assert drawn.startswith("\rreplay:") and "0/2" in drawn and "\n" not in drawn
        assert drawn.endswith("\r") and drawn.split("\r")[-2].isspace()
    else:
        assert not drawn
    assert not capsys.readouterr().out


def test_the_bar_leaves_no_thread_and_chooses_no_start_method():
    program = """if True:
        import multiprocessing, threading
        from magpy_nb.tools.display import progress
        with progress("replay", 1) as advance:
            advance("done")
        print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 None\n"
