"""Runs a program in eager and under Inductor, each with a random stream of its own."""

import torch

import magpy_nb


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

    def expect(self, hits, compiles, breaks=0):
        stats = magpy_nb.stats()
        causes = [graph.cause for graph in stats._log.graphs if graph.cause]
        assert not causes, causes
        why = [miss.explanation for miss in stats._log.recent_misses], stats._log.breaks
        assert (stats.hits, stats.compiles, stats.breaks) == (hits, compiles, breaks), why
        return self
