"""What the tests of a default device share, on the CPU and on a GPU."""

import contextlib

import torch


def training_step(layers="nn.GELU()", options="lr=0.1"):
    return f"""
net = nn.Sequential(nn.Linear(4, 3), {layers})
opt = torch.optim.SGD(net.parameters(), {options})
def run():
    loss = F.mse_loss(net(x + torch.randn(4)), torch.zeros(3))
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss.item()
"""


@contextlib.contextmanager
def by_default(device):
    """Its mode has to be on torch's stack at the end, and only once."""
    torch.set_default_device(device)
    yield
    modes = torch._C._len_torch_function_stack()
    torch.set_default_device(None)
    assert modes == 1
