"""DDP that uses `torch.save` every $SAVE_EVERY steps, and resumes from that file."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mlp
import progress

dist.init_process_group("gloo")
model, optimizer = mlp.build()
parallel = DistributedDataParallel(model)
first = 0
if os.path.exists("state.pt"):
    weights, moments, first = torch.load("state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(first, progress.STEPS):
    mlp.find_gradients(parallel, step)
    mlp.update(optimizer, step)
    if progress.SAVE_EVERY and (step + 1) % progress.SAVE_EVERY == 0 and dist.get_rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "state.partial")
        os.replace("state.partial", "state.pt")
progress.log_weights(model.parameters())
dist.destroy_process_group()
