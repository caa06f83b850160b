"""Builds small training scripts at random. None of them knows that it might be resumed.

A script is a loop's template, whose slots are filled with pieces of hidden state. Each piece is
made in one slot and changed in another, where it writes its value to the journal.
"""

import random
import re
import textwrap
from typing import NamedTuple

STEPS = 14

_START = """
import itertools
import math
import random

import journal
import numpy
import torch
from torch.utils import data

torch.manual_seed(0)
INPUTS = torch.randn(24, 2)


def row(number):
    return {"inputs": INPUTS[number], "labels": INPUTS[number].sum(0, keepdim=True)}


class Rows(data.Dataset):
    def __init__(self):
        <rows_init>

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, number):
        batch = row(number)
        <rows>
        return batch


class Stream(data.IterableDataset):
    def __init__(self):
        self.rows = Rows()

    def __iter__(self):
        return (self.rows[number] for number in range(len(INPUTS)))


class Order(data.Sampler):
    def __init__(self):
        <sampler_init>

    def __len__(self):
        return len(INPUTS)

    def __iter__(self):
        shift = 0
        <sampler>
        return iter((number + shift) % len(INPUTS) for number in range(len(INPUTS)))


class Collator:
    def __init__(self):
        <collator_init>

    def __call__(self, rows):
        batch = data.default_collate(rows)
        <collator>
        return batch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 8), torch.nn.Linear(8, 1)
        self.dropout = torch.nn.Dropout(0.2)
        <network_init>

    def forward(self, inputs, labels):
        return (self.head(self.dropout(self.body(inputs))) - labels).square().mean()


def optimize(network):
    optimizer = torch.optim.AdamW([x for x in network.parameters() if x.requires_grad], 0.02)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def weighted():
    generator = torch.Generator().manual_seed(1)
    return data.WeightedRandomSampler(range(1, len(INPUTS) + 1), len(INPUTS), generator=generator)


class Hooks:
    def __init__(self):
        <callback_init>

    def begin(self, steps):
        journal.write("begin", step=steps)
        <begin>

    def after_step(self, step, network, optimizer):
        <after_step>
        journal.work()
        if MOMENT == "after a step":
            journal.strike(step)


def before_batch(step):
    if MOMENT == "in a step":
        journal.strike(step)


<top>
"""

_LOOPS = {
    "trainer": """
class Callback(Hooks, transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.begin(state.global_step)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.after_step(state.global_step, model, getattr(optimizer, "optimizer", optimizer))


class Trainer(transformers.Trainer):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        <owner_init>

    def _get_train_sampler(self, *arguments):
        return SAMPLER() if SAMPLER else super()._get_train_sampler(*arguments)

    def compute_loss(self, model, batch, **_):
        step, loss = self.state.global_step + 1, model(**batch)
        before_batch(step)
        <loss>
        return loss


arguments = transformers.TrainingArguments(
    "outputs", max_steps=STEPS, per_device_train_batch_size=2, dataloader_num_workers=PROCESSES,
    gradient_accumulation_steps=ACCUMULATION, save_strategy="no", use_cpu=True, disable_tqdm=True,
    report_to=[], ddp_find_unused_parameters=False,
)
network = Network()
Trainer(
    network, arguments, Collator(), ROWS(), callbacks=[Callback()], optimizers=optimize(network)
).train()
""",
    "lightning": """
class Callback(Hooks, lightning.Callback):
    def on_train_start(self, trainer, module):
        self.begin(trainer.global_step)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % ACCUMULATION == 0:
            self.after_step(trainer.global_step, module.network, trainer.optimizers[0])


class Module(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network
        <owner_init>

    def training_step(self, batch):
        step, loss = self.global_step + 1, self.network(**batch)
        before_batch(step)
        <loss>
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = optimize(self.network)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


network = Network()
loader = data.DataLoader(
    ROWS(), 2, shuffle=ROWS is Rows and not SAMPLER, sampler=SAMPLER and SAMPLER(),
    num_workers=PROCESSES, collate_fn=Collator(),
)
lightning.Trainer(
    accelerator="cpu", devices=journal.WORLD, strategy="ddp" if journal.WORLD > 1 else "auto",
    max_steps=STEPS, accumulate_grad_batches=ACCUMULATION, callbacks=[Callback()], logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
).fit(Module(network), loader)
""",
    "checkpoint": """
class Task:
    def __init__(self):
        <owner_init>

    def loss(self, batch, step):
        loss = model(**batch)
        before_batch(step)
        <loss>
        return loss


network, task, hooks, rows, collator = Network(), Task(), Hooks(), Rows(), Collator()
model = paceline.train.distribute(network)
optimizer, scheduler = optimize(network)
checkpoint = paceline.train.Checkpoint(model=model, optimizer=optimizer, scheduler=scheduler)
batches = checkpoint.batches(len(rows), 2 * journal.WORLD)
loader = data.DataLoader(rows, batch_sampler=batches, num_workers=PROCESSES, collate_fn=collator)
hooks.begin(checkpoint.steps)
while checkpoint.steps < STEPS:
    for number, batch in enumerate(loader, 1):
        task.loss(batch, checkpoint.steps + 1).backward()
        if number % ACCUMULATION == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            hooks.after_step(checkpoint.steps + 1, network, optimizer)
            checkpoint.step(ACCUMULATION)
            if checkpoint.steps == STEPS:
                break
""",
}
_LIBRARIES = {"trainer": "transformers", "lightning": "lightning", "checkpoint": "paceline.train"}

_END = """
journal.write("result", name="weights", value=journal.weights(network))
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
"""

# How a value is made, and how it changes. IT is the place that holds it.
_DATA = [
    ("0", "IT += 1\nvalue = math.sin(IT)"),
    ("torch.zeros(2)", "IT.add_(1)\nvalue = math.sin(IT.sum())"),
    ("[]", "IT.append(len(IT))\nvalue = math.sin(sum(IT))"),
    ("{'count': 0}", "IT['count'] += 1\nvalue = math.sin(IT['count'])"),
]
_GENERATORS = [
    ("torch.Generator().manual_seed(2)", "value = torch.rand(1, generator=IT).item()"),
    ("numpy.random.default_rng(2)", "value = IT.random()"),
    ("random.Random(2)", "value = IT.random()"),
]

# What a value does to the training, in each slot where one can change.
_EFFECTS = {
    "loss": "loss = loss * (1 + 0.5 * value)",
    "after_step": "network.head.bias.data += 0.05 * value",
    "rows": "batch['labels'] = batch['labels'] + value",
    "collator": "batch['labels'] = batch['labels'] + value",
    "sampler": "shift = int(100 * value)",
}


class Place(NamedTuple):
    made_in: str
    changed_in: str
    making: str = "self.NAME = MADE"
    changing: str = "CHANGE"
    holder: str = "self.NAME"
    values: list = _DATA + _GENERATORS


PLACES = {
    "callback": Place("callback_init", "after_step"),
    "owner": Place("owner_init", "loss"),
    "made_late": Place("begin", "after_step"),
    "collator": Place("collator_init", "collator"),
    "data_set": Place("rows_init", "rows"),
    "sampler": Place("sampler_init", "sampler"),
    "in_a_global": Place("top", "after_step", "NAME = MADE", "global NAME\nCHANGE", "NAME"),
    "in_a_class": Place("top", "loss", "class NAME:\n    held = MADE", holder="NAME.held"),
    "closure": Place(
        "top",
        "loss",
        "def enclose():\n    held = MADE\n    def change():\n        nonlocal held\n"
        "        CHANGE\n        return value\n    return change\nNAME = enclose()",
        "value = NAME()",
        "held",
    ),
    "private_generator": Place("network_init", "loss", holder="network.NAME", values=_GENERATORS),
    "second_model": Place(
        "top",
        "after_step",
        "NAME = torch.nn.Linear(8, 1).requires_grad_(False)",
        "NAME.weight.lerp_(network.head.weight.detach(), 0.2)\nvalue = NAME.weight.sum().item()",
    ),
    "volatile_buffer": Place(
        "network_init",
        "after_step",
        "self.register_buffer('NAME', torch.zeros(1), persistent=False)",
        "network.NAME += 1\nvalue = math.sin(network.NAME)",
    ),
    "growing_buffer": Place(
        "network_init",
        "after_step",
        "self.register_buffer('NAME', torch.zeros(1))",
        "network.NAME = torch.cat([network.NAME, torch.ones(1)])\n"
        "value = math.sin(network.NAME.sum())",
    ),
    "frozen_weight": Place(
        "network_init",
        "after_step",
        "self.NAME = torch.nn.Parameter(torch.zeros(1), requires_grad=False)",
        "network.NAME.data += 1\nvalue = math.sin(network.NAME)",
    ),
    "second_loader": Place(
        "top",
        "loss",
        "NAME = iter(data.DataLoader(range(1000)))",
        "value = math.sin(next(NAME))",
    ),
    "added_group": Place(
        "network_init",
        "after_step",
        "self.body.bias.requires_grad_(False)",
        "if step == 3:\n"
        "    optimizer.add_param_group({'params': [network.body.bias.requires_grad_()]})\n"
        "value = optimizer.param_groups[-1]['lr']",
    ),
}


class Case(NamedTuple):
    summary: str
    source: str
    procs: int
    faults: str


def cases(seed, count):
    """The loops take turns, and the places are dealt like cards, so that few cases try many."""
    chance, deck = random.Random(seed), []
    for number in range(count):
        loop, places = list(_LOOPS)[number % len(_LOOPS)], []
        for _ in range(chance.choice([2, 3, 3])):
            while not (fitting := [x for x in deck if _fits(x, loop, places)]):
                deck += chance.sample(list(PLACES), len(PLACES))
            places.append(fitting[0])
            deck.remove(fitting[0])
        yield _case(chance, loop, places)


def _fits(place, loop, places):
    # A `Checkpoint` keeps the place in the data only with its own sampler.
    return place not in places and (place, loop) != ("sampler", "checkpoint")


def _loader(chance, loop, places):
    if "sampler" in places:
        return "own order"
    loaders = ["shuffled"] if loop == "checkpoint" else ["shuffled", "weighted", "iterable"]
    # What changes inside a loader's process is only promised to be close.
    return chance.choice(loaders + ([] if {"collator", "data_set"} & {*places} else ["processes"]))


def _case(chance, loop, places):
    loader = _loader(chance, loop, places)
    # DDP would not average the gradients of a parameter that thaws.
    procs = 1 if "added_group" in places else chance.choice([1, 1, 2])
    constants = {
        "STEPS": STEPS,
        "ACCUMULATION": chance.choice([1, 2, 3]),
        "MOMENT": repr(chance.choice(["in a step", "after a step"])),
        "PROCESSES": int(loader == "processes"),
        "ROWS": "Stream" if loader == "iterable" else "Rows",
        "SAMPLER": {"weighted": "weighted", "own order": "Order"}.get(loader),
    }
    slots = {"top": [f"{name} = {value}" for name, value in constants.items()]}
    told = [_hide(chance, name, slots) for name in places]
    steps = sorted(chance.sample(range(5, STEPS), chance.choice([1, 1, 2])))
    faults = " ".join(f"kill:{step}" for step in steps)
    template = f"import {_LIBRARIES[loop]}{_START}{_LOOPS[loop]}{_END}"
    source = _fill(template, r"<(\w+)>", lambda slot: "\n".join(slots.get(slot, ["pass"])))
    summary = f"{loop}, {loader}, {procs} ranks, {faults}: {', '.join(told)}"
    return Case(summary, source, procs, faults)


def _hide(chance, name, slots):
    place = PLACES[name]
    made, change = chance.choice(place.values)
    effects = {"at once": _EFFECTS[place.changed_in], "in the result": ""}
    if place.changed_in in ("loss", "after_step"):
        effects["every four steps"] = f"if step % 4 == 0:\n    {effects['at once']}"
    when = chance.choice(list(effects))
    note = f"journal.write('result', name='{name}', value=value)"
    changing = f"{place.changing}\n{note}\n{effects[when]}"
    for slot, text in ((place.made_in, place.making), (place.changed_in, changing)):
        text = _fill(text, "(CHANGE)", lambda _: change.replace("IT", place.holder))
        slots.setdefault(slot, []).append(text.replace("MADE", made).replace("NAME", name))
    return f"{name} ({when})"


def _fill(template, pattern, text_for):
    """Replaces the lines that match, and keeps their indentation."""
    return re.sub(f"(?m)^( *){pattern}$", lambda x: textwrap.indent(text_for(x[2]), x[1]), template)
