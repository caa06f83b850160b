"""DDP with Paceline's `Checkpoint`."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mlp
import progress
from paceline.train import Checkpoint

dist.init_process_group("gloo")
model, optimizer = mlp.build()
parallel = DistributedDataParallel(model)
checkpoint = Checkpoint(model=parallel, optimizer=optimizer, folder="checkpoints")
for step in range(checkpoint.steps, progress.STEPS):
    mlp.find_gradients(parallel, step)
    mlp.update(optimizer, step)
    checkpoint.step()
progress.log_weights(model.parameters())
dist.destroy_process_group()
