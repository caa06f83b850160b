"""Lightning's ranks end at one step, wherever each is when its SIGTERM comes.

`--grace` is an hour, so a test that ends has not waited for it.
"""

import pytest

from support.sandbox import wait_for

SCRIPT = """
    import helpers, os, signal, sys
    import lightning, torch

    def await_the_signal(name):
        helpers.mark(f"{name}{helpers.rank}")
        helpers.until(f"signalled{helpers.rank}")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, index):
            if sys.argv[1] == "training" and helpers.rank == 0 and index == 3:
                await_the_signal("waiting")
            return self.layer(batch).sum()

        def on_after_backward(self):
            if sys.argv[1] == "training" and helpers.rank == 1 and self.global_step == 3:
                helpers.until("signalled1")

        def validation_step(self, batch, index):
            if index == 1:
                await_the_signal("waiting")

        def on_train_batch_end(self, *_):
            if self.trainer.received_sigterm:
                print("told at", self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Saver(lightning.Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(f"step{trainer.global_step}.ckpt")

    signal.signal(signal.SIGTERM, lambda *_: helpers.mark(f"signalled{helpers.rank}"))
    lightning.Trainer(
        strategy="ddp", devices=2, logger=False, callbacks=Saver(), max_epochs=9,
        enable_progress_bar=False, num_sanity_val_steps=0, val_check_interval=6,
    ).fit(Model(), *[torch.utils.data.DataLoader(torch.ones(10**5, 2))] * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("place", "step"), [("training", 4), ("validation", 6)])
def test_a_stop_ends_all_ranks_at_one_step_and_their_hooks_can_save(box, place, step):
    """In training, rank 0 is before the step's all-reduce, and rank 1 is in it."""
    box.script(SCRIPT)
    launcher = box.start("--procs", 2, "--grace", "1h", "--resume", "train.py", place)
    wait_for(lambda: (box.work / "waiting0").exists())
    if place == "validation":
        wait_for(lambda: (box.work / "waiting1").exists())
    box.paceline("stop", box.json("status")["id"])
    result = launcher.finish(143)
    told = [f"told at {step}"] if place == "training" else []
    for rank in (0, 1):
        assert [x for x in result.lines(rank) if x.startswith("told")] == told
    assert [path.name for path in box.work.glob("step*.ckpt")] == [f"step{step}.ckpt"]
