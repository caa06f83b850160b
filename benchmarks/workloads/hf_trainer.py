"""A small BERT under Hugging Face's `Trainer`."""

import os
import time

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class StepLog(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        with open(os.environ["STEP_LOG"], "a") as log:
            log.write(f"{args.process_index} {os.getpid()} {time.monotonic()}\n")


torch.manual_seed(0)
config = BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
)
texts = [{"input_ids": torch.randint(100, (16,)), "labels": index % 2} for index in range(512)]
arguments = TrainingArguments(
    output_dir=os.path.dirname(os.environ["STEP_LOG"]),
    max_steps=10**6,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    save_strategy="no",
    report_to=[],
)
model = BertForSequenceClassification(config)
Trainer(model=model, args=arguments, train_dataset=texts, callbacks=[StepLog()]).train()
