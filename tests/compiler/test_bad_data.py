"""Values on which eager raises. Compiled code must raise too, and leave the process alive."""

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check

from magpy_nb.backends.inductor.eager_call import BadDataError

# Enough elements for Inductor to use several threads.
COUNT = 20_000
ROWS = 8
LOWEST = torch.iinfo(torch.int64).min

# Each op, and the values that it must refuse. All of them accept 1.
OPS = {
    "embedding": (lambda x, n: F.embedding(n, x).sin(), [ROWS, -1, 2**40]),
    "subscript": (lambda x, n: x[n].sin(), [ROWS, -ROWS - 1]),
    "gather": (lambda x, n: x[0].gather(0, n).sin(), [ROWS, -1]),
    "index_select": (lambda x, n: x.index_select(1, n).sin(), [ROWS, -1]),
    "scatter": (lambda x, n: x[0].scatter(0, n, 2.0), [ROWS, -1]),
    "scatter_add": (lambda x, n: n[:ROWS].scatter_add(0, n, n), [ROWS, -1]),
    "index_add": (lambda x, n: n[:ROWS].index_add(0, n, n), [ROWS, -1]),
    "index_put": (lambda x, n: x.index_put((n,), x[0, 0]), [ROWS, -ROWS - 1]),
    "take": (lambda x, n: x.take(n), [ROWS * ROWS]),
    "one_hot": (lambda x, n: F.one_hot(n, ROWS), [ROWS, -1]),
    "cross_entropy": (
        lambda x, n: F.cross_entropy(x[:1].expand(COUNT, ROWS), n, reduction="none"),
        [ROWS, -1],
    ),
    "unused": (lambda x, n: (x[n], x + 1)[1], [ROWS]),
    "floor_divide": (lambda x, n: torch.arange(COUNT) // n, [0]),
    "truncated_divide": (lambda x, n: torch.arange(COUNT).div(n, rounding_mode="trunc"), [0]),
    "remainder": (lambda x, n: 7 % n, [0]),
    "fmod": (lambda x, n: torch.arange(COUNT).fmod(n), [0]),
    "binary_cross_entropy": (
        lambda x, n: F.binary_cross_entropy(n / 2, n / 4, reduction="none"),
        [3, -1],
    ),
    "cholesky": (lambda x, n: torch.linalg.cholesky(n[-2:].float().diag()), [-1]),
    "multinomial": (lambda x, n: n.float().multinomial(1), [-1]),
}
CASES = [(name, value) for name, (_, values) in OPS.items() for value in values]


def every_op(x, *numbers):
    return [op(x, n) for (op, _), n in zip(OPS.values(), numbers, strict=True)]


def good_inputs():
    return torch.randn(ROWS, ROWS), {name: torch.ones(COUNT, dtype=torch.int64) for name in OPS}


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def function(compiler, two_threads):
    x, numbers = good_inputs()
    return check(compiler, every_op, x, *numbers.values())


@pytest.mark.parametrize(("name", "value"), CASES)
def test_raises_where_eager_does(function, name, value):
    x, numbers = good_inputs()
    numbers[name][-1] = value
    with pytest.raises((RuntimeError, IndexError)):
        every_op(x, *numbers.values())
    with pytest.raises((RuntimeError, IndexError)):
        function(x, *numbers.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [("subscript", -ROWS), ("embedding", ROWS - 1), ("cross_entropy", -100), ("floor_divide", -1)],
)
def test_accepts_the_edges_that_eager_does(function, name, value):
    x, numbers = good_inputs()
    numbers[name][-1] = value
    got, want = function(x, *numbers.values()), every_op(x, *numbers.values())
    torch.testing.assert_close(got[:-1], want[:-1])  # the last is random


def test_the_quotient_that_overflows_does_not_trap(compiler):
    def run(dividend, divisor):
        return dividend.div(divisor, rounding_mode="trunc"), dividend % divisor

    function = check(compiler, run, torch.tensor([7, 8]), torch.tensor([-1, 3]))
    with pytest.raises(BadDataError):
        function(torch.tensor([LOWEST, 8]), torch.tensor([-1, 3]))
