"""A language model in a plain loop with `Checkpoint`, which also saves every $SAVE_EVERY steps."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lm
import progress
from paceline.train import Checkpoint

dist.init_process_group("gloo")
model, texts = lm.build()
parallel = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
checkpoint = Checkpoint(
    model=parallel, optimizer=optimizer, folder="checkpoints", every=progress.SAVE_EVERY or None
)
for batch in lm.remaining_batches(checkpoint, texts):
    parallel(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    progress.log_step(checkpoint.steps + 1)
    checkpoint.step()
progress.log_weights(model.parameters())
dist.destroy_process_group()
