"""What the `mlp_*` workloads share: 25 MB of parameters with Adam, which make 76 MB of state."""

import torch
import torch.distributed as dist
from torch import nn

import progress

WIDTH, LAYERS, BATCH = 1024, 6, 32


def build():
    torch.manual_seed(0)
    layers = (x for _ in range(LAYERS) for x in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    model = nn.Sequential(*layers)
    return model, torch.optim.Adam(model.parameters(), 1e-4)


def find_gradients(parallel, step):
    """A batch follows from the step and the rank, so no workload has to keep a random state."""
    generator = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
    inputs, targets = torch.randn(2, BATCH, WIDTH, generator=generator)
    parallel.zero_grad()
    nn.functional.mse_loss(parallel(inputs), targets).backward()


def update(optimizer, step):
    optimizer.step()
    progress.log_step(step + 1)
