"""Whoever looks into a compiled history, or hooks its nodes, finds what eager has."""

import gc
import weakref

import pytest
from compiler.test_history import afterwards, replayed

TOOLS = """
def _walk(tensor):
    found = [tensor.grad_fn]
    for node in found:
        for edge, _ in node.next_functions:
            if edge is not None and not any(edge is seen for seen in found):
                found.append(edge)
    return found
def _brief(value):
    if isinstance(value, tuple):
        return [_brief(item) for item in value]
    return value.mul(1e6).round().tolist() if isinstance(value, torch.Tensor) else value
def _show(tensor):
    nodes = _walk(tensor)
    for node in nodes:
        assert isinstance(node, torch.autograd.graph.Node)
        print(type(node).__name__, node.name())
        print([(edge and nodes.index(edge), at) for edge, at in node.next_functions])
        for name in dir(node):
            try:
                print(name, _brief(getattr(node, name))) if name.startswith("_saved") else None
            except RuntimeError as error:
                print(error)
def _hook_parameters(register):
    for name, p in [*nn.Sequential(first, second).named_parameters(), ("data", data)]:
        register(p, lambda *_, name=name: print(name))
"""
BODIES = {
    "chain": "out = (data * -2).sin().tanh().exp().cos().sum()",
    "layers": "h = first(data).tanh(); out = second(h).square().mean()",
    "shared op": "t = first(data).sin(); h = t.cos(); out = (t.exp() * h).sum().exp()",
    "norm": "out = F.layer_norm(first(data), [4], first.bias, second.weight[0]).relu_().sum()",
    "in place": "h = F.leaky_relu_(first(data), 0.5); out = F.elu_(second(h)).sum()",
    "interleaved": "t = second(data[:, :1] * x); h = first(data).sin(); out = t.sum() + h.sum()",
}


def history(name):
    return replayed(f"{TOOLS}\ndef run():\n global h, out\n {BODIES[name]}")


@pytest.mark.parametrize("name", BODIES)
def test_nodes_edges_and_saved_values(plans, name):
    afterwards(history(name), "_show(out); out.backward(); _show(out)")
    assert plans[0].stages


@pytest.mark.parametrize("name", BODIES)
def test_hooks_on_every_node_see_and_edit_eagers_gradients(plans, name):
    source = """\
for _node in _walk(out):
    if not hasattr(_node, 'variable'):
        _node.register_prehook(lambda g: tuple(t if t is None else t + 0.1 for t in g))
        _node.register_hook(lambda g, _: tuple(t if t is None else t.clamp(min=-0.2) for t in g))
        _node.register_hook(lambda *_: print('removed')).remove()
out.grad_fn.register_hook(lambda *both: print(_brief(both)))
g = grad(out, data, retain_graph=True); out.backward()"""
    afterwards(history(name), source)


@pytest.mark.parametrize(
    "source",
    [
        "print(_walk(out)[5]._saved_other.item(), _walk(out)[0].metadata)",
        "print(_brief(out.grad_fn(torch.ones(()).double())))",
        "_walk(out)[2].metadata['a'] = 1; print(_walk(out)[2].metadata)",
        "_walk(out)[1]._raw_saved_self.register_hooks(torch.neg, torch.clone); out.backward()",
        "data.detach().add_(1); _show(out); out.backward()",
        "_walk(out)[2].register_hook(lambda g, _: (g[0] * 2,))\n"
        "g, = grad(out, data, create_graph=True); g.square().sum().backward()",
    ],
)
def test_other_uses_of_a_node(plans, source):
    afterwards(history("chain"), source)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("total", ["g.square().sum()", "out + g.square().sum()"])
def test_a_hook_gets_its_whole_gradient_in_a_second_order_pass(plans, name, total):
    source = f"""\
for _node in _walk(out):
    if not hasattr(_node, 'variable'):
        _node.register_prehook(lambda g: tuple(t if t is None else t.tanh() for t in g))
        _node.register_hook(lambda g, _: tuple(t if t is None else t.sin() for t in g))
g, = grad(out.sin(), data, create_graph=True); ({total}).backward()"""
    afterwards(history(name), source)


def test_a_saved_operand_is_the_users_own(plans):
    history("layers").change("assert _walk(h)[1]._saved_mat1 is data")


def test_looking_leaves_the_pass_compiled_and_the_history_mortal(plans, rebuilds):
    pair = history("layers").change("_show(out)")
    before = len(rebuilds)
    afterwards(pair, "out.backward(retain_graph=True)")
    assert len(rebuilds) == before > 0
    names = pair.jitted.names
    gc.disable()
    try:
        saved = weakref.ref(names["out"].grad_fn.magpy_kept._saved[0])
        del names["out"], names["h"]
        assert saved() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["layers", "norm", "interleaved"])
@pytest.mark.parametrize(
    "register",
    [
        "torch.Tensor.register_hook",
        "torch.Tensor.register_post_accumulate_grad_hook",
        "lambda p, hook: torch.autograd.graph.get_gradient_edge(p).node.register_hook(hook)",
    ],
)
def test_late_hooks_on_parameters_run_in_eagers_order(plans, rebuilds, name, register):
    afterwards(history(name), f"_hook_parameters({register}); out.backward()")
    assert not rebuilds


@pytest.mark.parametrize("name", ["chain", "layers", "shared op"])
@pytest.mark.parametrize(
    "source",
    [
        "grad(g.sum(), data); k = grad(out, data)",
        "grad(g.sum(), data, retain_graph=True); k = grad(out, data)",
        "grad(out, data); k = grad(g.sum(), data)",
        "(out + g.square().sum()).backward(); k = grad(out, data)",
        "grad(g.sum(), data); _show(out)",
    ],
)
def test_a_second_order_pass_frees_what_eager_frees(plans, name, source):
    afterwards(history(name), f"g, = grad(out, data, create_graph=True)\n{source}")


@pytest.mark.parametrize("activation", ["F.leaky_relu_(t, -0.5)", "F.elu_(t, -1.0)"])
def test_an_activation_in_place_that_has_no_derivative_raises(plans, activation):
    source = f"def run():\n global out\n t = first(data); out = second({activation}).sum()"
    pair = replayed(source, reason=_Containing("negative"))
    pair.change("def run(): out.backward()").run(1, raises=RuntimeError)


def test_an_activation_in_place_saves_its_result(plans):
    names = history("in place").jitted.names
    names["h"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        names["h"].sum().backward()


class _Containing(str):
    def __eq__(self, other):
        return str(self) in other

    __hash__ = None
