"""Hold compiled code against eager, for each of PyTorch's operators in each variant.

The check that would drop wrong code is off. Many calls share a graph, which is halved until a
failure has one owner. A child process does the work, so a crash costs one call.
"""

import argparse
import collections
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from ops.comparing import difference, outcome, run_all
from ops.samples import OPS, VARIANTS, calls_of, run
from torch.utils._python_dispatch import TorchDispatchMode

import magpy_nb
from magpy_nb import torch_compat
from magpy_nb.backends.inductor import trusted
from magpy_nb.builds.compiler import Compiler
from magpy_nb.runtime.session import session

FAULTS = ("wrong", "raised", "died")
# Inductor has made the code of all of a call's ops, of some or of none. Or it got no graph.
SERVED = ("compiled", "mixed", "eager's kernels")
VERDICTS = (*SERVED, "uncompiled", "uncaptured", *FAULTS)
BATCH = 40
# These run on a GPU alone.
NOT_ON_CPU = {"cudnn_batch_norm", "cudnn_batch_norm_backward"}


class Kernels(TorchDispatchMode):
    """Which of the ATen ops that it sees are Inductor's to compile, and which are eager's."""

    def __init__(self):
        super().__init__()
        self.compiled, self.left = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = torch_compat.op_family(op)
        given = torch_compat.named_arguments(op, args, kwargs or {})
        first = result[:1] if type(result) is tuple else result
        if name in trusted.COMPILED | trusted.FACTORIES and trusted.is_trusted(op, given, first):
            self.compiled.add(name)
        elif name not in trusted.METADATA:
            self.left.add(name)
        return result


def kernels_of(call):
    arguments = call.fresh()
    with Kernels() as kernels:
        run(*arguments)
    if call.leaves and (len(kernels.compiled) > 1 or kernels.left):
        kernels.compiled.discard("clone")  # `run` has added that.
    return kernels


def attempt(calls, backend, is_dynamic):
    """A verdict on them all, its reason, and the outcome of a replay."""
    magpy_nb.reset()
    fast = magpy_nb.compile(run_all, backend=backend, wait=True, dynamic=is_dynamic or None)
    try:
        outcome(fast, calls)
        hits = magpy_nb.stats().hits
        got = outcome(fast, calls)
    except Exception as error:
        return "raised", repr(error), None
    stats, log = magpy_nb.stats(), session.log
    if log.breaks or not (stats.graphs and stats.hits > hits):
        return "uncaptured", log.breaks[0].message if log.breaks else "no graph, or no hit", got
    causes = [graph.cause.message for graph in log.graphs if graph.cause]
    return ("uncompiled", causes[0], got) if causes else ("served", "", got)


class Sweep:
    def __init__(self, log):
        self.log = log
        log.touch()
        self.rows = {row["call"]: row for row in map(json.loads, log.read_text().splitlines())}

    def note(self, call, verdict, detail="", **more):
        row = {"call": call, "verdict": verdict, "detail": detail, **more}
        with self.log.open("a") as file:
            print(json.dumps(row), file=file)

    def work(self, variant, names, seed):
        is_dynamic, batch = VARIANTS[variant].is_dynamic, []
        for call in itertools.chain.from_iterable(self.new_calls(n, variant, seed) for n in names):
            if self.rows.get(call.label, {}).get("verdict") == "shared a crash":
                self.check([call], is_dynamic)
                continue
            # What capture turns down would spoil a batch.
            self.note(call.label, "died", "during capture")
            verdict, detail, _ = attempt([call], "eager", is_dynamic)
            self.note(call.label, "waiting" if verdict == "served" else verdict, detail)
            batch += [call] * (verdict == "served")
            if len(batch) == BATCH:
                self.check(batch, is_dynamic)
                batch = []
        self.check(batch, is_dynamic)

    def new_calls(self, name, variant, seed):
        key = f"{name} [{variant}]"
        if self.rows.get(key, {}).get("verdict") == "crashes eager":
            return []
        self.note(key, "crashes eager")
        calls = calls_of(name, variant, seed)
        chosen = list(itertools.islice(calls, 1))
        if chosen and len((kernels := kernels_of(chosen[0])).compiled) > len(kernels.left):
            chosen += itertools.islice(calls, VARIANTS[variant].samples - 1)
        self.note(key, "sampled")
        return [c for c in chosen if self.rows.get(c.label, {}).get("verdict") not in VERDICTS]

    def check(self, calls, is_dynamic):
        if not calls:
            return
        for call in calls:
            self.note(call.label, "died" if len(calls) == 1 else "shared a crash")
        verdict, detail, got = attempt(calls, "inductor", is_dynamic)
        if verdict != "served" and len(calls) > 1:
            self.check(calls[: len(calls) // 2], is_dynamic)
            self.check(calls[len(calls) // 2 :], is_dynamic)
            return
        want = outcome(run_all, calls)
        for at, call in enumerate(calls):
            if wrong := got and difference(call, want[at], got[at]):
                self.note(call.label, "wrong", wrong)
            elif verdict != "served":
                self.note(call.label, verdict, detail)
            else:
                kernels = kernels_of(call)
                kind = SERVED[bool(kernels.left) + bool(kernels.left and not kernels.compiled)]
                self.note(call.label, kind, compiled=sorted(kernels.compiled))


def sweep(plan, seed, log):
    """`plan` has the names of ops by variant. Returns the last row for each call."""
    while True:
        if (child := os.fork()) == 0:
            _work_and_exit(plan, seed, log)
        status = os.waitpid(child, 0)[1]
        if not os.WIFSIGNALED(status):
            assert status == 0, "the sweep itself has failed"
            return [row for row in Sweep(log).rows.values() if row["verdict"] in VERDICTS]


def _work_and_exit(plan, seed, log):
    warnings.simplefilter("ignore")
    Compiler.checks_code, status = False, 1
    try:
        with tempfile.TemporaryDirectory() as cache:
            os.environ |= {"MAGPY_STRICT": "1", "MAGPY_CACHE_DIR": cache}
            for variant, names in plan.items():
                Sweep(log).work(variant, names, seed)
        status = 0
    except BaseException:
        traceback.print_exc()
    session.close()
    os._exit(status)


def report(rows, is_whole, shown):
    for row in rows:
        if row["verdict"] in shown:
            print(f"{row['verdict']}: {row['call']}: {row['detail'][:240]}")
    calls = collections.Counter(row["verdict"] for row in rows)
    print(f"{len(rows)} calls:", ", ".join(f"{calls[one]} {one}" for one in VERDICTS))
    # An op counts by its best call in float32, or else in the first variant that it has.
    ops = {}
    for row in rows:
        name, variant = re.match(r"(.*) \[(.*), sample", row["call"]).groups()
        rank = list(VARIANTS).index(variant), VERDICTS.index(row["verdict"])
        if not name.startswith("program"):
            ops[name] = min(ops.get(name, rank), rank)
    counts = collections.Counter(VERDICTS[verdict] for _, verdict in ops.values())
    print(f"{len(ops)} ops:", ", ".join(f"{counts[one]} {one}" for one in VERDICTS[:5]))
    met = {name for row in rows for name in row.get("compiled", ())}
    untested = trusted.COMPILED - met - NOT_ON_CPU if is_whole else ()
    if untested:
        print("Trusted, and never compiled:", *sorted(untested))
    return int(bool(untested) or any(calls[fault] for fault in FAULTS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the ops whose names match this pattern")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--slice", type=int, help="so many ops for each variant, by the seed")
    parser.add_argument("--seed", type=int, default=0, help="chooses samples and special values")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder of verdicts, to resume from")
    parser.add_argument("--verbose", action="store_true", help="list what Inductor didn't get")
    options = parser.parse_args()
    names, generator = [n for n in OPS if re.search(options.k, n)], random.Random(options.seed)
    plan = {}
    for variant in options.variants:
        share = 1 if options.k else VARIANTS[variant].share
        count = min(options.slice or len(names), len(names))
        plan[variant] = sorted(generator.sample(names, math.ceil(count * share)))
    folder = options.logs or Path(tempfile.mkdtemp())
    folder.mkdir(exist_ok=True)
    print(f"torch {torch.__version__}, with verdicts in {folder}", flush=True)
    # Each job takes every so many ops, so that they end together.
    shares = [
        (
            {one: ops[job :: options.jobs] for one, ops in plan.items()},
            options.seed,
            folder / f"{job}",
        )
        for job in range(options.jobs)
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        rows = [row for part in pool.map(sweep, *zip(*shares, strict=True)) for row in part]
    is_whole = not (options.k or options.slice) and len(plan) == len(VARIANTS)
    shown = VERDICTS[3:] if options.verbose else FAULTS
    return report(rows, is_whole, shown)


if __name__ == "__main__":
    sys.exit(main())
