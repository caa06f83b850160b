"""What only one library's scripts do. What all must do is in `test_adapter_contract.py`."""

import pytest

from support import journals
from support.journals import Journal, edit, follow, kill_each, unbroken
from support.resuming import resumed_steps
from support.sandbox import PACELINE

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]


@pytest.fixture(autouse=True)
def _scripts(box):
    journals.copy_scripts(box.work)


@pytest.mark.any_device
def test_trainer_keeps_its_mean_loss_a_subclasss_state_and_all_buffers(box):
    cases = ("accumulation", "own_checkpoints", "growing_buffer", "lora_with_batch_norm")
    assert kill_each(box, "trainer_cases.py", *cases)["lora_with_batch_norm"]["batches"] == 12


def test_lora_under_fsdp_keeps_its_adapters(box):
    kill_each(box, "trainer_cases.py", "lora_under_fsdp", procs=2)


@pytest.mark.parametrize("procs", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_trl_keeps_its_reference_model_and_its_completions(box, procs):
    cases = ("dpo_with_a_moving_reference", "grpo_that_reuses_completions")
    kill_each(box, "trl_cases.py", *cases, procs=procs)


@pytest.mark.soak
def test_trls_plain_methods(box):
    kill_each(box, "trl_cases.py", "dpo", "grpo", "lora_on_a_stream", procs=2)


def test_lightning_keeps_its_best_checkpoint_and_the_order_of_any_sampler(box):
    cases = ("best_checkpoint", "stateful_loader", "stateful_sampler", "weighted_sampler")
    best = kill_each(box, "lightning_cases.py", *cases, procs=2)["best_checkpoint"]
    assert best["best"].endswith("version_0/checkpoints/epoch=1-step=10.ckpt")
    assert best["score"] == 0.2


def test_checkpoint_keeps_strides_added_groups_and_changing_buffers(box):
    cases = ("channels_last", "added_group", "changing_buffers")
    kill_each(box, "checkpoint_cases.py", *cases, options=())


def test_checkpoint_keeps_later_attributes_and_a_second_loaders_place(box):
    cases = ("set_up_after_the_checkpoint", "set_up_on_disk")
    kill_each(box, "checkpoint_cases.py", *cases, options=())


def test_checkpoint_gives_each_rank_its_own_layer_back(box):
    cases = ("own_layers", "own_layers_on_disk")
    kill_each(box, "checkpoint_cases.py", *cases, procs=2, options=())


def test_checkpoint_never_prunes_its_last_finite_one(box):
    edit(box.work / "by_checkpoint.py", "keep=2", "keep=2, snapshots=False")
    line = ("run", "--max-restarts", 1, "by_checkpoint.py", "--save-every", 2)
    found = follow(box, *line, faults="nan:5 raise:15", pause=0)
    assert found.beginnings() == [0, 4] and found.results() == unbroken("by_checkpoint.py")


def test_a_checkpoint_that_the_user_newly_names_wins_over_a_snapshot(box):
    script = box.work / "by_trainer.py"
    edit(script, "save_total_limit=2", "save_total_limit=None")
    edit(script, "trainer.train()", "trainer.train(options.go_back_to)")
    edit(box.work / "parts.py", "options = ", '_parser.add_argument("--go-back-to")\noptions = ')
    journal, arguments = Journal(box, "hang:14 kill:11"), ("--save-every", 4)
    line = ("run", "--resume", "--grace", 1, "--max-restarts", 1, script.name, *arguments)
    launcher = box.background(PACELINE, *line, env=journal.env)
    journal.wait_for_fault(0, launcher)
    box.paceline("restart", "--", *arguments, "--go-back-to", "saved/checkpoint-4")
    result = launcher.finish()
    _, as_asked, after_the_kill = journal.beginnings()
    # By the time of the kill, the name is no longer new.
    assert as_asked == 4 and 4 < after_the_kill < 11, result


def test_transformers_before_4_57_gets_a_note_and_no_snapshot(box):
    # Its lazy imports replace the module, so the version is set after them.
    older = 'import transformers\ntransformers.__version__ = "4.56.2"\n\nclass Watch('
    edit(box.work / "by_trainer.py", "class Watch(", older)
    found = follow(box, "run", "--resume", "--max-restarts", 1, "by_trainer.py", faults="kill:11")
    assert found.beginnings() == [0, 0] and resumed_steps(found.result) == []
    assert "4.57" in found.result.err and "from a snapshot" not in found.result.err


@pytest.mark.any_device
def test_lightning_keeps_what_hooks_and_stock_callbacks_have_changed(box):
    line = ("run", "--resume", "--grace", 1, "--max-restarts", 5, "lightning_hooks.py")
    found = follow(box, *line, faults="kill:999", pause=0.1)
    assert found.results() == unbroken("lightning_hooks.py")
    assert len(resumed_steps(found.result)) == 5 and "set aside" not in found.result.err


@pytest.mark.soak
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_goes_on_exactly_from_a_checkpoint_and_its_supplement(box, stage):
    def launch(faults):
        line = ("deepspeed", "--num_gpus", 2, "--resume", "--max-restarts", 1)
        return follow(box, *line, "trainer_deepspeed.py", stage, faults=faults)

    expected, found = launch(""), launch("kill:8")
    assert found.results() == expected.results() and resumed_steps(found.result) == [5]
    assert box.json("status")["verified"] == "exact"

    journal = Journal(box, "stop:7")
    line = ("--procs", 2, "--resume", "trainer_deepspeed.py", stage)
    launcher = box.start(*line, env=journal.env)
    journal.wait_for_fault(0, launcher)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    found = follow(box, "restart")
    assert found.results() == expected.results() and resumed_steps(found.result) in ([7], [8])
