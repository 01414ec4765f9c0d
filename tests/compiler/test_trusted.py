"""Who makes an op's code, and what holds of the code that is ours. `tests/ops/` has the values."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check, compiled, torch_calls
from compiler.recording import record
from harness import define

import magpy_nb
from magpy_nb.backends.inductor.kernels import MATH_FUNCTIONS
from magpy_nb.backends.inductor.lowering import lower


def test_an_unlisted_op_runs_eagers_kernel_between_fused_ones(compiler):
    x = torch.rand(8, 40)
    function = check(compiler, lambda x: (x.sin() + 2).acosh().cos() * 3, x)
    names = ("acosh", "sin", "cos", "mul")
    assert [torch_calls(function, [x], name) for name in names] == [["aten::acosh"], [], [], []]


def test_a_pools_positions_come_from_eagers_kernel_if_they_are_used(compiler):
    x = torch.full((1, 2, 9, 9), -math.inf)
    both = check(compiler, lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)
    values = check(compiler, lambda x: F.max_pool2d(x, 3, 2, 1), x)
    assert [len(torch_calls(one, [x], "_with_indices")) for one in (both, values)] == [1, 0]


def test_erf_has_its_digits_everywhere(compiler):
    sizes = torch.cat([torch.logspace(-30, 0, 500), torch.linspace(0, 6, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([1e30, math.inf, -math.inf, math.nan])])
    (got,) = compiled(compiler, torch.erf, x)(x)
    torch.testing.assert_close(got, x.double().erf().float(), rtol=5e-7, atol=0, equal_nan=True)
    assert got[:-1].abs().max() == 1 and torch.equal(got[:-1].signbit(), x[:-1].signbit())


def test_a_number_has_one_result_in_any_loop_and_beside_any_other(compiler):
    def apply(x):
        ops = {"pow": lambda x: x**1.3, "exp2": lambda x: 2**x}
        return [ops.get(name, getattr(torch, name))(x) for name in MATH_FUNCTIONS]

    def run(dense, mixed, *singles):
        return [result for x in (dense, mixed, *singles) for result in apply(x)]

    dense = torch.rand(64) * 3
    mixed = torch.stack([dense, dense * 1e6], 1).flatten()
    inputs = dense, mixed, dense[0].clone(), dense[1].clone()
    results, count = compiled(compiler, run, *inputs)(*inputs), len(MATH_FUNCTIONS)
    for at, name in enumerate(MATH_FUNCTIONS):
        of_dense, of_mixed, *of_singles = results[at::count]
        assert torch.equal(of_dense, of_mixed[::2]), name
        assert torch.equal(of_dense[:2], torch.stack(of_singles)), name


def test_a_norm_that_overflows_costs_one_uncompiled_call():
    run = define("def run(x): return F.layer_norm(x, [100]) * 2")["run"]
    fast, x = magpy_nb.compile(run, wait=True), torch.randn(4, 100)
    for scale in 1, 1, 1e30, 1e19, 1:
        torch.testing.assert_close(fast(x * scale), run(x * scale), equal_nan=True)
    stats = magpy_nb.stats()
    assert (stats.hits, stats.graphs, stats.breaks, stats.compiles) == (4, 1, 0, 1)
    assert not any(stats.to_frame("graphs")["reason"])


def test_quantile_gives_its_gradient_to_eagers_choice_among_equals():
    run = define("def run(x): return torch.autograd.grad((x * 2).quantile(0.3), x)[0] + 1")["run"]
    fast, x = magpy_nb.compile(run, backend="eager"), (torch.arange(90.0) % 3).requires_grad_()
    assert all(torch.equal(fast(x), run(x)) for _ in range(3))
    assert "quantile() under autograd" in magpy_nb.stats().to_frame("breaks")["reason"].iloc[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_number_that_an_op_reads_from_a_tensor_keeps_its_digits(dtype, unchecked):
    def run(x, number):
        return torch._foreach_add([x], number)[0].relu()

    x, number = torch.zeros(40, dtype=dtype), torch.tensor(math.pi, dtype=dtype)
    fast = magpy_nb.compile(run, wait=True)
    assert all(torch.equal(fast(x, number), run(x, number)) for _ in range(2))
    stats = magpy_nb.stats()
    assert (stats.hits, stats.compiles, stats.breaks) == (1, 1, 0)


def test_a_sum_over_tiles_stores_nothing_past_its_result():
    def summed(x, y, z):
        return (x * y / (y * y + z * z)).sum(0)

    y, z = torch.rand(5, 10).T[:, None], torch.rand(5, 20).T[::2]
    [kernel] = lower(record(summed, torch.rand(10, 10, 5), y, z)[0]).wrapper.kernels
    stores = re.findall(r"\.store\(out_ptr0.*", kernel)
    assert all(store.endswith("(5L));") for store in stores) and "transpose_mxn" not in kernel
