"""Generated chains of tensor ops give eager's values and gradients through Inductor.

The check before use is off, since it would drop what these are meant to find. The default is one
graph of each kind, with a fixed seed. For a long run:

    MAGPY_GRAPHS=50 MAGPY_SEED=1 python -m pytest tests/property/test_chains.py
"""

import os
import warnings
from typing import NamedTuple

import pytest
import torch
from compiler.stand_ins import sine_artifact
from harness import counts, define, explanations
from property.chains import chain, program

import magpy_nb
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.builds.client import Worker

GRAPHS = int(os.environ.get("MAGPY_GRAPHS", 1))
SEED = int(os.environ.get("MAGPY_SEED", 0))

pytestmark = pytest.mark.usefixtures("unchecked")


class Kind(NamedTuple):
    chains: int
    # Those of 2 or more share a graph.
    row_counts: tuple[int, ...]
    keeps_history: bool = False


KINDS = {
    "fixed sizes": Kind(8, (17,)),
    "changing sizes": Kind(3, (6, 37, 2, 1, 0)),
    "histories": Kind(2, (300,), keeps_history=True),
}


def layouts(results):
    return [[(one.shape, one.dtype, one.requires_grad) for one in part] for part in results]


def compare(chains, kind):
    """`verify` holds each run against eager, with the allowance for rounding that a chain needs."""
    source = program(chains, kind.keeps_history)
    run, is_dynamic = define(source)["run"], len(kind.row_counts) > 1
    jitted, calls = magpy_nb.compile(run, verify=True, dynamic=is_dynamic), 0
    for rows in kind.row_counts:
        for seed, is_special in enumerate([False, False, True, True]):
            inputs = lambda: [one.inputs(rows, seed, is_special) for one in chains]
            with warnings.catch_warnings(record=True, action="always") as shown:
                assert layouts(jitted(inputs())) == layouts(run(inputs())), source
            faults = [str(one.message) for one in shown if "magpy_nb" in str(one.message)]
            assert not faults, f"{faults[0]}\nwith {rows=}, {seed=}, {is_special=}\n{source}"
            calls += 1
    graphs = magpy_nb.stats().to_frame("graphs")
    assert set(graphs.state) == {"compiled"}, (list(graphs.reason), source)
    assert not counts()["breaks"], (explanations(), source)
    assert graphs.verified.sum() == counts()["hits"] >= calls - len(kind.row_counts)


def chains_for(name, number):
    kind = KINDS[name]
    seeds = (f"{name} {SEED} {number} {at}" for at in range(kind.chains))
    return [chain(seed, kind.row_counts, kind.keeps_history) for seed in seeds]


@pytest.mark.parametrize("number", range(GRAPHS))
@pytest.mark.parametrize("name", KINDS)
def test_same_as_eager(name, number):
    compare(chains_for(name, number), KINDS[name])


def test_a_miscompile_is_noticed(monkeypatch):
    def load_wrong_code(artifact, graph, *_):
        return lambda *inputs: tuple(torch.ones_like(one) for one in uncompiled(graph)(*inputs))

    monkeypatch.setattr(Worker, "compile", lambda *_: sine_artifact())
    monkeypatch.setattr(Artifact, "load", load_wrong_code)
    with pytest.raises(AssertionError, match="failed verification"):
        compare(chains_for("fixed sizes", 0), KINDS["fixed sizes"])
