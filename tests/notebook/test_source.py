"""A cell's source with what ran each line, and the causes of its breaks."""

import re
import subprocess
import sys

import pytest

import magpy_nb
from magpy_nb.ir.reasons import Cause, Origin, Reason
from magpy_nb.report.events import Tier
from magpy_nb.report.explanations import hint_for
from magpy_nb.runtime.session import session

MAGIC = "%%magpy --backend eager --wait\n"
MODEL = """\
import random, time
from torch.utils.checkpoint import checkpoint
class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t * 2)
    backward = staticmethod(lambda ctx, g: g + torch.randn_like(g))
class Block(torch.nn.Linear):
    def forward(self, t):
        {}
        return t + super().forward(t)
random.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), *(Block(4, 4) for _ in range(4)))"""
TRAIN = """\
for _ in range(40):
    time.time()
    loss = model(x).sum()
    model.zero_grad()
    loss.backward()"""


def row(notebook, source):
    """Its time, its tier and its notes."""
    text = notebook.run("%magpy_stats --text").stdout
    found = re.search(rf"\n(.{{10}})  (.{{15}}) +\d+ +{re.escape(source)}((\n +\^.*)*)\n", text)
    return tuple(part.strip() for part in found.groups()[:3])


def breaks():
    return list(magpy_nb.stats().to_frame("breaks").itertuples())


def test_each_line_has_its_tier_its_time_its_misses_and_its_breaks(notebook):
    notebook.run("import os\ndef wave(t):\n    return t.sin()")
    loop = "for t in [x] * 9 + [x[:2]]:"
    notebook.run(f"{MAGIC}{loop}\n    y = wave(t)\n    os.getpid()\n    z = y.cos()\nsize = 3")
    for source in "y = wave(t)", "return t.sin()", "z = y.cos()":
        assert row(notebook, source)[1] in ("eager's kernels", "op by op")
    time, tier, notes = row(notebook, "os.getpid()")
    assert time and tier == "plain Python" and "getpid() can't be seen into. Move" in notes
    assert row(notebook, loop)[0] and "1 miss: `t.shape[0]` was 4, now 2" in row(notebook, loop)[2]
    assert row(notebook, "size = 3") == ("", "", "")


def test_the_marks_follow_a_line_that_has_moved(notebook):
    notebook.run(MAGIC + "y = x.sin()", times=3)
    notebook.run(MAGIC + "# A comment\n\ny = x.sin()")
    assert row(notebook, "y = x.sin()")[1] == "eager's kernels"
    assert row(notebook, "# A comment") == ("", "", "")


def test_a_cell_with_no_hit_is_all_plain_python(notebook):
    notebook.run(MAGIC + "y = x.sin()\nsize = 3")
    assert row(notebook, "y = x.sin()")[1] == row(notebook, "size = 3")[1] == "plain Python"


def test_each_tier_arrives_in_the_chart_and_the_source(notebook):
    cell = "%%magpy {}\nfor _ in range(30): y = (x.sin() * x + 1).cos().exp().tanh()"
    for flags in "--backend eager", "--backend eager --wait", "--wait":
        notebook.run(cell.format(flags))
    (loop,) = (region for region in session.log.regions if region.hits)
    tiers = [sample.tier for sample in loop.samples]
    assert list(dict.fromkeys(tiers)) == [Tier.OPS, Tier.KERNELS, Tier.FUSED]
    assert row(notebook, cell.splitlines()[1])[1] == "fused"
    html = notebook.run("%magpy_stats").displays[1]["text/html"]
    assert all(
        f"s, {name}</title>" in html for name in ("op by op", "eager&#x27;s kernels", "fused")
    )


@pytest.mark.parametrize("flags", ["--backend eager", "--backend eager --wait"])
@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("if random.random() < 0.2: return t", "random"),
        ("t = Noisy.apply(t)", "a custom Function"),
        ("t = checkpoint(torch.sin, t, use_reentrant=True)", "a checkpoint"),
        ("t = torch.vmap(lambda u: u * self.bias.sum().item())(t)", "a torch.func transform"),
    ],
)
def test_the_first_cause_is_charged_for_its_consequence(notebook, flags, statement, reason):
    notebook.run(MODEL.format(statement))
    notebook.run(f"%%magpy {flags}\n{TRAIN}", times=2)
    rows = breaks()
    (at,) = (one.Index for one in rows if one.is_consequence)
    first, consequence = rows[at - 1], rows[at]
    assert first.source == statement and reason in first.reason
    assert consequence.source == "loss.backward()" and "Mend the break" in consequence.hint
    assert first.lost_seconds >= consequence.lost_seconds > 0
    assert "↳ break" in row(notebook, "loss.backward()")[2]


@pytest.mark.parametrize("is_in_the_cell", [False, True])
def test_a_mended_break_leaves_the_table_until_it_is_met_again(notebook, is_in_the_cell):
    for statement, count in ("time.time()", 1), ("pass", 0), ("time.time()", 1):
        source = f"def f(t):\n    t = t.sin()\n    {statement}\n    return t.cos()\n"
        notebook.run("import time\n" + source)
        cell = MAGIC + source * is_in_the_cell + "y = f(x)"
        try:
            notebook.run(cell, times=2, cell_id="one cell")
        except TypeError:
            pytest.skip("this IPython has no cell ids")
        assert len(breaks()) == magpy_nb.stats().breaks == count


def test_a_break_stays_while_another_cell_meets_it(notebook):
    notebook.run("import time\ndef f(t, on): return t.sin() * (on and time.time() > 0)\non = True")
    notebook.run(MAGIC + "y = f(x, True)"), notebook.run(MAGIC + "y = f(x, on)")
    notebook.run("on = False"), notebook.run(MAGIC + "y = f(x, on)")
    assert len(breaks()) == 1


def test_no_hint_asks_for_an_edit_of_an_installed_package():
    hints = [
        hint_for(Cause(Reason.UNKNOWN_CALL, "time()", Origin(filename, 1, "f")))
        for filename in (pytest.__file__, "model.py")
    ]
    assert "an option of this package" in hints[0] and hints[1] == Reason.UNKNOWN_CALL.hint


def test_a_converted_notebook_has_the_figures_of_its_last_cell(tmp_path):
    nbformat, _ = map(pytest.importorskip, ("nbformat", "nbconvert"))
    work = MAGIC + "for _ in range(10): y = x.sin()"
    sources = "%load_ext magpy_nb\nimport torch\nx = torch.ones(2)", "%magpy_stats", work
    path = tmp_path / "demo.ipynb"
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path
    )
    for flags in ["--to=notebook", "--execute", "--inplace"], ["--to=html"]:
        subprocess.run([sys.executable, "-m", "nbconvert", *flags, path], check=True)
    assert "9 hits · 1 miss · 0 breaks · 1 graph" in path.with_suffix(".html").read_text("utf-8")
