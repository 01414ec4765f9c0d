"""Hooks on the node that accumulates a leaf's gradient run, whenever they were put there."""

import pytest
import torch
from harness import Pair, counts, explanations

from magpy_nb.runtime.session import session
from magpy_nb.torch_compat import hooks

STEP = """
    layer, log = nn.Linear(4, 2), []
    def _accumulator(): return torch.autograd.graph.get_gradient_edge(layer.weight).node
    def run():
        global loss
        layer.zero_grad()
        loss = layer(x).square().sum()
        loss.backward()
"""
HOOKS = ["register_prehook(lambda g: (g[0] * 2,))", "register_hook(lambda *_: log.append(1))"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("earlier_runs", [0, 8])
def test_hook_runs_until_it_is_removed(hook, earlier_runs):
    pair = Pair(STEP).change("run()").run(earlier_runs)
    pair.change(f"_node = _accumulator(); _handle = _node.{hook}").run(3)
    assert "the backward pass runs in eager: a tensor's accumulator has hooks" in explanations()
    before = pair.change("_handle.remove()").run(1) and counts()
    pair.run(2).expect(before["hits"] + 2, before["graphs"], breaks=1)


@pytest.mark.parametrize("hook", HOOKS)
def test_hook_lives_as_long_as_a_loss_holds_its_node(hook):
    pair = Pair(STEP).run(4).expect(hits=2).change(f"_handle = _accumulator().{hook}").run(3)
    before = pair.change("del loss").run(2) and counts()
    pair.run(2).expect(before["hits"] + 2, before["graphs"], breaks=1)


def test_a_node_that_is_only_held_costs_no_miss():
    pair = Pair(STEP).run(4).change("run(); other = layer(x); _node = _accumulator()")
    pair.run(8).expect(hits=10)


def test_a_hook_of_an_unknown_class_counts(monkeypatch):
    """Such as one that is written in C++."""
    leaf = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    node.register_hook(print).remove()
    assert not hooks.has_any_hooks(leaf)
    layout, _ = hooks._survey()
    monkeypatch.setattr(hooks, "_survey", lambda: (layout, {}))
    assert hooks.has_any_hooks(leaf)


def test_with_an_unknown_layout_the_pass_runs_in_eager(monkeypatch):
    monkeypatch.setattr(hooks, "_NODE_WORDS", 2)
    monkeypatch.setattr(hooks, "_survey", hooks._survey.__wrapped__)
    monkeypatch.setattr(hooks, "hook_test", hooks.hook_test.__wrapped__)
    Pair(STEP).change("run()").run(4).expect(hits=3, breaks=0)
    (graph,) = session.graphs.distinct()
    assert all(node.op.namespace != "autograd" for node in graph.graph.nodes)
