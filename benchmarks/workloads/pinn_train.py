"""Physics-informed network for the viscous Burgers equation, using autograd.grad with create_graph."""

# %% setup
import math

import torch
import torch.nn as nn

torch.manual_seed(0)
nu = 0.01 / math.pi
net = nn.Sequential(
    nn.Linear(2, 32),
    nn.Tanh(),
    nn.Linear(32, 32),
    nn.Tanh(),
    nn.Linear(32, 32),
    nn.Tanh(),
    nn.Linear(32, 1),
)
x = (2 * torch.rand(256, 1) - 1).requires_grad_()
t = torch.rand(256, 1).requires_grad_()
x0 = torch.linspace(-1, 1, 64).unsqueeze(1)
tb = torch.rand(64, 1)
xt_data = torch.cat([torch.cat([x0, torch.zeros_like(x0)], 1), torch.cat([x0.sign(), tb], 1)])
u_data = torch.cat([-torch.sin(math.pi * x0), torch.zeros_like(tb)])
opt = torch.optim.Adam(net.parameters(), lr=1e-3)
n_steps = 150


def d(out, wrt):
    return torch.autograd.grad(out, wrt, torch.ones_like(out), create_graph=True)[0]


# %% run
history = []
for step in range(n_steps):
    opt.zero_grad()
    u = net(torch.cat([x, t], 1))
    u_t, u_x = d(u, t), d(u, x)
    u_xx = d(u_x, x)
    loss_pde = (u_t + u * u_x - nu * u_xx).pow(2).mean()
    loss_data = (net(xt_data) - u_data).pow(2).mean()
    loss = loss_pde + loss_data
    loss.backward()
    opt.step()
    history.append(loss.item())
    if step % 50 == 0:
        print(f"{step:4d}  pde {loss_pde.item():.3e}  data {loss_data.item():.3e}")
result = sum(history[-20:]) / 20

# %% peer-setup
from torch.func import grad


# Compiled graphs do not support double backward, so the derivatives are rewritten with torch.func.
def u_sum(x, t):
    u = net(torch.cat([x, t], 1))
    return u.sum(), u


def u_x_sum(x, t):
    (u_x, u_t), u = grad(u_sum, argnums=(0, 1), has_aux=True)(x, t)
    return u_x.sum(), (u, u_x, u_t)


@torch.compile
def compiled_losses(x, t):
    u_xx, (u, u_x, u_t) = grad(u_x_sum, has_aux=True)(x, t)
    return (u_t + u * u_x - nu * u_xx).pow(2).mean(), (net(xt_data) - u_data).pow(2).mean()


compiled_step = torch.compile(lambda: opt.step())

# %% peer
history = []
for step in range(n_steps):
    opt.zero_grad()
    loss_pde, loss_data = compiled_losses(x.detach(), t.detach())
    loss = loss_pde + loss_data
    loss.backward()
    compiled_step()
    history.append(loss.item())
    if step % 50 == 0:
        print(f"{step:4d}  pde {loss_pde.item():.3e}  data {loss_data.item():.3e}")
result = sum(history[-20:]) / 20
