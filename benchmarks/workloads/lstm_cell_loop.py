"""Hand-written LSTM cell unrolled over 64 time steps, inference only."""

# %% setup
import torch
import torch.nn as nn

torch.manual_seed(0)
T, B, d_in, d_hid = 64, 16, 32, 64


class Cell(nn.Module):
    def __init__(self, d_in, d_hid):
        super().__init__()
        self.wx = nn.Linear(d_in, 4 * d_hid)
        self.wh = nn.Linear(d_hid, 4 * d_hid, bias=False)

    def forward(self, x, h, c):
        i, f, g, o = (self.wx(x) + self.wh(h)).chunk(4, dim=-1)
        c = torch.sigmoid(f + 1.0) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


cell = Cell(d_in, d_hid).eval()
batches = [torch.randn(T, B, d_in) for _ in range(96)]

# %% run
features = []
with torch.no_grad():
    for seq in batches:
        h, c = torch.zeros(B, d_hid), torch.zeros(B, d_hid)
        outputs = []
        for t in range(T):
            h, c = cell(seq[t], h, c)
            outputs.append(h)
        features.append(torch.stack(outputs).pow(2).mean(0))
result = torch.cat(features).mean(0)


# %% peer-setup
@torch.compile
def compiled_encode(seq):
    h, c = torch.zeros(B, d_hid), torch.zeros(B, d_hid)
    outputs = []
    for t in range(T):
        h, c = cell(seq[t], h, c)
        outputs.append(h)
    return torch.stack(outputs).pow(2).mean(0)


# %% peer
features = []
with torch.no_grad():
    for seq in batches:
        features.append(compiled_encode(seq))
result = torch.cat(features).mean(0)
