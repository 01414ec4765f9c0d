"""Hold schedules to eager's very bits, for each of PyTorch's operators in each variant.

A schedule is recorded and checked on one sample. It then gets other values, which shows whatever
it has baked in. On a GPU, it is a CUDA graph.
"""

import argparse
import collections
import itertools
import math
import os
import random
import re
import sys
import warnings
from dataclasses import replace

import torch
from ops.comparing import outcome, run_all
from ops.samples import OPS, VARIANTS, calls_of, on_device
from torch.utils._pytree import tree_map_only

import magpy_nb
from magpy_nb.backends.cuda import linking
from magpy_nb.backends.outputs import are_identical
from magpy_nb.runtime.session import session

VERDICTS = ("scheduled", "as written", "uncaptured", "wrong")
# Its inputs are new at each run, and have to be seen to move.
RUNS_ON_A_GPU = 8
EAGER_REPEATS = 20


def shuffled(call):
    """Each tensor has its values in another order, so most calls stay valid. Some become zeros."""
    copies = {}

    def shuffle(tensor):
        if id(tensor) not in copies:
            values = tensor.detach().flatten()[torch.randperm(tensor.numel())]
            if tensor.is_floating_point():
                values = (
                    values * torch.tensor([0.75, 0.5, 0.0, 1.0])[torch.randint(4, values.shape)]
                )
            copy = tensor.detach().clone()
            copies[id(tensor)] = copy.copy_(values.view(copy.shape)).requires_grad_(
                tensor.requires_grad
            )
        return copies[id(tensor)]

    args, kwargs, leaves = tree_map_only(
        torch.Tensor, shuffle, (call.args, call.kwargs, call.leaves)
    )
    return replace(call, args=args, kwargs=kwargs, leaves=leaves)


def with_odd_seeds(call):
    """Two formulas for a gradient may differ only in what they make of these."""
    odd = torch.tensor([math.inf, -1.0, 0.0, math.nan, -math.inf])
    seeds = (odd[torch.randint(5, seed.shape)].to(seed.dtype) for seed in call.seeds)
    return replace(call, seeds=tuple(seeds))


def result_of(runner, call):
    try:
        return outcome(runner, [call])[0]
    except magpy_nb.errors.InternalError:
        raise
    except Exception as error:
        return [repr(error)]


def is_same(want, got):
    def alike(one, other):
        if not (torch.is_tensor(one) and torch.is_tensor(other)):
            return one is other or repr(one) == repr(other)
        return are_identical(
            *(t.detach().to_dense().resolve_conj().resolve_neg() for t in (one, other))
        )

    return len(want) == len(got) and all(map(alike, want, got))


def verdict(call, device):
    magpy_nb.reset()
    fast = magpy_nb.compile(run_all, backend="eager", wait=True, cuda_graphs=True)
    first = on_device(call, device)
    for _ in range(3 if device == "cpu" else RUNS_ON_A_GPU):
        result_of(fast, first)
    graphs = session.log.graphs
    if not any(graph.schedules for graph in graphs):
        causes = [graph.schedule_cause.detail for graph in graphs if graph.schedule_cause]
        return ("as written", causes[0]) if causes else ("uncaptured", "")
    for given in call, shuffled(call), with_odd_seeds(call):
        if device != "cpu" and isinstance(result_of(run_all, given)[0], str):
            continue  # A GPU would assert.
        given = on_device(given, device)
        want = result_of(run_all, given)
        # Eager itself may not repeat: it leaves part of a result unset, or a GPU's threads race.
        repeats = (is_same(want, result_of(run_all, given)) for _ in range(EAGER_REPEATS))
        if not is_same(want, result_of(fast, given)) and all(repeats):
            return "wrong", ""
    return "scheduled", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the ops whose names match this pattern")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--slice", type=int, help="so many ops for each variant, by the seed")
    parser.add_argument("--samples", type=int, default=1, help="of each op in each variant")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list what has no schedule")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    linking._Linker._check_gain = lambda linker: None  # Few single ops would pass.
    os.environ["MAGPY_STRICT"] = "1"
    warnings.simplefilter("ignore")
    names, generator = [n for n in OPS if re.search(options.k, n)], random.Random(options.seed)
    counts = collections.Counter()
    for variant in options.variants:
        for name in sorted(generator.sample(names, min(options.slice or len(names), len(names)))):
            for call in itertools.islice(calls_of(name, variant, options.seed), options.samples):
                found, detail = verdict(call, options.device)
                counts[found] += 1
                if found == "wrong" or (options.verbose and detail):
                    print(f"{found}: {call.label}: {detail[:200]}", flush=True)
    print(f"{counts.total()} calls:", ", ".join(f"{counts[one]} {one}" for one in VERDICTS))
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
