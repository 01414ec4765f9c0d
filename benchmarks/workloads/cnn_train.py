"""Small CNN with BatchNorm and dropout, trained from a DataLoader with SGD momentum inside train_epoch."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
n = 2000
labels = torch.randint(10, (n,))
templates = F.interpolate(torch.randn(10, 3, 4, 4), size=16, mode="bilinear")
images = templates[labels] + torch.randn(n, 3, 16, 16)
loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
        self.drop = nn.Dropout(0.1)
        self.fc = nn.Linear(32 * 4 * 4, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
        x = F.max_pool2d(F.relu(self.bn2(self.conv2(x))), 2)
        return self.fc(self.drop(x.flatten(1)))


model = Net()
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)


# %% run
def train_epoch(model, loader, opt):
    model.train()
    total_loss, correct, seen = 0.0, 0, 0
    for xb, yb in loader:
        opt.zero_grad()
        out = model(xb)
        loss = criterion(out, yb)
        loss.backward()
        opt.step()
        total_loss += loss.item() * len(xb)
        correct += (out.argmax(1) == yb).sum().item()
        seen += len(xb)
    return total_loss / seen, correct / seen


epoch_losses = []
for epoch in range(2):
    train_loss, train_acc = train_epoch(model, loader, opt)
    epoch_losses.append(train_loss)
    print(f"epoch {epoch}: loss {train_loss:.4f}  acc {train_acc:.1%}")
result = epoch_losses[-1]


# %% peer-setup
@torch.compile
def compiled_forward(model, xb, yb):
    out = model(xb)
    return criterion(out, yb), (out.argmax(1) == yb).sum()


# %% peer
def train_epoch(model, loader, opt):
    model.train()
    total_loss, correct, seen = 0.0, 0, 0
    for xb, yb in loader:
        opt.zero_grad()
        loss, hits = compiled_forward(model, xb, yb)
        loss.backward()
        opt.step()
        total_loss += loss.item() * len(xb)
        correct += hits.item()
        seen += len(xb)
    return total_loss / seen, correct / seen


epoch_losses = []
for epoch in range(2):
    train_loss, train_acc = train_epoch(model, loader, opt)
    epoch_losses.append(train_loss)
    print(f"epoch {epoch}: loss {train_loss:.4f}  acc {train_acc:.1%}")
result = epoch_losses[-1]
