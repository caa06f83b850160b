"""DDP with 1.1 GiB of weights and moments.

With $SAVE_EVERY it uses torch.save, and otherwise `Checkpoint`. $NO_SNAPSHOTS turns snapshots off.
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

from paceline.train import Checkpoint

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
every, step = int(os.environ.get("SAVE_EVERY", 0)), 0
if not every:
    snapshots = "NO_SNAPSHOTS" not in os.environ
    checkpoint = Checkpoint(model=model, optimizer=optimizer, snapshots=snapshots)
    step = checkpoint.steps
elif os.path.exists("state.pt"):
    weights, moments, step = torch.load("state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
    while True:
        optimizer.zero_grad()
        parallel(torch.randn(8, 2048)).square().mean().backward()
        optimizer.step()
        step += 1
        log.write(f"{dist.get_rank()} {os.getpid()} {time.monotonic()} {step}\n")
        if not every:
            checkpoint.step()
        elif step % every == 0 and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "state.partial")
            os.replace("state.partial", "state.pt")
