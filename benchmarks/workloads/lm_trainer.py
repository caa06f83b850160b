"""A language model under Hugging Face's `Trainer`. With $SAVE_EVERY, it saves and resumes."""

import glob
import os

from transformers import Trainer, TrainerCallback, TrainingArguments

import lm
import progress


class StepLog(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        progress.log_step(state.global_step)


arguments = TrainingArguments(
    progress.FOLDER,
    max_steps=progress.STEPS,
    per_device_train_batch_size=lm.BATCH,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    save_strategy="steps" if progress.SAVE_EVERY else "no",
    save_steps=progress.SAVE_EVERY,
    save_total_limit=2,
    report_to=[],
)
model, texts = lm.build()
rows = [{"input_ids": x, "labels": x} for x in texts]
# The trainer writes this file last, so a checkpoint that has it is whole.
whole = sorted(glob.glob("checkpoint-*/trainer_state.json"), key=os.path.getmtime)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[StepLog()])
trainer.train(resume_from_checkpoint=os.path.dirname(whole[-1]) if whole else None)
progress.log_weights(model.parameters())
