"""A tensor that is used after an assignment to its `.data`, as in spectral normalisation."""

import pytest
from harness import Pair, check

SETUP = """
w = nn.Parameter(torch.rand(4, 4))
u = nn.Parameter(torch.rand(4), requires_grad=False)
"""


def program(*lines, decorator="@torch.no_grad()"):
    return SETUP + f"{decorator}\ndef run():\n" + "".join(f"    {line}\n" for line in lines)


def test_power_iteration():
    step = "for _ in range(2): u.data = F.normalize(w.view(4, -1).data @ u.data, dim=0)"
    check(program(step, "return x @ (w / u.dot(w @ u))"))


def test_a_clamped_weight():
    lines = "before = w * 1", "w.data = w.data.clamp(max=0.5) * 0.9", "w.data.add_(1)"
    check(program(*lines, "return before, F.linear(x, w), w.t().requires_grad, w.float() is w"))


@pytest.mark.parametrize(
    ("use", "decorator"), [("w * x", ""), ("w.mul_(2)", "@torch.no_grad()")], ids=["grad", "write"]
)
def test_what_autograd_must_see_is_a_cut(use, decorator):
    source = program("w.data = w.data / 2", f"return {use} + 1", decorator=decorator)
    Pair(source).run().expect(hits=2, graphs=2, breaks=1)


@pytest.mark.parametrize("view", ["p.view(2, 2)", "p.detach()", "p[1:][1:]", "p.chunk(2)[1]"])
def test_a_view_of_replaced_data_shares_the_parameters_version(view):
    pair = Pair(f"""
        p, w = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(()))
        @torch.no_grad()
        def run():
            global old, view
            old = p.detach()[:2]
            p.data = p.data + x
            view = {view}
    """)
    pair.run().expect(hits=2).change("print(view._base is p, old)")
    pair.change("loss = (view.detach() * w).sum(); del view; p.detach().add_(1)")
    pair.change("def run(): loss.backward()").run(1, raises=RuntimeError)
