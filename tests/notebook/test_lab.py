"""The widget in real JupyterLab, in Chromium. With MAGPY_SCREENSHOTS=FOLDER, it saves each tab."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

from magpy_nb.notebook.widget import TABS

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")

PATIENCE_SECONDS = 400
WIDTH, NARROW, HEIGHT = 1150, 600, 1000
HOSTILE = "<img src=x onerror='window.harmed=1'>"
SETUP = f"""\
%load_ext magpy_nb
import time, torch, torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))

model = nn.Sequential(nn.Embedding(50, 32), *(Block() for _ in range(4)), nn.Linear(32, 10)).eval()
tokens = torch.randint(50, (64,))

@torch.no_grad()
def predict(tokens):
    return model(tokens).softmax(-1)

def normalise(x):
    return x / x.sum().item()  # {HOSTILE}
"""
LOOP = "%%magpy\nfor step in range(300):\n    scores = predict(tokens)"
TROUBLE = """\
%%magpy --backend eager
for size in [64] * 9 + [16]:
    shares = normalise(torch.rand(size))"""
SLOW_LOOP = "%%magpy --backend eager --wait\nwhile not time.sleep(0.05):\n    y = tokens * 2"
# A cell that is run any sooner is dropped.
IS_READY = """() => {
    const session = window.jupyterapp?.shell.currentWidget?.sessionContext;
    const kernel = session?.isReady && session.session?.kernel;
    const isIdle = kernel?.connectionStatus == 'connected' && kernel.status == 'idle';
    return isIdle && !document.querySelector('#jupyterlab-splash');
}"""
SAVE_AND_RESTART = """async () => {
    const notebook = window.jupyterapp.shell.currentWidget;
    await notebook.context.save();
    await notebook.sessionContext.restartKernel();
}"""
# A busy machine may time eager's kernels as the faster tier.
FUSED_WINS = """\
from magpy_nb.builds import tier_choice
from magpy_nb.policy import trials

class Won(trials.Round):
    def verdict(self):
        verdict = super().verdict()
        return verdict and verdict._replace(is_loss=False)

tier_choice.Round = Won
"""
CELLS = [SETUP, TROUBLE, LOOP, "%magpy_stats", SLOW_LOOP]


@pytest.fixture
def address(tmp_path):
    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "demo.ipynb")
    settings = tmp_path / "config/lab/user-settings/@jupyterlab"
    for name, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        (settings / name).parent.mkdir(parents=True)
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    folders = {f"JUPYTER_{k.upper()}_DIR": str(tmp_path / k) for k in ("config", "data", "runtime")}
    startup = tmp_path / "ipython/profile_default/startup"
    startup.mkdir(parents=True)
    (startup / "fused_wins.py").write_text(FUSED_WINS)
    folders["IPYTHONDIR"] = str(tmp_path / "ipython")
    token = secrets.token_hex()
    flags = "--no-browser --allow-root --ip=127.0.0.1 --expose-app-in-browser"
    flags += " --LabApp.extension_manager=readonly"
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags.split()],
        cwd=tmp_path,
        env=os.environ | folders | {"JUPYTER_TOKEN": token},
    )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not list(tmp_path.glob("runtime/jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        (found,) = tmp_path.glob("runtime/jpserver-*.json")
        yield f"{json.loads(found.read_text())['url']}lab/tree/demo.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


class Lab:
    def __init__(self, page):
        self.page = page
        self.cells = page.locator(".jp-Notebook .jp-CodeCell")
        self.outputs = self.cells.nth(CELLS.index("%magpy_stats")).locator(".jp-OutputArea")
        self.widget, self.copy = map(self.outputs.locator(".jp-OutputArea-output").nth, (0, 1))

    def command(self, name, **arguments):
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def start(self, source):
        cell = self.cells.nth(CELLS.index(source))
        select = "at => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = at; }"
        self.page.evaluate(select, CELLS.index(source))
        self.command("notebook:run-cell")
        return cell

    def run(self, source):
        self.runs = getattr(self, "runs", 0) + 1
        cell = self.start(source)
        expect(cell.locator(".jp-InputPrompt")).to_have_text(f"[{self.runs}]:")
        return cell.locator(".jp-OutputArea")

    def open(self, title):
        self.widget.locator(".lm-TabBar-tab", has_text=title).click()
        return self.widget.locator(".widget-tab-contents > :not(.lm-mod-hidden)")

    def hits(self):
        return int(re.search(r"([\d,]+) hits", self.widget.inner_text())[1].replace(",", ""))

    def save_screenshots(self, name, titles=(None,)):
        if not (folder := os.environ.get("MAGPY_SCREENSHOTS")):
            return
        for theme, width in ("Dark", WIDTH), ("Light", NARROW), ("Light", WIDTH):
            self.page.set_viewport_size({"width": width, "height": HEIGHT})
            self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            expect(self.page.locator("body")).to_have_attribute(
                "data-jp-theme-name", f"JupyterLab {theme}"
            )
            expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
            for title in titles:
                if title:
                    self.open(title)
                self.page.wait_for_timeout(1000)
                path = Path(folder) / f"{title or name}-{theme}-{width}.png".lower()
                self.outputs.screenshot(path=path)


@pytest.fixture
def lab(address):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        page.goto(address)
        page.wait_for_function(IS_READY)
        lab = Lab(page)
        lab.command("application:toggle-left-area")
        yield lab
        browser.close()


def test_each_tab_opens_is_live_and_outlasts_its_kernel(lab):
    lab.run(SETUP), lab.run(TROUBLE)
    summary = lab.run(LOOP)
    expect(summary).to_contain_text(re.compile(r"[1-9]\d* hits · 2 misses"))
    expect(summary).to_contain_text("1 graph compiled since")
    lab.run("%magpy_stats")
    source = lab.widget.locator("tr", has_text="return x / x.sum().item()").first
    lab.widget.locator("summary", has_text="In[2]").click()
    expect(source).to_be_visible()
    expect(source).to_contain_text(re.compile("plain Python.*break, costing .* a number read"))
    expect(lab.copy).to_be_hidden()
    expect(lab.open("Overview")).to_contain_text("Capturing")
    before = lab.hits()

    expect(lab.run(LOOP)).to_contain_text("% in graphs")
    expect(lab.widget).not_to_contain_text(f"{before} hits ·")
    expect(lab.open("Overview")).to_contain_text("in finished cells")
    assert lab.hits() > before
    lab.run(LOOP), lab.run(LOOP)
    call = lab.open("Source").locator("tr", has_text="scores = predict(tokens)")
    expect(call).to_contain_text("fused")
    expect(lab.widget).to_contain_text(f"In[{lab.runs}]: ")
    expect(lab.open("Timings").locator("tr", has_text="range(300)")).to_contain_text("In[7]")
    expect(lab.open("Guards")).to_contain_text("was 64, now 16")
    expect(lab.open("Breaks")).to_contain_text(HOSTILE)
    expect(lab.open("Timings")).to_contain_text("effects")
    graphs = lab.open("Graphs")
    expect(graphs).to_contain_text("Block x4")
    graphs.get_by_role("button", name="Show code").click()
    expect(graphs).to_contain_text('extern "C"')
    graphs.get_by_text("Generated code").click()
    expect(graphs.get_by_text("Inside Block")).to_be_visible()
    passes = lab.open("Passes")
    steps = passes.locator("select[size]")
    steps.select_option(label=steps.get_by_text("fold checks into flags").inner_text())
    expect(passes).to_contain_text("added")
    lab.save_screenshots("live", TABS)
    lab.page.set_viewport_size({"width": NARROW, "height": HEIGHT})
    steps.select_option(label=steps.get_by_text("generate code").inner_text())
    expect(passes).to_contain_text("+ def call")
    assert passes.locator(".widget-html").bounding_box()["width"] > NARROW / 2
    lab.page.set_viewport_size({"width": WIDTH, "height": HEIGHT})

    lab.start(SLOW_LOOP)
    expect(lab.open("Guards")).to_contain_text("y = tokens * 2")
    for _ in range(2):
        expect(lab.widget).not_to_contain_text(f"{lab.hits():,} hits ·")
    expect(lab.cells.last.locator(".jp-InputPrompt")).to_have_text("[*]:")
    lab.command("notebook:interrupt-kernel")
    expect(lab.copy).to_contain_text("In[8]: ")
    last = f"{lab.hits():,} hits ·"

    lab.page.evaluate(SAVE_AND_RESTART)
    lab.page.reload()
    lab.page.wait_for_function(IS_READY)
    expect(lab.copy).to_be_visible()
    expect(lab.copy).to_contain_text(last)
    expect(lab.copy.get_by_text("Time saved")).to_be_visible()
    expect(lab.widget).to_be_hidden()
    lab.save_screenshots("reloaded")
    assert lab.page.evaluate("window.harmed") is None
