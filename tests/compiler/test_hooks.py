"""What becomes of a graph where Inductor lacks a name that we hook, or ignores the hook.

Inductor runs in a child process, which each test may patch as it likes.
"""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from compiler.recording import record

from magpy_nb import requirements
from magpy_nb.backends.declined import cause_in_worker
from magpy_nb.ir.reasons import Reason

# Inductor is only slower to start without these, so their absence must cost no graph.
ONLY_FOR_SPEED = ("VecISA", "VecISA.check_build", "CacheBase", "CacheBase.get_system")


def step(weights, x, rows):
    weights.add_(1)
    return (x @ x).exp()[rows]


def graph():
    return record(step, torch.ones(4), torch.ones(4, 4), torch.arange(2))[0]


def cause_of(action):
    try:
        action()
    except Exception as error:
        return cause_in_worker(error)
    return None


def each_missing_hook_is_a_reason(folder):
    from magpy_nb.backends.inductor.lowering import lower
    from magpy_nb.torch_compat import fakes, inductor, inductor_cpp, inductor_scheduler, lookup

    asked, load = {}, lookup.load

    def without(lacking):
        def look_up(module, path):
            asked[module, path] = None
            return load(module, f"{path}_" if (module, path) == lacking else path)

        stack = contextlib.ExitStack()
        for user in filter(lambda m: hasattr(m, "load"), modules):
            stack.enter_context(mock.patch.object(user, "load", look_up))
        return stack

    modules = lookup, fakes, inductor, inductor_cpp, inductor_scheduler
    lower(graph())  # Some names are asked for only once.
    with without(None):
        lower(graph())
    assert len(asked) > 40
    for module, path in list(asked):
        with without((module, path)):
            cause = cause_of(lambda: lower(graph()))
        if path in ONLY_FOR_SPEED:
            assert cause is None, (path, cause)
        else:
            assert cause and cause.reason is Reason.MISSING and path in cause.detail, (path, cause)


def writes_are_early_if_the_order_is_ignored(folder):
    from magpy_nb.backends.inductor.lowering import lower
    from magpy_nb.torch_compat import inductor_scheduler

    assert lower(graph()).code.written_last == {0}
    with mock.patch.object(inductor_scheduler, "divided", lambda *_: contextlib.nullcontext()):
        assert lower(graph()).code.written_last == set()


def an_untested_torch_gets_a_trial(folder):
    from magpy_nb.backends.inductor import lowering
    from magpy_nb.torch_compat import inductor_scheduler

    requirements.NEWEST_TORCH = (2, 0)
    assert cause_of(lambda: lowering.compile_graph(graph(), folder)) is None
    assert lowering._fault_in_writes.cache_info().misses == 1

    lowering._fault_in_writes.cache_clear()
    with (
        mock.patch.object(inductor_scheduler, "divided", lambda *_: contextlib.nullcontext()),
        mock.patch.object(inductor_scheduler, "written_last", lambda _: frozenset(range(3))),
    ):
        cause = cause_of(lambda: lowering.compile_graph(graph(), folder))
    assert re.fullmatch("with torch .*, its writes come before its checks", cause.detail)
    reader = record(torch.clone, torch.ones(4))[0]
    assert cause_of(lambda: lowering.compile_graph(reader, folder)) is None


SCENARIOS = (
    each_missing_hook_is_a_reason,
    writes_are_early_if_the_order_is_ignored,
    an_untested_torch_gets_a_trial,
)


def test_hooks_that_are_missing_or_ignored(tmp_path):
    command = [sys.executable, "-m", "compiler.test_hooks", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout.split() == [scenario.__name__ for scenario in SCENARIOS], done.stderr


if __name__ == "__main__":
    for scenario in SCENARIOS:
        scenario(Path(sys.argv[1]))
        print(scenario.__name__)
