"""Learn handwritten digits with a small convolutional network, and print every step.

The script writes no checkpoint in so short a run. After a failure, `Checkpoint` goes on from a
snapshot in memory.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from paceline.train import Checkpoint, distribute

EPOCHS, BATCH_SIZE = 4, 144

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
labels = torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0
train_images, train_labels = images[~held_out], labels[~held_out]

torch.manual_seed(0)
network = nn.Sequential(
    nn.Upsample(scale_factor=4, mode="bilinear"),
    *(nn.Conv2d(1, 24, 5, padding=2), nn.BatchNorm2d(24), nn.ReLU()),
    *(nn.Conv2d(24, 24, 5, padding=2), nn.BatchNorm2d(24), nn.ReLU()),
    *(nn.MaxPool2d(8), nn.Flatten(), nn.Linear(24 * 4 * 4, 10)),
)
model = distribute(network)
device = next(model.parameters()).device
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
checkpoint = Checkpoint(model=model, optimizer=optimizer)
batches = checkpoint.batches(len(train_labels), BATCH_SIZE)

while checkpoint.epoch < EPOCHS:
    for batch in batches:
        guesses = model(train_images[batch].to(device))
        loss = nn.functional.cross_entropy(guesses, train_labels[batch].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        checkpoint.step()
        if dist.get_rank() == 0:
            print(f"step {checkpoint.steps} loss {loss.item():.4f}")

if dist.get_rank() == 0:
    with torch.no_grad():
        guesses = network.eval()(images[held_out].to(device)).argmax(1).cpu()
    print(f"held-out accuracy {(guesses == labels[held_out]).float().mean():.4f}")
dist.destroy_process_group()
