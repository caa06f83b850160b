"""What a snapshot does beside the next steps. A stand-in takes the place of CUDA's streams."""

import shutil

import pytest

from support.resuming import resumed_steps
from support.sandbox import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

SCRIPT = """
    import helpers, inspect, late_cuda, os, sys, time, torch
    from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
    late_cuda.install()

    class Model(torch.nn.Linear):
        def forward(self, inputs, labels):
            time.sleep(0.05 * self.training * kills)
            return {"loss": (super().forward(inputs) - labels).square().mean()}

    class Kill(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            if case == "graph":  # a replayed CUDA graph runs no hook
                inner = optimizer.optimizer
                update = inspect.unwrap(type(inner).step)
                inner.step = torch.no_grad()(lambda _=None: update(inner))

        def on_step_begin(self, *_, **__):
            if case == "data":  # it raises no version, and no sample need meet it
                model.weight.data[0, 3] *= 0.5

        def on_step_end(self, args, state, control, **_):
            if kills and state.global_step == 16 and not os.path.exists(f"killed-{case}"):
                helpers.mark(f"killed-{case}")
                os.kill(os.getpid(), 9)

    kills = sys.argv[1] == "kill"
    for case in ("adamw", "graph", "schedule_free", "data"):
        set_seed(0)
        model = Model(500, 1)
        data = [{"inputs": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 500)]
        swaps = case == "schedule_free"  # it rewrites the weights around each evaluation
        arguments = TrainingArguments(
            "out", use_cpu=True, max_steps=20, per_device_train_batch_size=2, learning_rate=0.05,
            lr_scheduler_type="constant", optim="schedule_free_adamw" if swaps else "adamw_torch",
            eval_strategy="steps" if swaps else "no", eval_steps=1, save_strategy="no",
            disable_tqdm=True, report_to=[],
        )
        if not os.path.exists(f"{sys.argv[1]}-{case}"):
            Trainer(model, arguments, None, data, data[:2], callbacks=[Kill]).train()
            open(f"{sys.argv[1]}-{case}", "w").write(str(model.weight.tolist()))
"""


def test_no_snapshot_is_torn_by_an_update_outside_the_optimisers_step(box):
    shutil.copy(ROOT / "tests/fixtures/resume/late_cuda.py", box.work)
    box.script(SCRIPT)
    box.run("train.py", "calm")
    result = box.run("--resume", "--max-restarts", 4, "train.py", "kill")
    steps = resumed_steps(result)
    assert len(steps) == 4 and min(steps) > 4 and "set aside" not in result.err, result
    for case in ("adamw", "graph", "schedule_free", "data"):
        assert (box.work / f"kill-{case}").read_text() == (box.work / f"calm-{case}").read_text()


def test_lightnings_forward_pass_does_not_wait_for_the_copy(box):
    shutil.copy(ROOT / "tests/fixtures/resume/late_cuda.py", box.work)
    box.script("""
        import late_cuda, lightning, torch
        late_cuda.install()

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                if torch.late_copies:
                    print("beside a copy")
                return self.weight * batch.sum()

            def on_train_batch_end(self, *_):
                assert not torch.late_copies, "the update did not wait"

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        module = Module()
        module.weight = torch.nn.Parameter(torch.ones(()))
        lightning.Trainer(
            max_steps=8, logger=False, enable_checkpointing=False, enable_progress_bar=False
        ).fit(module, torch.utils.data.DataLoader(torch.ones(20)))
    """)
    assert "beside a copy" in box.run("--resume", "train.py").lines()


def test_training_goes_on_while_the_memory_for_a_large_state_is_prepared(box):
    box.script("""
        import helpers, os, sys, torch
        from paceline.train import Checkpoint

        model = torch.nn.Linear(5000, 4000)
        checkpoint = Checkpoint(model=model)
        if checkpoint.resumed:
            sys.exit()
        Slot = sys.modules["_paceline.state.store.shared_memory"].Slot
        allocate, set_header = Slot.allocate, Slot.set_header
        Slot.allocate = lambda *given: helpers.until("stepped") or allocate(*given)
        Slot.set_header = lambda *given: set_header(*given) or os.kill(os.getpid(), 9)
        while True:
            checkpoint.step()
            if checkpoint.steps == 10:
                helpers.mark("stepped")
    """)
    (step,) = resumed_steps(box.run("--max-restarts", 1, "train.py"))
    assert step > 10
