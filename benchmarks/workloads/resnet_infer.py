"""ResNet-18-like network on single 128x128 images, compute-bound inference."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


def conv_bn(c_in, c_out, k, stride=1):
    return nn.Sequential(
        nn.Conv2d(c_in, c_out, k, stride, k // 2, bias=False), nn.BatchNorm2d(c_out)
    )


class Residual(nn.Module):
    def __init__(self, c_in, c_out, stride):
        super().__init__()
        self.a, self.b = conv_bn(c_in, c_out, 3, stride), conv_bn(c_out, c_out, 3)
        self.skip = conv_bn(c_in, c_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.b(F.relu(self.a(x))) + self.skip(x))


layers, c_in = [conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
for c_out in (64, 128, 256, 512):
    layers += [Residual(c_in, c_out, c_out // c_in), Residual(c_out, c_out, 1)]
    c_in = c_out
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100))
with torch.no_grad():
    for _ in range(3):
        model(torch.randn(4, 3, 128, 128))
model.eval()
images = [torch.randn(3, 128, 128) for _ in range(20)]

# %% run
probs, predictions = [], []
with torch.no_grad():
    for image in images:
        p = model(image.unsqueeze(0)).softmax(-1)
        probs.append(p)
        predictions.append(p.argmax().item())
result = torch.cat(probs)

# %% peer-setup
import torch._inductor.config

# Freezing folds BatchNorm into the convolutions and prepacks their weights.
torch._inductor.config.freezing = True
compiled_model = torch.compile(model)

# %% peer
probs, predictions = [], []
with torch.no_grad():
    for image in images:
        p = compiled_model(image.unsqueeze(0)).softmax(-1)
        probs.append(p)
        predictions.append(p.argmax().item())
result = torch.cat(probs)
