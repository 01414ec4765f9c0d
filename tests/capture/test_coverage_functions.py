"""A custom `autograd.Function` that autograd doesn't record is a call of its `forward`."""

import pytest
from harness import Pair, check


def function(body, call="Op.apply(x)", parameters="ctx, t", mode="torch.no_grad()", rest=""):
    return f"""
w = torch.ones(4, requires_grad=True)
class Op(torch.autograd.Function):
    @staticmethod
    def forward({parameters}):
        {body}
    @staticmethod
    def backward(ctx, *gradients):
        return gradients[0] * 3
    {rest}
alias = Op.apply
def run():
    with {mode}:
        given = x + 1
        result = {call}
        return given, result, given * 2
"""


@pytest.mark.parametrize("call", ["Op.apply(given)", "alias(given)", "Op.apply(w)"])
def test_forward_is_part_of_the_graph(call):
    check(function("ctx.save_for_backward(t); ctx.scale = 2; return t.round() * ctx.scale", call))


def test_nothing_to_differentiate_with_grad_mode_on():
    body = "return t * w, torch.is_grad_enabled(), ctx.needs_input_grad"
    check(function(body, "Op.apply(given), (x * w).requires_grad", mode="torch.enable_grad()"))


def test_needs_input_grad_follows_the_inputs():
    body = "return t * 2 if ctx.needs_input_grad[0] else t * 3"
    pair = Pair(function(body, "Op.apply(w, 1)", "ctx, t, n")).run()
    pair.change("w = torch.ones(4)").run().expect(hits=4, graphs=2)


@pytest.mark.parametrize("argument", ["x", "given", "w"])
@pytest.mark.parametrize("result", ["t", "t, t, 3", "t.view_as(t)"])
def test_an_input_comes_back_as_an_alias(argument, result):
    call = f"(out := Op.apply({argument})), out is {argument}, out[0] * 2"
    check(function(f"return {result}", call))


def test_a_result_that_may_turn_out_to_be_the_input():
    pair = Pair(function("return other") + "other = torch.ones(4)").run()
    pair.change("other = x").run().expect(hits=4, graphs=2)


@pytest.mark.parametrize("argument", ["x", "given"])
def test_dirty_tensors(argument):
    body = "ctx.mark_dirty(t); ctx.set_materialize_grads(False); return t.mul_(2)"
    check(function(body, f"Op.apply({argument})"))


def test_non_differentiable_results():
    check(function("top = t.argmax(); ctx.mark_non_differentiable(top); return t * 2, top"))


def test_setup_context():
    setup = "@staticmethod\n    def setup_context(ctx, inputs, output): seen.append(inputs[1])"
    check(function("return t * n", parameters="t, n=2", rest=setup) + "seen = []")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_apply_on_an_instance():
    check(function("return t.sign()", "Op().apply(given)"))


def test_an_error_that_is_caught_restores_grad_mode():
    check("""
        w = torch.ones(4, requires_grad=True)
        class Op(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                raise ValueError
        def run():
            try:
                return Op.apply(x)
            except ValueError:
                return (x * w).requires_grad
    """)


def test_a_context_that_is_kept_is_a_real_one():
    source = function(
        "kinds.append(ctx); return t * 2", "Op.apply(given), kinds.pop().dirty_tensors"
    )
    Pair(source + "kinds = []").run().expect(hits=3, graphs=2, breaks=1)
