"""Functions that every backend must get right. Each entry makes a function and its arguments."""

import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


@program
def arithmetic():
    def run(x, n):
        values, positions = x.max(1)
        return (x * 2 + 1).sin(), x @ x.T, values, positions, n // 2, n / 3, x.sum() > 0

    return run, torch.randn(4, 5), torch.arange(-3, 3)


@program
def layouts():
    def run(x, image, row):
        return (
            x.T * 2,
            x.T.contiguous() + 1,
            image.relu(),
            image.permute(0, 2, 1, 3).cos(),
            torch.cat([image, image], 1),
            row * 2,
            x[:, None] + 1,
            x[:0] + 1,
        )

    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return run, torch.randn(3, 4), image, torch.randn(9)[1:5].expand(3, 4)


@program
def results_that_a_compiler_would_share():
    def run(x):
        first, second = x.sin(), x.cos()
        return x * 1, x.clone(), x + 0, x.sin(), first, second, torch.cat([first, second])

    return run, torch.randn(4, 4)


@program
def nothing_to_compute():
    return torch.clone, torch.randn(3)


@program
def no_inputs():
    return (lambda: (torch.arange(5.0) * 2, torch.zeros(2, 3)),)


@program
def literals():
    def run(x):
        counts = torch.tensor([1, 2, 3])
        counts += 1
        grown = torch.cat([torch.tensor([]), x])
        x = x * torch.tensor(0.5) + x.new_tensor([1.0, 2.0, 3.0])
        return counts, grown, x[[2, 0]], torch.tensor([[4.0, 5.0]]), torch.tensor(7)

    return run, torch.randn(3)


@program
def writes():
    def run(x, y, z):
        before = x + 0
        x.add_(1).mul_(2)
        y[1] = x[0]
        y[:, ::2].neg_()
        y[y > 1] = 0
        torch.add(x, y, out=z)
        return before, y + z

    return run, torch.randn(3, 4), torch.randn(4, 3).T, torch.empty(3, 4)


@program
def only_writes():
    def run(x, y):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)

    return run, torch.randn(5), torch.randn(5)


@program
def old_values_of_written_inputs():
    def run(first, x, last, table, square):
        old = x[1] * 1, x.T + 0, x.split(1)[2] / 1, x.flatten().clone(), table.clone()
        first.copy_(x)
        last.copy_(x.T)
        x.add_(1)
        table[torch.arange(2)] = first[:2]
        square.copy_(square.T.clone())
        return old

    return run, *(torch.randn(3, 3) for _ in range(5))


@program
def scatters_that_read_their_destination():
    def run(order, shuffled, added, shifted, cleared):
        shuffled[order] = shuffled.clone()
        added.index_add_(0, order, added * 1)
        shifted[1:] = shifted[:-1].clone()
        kept = cleared.clone()
        kept.diagonal().mul_(2)
        cleared.zero_()
        return kept

    return run, torch.tensor([2, 0, 3, 1]), *(torch.randn(4, 4) for _ in range(4))


@program
def second_writes():
    def run(order, x, y, z):
        z[order] = y
        z += z.flip(0)
        x[order] = y
        y[None][0][:, 1:] = x[:, :-1]
        x[:, 1:] = y[:, :-1]

    return run, torch.tensor([2, 0, 3, 1]), *(torch.randn(4, 4) for _ in range(3))


@program
def lists_of_tensors():
    def run(x, y):
        torch._foreach_mul_([x, y[1:]], 2)
        return torch._foreach_add([x, y], [y, x])

    return run, torch.randn(3), torch.randn(3)


@program
def batch_norm_statistics():
    norm = nn.BatchNorm1d(4).requires_grad_(False)
    return norm, torch.randn(8, 4)


@program
def parameter_update():
    @torch.no_grad()
    def run(weight, gradient):
        weight.sub_(gradient, alpha=0.1)
        return weight.norm()

    return run, nn.Parameter(torch.randn(3, 3)), torch.randn(3, 3)


@program
def random_numbers():
    def run(x, y):
        torch.rand(7)  # unused, but it moves the stream
        y.normal_()
        return (
            F.dropout(x.T, 0.5),
            torch.randn_like(x),
            torch.randn_like(x),
            torch.randint(9, (4,)),
            torch.randperm(6),
            x.softmax(1).multinomial(2),
            torch.bernoulli(x.sigmoid()),
        )

    return run, torch.randn(6, 20), torch.empty(5, 8).T


@program
def attention():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    table = nn.Embedding(10, 16)

    @torch.no_grad()
    def run(tokens):
        return layer(table(tokens), src_key_padding_mask=tokens == 0) * 2

    return run, torch.randint(10, (2, 6))
