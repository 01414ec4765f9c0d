"""A compiled function that raises has changed none of its inputs, and copies few to ensure it."""

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check
from torch.profiler import profile

from magpy_nb.backends.inductor.eager_call import BadDataError

SIZE = 256


def allocated_bytes(function, inputs):
    with profile(profile_memory=True) as profiler:
        function(*inputs)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def assert_untouched_after(error, function, inputs):
    before = [(tensor.clone(), tensor._version) for tensor in inputs]
    assert function.is_atomic
    with pytest.raises(error):
        function(*inputs)
    for tensor, (values, version) in zip(inputs, before, strict=True):
        assert torch.equal(tensor, values)
        assert tensor._version == version


def update_then_look_up(weight, mean, count, x, labels):
    count += 1
    loss = F.cross_entropy(x @ weight, labels)
    mean.lerp_(weight, 0.1)
    weight.addcdiv_(mean, mean.abs() + count, value=-0.1)
    return loss, x[:, 0][labels]


@pytest.fixture(scope="module")
def update(compiler):
    weight, mean = torch.randn(2, SIZE, SIZE).unbind()
    inputs = weight.clone(), mean.clone(), torch.tensor(1.0), torch.randn(2, SIZE), torch.arange(2)
    return check(compiler, update_then_look_up, *inputs, rtol=1e-4, atol=1e-4), inputs


@pytest.mark.parametrize("label", [SIZE, 2], ids=["before the writes", "after the writes"])
def test_a_failed_check_writes_nothing(update, label):
    function, inputs = update
    assert_untouched_after(BadDataError, function, (*inputs[:-1], torch.tensor([0, label])))


def test_updates_are_made_in_place_with_no_copy(update):
    function, inputs = update
    assert 0 < allocated_bytes(function, inputs) < inputs[0].nbytes / 10


def test_a_write_that_a_fallible_op_reads_is_taken_back(compiler):
    def run(table, rows, other):
        table.index_put_((rows,), other[0], accumulate=True)
        other.mul_(2)
        return torch.linalg.cholesky(table)

    inputs = torch.eye(3), torch.tensor([1]), torch.full((2, 3), 0.1)
    function = check(compiler, run, *inputs)
    inputs[2].fill_(-5)
    assert_untouched_after(RuntimeError, function, inputs)


def test_running_out_of_memory_anywhere_writes_nothing(compiler, monkeypatch):
    def run(x, y):
        x += 1
        y.copy_(x @ y)
        return x.sum(), y.flip(0) * 2, torch.cat([x, y])[1:] + 1, (x @ y.T).cumsum(0)

    left = [float("inf")]

    def allocate(*args, real=torch._C._dynamo.guards._empty_strided_cpu):
        left[0] -= 1
        if left[0] < 0:
            raise MemoryError
        return real(*args)

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    function = check(compiler, run, *inputs)
    left[0] = 1000
    function(*inputs)
    allocations = 1000 - left[0]
    assert allocations >= 4
    for left[0] in range(allocations):
        assert_untouched_after(MemoryError, function, inputs)
