"""Programs for any device. Each function returns a step, which takes the number of its call."""

import torch
import torch.nn.functional as F
from torch import nn


def attention(device):
    project, mix, norm = (
        layer.to(device) for layer in (nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16))
    )
    x = torch.randn(2, 5, 16).to(device)

    @torch.no_grad()
    def step(call):
        query, key, value = project(norm(x)).view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / 8**0.5 - (torch.arange(5, device=x.device) > 3) * 9
        h = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        h = h + F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x.add_(F.gelu(mix(h))) * 1

    return step


def convolutions(device):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)
    net, images = nn.Sequential(*layers).to(device).eval(), torch.randn(32, 2, 3, 8, 8).to(device)
    return torch.no_grad()(lambda call: net(images[call].clone()).mean((2, 3)).log_softmax(1))


class Training:
    """AdamW with dropout, clipping and a schedule."""

    def __init__(self, device, dtype=None, **options):
        layers = nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3)
        self.net = nn.Sequential(*layers).to(device)
        self.optimiser = torch.optim.AdamW(self.net.parameters(), lr=0.01, **options)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimiser, 0.9)
        self.x, self.y = torch.randn(5, 6).to(device), torch.randint(3, (5,)).to(device)
        self.dtype = dtype

    def __call__(self, call):
        with torch.autocast(self.x.device.type, self.dtype, enabled=self.dtype is not None):
            loss = F.cross_entropy(self.net(self.x), self.y)
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        self.optimiser.step()
        self.schedule.step()
        return loss.detach(), [(p.detach().clone(), p.grad) for p in self.net.parameters()]


def dynamic_batch(device):
    net = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.LayerNorm(8)).to(device)
    batches = [torch.randn(size, 4).to(device) for size in (3, 5, 4, 9, 2, 5, 5, 5)]

    @torch.no_grad()
    def step(call):
        h = net(batches[call])
        return h.softmax(0), h.sum(0) / len(h)

    return step


class Rollback:
    """It writes before it knows that its indices are in range, and which way its branch goes."""

    def __init__(self, device):
        self.table, self.total = torch.randn(6, 4).to(device), torch.zeros(4).to(device)
        self.tokens = torch.tensor([0, 5, 2]).to(device)

    def __call__(self, call):
        self.total += 1
        rows = F.embedding(self.tokens, self.table)
        if rows.isfinite().all():
            self.total += rows.sum(0)
        self.table.mul_(0.5)
        return self.total * 1


PROGRAMS = {
    "attention": attention,
    "convolutions": convolutions,
    "training": Training,
    "dynamic batch": dynamic_batch,
    "rollback": Rollback,
}
