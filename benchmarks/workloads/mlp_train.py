"""MLP classifier trained with Adam, a cosine schedule and gradient clipping."""

# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(8192, 32)
y = (X @ torch.randn(32, 10) + 3.0 * torch.randn(8192, 10)).argmax(1)


class MLP(nn.Module):
    def __init__(self, d_in=32, d_hidden=128, d_out=10):
        super().__init__()
        self.fc1 = nn.Linear(d_in, d_hidden)
        self.norm = nn.LayerNorm(d_hidden)
        self.fc2 = nn.Linear(d_hidden, d_hidden)
        self.head = nn.Linear(d_hidden, d_out)

    def forward(self, x):
        h = F.gelu(self.fc1(x))
        h = h + F.gelu(self.fc2(self.norm(h)))
        return self.head(h)


model = MLP()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
n_steps, bs = 256, 64
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=n_steps, eta_min=1e-5)

# %% run
losses = []
for step in range(n_steps):
    i = (step * bs) % len(X)
    xb, yb = X[i : i + bs], y[i : i + bs]
    loss = F.cross_entropy(model(xb), yb, label_smoothing=0.1)
    opt.zero_grad()
    loss.backward()
    gnorm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    sched.step()
    losses.append(loss.item())
    if step % 100 == 0:
        print(
            f"step {step:4d}  loss {loss.item():.4f}  |g| {gnorm:.2f}  lr {sched.get_last_lr()[0]:.2e}"
        )
result = float(np.mean(losses[-50:]))

# %% peer-setup
# A tensor lr keeps the schedule from recompiling the optimiser step.
for group in opt.param_groups:
    group["lr"] = torch.tensor(float(group["lr"]))


@torch.compile
def compiled_loss(xb, yb):
    return F.cross_entropy(model(xb), yb, label_smoothing=0.1)


@torch.compile
def compiled_update():
    gnorm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    return gnorm


# %% peer
losses = []
for step in range(n_steps):
    i = (step * bs) % len(X)
    xb, yb = X[i : i + bs], y[i : i + bs]
    loss = compiled_loss(xb, yb)
    opt.zero_grad()
    loss.backward()
    gnorm = compiled_update()
    sched.step()
    losses.append(loss.item())
    if step % 100 == 0:
        print(
            f"step {step:4d}  loss {loss.item():.4f}  |g| {gnorm:.2f}  lr {sched.get_last_lr()[0]:.2e}"
        )
result = float(np.mean(losses[-50:]))
