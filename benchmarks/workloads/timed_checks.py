"""Times the checks from inside rank 0, since they are far below the noise of a whole step."""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from paceline.train import Checkpoint, distribute

WARM_UP, STEPS = 130, 256
spent: Counter[str] = Counter()


def timed(module: str, kind: str, method: str, check: str) -> None:
    owner = getattr(sys.modules[f"_paceline.{module}"], kind)
    real = getattr(owner, method)

    def wrapper(*args: object) -> object:
        began = time.perf_counter()
        result = real(*args)
        spent[check] += time.perf_counter() - began
        return result

    setattr(owner, method, wrapper)


model = distribute(
    torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(int(sys.argv[1]) // 2)))
)
optimizer = torch.optim.SGD(model.parameters())
checkpoint = Checkpoint(model=model, optimizer=optimizer)
timed("libraries.torch.losses", "LossReader", "_hold", "divergence")
timed("state.divergence", "DivergenceWatch", "reached", "divergence")
timed("state.divergence", "DivergenceWatch", "note_batch", "divergence")
timed("libraries.torch.replicas", "ReplicaSampler", "_before_step", "drift")
for _ in checkpoint.batches(2 * (WARM_UP + STEPS), 2):
    began = time.monotonic()
    if checkpoint.steps == WARM_UP:
        spent.clear()
    model(torch.ones(16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    checkpoint.step()
    time.sleep(max(began + 0.1 - time.monotonic(), 0) if checkpoint.steps >= WARM_UP else 0)
if torch.distributed.get_rank() == 0:
    Path(sys.argv[2]).write_text(json.dumps({name: x / STEPS for name, x in spent.items()}))
torch.distributed.destroy_process_group()
