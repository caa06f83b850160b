"""A language model under Lightning's `Trainer`. With $SAVE_EVERY, it saves and resumes."""

import os

import lightning
import torch

import lm
import progress


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)


class StepLog(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        progress.log_step(trainer.global_step)


saver = lightning.pytorch.callbacks.ModelCheckpoint(
    ".", "newest", every_n_train_steps=progress.SAVE_EVERY or None, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=progress.STEPS,
    logger=False,
    enable_checkpointing=bool(progress.SAVE_EVERY),
    callbacks=[StepLog(), saver] if progress.SAVE_EVERY else [StepLog()],
)
model, texts = lm.build()
saved = "newest.ckpt" if os.path.exists("newest.ckpt") else None
trainer.fit(Module(model), torch.utils.data.DataLoader(texts, lm.BATCH), ckpt_path=saved)
progress.log_weights(model.parameters())
