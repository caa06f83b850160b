"""Learn handwritten digits while nodes come and go.

`Checkpoint` saves before each planned regroup and resumes at the new world size, at the very
batch where training stood.
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from paceline.train import Checkpoint, metric

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=150)
parser.add_argument("--batch-size", type=int, default=120, help="over all workers")
args = parser.parse_args()

dist.init_process_group("gloo")
digits = load_digits()
pixels, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0
data = TensorDataset(pixels[~held_out], labels[~held_out])

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
model = DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)

checkpoint = Checkpoint(model=model, optimizer=optimizer, every=50, background=True)
loader = DataLoader(data, batch_sampler=checkpoint.batches(len(data), args.batch_size))
first = dist.get_rank() == 0
if first:
    print(f"{dist.get_world_size()} workers, from step {checkpoint.steps}")

while checkpoint.epoch < args.epochs:
    for inputs, targets in loader:
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        metric(loss=loss)
        checkpoint.step()
    if first and checkpoint.epoch % 10 == 0:
        print(f"epoch {checkpoint.epoch}/{args.epochs} loss {loss.item():.4f}")
checkpoint.save()

if first:
    accuracy = (network(pixels[held_out]).argmax(1) == labels[held_out]).float().mean()
    print(f"held-out accuracy {accuracy:.4f}")
    metric(accuracy=accuracy)
dist.destroy_process_group()
