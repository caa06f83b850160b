"""DDP that resumes from its checkpoints, logs each step to $STEP_LOG, and takes faults on order.

A file `fault-PID` in its folder holds `raise` or `hang`. A file `done` ends the training.
$SAVE_EVERY is the number of steps between saves, and $NO_SNAPSHOTS turns snapshots off.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.train import Checkpoint, metric

dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
optimizer = torch.optim.AdamW(model.parameters())
inputs, labels = torch.randn(2048, 64), torch.randint(10, (2048,))
every, snapshots = int(os.environ.get("SAVE_EVERY", 0)) or None, "NO_SNAPSHOTS" not in os.environ
checkpoint = Checkpoint(
    model=model, optimizer=optimizer, folder="checkpoints", every=every, snapshots=snapshots
)
order, done = Path(f"fault-{os.getpid()}"), torch.zeros(1)

with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
    while not done:
        if order.exists() and (fault := order.read_text()):
            order.unlink()
            if fault == "raise":
                raise ValueError("asked to fail")
            time.sleep(3600)
        batch = torch.randint(2048, (256,))
        loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log.write(f"{dist.get_rank()} {os.getpid()} {time.monotonic()} {checkpoint.steps + 1}\n")
        metric(loss=loss)
        checkpoint.step()
        if checkpoint.steps % 20 == 0:
            dist.all_reduce(done.fill_(os.path.exists("done")))
print(f"finished after {checkpoint.steps} steps")
del model, checkpoint
dist.destroy_process_group()
