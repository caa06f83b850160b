"""A small classifier under Lightning's `Trainer`. With $SAVE_EVERY, it saves and resumes."""

import os
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class StepLog(lightning.Callback):
    """A callback, so that a step is logged before it is saved, as in the other workloads."""

    def on_train_batch_end(self, trainer, *_):
        rank, step = trainer.global_rank, trainer.global_step
        with open(os.environ["STEP_LOG"], "a") as log:
            log.write(f"{rank} {os.getpid()} {time.monotonic()} {step}\n")


lightning.seed_everything(0)
data = TensorDataset(torch.randn(16384, 64), torch.randint(10, (16384,)))
folder, every = os.path.dirname(os.environ["STEP_LOG"]), int(os.environ.get("SAVE_EVERY", 0))
saver = lightning.pytorch.callbacks.ModelCheckpoint(
    folder, "newest", every_n_train_steps=every or None, enable_version_counter=False
)
saved = f"{folder}/newest.ckpt"
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=10**6,
    logger=False,
    enable_checkpointing=bool(every),
    callbacks=[StepLog(), saver] if every else [StepLog()],
)
loader = DataLoader(data, batch_size=32)
trainer.fit(Classifier(), loader, ckpt_path=saved if os.path.exists(saved) else None)
