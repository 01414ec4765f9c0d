"""Train one program twice, plainly and compiled, and compare all that the steps leave behind."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import magpy_nb


class Trainers:
    """The source defines `run(step)`, and its models, optimisers and tensors as globals."""

    def __init__(self, source, backend="inductor"):
        self.backend = backend
        self.plain, self.jitted = sides = [{"torch": torch, "nn": nn, "F": F} for _ in range(2)]
        self.step = 0
        self.change(textwrap.dedent(source))
        self.runs = sides[0]["run"], magpy_nb.compile(sides[1]["run"], backend=backend, wait=True)

    def change(self, source):
        for names in (self.plain, self.jitted):
            torch.manual_seed(0)
            exec(source, names)
        return self

    def train(self, steps, reason=None, **tolerances):
        """The last step must be one replay. Each graph is compiled, or else has this reason."""
        for self.step in range(self.step + 1, self.step + steps + 1):
            before = magpy_nb.stats()
            results = [self._call(run) for run in self.runs]
        after = magpy_nb.stats()
        assert (after.hits - before.hits, after.misses - before.misses) == (1, 0)
        used = [graph for graph in after._log.graphs if graph.state in ("compiled", "uncompiled")]
        reasons = {graph.cause and graph.cause.detail for graph in used}
        assert reasons == {reason}, reasons
        self._compare(*results, **tolerances)
        return self

    def fail(self, error):
        for run in self.runs:
            with pytest.raises(error):
                self._call(run)
        self._compare([], [])
        return self

    def _call(self, run):
        torch.manual_seed(self.step)
        return [*tensors_in(run(self.step)), torch.get_rng_state()]

    def _compare(self, plain_results, jitted_results, **tolerances):
        plain, jitted = (list(tensors_in(side)) for side in (self.plain, self.jitted))
        got, want = jitted + jitted_results, plain + plain_results
        torch.testing.assert_close(got, want, check_stride=True, **tolerances)
        if self.backend != "aot_eager":  # which moves version counters as it likes
            assert [tensor._version for tensor in got] == [tensor._version for tensor in want]


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
        if value.is_leaf:
            yield from tensors_in(value.grad)
    elif isinstance(value, nn.Module):
        yield from tensors_in([*value.parameters(), *value.buffers()])
    elif isinstance(value, torch.optim.Optimizer):
        yield from tensors_in(list(value.state.values()))
    elif isinstance(value, dict):
        yield from tensors_in([item for name, item in value.items() if name != "__builtins__"])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
