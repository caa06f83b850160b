"""Poison, changed shapes, damage, a lack of memory, and set-ups that snapshots do not cover."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from support import resuming
from support.mounts import with_a_tmpfs
from support.resuming import CHECKPOINT, LIGHTNING, TRAINER, flags, settings
from support.sandbox import ROOT, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

PAUSE = "0.03"


def snapshot_files(box):
    return sorted(Path(box.json("status")["output_dir"]).glob("**/*.snapshot"))


def test_weights_that_are_not_finite_are_no_snapshot(box):
    resuming.undisturbed(box, CHECKPOINT, "--procs", 2)
    env = settings("found", "kill:0:40", PAUSE=PAUSE, POISON="12")
    result = box.run(*flags(CHECKPOINT), "--on-divergence", "ignore", CHECKPOINT, env=env)
    assert result.err.count("the weights are no longer finite at step") == 1
    assert 0 < resuming.resumed_steps(result)[0] < 12 and resuming.largest_difference(box) == 0


def test_attempts_that_keep_failing_at_one_step_are_told_of(box):
    env = settings("found", "raise:0:10 " * 4, EPOCHS="2")
    result = box.run(*flags(CHECKPOINT, 1), CHECKPOINT, env=env)
    assert result.err.count("3 attempts in a row have ended after step 9") == 1


def test_a_snapshot_of_other_shapes_is_refused_by_name_and_kept(box):
    box.run(CHECKPOINT, env=settings("found", "raise:0:10", EPOCHS="2"), code=1)
    result = box.paceline("restart", env=settings("found", EPOCHS="2", WIDTH="5"))
    assert "since the script has changed: 0.weight was [16, 8], and is now [5, 8]" in result.err
    assert result.lines()[0] == "step 1"
    again = box.paceline("restart", env=settings("found", EPOCHS="2"))
    assert 0 < resuming.resumed_steps(again)[0] < 10


def test_a_damaged_snapshot_on_disk_is_passed_over(box):
    options = {"EPOCHS": "4", "OPTIONS": {"every": 14}, "PAUSE": PAUSE}
    box.run(CHECKPOINT, env=settings("found", "raise:0:27", **options), code=1)
    for file in snapshot_files(box):
        with file.open("r+b") as damaged:
            damaged.seek(-20, os.SEEK_END)
            damaged.write(b"damage")
    result = box.paceline("restart", env=settings("found", **options))
    assert ".snapshot is damaged" in result.err and resuming.resumed_steps(result) == [14]


def test_whoever_removes_a_checkpoint_goes_back_to_the_one_before(box):
    options = {"EPOCHS": "4", "OPTIONS": {"every": 7}, "PAUSE": PAUSE}
    box.run(CHECKPOINT, env=settings("found", "raise:0:21", **options), code=1)
    shutil.rmtree(snapshot_files(box)[0].parents[1] / "checkpoint-000002")
    result = box.paceline("restart", env=settings("found", **options))
    assert resuming.resumed_steps(result) == [7]


def test_a_snapshot_stored_in_format_1_opens_whole(box):
    shutil.copytree(
        ROOT / "tests/fixtures/snapshot-format-1", box.work / "out/checkpoints/snapshots"
    )
    resuming.undisturbed(box, CHECKPOINT, "--procs", 2, EPOCHS="3")
    result = box.run(
        "--procs", 2, "--output-dir", "out", CHECKPOINT, env=settings("found", EPOCHS="3")
    )
    assert resuming.resumed_steps(result) == [11] and resuming.largest_difference(box) <= 1e-5
    assert snapshot_files(box) == []


def test_snapshots_that_do_not_fit_into_memory_go_to_disk(box, need):
    resuming.undisturbed(box, CHECKPOINT, "--procs", 2)
    box.write("meminfo", "MemTotal: 16000000 kB\nMemFree: 4 kB\nMemAvailable: 4 kB\n")
    box.env.update(settings("found", "kill:1:50", PAUSE=PAUSE))
    (box.work / "unused").mkdir()
    shell = f"""
        mount --bind meminfo /proc/meminfo
        $paceline run --procs 2 --max-restarts 1 {CHECKPOINT}
    """
    result = with_a_tmpfs(box, need, "unused", "4k", shell)
    assert result.err.count("do not fit into half of the free memory") == 1
    assert "/checkpoints/snapshots;" in result.err and resuming.largest_difference(box) == 0


def test_a_small_dev_shm_is_no_limit(box, need):
    box.env.update(settings("found", "kill:0:10", EPOCHS="2", WIDTH="20000"))
    result = with_a_tmpfs(
        box, need, "/dev/shm", "64k", f"$paceline run --max-restarts 1 {CHECKPOINT}"
    )
    assert "from a snapshot in memory" in result.err


def test_no_memory_outlives_an_agent_that_is_killed(box):
    def holders():
        return [
            process
            for process in box.processes()
            if any("paceline-snapshots" in x for x in links(f"/proc/{process.pid}/fd"))
        ]

    def links(folder):
        try:
            return [os.readlink(f"{folder}/{name}") for name in os.listdir(folder)]
        except OSError:
            return []

    launcher = box.start("--procs", 2, CHECKPOINT, env=settings("found", "hang:0:10"))
    wait_for((box.work / "hanging").exists)
    agent = psutil.Process(box.json("status")["workers"][0]["pid"]).parent()
    (memory,) = (x for x in Path(f"/proc/{agent.pid}/fd").iterdir() if "memfd" in str(x.readlink()))
    # With no name, it lives only as long as a process holds it.
    assert memory.stat().st_blocks > 0 and memory.stat().st_nlink == 0 and agent in holders()
    agent.send_signal(signal.SIGKILL)
    launcher.finish(1)
    wait_for(lambda: not box.processes())


def test_snapshots_can_be_turned_off(box):
    env = settings("found", "raise:0:12", EPOCHS="2", OPTIONS={"every": 5, "snapshots": False})
    result = box.run(*flags(CHECKPOINT, 1), CHECKPOINT, env=env)
    assert resuming.resumed_steps(result) == [10] and box.json("status")["steps_repeated"] == 1


def test_two_checkpoints_side_by_side_go_on_from_one_step(box):
    box.script("""
        import helpers, torch
        from paceline.train import Checkpoint
        both = [Checkpoint(model=torch.nn.Linear(1, 1), folder=x, every=5) for x in "ab"]
        print(*(checkpoint.steps for checkpoint in both))
        for _ in range(0 if helpers.attempt else 13):
            for checkpoint in both:
                checkpoint.step()
        assert helpers.attempt
    """)
    result = box.run("--max-restarts", 1, "train.py")
    assert result.lines() == ["0 0", "10 10"] and result.err.count("side by side") == 1


def test_a_state_that_cannot_be_copied_costs_the_snapshots_and_not_the_training(box):
    box.script("""
        import torch
        from paceline.train import Checkpoint
        class Odd:
            def state_dict(self): return {"function": lambda: 0}
            def load_state_dict(self, state): pass
        checkpoint = Checkpoint(model=torch.nn.Linear(1, 1), odd=Odd())
        for _ in range(9):
            checkpoint.step()
    """)
    assert box.run("train.py").err.count("no more snapshots are taken, since one failed") == 1


def test_a_trainer_that_is_not_covered_gets_its_own_newest_whole_checkpoint(box):
    options = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 10}
    arguments = ("--resume", "--max-restarts", 1, TRAINER)
    first = box.run(
        *arguments, env=settings("found", "kill:0:25 kill:0:35", OPTIONS=options), code=137
    )
    assert first.err.count("no snapshots are taken, since auto_find_batch_size") == 1
    assert resuming.resumed_steps(first) == [20]
    newest = Path(box.json("status")["output_dir"], "trainer/checkpoint-30")
    os.truncate(newest / "optimizer.pt", 100)
    second = box.paceline("restart", env=settings("found", OPTIONS=options))
    assert f"{newest} is damaged" in second.err and resuming.resumed_steps(second) == [20]


def test_lightnings_own_checkpoint_wins_when_it_is_newer_and_another_optimiser_is_refused(box):
    box.run("--resume", LIGHTNING, env=settings("found", "raise:0:6"), code=1)
    early = {file: file.read_bytes() for file in snapshot_files(box)}
    changed = box.paceline("restart", env=settings("found", "raise:0:1", OPTIMIZER="SGD"), code=1)
    assert "optimiser 1 was AdamW with groups of [5], and is now SGD" in changed.err
    box.paceline("restart", env=settings("found", "raise:0:60"), code=1)
    for file in snapshot_files(box):
        if file.parent.name != "supplements":
            file.unlink()
    for file, stored in early.items():
        file.write_bytes(stored)
    result = box.paceline("restart", env=settings("found"))
    assert "resumed at step 52, from" in result.err and "step=52.ckpt" in result.err
    assert box.json("status")["verified"] == "exact"


def test_a_script_with_no_trainer_is_told_that_resume_does_nothing(box):
    box.script("""
        import torch
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
    """)
    assert "--resume does nothing here" in box.run("--resume", "train.py").err
