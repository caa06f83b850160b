"""The copy that runs beside the next step on a GPU, on a stand-in for CUDA's streams."""

import shutil

import pytest

from support.resuming import resumed_steps
from support.sandbox import ROOT

pytestmark = pytest.mark.slow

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

        def on_step_end(self, args, state, control, **_):
            if kills and state.global_step == 16 and not os.path.exists(f"killed-{case}"):
                helpers.mark(f"killed-{case}")
                os.kill(os.getpid(), 9)

    kills = sys.argv[1] == "kill"
    for case in ("adamw", "graph", "schedule_free"):
        set_seed(0)
        model = Model(8, 1)
        data = [{"inputs": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 8)]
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
    result = box.run("--resume", "--max-restarts", 3, "train.py", "kill")
    steps = resumed_steps(result)
    assert len(steps) == 3 and min(steps) > 4 and "set aside" not in result.err, result
    for case in ("adamw", "graph", "schedule_free"):
        assert (box.work / f"kill-{case}").read_text() == (box.work / f"calm-{case}").read_text()
