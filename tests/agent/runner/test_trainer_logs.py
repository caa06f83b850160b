"""What Hugging Face's `Trainer` and Lightning log, in scripts that know nothing of Paceline."""

import psutil
import pytest

from paceline.runs import narration
from paceline.runs.history import History
from support.sandbox import wait_for

TRAINER = """
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 4)]
    arguments = TrainingArguments(
        "out", use_cpu=True, max_steps=10**6, learning_rate=0.001, logging_steps=5,
        eval_strategy="steps", eval_steps=20, save_strategy="no", report_to=[], disable_tqdm=True,
    )
    model = Model(4, 1)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
"""

LIGHTNING = """
    import os, torch
    import {package} as lightning

    class OnADevice(torch.Tensor):
        is_cpu = False
        def item(self):
            open("waited-for-the-device", "w")
            return 1.0

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def loss(self, x):
            return (self.layer(x) - x.sum(1, keepdim=True)).square().mean()
        def training_step(self, x):
            self.log("loss", loss := self.loss(x))
            self.trainer.callback_metrics["far"] = torch.ones(()).as_subclass(OnADevice)
            return loss
        def validation_step(self, x):
            self.log("eval_loss", self.loss(x), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    data = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), max_epochs=-1, logger={logger},
        log_every_n_steps=5, enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(Model(), data, data)
"""


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize(
    ("source", "procs"),
    [
        (TRAINER, 2),
        (LIGHTNING.format(package="lightning", logger=False), 2),
        (LIGHTNING.format(package="pytorch_lightning", logger=True), 1),
    ],
    ids=["trainer", "lightning", "pytorch_lightning"],
)
def test_they_are_shown_while_it_runs_and_the_start_stays_warm(box, source, procs):
    box.script(source)
    launcher = box.start("--procs", procs, "--max-restarts", 1, "train.py")
    launcher.wait_for("attempt 0")

    def metrics():
        assert launcher.process.poll() is None, launcher.so_far()
        return box.json("status")["metrics"]

    wait_for(lambda: {"loss", "learning_rate", "eval_loss"} <= metrics().keys(), pause=0.5)
    first = metrics()
    assert first["learning_rate"] == pytest.approx(0.001, rel=0.1)
    wait_for(lambda: metrics()["eval_loss"] < first["eval_loss"], pause=0.5)
    assert "eval_loss" in box.paceline("report", "--output=-").out

    # A restart is forked from a template that holds the library's modules.
    psutil.Process(box.json("status")["workers"][0]["pid"]).kill()
    launcher.wait_for("attempt 1: ")
    before = metrics()["eval_loss"]
    wait_for(lambda: metrics()["eval_loss"] != before, pause=0.5)
    assert box.json("status")["warm"] and "redoing" not in launcher.so_far().err
    assert not (box.work / "waited-for-the-device").exists()
    box.paceline("stop", "--now", launcher.run_id)
    launcher.finish(143)


def test_losses_and_the_rate_come_before_a_trainers_bookkeeping():
    logged = {"loss": 1, "grad_norm": 2, "learning_rate": 3, "eval_runtime": 4, "eval_loss": 5}
    line = narration.metrics(History(metrics=logged), most=3)
    assert line == "loss 1  eval_loss 5  learning_rate 3"
