"""A small BERT under Hugging Face's `Trainer`. With $SAVE_EVERY, it saves and resumes."""

import glob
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
            log.write(
                f"{args.process_index} {os.getpid()} {time.monotonic()} {state.global_step}\n"
            )


torch.manual_seed(0)
config = BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
)
texts = [{"input_ids": torch.randint(100, (16,)), "labels": index % 2} for index in range(512)]
folder, every = os.path.dirname(os.environ["STEP_LOG"]), int(os.environ.get("SAVE_EVERY", 0))
arguments = TrainingArguments(
    output_dir=folder,
    max_steps=10**6,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    save_strategy="steps" if every else "no",
    save_steps=every,
    save_total_limit=2,
    report_to=[],
)
model = BertForSequenceClassification(config)
# The trainer writes this file last, so a checkpoint that has it is whole.
whole = sorted(glob.glob(f"{folder}/checkpoint-*/trainer_state.json"), key=os.path.getmtime)
trainer = Trainer(model=model, args=arguments, train_dataset=texts, callbacks=[StepLog()])
trainer.train(resume_from_checkpoint=os.path.dirname(whole[-1]) if whole else None)
