"""Our matrix kernel stands in for torch's only where it gives the very same bits."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import counts

import magpy_nb
from magpy_nb import _C
from magpy_nb.backends.eager import convolutions, products
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.schedule import View
from magpy_nb.policy.demand import RUNS_TO_PAY
from magpy_nb.runtime.session import session


def view_of(tensor):
    return View(0, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)


def multiply(*operands, out, block, lanes=16):
    product = products.product_of([view_of(one) for one in (out, *operands)], block, lanes)
    addresses = products.ZERO_ADDRESS, *(one.untyped_storage().data_ptr() for one in operands)
    product(out.untyped_storage().data_ptr(), *addresses[-3:])


def by_definition(start, left, right, block):
    """A product of two floats is exact as a double."""
    for first in range(0, left.shape[-1], block):
        total = torch.zeros(())
        for k in range(first, min(first + block, left.shape[-1])):
            total = (total + left[..., k, None].double() * right[..., k, None, :]).float()
        start = start + total
    return start


LAYOUTS = {
    "rows": lambda *shape: torch.randn(shape),
    "columns": lambda *shape: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT,
    "gaps": lambda *shape: torch.randn(*shape[:-2], shape[-2] + 2, 2 * shape[-1])[..., 2:, 1::2],
}


@pytest.mark.parametrize("lanes", [16, 8, 4])
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 1, 2),
        (3, 17, 15),
        (8, 16, 32),
        (13, 40, 49),
        (5, 520, 530),
        (301, 70, 67),
        (3, 33, 20, 18),
    ],
    ids=str,
)
def test_the_bits_depend_on_the_block_alone(sizes, lanes):
    torch.manual_seed(0)
    *batch, rows, depth, columns = sizes
    biases = [(), (columns,), (rows, 1), (rows, columns), None]
    for number, (one, other) in enumerate(itertools.product(LAYOUTS.values(), repeat=2)):
        left, right = one(*batch, rows, depth), other(*batch, depth, columns)
        shape, block = biases[number % 5], (7, 192, _C.MAX_PRODUCT_BLOCK)[number % 3]
        bias = [] if shape is None else [torch.randn(shape)]
        framed = torch.full((*batch, rows + 2, columns + 2), 7.0)
        multiply(*bias, left, right, out=framed[..., 1:-1, 1:-1], block=block, lanes=lanes)
        wanted = by_definition(bias[0] if bias else 0, left, right, block)
        assert are_identical(framed, F.pad(wanted, (1, 1, 1, 1), value=7.0))


def test_an_infinity_stays_in_its_row_and_column():
    left, right, out = torch.ones(5, 9), torch.ones(9, 21), torch.empty(5, 21)
    left[4, 8], right[0, 20] = torch.inf, torch.nan
    multiply(left, right, out=out, block=4)
    assert are_identical(out, left @ right)


def test_it_refuses_a_block_that_it_has_no_room_for():
    with pytest.raises(ValueError, match="no product"):
        multiply(*torch.ones(2, 4, 4), out=torch.empty(4, 4), block=_C.MAX_PRODUCT_BLOCK + 1)


@pytest.fixture
def block_found(monkeypatch):
    """Against a made-up BLAS, which takes so many ticks of a made-up clock where ours takes 1."""

    def find(blas, depth, ticks=2):
        clock = itertools.count()

        def slow(*operands, out):
            blas(*operands, out=out)
            list(itertools.islice(clock, ticks - 1))

        monkeypatch.setattr(torch, "mm", slow)
        monkeypatch.setattr(products, "perf_counter", clock.__next__)
        shapes = (6, 5), (6, depth), (depth, 5)
        return products._winning_block.__wrapped__(tuple(view_of(torch.empty(s)) for s in shapes))

    return find


def in_blocks(block):
    return lambda left, right, out: out.copy_(by_definition(0, left, right, block))


@pytest.mark.parametrize(("depth", "block"), [(9, 9), (100, 24), (247, 123), (51, 26)])
def test_the_trial_finds_the_block(depth, block, block_found):
    assert block_found(in_blocks(block), depth) == block


def test_the_trial_keeps_a_blas_that_is_no_slower(block_found):
    assert block_found(in_blocks(9), 9, ticks=1) is None


def with_a_corner_in_reverse(left, right, out):
    in_blocks(9)(left, right, out)
    out[-1:, -1:] = by_definition(0, left[-1:].flip(1), right[:, -1:].flip(0), 9)


def with_rounded_terms(left, right, out):
    out.copy_(sum(left[:, k, None] * right[k] for k in range(9)))


def with_zeros_skipped(left, right, out):
    out.copy_(by_definition(0, left, right, 9).nan_to_num(0, torch.inf, -torch.inf))


def with_negative_zeros(left, right, out):
    out.copy_(by_definition(-0.0, left, right, 9))


@pytest.mark.parametrize(
    "blas", [with_a_corner_in_reverse, with_rounded_terms, with_zeros_skipped, with_negative_zeros]
)
def test_the_trial_sees_other_bits(blas, block_found):
    assert block_found(blas, 9) is None


@pytest.fixture
def calls(monkeypatch):
    """The kernel wins every trial. On small integers, any order of adding gives torch's bits."""
    seen, make = [], products.product_of

    def counted(*args):
        product = make(*args)
        return lambda *addresses: (seen.append(args), product(*addresses))

    monkeypatch.setattr(products, "_winning_block", lambda *_: 16)
    monkeypatch.setattr(products, "product_of", counted)
    return seen


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


W, B = integers(48, 48).requires_grad_(), integers(48)


def gradients(x):
    y = F.linear(x, W, B)
    return y.detach(), *torch.autograd.grad((y @ W).square().clamp(max=9).sum(), W)


@pytest.mark.parametrize(
    ("function", "ours"),
    [
        (lambda x: [F.linear(x[1:], W.detach(), B) + 1], 1),
        (lambda x: [x @ x.mT], 1),
        (gradients, 5),
        (lambda x: [torch.addmm(B, x[0], W.detach(), alpha=2)], 0),
        (lambda x: [x.double() @ x.mT.double()], 0),
        (lambda x: [x[0, :1] @ W.detach()], 0),
        (lambda x: [x[0, :1].expand(4, 48) @ W.detach()], 0),
    ],
    ids=["from an offset", "a batch", "gradients", "alpha", "float64", "one row", "expanded"],
)
def test_a_schedule_uses_it(function, ours, calls):
    fast = magpy_nb.compile(function, backend="eager", wait=True)
    for _ in range(6):
        x = integers(3, 10, 48)
        calls.clear()
        assert all(map(are_identical, fast(x), function(x)))
    assert (counts()["hits"], counts()["breaks"], session.log.graphs[-1].schedules) == (5, 0, 1)
    assert len(calls) == ours


@pytest.mark.parametrize("width", [10, 64, 200, 401])
def test_training_has_eagers_bits_whichever_kernel_wins(width):
    def train(wrap):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width) for _ in range(2)]
        model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
        optimiser = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()

        for _ in range(12):
            step(torch.randn(37, width))
        return model.parameters()

    found = train(magpy_nb.compile(backend="eager", wait=True))
    assert all(map(are_identical, found, train(lambda function: function)))
    assert counts()["hits"] >= 10 and session.log.graphs[-1].schedules == 1


def layers(x, weight, bias):
    with torch.no_grad():
        for _ in range(RUNS_TO_PAY // 2):
            x = F.linear(x, weight, bias).clamp(-3, 3)
    return x


@pytest.mark.parametrize(
    ("make", "bias", "is_ours"),
    [
        (lambda rows: integers(2, rows, 48), B, True),
        (lambda rows: integers(2 * rows, 48), None, True),
        (lambda rows: integers(2, rows, 48) / 7, B, False),
        (lambda rows: integers(2, rows, 48).double(), None, False),
        (lambda rows: integers(rows // 20, 48), B, False),
    ],
    ids=["a bias", "no bias", "other bits", "float64", "small"],
)
def test_linear_layers_use_it_at_sizes_with_no_schedule(make, bias, is_ours, calls, monkeypatch):
    monkeypatch.setattr(session.graphs.account, "is_solvent", lambda now: True)
    monkeypatch.setattr("magpy_nb.runtime.scheduled.MAX_KEYS", 0)
    fast = magpy_nb.compile(layers, backend="eager", wait=True, dynamic=True)
    weight = W.detach().to(make(20).dtype) / (1 if is_ours else 9)
    for rows in [120, 130] * 4:
        x = make(rows)
        calls.clear()
        assert are_identical(fast(x, weight, bias), layers(x, weight, bias))
    assert (counts()["hits"], counts()["graphs"], counts()["breaks"]) == (7, 1, 0)
    assert len(calls) == is_ours * RUNS_TO_PAY // 2


KERNELS = integers(24, 6, 3, 3)


@pytest.mark.parametrize(
    ("function", "is_ours"),
    [
        (lambda x: F.conv2d(x[1:], KERNELS, B[5:29], padding=1), True),
        (lambda x: F.conv2d(x[:1], KERNELS[2:], stride=(2, 1), padding=(0, 2)), True),
        (lambda x: F.conv2d(x[:1], KERNELS, dilation=2), False),
        (lambda x: F.conv2d(x[:1], KERNELS.repeat(1, 1, 2, 2), padding=2), False),
        (lambda x: F.conv2d(x, KERNELS), False),
        (lambda x: F.conv2d(x[:1].mT, KERNELS), False),
        (lambda x: F.conv2d(x[:1], KERNELS[:, :3].contiguous(), groups=2), False),
        (lambda x: F.conv_transpose2d(x[:1], KERNELS[:6]), False),
    ],
    ids=["bias", "strides", "dilated", "oneDNN's", "two", "columns", "groups", "transposed"],
)
def test_a_single_small_images_convolution_uses_it(function, is_ours, calls, monkeypatch):
    monkeypatch.setattr(convolutions, "_wins", lambda *_: True)
    fast = magpy_nb.compile(lambda x: function(x) + 1, backend="eager", wait=True)
    for _ in range(6):
        x = integers(2, 6, 9, 7)
        calls.clear()
        assert are_identical(fast(x), function(x) + 1)
    assert (counts()["hits"], counts()["breaks"], session.log.graphs[-1].schedules) == (5, 0, 1)
    assert len(calls) == is_ours


@pytest.mark.parametrize(("channels", "window"), [(8, 3), (64, 3), (64, 5), (200, 1)])
def test_convolutions_have_eagers_bits_whichever_kernel_wins(channels, window):
    layer = torch.nn.Conv2d(channels, 40, window, padding=1).requires_grad_(False)
    fast = magpy_nb.compile(layer, backend="eager", wait=True)
    for x in torch.randn(6, 1, channels, 8, 8):
        assert are_identical(fast(x), layer(x))
    assert (counts()["hits"], counts()["breaks"], session.log.graphs[-1].schedules) == (5, 0, 1)


def test_a_convolution_whose_unfolding_loses_is_left_to_torch(calls, monkeypatch):
    monkeypatch.setattr(convolutions, "perf_counter", itertools.cycle([0, 2, 3]).__next__)
    shapes = (1, 8, 4, 4), (1, 1, 4, 4), (8, 1, 1, 1)
    arguments = *shapes, ((1, 1), (0, 0), (1, 1)), 1
    assert not convolutions._wins.__wrapped__(*arguments)
    monkeypatch.setattr(convolutions, "perf_counter", itertools.cycle([0, 1, 3]).__next__)
    assert convolutions._wins.__wrapped__(*arguments)


def test_torchs_kernel_takes_over_once_denormals_are_flushed(calls):
    fast = magpy_nb.compile(lambda x: x @ x + 1, backend="eager", wait=True)
    x = integers(48, 48)
    for _ in range(4):
        fast(x)
    assert calls and not products.flushes_denormals()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor can't flush them")
    try:
        assert are_identical(fast(x), x @ x + 1)
        assert products.find_product(view_of(x), [view_of(x)] * 2) is None
    finally:
        torch.set_flush_denormal(False)
    assert (counts()["hits"], session.log.graphs[-1].schedules) == (4, 0)


ON_SMALL_STACKS = """
import threading, torch
from magpy_nb.backends.eager import products
from magpy_nb.ir.schedule import View
x, out = torch.ones(2, 256, 256)
product = products.product_of([View(0, 0, (256, 256), (256, 1), x.dtype)] * 3, 192)
addresses = out.data_ptr(), products.ZERO_ADDRESS, x.data_ptr(), x.data_ptr()
threading.stack_size(128 << 10)
thread = threading.Thread(target=product, args=addresses)
thread.start(), thread.join()
assert (out == 256).all()
"""


def test_it_runs_on_threads_with_small_stacks():
    settings = os.environ | {"OMP_NUM_THREADS": "2", "OMP_STACKSIZE": "128K"}
    assert subprocess.run([sys.executable, "-c", ON_SMALL_STACKS], env=settings).returncode == 0
