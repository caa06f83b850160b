"""Times Paceline's own functions under `Trainer`, with steps of 100 ms in which the model rests.

The first attempt reports their costs and then kills itself. The second reports its resume.
"""

import collections
import importlib
import json
import os
import statistics
import sys
import time

import peft
import torch
from transformers import GPT2Config, GPT2Model, Trainer, TrainerCallback, TrainingArguments

STEP_TIME, SNAPSHOTS = 0.1, 6
kind, size, figures = sys.argv[1], int(sys.argv[2]), sys.argv[3]
sys.spent = collections.defaultdict(list)  # where the search does not look
TIMED = {
    "once": [
        "libraries.transformers.loop:_TrainerLoop.describe",
        "state.starting:Starting.__init__",
    ],
    "snapshot": [
        "libraries.torch.arrays:TorchArrays.end_witness",
        "state.training:Training._settle",
    ],
    "step": ["libraries.torch.arrays:TorchArrays.between_steps"],
    "resume": ["state.training:Training.resume", "libraries.transformers.loop:_TrainerLoop._plan"],
}
TIMED["once"] += ["state.search.changes:Changes.__init__", "state.search.changes:Changes.variables"]
TIMED["snapshot"] += [
    "state.search.changes:Changes.gather",
    "libraries.torch.steps:StepWatch.note_batch",
]
TIMED["step"] += [f"libraries.torch.steps:StepWatch.{x}_backward" for x in ("before", "after")]
TIMED["resume"] += [
    f"libraries.transformers.loop:_TrainerLoop.{x}" for x in ("begin", "_start_the_epoch")
]


def time_it(group, place):
    module, name = place.split(":")
    owner, method = name.split(".")
    owner = getattr(importlib.import_module(f"_paceline.{module}"), owner)
    real = getattr(owner, method)

    def timed(*args, **kwargs):
        began = time.perf_counter()
        try:
            return real(*args, **kwargs)
        finally:
            sys.spent[group].append(time.perf_counter() - began)

    setattr(owner, method, timed)


def report(**values):
    with open(figures, "a") as file:
        print(json.dumps(values), file=file)


class Resting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        if kind == "small":
            self.body = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(size // 2))
        else:
            self.body = GPT2Model(GPT2Config(vocab_size=64, n_positions=64, n_embd=size, n_head=4))
        if kind == "lora":
            lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
            self.body = peft.get_peft_model(self.body, lora)
        self.head = torch.nn.Linear(2, 1)

    def forward(self, inputs):
        time.sleep(STEP_TIME)
        return {"loss": self.head(inputs).square().mean()}


class Measure(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if not state.global_step:  # so that every parameter has moments
            for parameter in filter(lambda x: x.requires_grad, model.parameters()):
                parameter.grad = torch.ones_like(parameter)

    def on_step_end(self, args, state, control, **_):
        if os.environ["PACELINE_ATTEMPT"] != "0":
            report(resume=sum(sys.spent["resume"]))
            os._exit(0)
        series = trainer.callback_handler.callbacks[0]._loop.training.series
        # A snapshot at every step, to time several. Their real interval is reported.
        series._interval, series._due = 1, 0
        series._loop.ranks._ballot[1:2] = 1
        for group in ("snapshot", "step"):
            sys.spent[f"by {group}"].append(sum(sys.spent.pop(group, ())))
        if state.global_step == SNAPSHOTS + 2:
            costs = {x: statistics.median(sys.spent[f"by {x}"][2:]) for x in ("snapshot", "step")}
            interval, step_time = series.cadence.interval(), series.cadence.step_time
            report(once=sum(sys.spent["once"]), interval=interval, step_time=step_time, **costs)
            os.kill(os.getpid(), 9)


for group, places in TIMED.items():
    for place in places:
        time_it(group, place)
torch.manual_seed(0)
arguments = TrainingArguments(
    os.environ["PACELINE_OUTPUT_DIR"], max_steps=10**6, use_cpu=True, report_to=[]
)
rows = [{"inputs": torch.randn(2)} for _ in range(512)]
trainer = Trainer(Resting(), arguments, train_dataset=rows, callbacks=[Measure()])
trainer.train()
