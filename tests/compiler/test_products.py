"""Small and narrow matrix products, which have kernels of their own."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check, torch_calls

import magpy_nb
from magpy_nb.backends.inductor import artifact, shared_products
from magpy_nb.backends.inductor.kernels import build_library
from magpy_nb.backends.inductor.products import product_kernels
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.runtime.session import session

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="left to torch here"
)
# Rows, depth and columns: whole tiles, and every kind of remainder.
SIZES = [(12, 16, 32), (9, 19, 37), (1, 5, 8), (15, 2, 1), (8, 512, 24), (2, 3, 10), (3, 37, 16)]


def layouts(rows, columns, dtype):
    yield torch.randn(rows, columns, dtype=dtype)
    yield torch.randn(columns, rows, dtype=dtype).T
    yield torch.randn(rows + 1, columns + 3, dtype=dtype)[1:, 3:]


def test_every_layout_remainder_and_bias(compiler):
    groups = []
    for (rows, depth, columns), dtype in itertools.product(SIZES, (torch.float32, torch.float64)):
        pairs = itertools.product(layouts(rows, depth, dtype), layouts(depth, columns, dtype))
        biases = itertools.cycle([None, (columns,), (rows, 1), (rows, columns), ()])
        for (left, right), bias in zip(pairs, biases, strict=False):
            groups.append(
                [left, right] + [torch.randn(bias or (), dtype=dtype)] * (bias is not None)
            )

    def run(*_):
        return [
            torch.addmm(*bias, left, right) if bias else left.mm(right)
            for left, right, *bias in groups
        ]

    inputs = list(itertools.chain(*groups))
    function = check(compiler, run, *inputs, rtol=1e-4, atol=1e-4)
    for got, want in zip(function(*inputs), run(), strict=True):
        if got.dtype is torch.float64:
            torch.testing.assert_close(got, want, rtol=0, atol=1e-12)
    assert torch_calls(function, inputs, "mm") == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_narrow_products_of_any_depth(compiler, dtype):
    def run(left, narrow, wider, bias):
        return left @ narrow, torch.addmm(bias, left, wider)

    shapes = (131, 2000), (2000, 16), (2000, 32), (131, 1)
    inputs = [torch.randint(-9, 10, shape).to(dtype) for shape in shapes]
    assert torch_calls(check(compiler, run, *inputs, rtol=0, atol=0), inputs, "mm") == []


def test_views_inside_the_graph(compiler):
    def run(x, y):
        return torch.cat([x[1:, 2:] @ y[:, 2:].T, y[:3, 1:9] @ x[:8, :9]]), x[:, 0].expand(
            8, 10
        ) @ y.T

    check(compiler, run, torch.randn(10, 10), torch.randn(9, 10))


def test_large_scaled_and_half_products_are_left_to_torch(compiler):
    def run(large, small, half):
        return large @ large, torch.addmm(small, small, small, beta=0.5, alpha=2), half @ half

    inputs = torch.rand(900, 900), torch.rand(8, 8), torch.rand(8, 8, dtype=torch.bfloat16)
    assert len(torch_calls(check(compiler, run, *inputs), inputs, "mm")) == 3


def test_shared_products_in_every_layout_and_on_any_threads(tmp_path):
    def whole_numbers(tensor):
        return tensor.mul_(3).round_()

    cases, biases = [], itertools.cycle(["none", "row", "column", "whole", "scalar"])
    for rows, depth, columns in (16, 1100, 96), (67, 512, 75), (301, 700, 8), (25, 130, 700):
        lefts, rights = (
            layouts(*shape, torch.float32) for shape in ((rows, depth), (depth, columns))
        )
        for left, right in itertools.product(lefts, rights):
            shapes = {
                "row": (columns,),
                "column": (rows, 1),
                "whole": (rows, columns),
                "scalar": (),
            }
            bias = [torch.randn(shapes[name])] if (name := next(biases)) in shapes else []
            memory = torch.zeros(rows + 7, columns + 1)
            cases.append(([*map(whole_numbers, (*bias, left, right))], memory, memory[:rows, :-1]))
    specs = [map(TensorSpec.of, (*operands, out)) for operands, _, out in cases]
    library = artifact._library(
        build_library([shared_products.kernel(*one) for one in specs], tmp_path)
    )
    threads = torch.get_num_threads()
    try:
        for count, (number, (operands, memory, out)) in itertools.product(
            (1, 2, 3), enumerate(cases)
        ):
            torch.set_num_threads(count)
            getattr(library, f"kernel_{number}")(*operands, out.fill_(torch.nan))
            assert torch.equal(out, (torch.addmm if len(operands) == 3 else torch.mm)(*operands))
            assert not memory[len(out) :].any() and not memory[:, -1].any()
    finally:
        torch.set_num_threads(threads)


def test_middling_products_are_ours_only_where_that_gains(compiler):
    inputs = torch.randn(96, 600), torch.randn(200, 600), torch.randn(200)
    function = check(compiler, F.linear, *inputs, rtol=1e-4, atol=1e-3)
    assert len(torch_calls(function, inputs, "mm")) == (not shared_products.outruns_blas())


def test_nothing_is_written_past_the_last_row(tmp_path):
    right = torch.ones(4, 40)
    products = {
        rows: list(map(TensorSpec.of, (torch.ones(rows, 4), right, torch.ones(rows, 40))))
        for rows in range(1, 10)
    }
    library = artifact._library(build_library(list(product_kernels(products).values()), tmp_path))
    for number, rows in enumerate(products):
        memory = torch.zeros(rows + 6, 40)
        getattr(library, f"kernel_{number}")(torch.ones(rows + 6, 4), right, memory)
        assert memory.sum(1).tolist() == [160] * rows + [0] * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_whose_sizes_change(dtype):
    def run(x, y, mask):
        scores = (x @ y.mT).masked_fill(~mask[:, None], -9)
        return scores @ y, F.linear(x, weight, bias), x[0].T @ x[1], y[:, 1, :] @ weight.T

    def whole_numbers(*shape):
        return torch.randint(-3, 4, shape).to(dtype)

    weight, bias = (torch.nn.Parameter(whole_numbers(*shape), False) for shape in ((37, 20), (37,)))
    compiled = magpy_nb.compile(run, wait=True, dynamic=True)
    # The last has operands that are too deep for the kernel, and so go to torch.
    for count, rows, others in (5, 40, 33), (2, 3, 2), (3, 7, 70), (9, 131, 64), (2, 600, 513):
        inputs = whole_numbers(count, rows, 20), whole_numbers(count, others, 20)
        inputs += (torch.rand(count, others) > 0.5,)
        torch.testing.assert_close(compiled(*inputs), run(*inputs), rtol=0, atol=0)
    assert (magpy_nb.stats().hits, magpy_nb.stats().breaks) == (4, 0)
    with torch.profiler.profile() as profiler:
        (shared,) = session.graphs.distinct()
        shared.compiled(*(whole_numbers(3, 9, 20),) * 2, torch.ones(3, 9) > 0, weight, bias)
    assert not [event for event in profiler.events() if event.name.endswith("mm")]
