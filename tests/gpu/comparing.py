"""Runs a program in eager and under Inductor, each with a random stream of its own."""

import warnings

import torch

import magpy_nb
from magpy_nb.verify import gate

# Enough calls for two captures, the check against eager, and a launch whose inputs move.
WARM_UP = 2 + gate.MAX_CALLS + 6
# It gains an item at each replay of a CUDA graph, under the fixture `replays`.
REPLAYS = []


def waits_in(action):
    with warnings.catch_warnings(record=True, action="always") as given:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in given)


class Side:
    def __init__(self, make, device, wrap):
        self.device = device
        torch.manual_seed(0)
        self.program = make(device)
        self.step = wrap(self.program)
        self.state = self.random_state()

    def random_state(self):
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def __call__(self, call):
        torch.set_rng_state(self.state[0])
        for state in self.state[1:]:
            torch.cuda.set_rng_state(state, self.device)
        try:
            return self.step(call), self.random_state()
        finally:
            self.state = self.random_state()


class Sides:
    def __init__(self, make, device, tolerance=1e-4, **options):
        self.plain = Side(make, device, lambda step: step)
        self.jitted = Side(make, device, magpy_nb.compile(wait=True, **options))
        self.tolerance, self.calls = tolerance, 0

    def run(self, times):
        """Results are compared at the end, so that a later call can't have changed one unseen."""
        calls = range(self.calls, self.calls + times)
        self.calls += times
        wanted, got = ([side(call) for call in calls] for side in (self.plain, self.jitted))
        for (result, state), (own_result, own_state) in zip(wanted, got, strict=True):
            limits = {"atol": self.tolerance, "rtol": self.tolerance}
            torch.testing.assert_close(own_result, result, check_stride=True, **limits)
            assert all(map(torch.equal, own_state, state))
        return self

    def change(self, action):
        action(self.plain.program), action(self.jitted.program)
        return self

    def expect(self, hits, compiles, breaks=0, uncompiled=0):
        stats = magpy_nb.stats()
        causes = [graph.cause for graph in stats._log.graphs if graph.cause]
        assert len(causes) == uncompiled, causes
        why = [miss.explanation for miss in stats._log.recent_misses], stats._log.breaks
        assert (stats.hits, stats.compiles, stats.breaks) == (hits, compiles, breaks), why
        return self

    def launch(self, cuda_graphs):
        """Go on until a CUDA graph serves the calls, where there is to be one."""
        if self.plain.device.type == "cuda" and cuda_graphs is not False:
            self.run(WARM_UP)
            before = len(REPLAYS)
            self.run(1)
            assert len(REPLAYS) > before, magpy_nb.stats()._log.graphs[-1].schedule_cause
        return self

    def expect_launches(self, count, replays=None):
        """Of the latest graph: its launches, and the CUDA graphs that one more call replays."""
        graph = magpy_nb.stats()._log.graphs[-1]
        assert (graph.schedules, graph.schedule_cause) == (count, None), (
            graph.schedules,
            graph.schedule_cause and graph.schedule_cause.detail,
        )
        before = len(REPLAYS)
        self.run(1)
        assert replays in (None, len(REPLAYS) - before), len(REPLAYS) - before
        return self
