"""Plain DDP. Like the other workloads, it runs until stopped and logs each step to $STEP_LOG."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
optimizer = torch.optim.AdamW(model.parameters())
inputs, labels = torch.randn(256, 64), torch.randint(10, (256,))

with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
    while True:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        log.write(f"{dist.get_rank()} {os.getpid()} {time.monotonic()}\n")
