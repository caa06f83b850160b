"""One worker with 1.4 GiB of weights and moments, under `Checkpoint`.

Each line of the log has a step's number, and when it began and ended. Its snapshot counts as part
of the step before it.
"""

import os
import time

import torch
from torch import nn

from paceline.train import Checkpoint

model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(30)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
checkpoint = Checkpoint(model=model, optimizer=optimizer, every=10**9)

with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
    while True:
        began = time.monotonic()
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(64, 2048)).square().mean().backward()
        optimizer.step()
        checkpoint.step()
        log.write(f"{checkpoint.steps} {began} {time.monotonic()}\n")
