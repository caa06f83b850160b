"""As lm_checkpoint.py, but sharded as the second argument says: `zero2`, `zero3` or `fsdp`."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import lm
import progress
from paceline.train import Checkpoint

deepspeed.ops.__compatible_ops__ = {}  # or it would first compile its collectives, for minutes
dist.init_process_group("gloo")
model, texts = lm.build()
is_fsdp = sys.argv[2] == "fsdp"
if is_fsdp:
    fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
if not is_fsdp:
    config = {
        "train_micro_batch_size_per_gpu": lm.BATCH,
        "zero_optimization": {"stage": int(sys.argv[2][-1]), "reduce_bucket_size": 10**7},
    }
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
checkpoint = Checkpoint(
    model=model,
    optimizer=optimizer if is_fsdp else None,
    folder="checkpoints",
    every=progress.SAVE_EVERY or None,
)
for batch in lm.remaining_batches(checkpoint, texts):
    loss = model(batch, labels=batch).loss
    if is_fsdp:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    else:
        model.backward(loss)
        model.step()
    progress.log_step(checkpoint.steps + 1)
    checkpoint.step()
shards = (x.to_local() if is_fsdp else getattr(x, "ds_tensor", x) for x in model.parameters())
progress.log_weights(shards)
dist.destroy_process_group()
