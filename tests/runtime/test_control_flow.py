"""Code that takes another path at each run still does its work in graphs, and in few records."""

import random

import pytest
import torch
from harness import Pair
from torch import nn

import magpy_nb

RUNS = 40
MAX_RECORDS = 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(15))
        self.head = nn.Linear(4, 4)


class GatedByFloats(Net):
    make = staticmethod(lambda: (torch.randn(2, 4), torch.rand(15)))

    def forward(self, x, gates):
        for position, block in enumerate(self.blocks):
            if gates[position] > 0.5:
                x = x + block(x)
        return self.head(x)


class GatedByIntegers(GatedByFloats):
    make = staticmethod(lambda: (torch.randn(2, 4), torch.randint(2, (15,))))


class GatedByItsOwnResults(Net):
    make = staticmethod(lambda: (torch.randn(2, 4),))

    def forward(self, x):
        for block in self.blocks:
            if torch.bernoulli(x.mean().sigmoid()):
                x = x + block(x)
        return self.head(x)


class GatedByAList(Net):
    make = staticmethod(lambda: (torch.randn(2, 4), torch.rand(15) > 0.5))

    def forward(self, x, gates):
        for block, is_open in zip(self.blocks, gates.tolist()):
            x = x + block(x) if is_open else x
        return self.head(x)


class EarlyExit(Net):
    make = staticmethod(lambda: (torch.randn(4), torch.randn(15, 4)))

    def forward(self, x, noise):
        for position, block in enumerate(self.blocks):
            x = block(x) + noise[position]
            if x.softmax(-1).max() > 0.7:
                break
        return x, position


class UntilConverged(Net):
    make = staticmethod(lambda: (torch.randn(4) * 10 ** random.randint(0, 6),))

    def forward(self, x):
        while x.norm() > 0.01:
            x = x * self.head(x).sigmoid() / 2
        return x


class OverTime(Net):
    make = staticmethod(lambda: (torch.randn(random.randint(2, 30), 4),))

    def forward(self, x):
        h = torch.zeros(4)
        for t in range(x.size(0)):
            h = self.blocks[0](h + x[t])
        for row in x:
            h = self.head(h * row).tanh()
        return h


def nested_pairs(depth=4):
    if not depth or random.random() < 0.25:
        return torch.randn(4)
    return nested_pairs(depth - 1), nested_pairs(depth - 1)


class OverPairs(Net):
    make = staticmethod(lambda: (nested_pairs(),))

    def forward(self, tree):
        if isinstance(tree, torch.Tensor):
            return self.blocks[0](tree)
        return self.head(self(tree[0]) * self(tree[1])).tanh()


class Node:
    def __init__(self, depth=3):
        self.x = torch.randn(4)
        self.children = [Node(depth - 1) for _ in range(random.randint(0, 3) if depth else 0)]


class OverNodes(Net):
    make = staticmethod(lambda: (Node(),))

    def forward(self, node):
        h = self.blocks[0](node.x)
        for child in node.children:
            h = self.head(h + self.forward(child)).tanh()
        return h


class LayersInGraphs:
    """A backend that counts the linear layers which its graphs run."""

    count = 0

    def __call__(self, module, example_inputs):
        layers = sum(node.target is torch._C._nn.linear for node in module.graph.nodes)

        def run(*inputs):
            self.count += layers
            return module(*inputs)

        return run


def run_seeded(model, make, seed):
    random.seed(seed)
    torch.manual_seed(seed)
    with torch.no_grad():
        return model(*make()), torch.rand(1)


def count_layers(model, make, seeds):
    with torch.profiler.profile() as profiler:
        for seed in seeds:
            run_seeded(model, make, seed)
    return sum(event.name == "aten::linear" for event in profiler.events())


@pytest.mark.parametrize(
    "cls",
    [
        *(GatedByFloats, GatedByIntegers, GatedByItsOwnResults, GatedByAList),
        *(EarlyExit, UntilConverged, OverTime, OverPairs, OverNodes),
    ],
)
def test_every_layer_runs_in_a_graph(cls):
    torch.manual_seed(0)
    model, backend = cls(), LayersInGraphs()
    jitted = magpy_nb.compile(model, backend=backend, wait=True)

    def compare(seeds):
        for seed in seeds:
            results = [run_seeded(one, cls.make, seed) for one in (jitted, model)]
            torch.testing.assert_close(*results, rtol=0, atol=0)

    compare(range(RUNS))
    misses, backend.count, unseen = magpy_nb.stats().misses, 0, range(RUNS, 2 * RUNS)
    compare(unseen)
    assert backend.count == count_layers(model, cls.make, unseen)
    assert magpy_nb.stats().misses == misses
    assert magpy_nb.stats().to_frame("regions")["records"].sum() <= MAX_RECORDS


def test_a_recursion_that_always_goes_one_way_is_one_graph():
    pair = Pair("def run(depth=3): return x.sin() if not depth else run(depth - 1) * 2")
    for dtype in ("float32", "float64", "half", "bfloat16", "complex64", "int64"):
        pair.change(f"x = torch.ones(2, dtype=torch.{dtype})").run(2)
    pair.expect(hits=6, graphs=6)


def test_a_depth_that_a_user_edits_now_and_then_stays_unrolled():
    pair = Pair("def run():\n h = x\n for _ in range(depth): h = h.sin()\n return h")
    for depth in range(2, 6):
        pair.change(f"depth = {depth}").run(70)
    pair.change("x = x.double()").run(2).expect(hits=4 * 69 + 1, graphs=5)


def test_a_sweep_that_is_run_again_keeps_a_record_for_each_model():
    pair, misses = Pair("def run(): return x.sin()"), []
    for _ in range(3):
        for rank in range(1, 13):
            pair.change(f"x = torch.ones([1] * {rank})").run(70)
        misses.append(magpy_nb.stats().misses)
    assert misses == [12, 16, 16]
    pair.expect(hits=3 * 12 * 70 - 16, graphs=12)


def test_a_branch_on_each_of_many_values_is_not_captured_again_and_again():
    pair = Pair("def run(): return sum(1 for a in torch.randn(400) if a > 0)").run(8)
    [region] = magpy_nb.stats()._log.regions
    assert region.records == 1 and magpy_nb.stats().hits == 6 and pair.error is None


OVER_TIME = """
    cell = nn.Linear(4, 4)
    for p in cell.parameters(): p.grad = p.detach() * 0
    def run():
        cell.zero_grad()
        state, loss, rows = x, 0, torch.zeros(length, 4)
        for t in range(length):
            rows[t] = state = cell(state).tanh()
            loss += state.square().sum()
        (loss + rows.mean()).backward()
"""


def test_each_of_a_few_lengths_is_a_whole_training_step():
    pair = Pair(OVER_TIME)
    for length in [*range(2, 9)] * 3:
        pair.change(f"length = {length}").run(1)
    pair.expect(hits=14, graphs=7)


def test_a_training_loop_of_many_lengths_is_rolled():
    pair = Pair(OVER_TIME)
    for length in range(2, 20):
        pair.change(f"length = {length}").run(1)
    misses = magpy_nb.stats().misses
    for length in range(20, 25):
        pair.change(f"length = {length}").run(1)
    assert magpy_nb.stats().misses == misses
