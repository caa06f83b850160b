import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .model import classifier


def train():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(classifier())
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, labels = torch.randn(256, 64), torch.randint(10, (256,))
    with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
        while True:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            log.write(f"{dist.get_rank()} {os.getpid()} {time.monotonic()}\n")
