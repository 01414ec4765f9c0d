"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest
from harness import Pair, counts

import magpy_nb
from magpy_nb.ir.reasons import Reason

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("reason", Reason)
def test_each_reason_has_a_row(reason):
    row = "| " + reason.message.removesuffix(": {}").format("…")
    assert any(row in page.read_text(encoding="utf-8") for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


STEP = """
import time
from torch.utils.checkpoint import checkpoint
w = torch.ones(4, requires_grad=True)
checkpoint(torch.sin, w, use_reentrant=False)  # The first call imports TorchDynamo.
def run():
    w.grad = None
    y = w * x
    {}
    y.sum().backward()
    {}
"""


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    ("broken", "mended", "afterwards"),
    [
        ("y = y / y.sum().item()", "y = y / y.sum().detach()", ""),
        ("time.time()", "", "time.time()"),
        ("y = y * torch.tensor(y)", "y = y * y.detach().clone()", ""),
        (
            "y = checkpoint(torch.sin, y, use_reentrant=True)",
            "y = checkpoint(torch.sin, y, use_reentrant=False)",
            "",
        ),
        ("w._backward_hooks or w.register_hook(torch.sign)", "", "w.grad.sign_()"),
    ],
)
def test_each_fix_for_a_break_works(broken, mended, afterwards):
    Pair(STEP.format(broken, "")).run(5)
    assert counts()["breaks"]
    magpy_nb.reset()
    Pair(STEP.format(mended, afterwards)).run(5).expect(hits=3)
