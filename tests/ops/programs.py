"""What PyTorch's samples leave out: Python numbers as operands, and ops that meet each other.

The sweep takes each of these for one more operator, of three matrices.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.testing import make_tensor
from torch.testing._internal.opinfo.core import SampleInput

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
TYPES = torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64
# One past a whole number of vectors.
SIZE = 33

SOURCES = {
    "alpha": "torch.add(a, b, alpha=-2), torch.sub(a, b, alpha=3), torch.rsub(a, b, alpha=2)",
    "alpha of a product": "torch.add(c, a @ b, alpha=-1), (a @ b).sub(c, alpha=2), a @ b + c",
    "alpha in place": "c.clone().add_(a @ b, alpha=-2), c.clone().sub_(a * b, alpha=0)",
    "alpha of lists": "torch._foreach_add([a, c], [a @ b, b], alpha=-2)",
    "value": "torch.addcmul(a, b, c, value=-2), torch.addcmul(a, b, c, value=0)",
    "beta": "torch.addmm(c, a, b, beta=0), torch.addmm(c[:1, :6], a[:1, :5], b[:5, :6], beta=0)",
    "thin products": "a[:, :1] @ b[:1], a[:1] @ b[:, :1], c[0, :6].addmm(a[:1, :5], b[:5, :6])",
    "sums over tiles": "(a[:10, None, :5] * b[:5, :10].T[:, None] + c[:7, :5]).sum(0)",
    "sum of products": "a @ b + b @ c",
    "identities": "a + 0, a - 0, a * 1, a / 1, a * 0, 0 * a + b, a * torch.zeros_like(a), a**0",
    "signed zeros": "1 / (a + 0.0), 1 / (0.0 - a), 1 / (a * 0.0), 1 / (a * -0.0), 1 / -a",
    "itself": "a - a, a / a, a == a, a != a, a * 2 / 2, a + b - b",
    "numbers": "a + 0.1, a * 0.3, 0.7 - a, a / 3, 3 / a, a + True, a * 100_003, a + 2**40",
    "large numbers": "a / 1e3 * 1e5, a * 1e3 / 1e5, a * 1e3 * 1e-7, a / 99 * torch.tensor(65536.0)",
    "rounded once": "a * 0.1 == (a.float() * 0.1).to(a.dtype), a / 0.3 == (a.float() / 0.3).to(a)",
    "compared with numbers": "a > 0.1, a <= 2.3, a == 0.5, a != 3, a < 2**40, a >= -300",
    "compared with its own number": "torch.full_like(a, 0.1) == 0.1, a.clamp(max=0.3) > 0.3",
    "infinite numbers": "a * math.inf, a + math.nan, a.clamp(min=-math.inf), a < math.inf",
    "bounds": "a.clamp(-1, 2), a.clamp(2, -1), a.clamp(b, c), a.clamp_min(b), a.clamp_max(0.5)",
    "powers": "a**2, a**3, a**0.5, a**-0.5, a**1.5, a**5, 2**a, 1**a, 0.5**a",
    "negative powers": "a**-1, a**-2, a**-3.0",
    "quotients": "a // 3, a % 3, a % -3, a.fmod(3), a.div(-3, rounding_mode='trunc')",
    "casts": "[a.to(dtype) for dtype in TYPES]",
    "casts and back": "[a.to(dtype).to(a.dtype) for dtype in TYPES]",
    "casts in a sum": "a.half() + b.half() + c, (a.bfloat16() * 3).float() * b",
    "mixed types": "a + b.double(), a * b.long(), a * (b > 0), a + b[0, 0].double(), a < b.int()",
    "ranges": "[a[0] * torch.arange(len(a)).to(dtype) for dtype in TYPES]",
    "a range that wraps": "a[(torch.arange(8, dtype=torch.int32) * 805459861) % len(a)]",
    "range arithmetic": "a[0] + (torch.arange(len(a)) - 9) // 4 + (torch.arange(len(a)) - 9) % 4",
    "a range of floats": "a[0] + torch.arange(0.05, 0.1 * len(a), 0.1) + torch.arange(len(a)) / 3",
    "sum of a constant": "a * torch.ones_like(a).cumsum(1), torch.full_like(a, 3).sum() * a",
    "attention": "(a @ b.T / 3).softmax(-1) @ c, (a @ b.T).softmax(0) @ c",
    "masked attention": "(a @ b.T + torch.full_like(a, -math.inf).triu()).softmax(-1) @ c",
    "batched attention": "torch.bmm(torch.bmm(a[None], b[None].mT).softmax(1), c[None])",
    "scaled softmax": "(a * 2).softmax(1), (a / -3).softmax(1), (a * b[:, :1]).log_softmax(1)",
    "largest activation": "F.gelu(a).amax(1), F.silu(b[:, :3]).amax(1), c.tanh().amin(0)",
    "largest angle": "(a * 40).sin().amax(1), (b[:, :3] * 40).cos().amax(1), c.sin().max()",
    "equal to its largest": "[(h == h.amax(1, True)).sum() > 0 for h in (a.erf(), b[:, :3].exp())]",
    "flat positions": "(a.T * 2).argmax(), (a.T * 2).argmin(), (a.T * 2).flatten().argmax()",
    "tied positions": "a.sign().argmax(0), a.sign().argmin(1), a.T.sign().max(1), b.sign().min(0)",
    "lookup by position": "a.gather(1, b.argmax(1, keepdim=True)), a[b.argmin(0)], a[b.argmax()]",
    "far from zero": "(a + 1e4).var(1), (a + 1e4).std(0), (a + 1e4).mean(1)",
    "equal values": "(h := (a[:, :1] / 3 + 99).expand(-1, 77).clone()).std(1), h.var(1) == 0",
    "norm of equal values": "F.layer_norm(a[:, :1].detach().repeat(1, 71), [71], eps=1e-20)",
    "long sums": "a.repeat(40, 9).sum(), a.abs().repeat(99, 1).mean(0), a.repeat(9, 9).norm()",
    "pooling": "F.max_pool2d(a[None, None], 2), F.max_pool2d(b[None, None], 3, 2, 1)",
    "pooled positions": "F.max_pool2d(a[None, None], 3, 2, 1, return_indices=True)",
    "averages": "F.avg_pool2d(a[None], 2, ceil_mode=True), F.avg_pool2d(a[None], 3, 2, 1)",
    "resizing": "[F.interpolate(a[None, None], scale_factor=by) for by in (2.2, 2, 0.7)]",
    "linear resizing": "F.interpolate(a[None, None], scale_factor=1.5, mode='bilinear')",
    "norms": "F.layer_norm(a, a.shape[1:], b[0], c[0]), F.group_norm(a[None], 1), F.normalize(b)",
    "batch norm": "F.batch_norm(a, None, None, b[0], c[0], training=True)",
    "fixed batch norm": "F.batch_norm(a, b[1].detach(), c[1].detach().abs(), b[0], c[0])",
    "losses": "F.smooth_l1_loss(a, b, reduction='none'), F.huber_loss(a, c, reduction='none')",
    "class loss": "F.cross_entropy(a, b.argmax(1), ignore_index=2, reduction='none') * c[0]",
    "dropout": "F.dropout(a, 0.3), torch.native_dropout(b, 0.3, True)",
    "joined and split": "torch.cat([a * 2, b, c.sin()], 1).split(7, 1), torch.cat([a, b])[3:-5]",
    "padded": "F.pad(a.exp(), (2, -3, 1, 0), value=3), F.pad(a > 0, (1, 1))",
    "padded sum": "F.pad(b, (0, 5), value=1).sum(1), F.pad(a, (3, 0, 0, 2)).amax(0)",
    "repeated places": "a.scatter(1, (b > 0).long(), c), a.scatter_add(1, (b > 0).long(), c)",
    "last value stays": "c[0].index_put([(b > 0).long().repeat(2, 1)], torch.cat([a, c]))",
    "power of a list": "torch._foreach_pow([a, b], -0.5)",
    "many terms": "a.new_zeros(2).index_add(0, (b > 9).long().view(-1), b.view(-1) ** 0)",
}


@dataclass(frozen=True)
class Program:
    """Has what the sweep reads of an `OpInfo`."""

    name: str
    op: object
    variant_test_name = ""
    inplace_variant = None
    supports_out = False

    def supported_dtypes(self, device):
        return TYPES

    def sample_inputs(self, device, dtype):
        torch.manual_seed(0)
        yield SampleInput(*(make_tensor(SIZE, SIZE, dtype=dtype, device=device) for _ in "abc"))


def flat(results):
    if torch.is_tensor(results):
        return [results]
    return [tensor for part in results for tensor in flat(part)]


_NAMES = {"torch": torch, "F": F, "math": math, "TYPES": TYPES, "flat": flat}
PROGRAMS = [
    Program(f"program: {name}", eval(f"lambda a, b, c: flat(({source}))", _NAMES))
    for name, source in SOURCES.items()
]
