"""Attention classifier scoring batches that are each padded to their own longest sequence, inference only."""

# %% setup
import math

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

torch.manual_seed(0)
rng = np.random.default_rng(0)
lengths = np.clip(rng.lognormal(3.0, 0.6, 1403).astype(int), 3, 96)
docs = [torch.randint(1, 500, (int(n),)) for n in lengths]


class Layer(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, h, mask):
        b, t, w = h.shape
        q, k, v = self.qkv(h).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        attn = scores.masked_fill(~mask[:, None, None, :], float("-inf")).softmax(-1)
        h = self.ln1(h + self.proj((attn @ v).transpose(1, 2).reshape(b, t, w)))
        return self.ln2(h + self.down(F.relu(self.up(h))))


class Scorer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tok = nn.Embedding(500, width, padding_idx=0)
        self.pos = nn.Parameter(0.02 * torch.randn(128, width))
        self.layers = nn.ModuleList([Layer(width), Layer(width)])
        self.head = nn.Linear(width, 3)

    def forward(self, ids):
        mask = ids != 0
        h = self.tok(ids) + self.pos[: ids.size(1)]
        for layer in self.layers:
            h = layer(h, mask)
        return self.head((h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


model = Scorer().eval()

# %% run
probs = []
with torch.inference_mode():
    for start in range(0, len(docs), 8):
        ids = pad_sequence(docs[start : start + 8], batch_first=True)
        probs.append(model(ids).softmax(-1))
result = torch.cat(probs)
print("class counts:", np.bincount(result.argmax(1).numpy(), minlength=3))

# %% peer-setup
compiled_model = torch.compile(model, dynamic=True)

# %% peer
probs = []
with torch.inference_mode():
    for start in range(0, len(docs), 8):
        ids = pad_sequence(docs[start : start + 8], batch_first=True)
        probs.append(compiled_model(ids).softmax(-1))
result = torch.cat(probs)
print("class counts:", np.bincount(result.argmax(1).numpy(), minlength=3))
