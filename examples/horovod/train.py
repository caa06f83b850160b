"""Learn handwritten digits with Horovod and PyTorch. A plain horovodrun script."""

import hashlib

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

hvd.init()
device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")

images, digits = map(torch.tensor, load_digits(return_X_y=True))
images, digits = (images / 16).float().to(device), digits.to(device)
test = torch.arange(len(digits)) % 5 == 0
data = TensorDataset(images[~test], digits[~test])
sampler = DistributedSampler(data, hvd.size(), hvd.rank())
loader = DataLoader(data, max(128 // hvd.size(), 1), sampler=sampler)

torch.manual_seed(hvd.rank())  # the broadcast makes the ranks alike
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(
    torch.optim.Adam(model.parameters(), lr=0.01), model.named_parameters()
)

for epoch in range(25):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1} on {hvd.size()} ranks, loss {loss.item():.4f}")

if hvd.rank() == 0:
    print(f"held-out accuracy {(model(images[test]).argmax(1) == digits[test]).float().mean():.4f}")
weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
print("weights", hashlib.sha256(weights).hexdigest()[:16])
