"""A Llama of 1.1 billion parameters on random tokens, under the loop that its argument names.

It logs its steps to $STEP_LOG, and beside them the phases of its start and its GPU memory.
With no GPU the model is tiny, which serves to try the benchmark.
"""

import os
import sys
import time

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

BATCH, STEPS = 4, 10**5
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def note(name, value):
    with open(os.environ["STEP_LOG"] + ".notes", "a") as file:
        file.write(f"{os.getpid()} {name} {value}\n")


def log(step):
    note("memory", torch.cuda.max_memory_allocated() if ON_GPU else 0)
    with open(os.environ["STEP_LOG"], "a") as file:
        file.write(f"0 {os.getpid()} {time.monotonic()} {step}\n")


def trainer():
    class StepLog(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            note("restored", time.monotonic())

        def on_step_end(self, args, state, control, **_):
            log(state.global_step)

    arguments = transformers.TrainingArguments(
        os.path.dirname(os.environ["STEP_LOG"]),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        use_cpu=not ON_GPU,
        bf16=True,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        report_to=[],
    )
    rows = [{"input_ids": x, "labels": x} for x in texts]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[StepLog()]).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def on_train_start(self):
            note("restored", time.monotonic())

        def training_step(self, batch):
            loss = self.model(batch, labels=batch).loss
            self.log("loss", loss, prog_bar=True)
            return loss

        def on_train_batch_end(self, *_):
            log(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    lightning.Trainer(
        devices=1, precision="bf16-mixed", max_steps=STEPS, logger=False, enable_checkpointing=False
    ).fit(Module(), torch.utils.data.DataLoader(texts, BATCH))


def checkpoint():
    from paceline.train import Checkpoint

    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    checkpoint = Checkpoint(model=model, optimizer=optimizer, folder="checkpoints")
    note("restored", time.monotonic())
    while True:
        for indices in checkpoint.batches(len(texts), BATCH):
            batch = texts[indices].to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            log(checkpoint.steps + 1)
            checkpoint.step()


note("imported", time.monotonic())
torch.manual_seed(0)
width, layers, length = (2048, 22, 2048) if ON_GPU else (64, 1, 32)
config = LlamaConfig(
    hidden_size=width,
    intermediate_size=width * 11 // 4,
    num_hidden_layers=layers,
    num_attention_heads=32,
    num_key_value_heads=4,
    use_cache=False,
)
with torch.device(DEVICE):
    model = LlamaForCausalLM(config)
texts = torch.randint(config.vocab_size, (4096, length))
note("built", time.monotonic())
{"trainer": trainer, "lightning": lightning, "checkpoint": checkpoint}[sys.argv[1]]()
