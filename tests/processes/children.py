"""A program that uses compiled functions in child processes. It prints what each child did."""

import concurrent.futures
import json
import multiprocessing
import os
import sys
import threading
import time

import joblib
import torch
from compiler.processes import workers

import magpy_nb
from magpy_nb.builds import compiler as builds
from magpy_nb.policy import demand

x = torch.linspace(-1, 1, 8)


def wave(t):
    return (t * 2).sin() + 1


def use(function, patience=0):
    """The child's hits, its graphs' states, and the number of compilers that it has started."""
    builds.HEAD_START_SECONDS = demand.MIN_OPERATIONS = 0
    before = magpy_nb.stats().hits
    for _ in range(4):
        torch.testing.assert_close(function(x), wave(x))
    states, deadline = [], time.monotonic() + patience
    # A thread that has yet to start looks idle, so a child that needs a compiler gets `patience`.
    while not workers(os.getpid()) and (is_building() or time.monotonic() < deadline):
        time.sleep(0.01)
    if magpy_nb.stats().graphs:
        states = magpy_nb.stats().to_frame("graphs").state.tolist()
    return [magpy_nb.stats().hits - before, states, len(workers(os.getpid()))]


def is_building():
    return any(is_busy(*one) for one in sys._current_frames().items())


def is_busy(thread, frame):
    while frame is not None and not frame.f_code.co_filename.endswith("background.py"):
        frame = frame.f_back
    return frame is not None and thread != threading.get_ident()


class Uses(torch.utils.data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return use(self.function)


def loader(function, method):
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
    (outcome,) = torch.utils.data.DataLoader(Uses(function), **options)
    return outcome


def pool(function, method):
    with multiprocessing.get_context(method).Pool(1) as processes:
        return processes.apply(use, (function,))


def executor(function, method):
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(1, context) as processes:
        return processes.submit(use, function).result()


def parallel(function, method):
    return joblib.Parallel(2, backend=method)([joblib.delayed(use)(function)])[0]


def rank(function, method):
    queue = multiprocessing.get_context(method).SimpleQueue()
    torch.multiprocessing.start_processes(run_rank, (function, queue), start_method=method)
    return queue.get()


def run_rank(index, function, queue):
    queue.put(use(function, patience=120))


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a loader's worker, where the parent's records then fit
    outcomes = {}
    for case in sys.argv[1:]:
        start, method, *flags = case.split()
        function = magpy_nb.compile(wave, wait="wait" in flags)
        if "warm" in flags:
            for _ in range(3):
                function(x)
        outcomes[case] = globals()[start](function, method)
        magpy_nb.reset()
    print(json.dumps(outcomes))
