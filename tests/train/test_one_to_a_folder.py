"""A second live training on the folder of a `Checkpoint` is refused."""

import sys

import psutil
import pytest

from support.sandbox import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

SCRIPT = """
    import os, subprocess, sys, time, torch
    from paceline.train import Checkpoint

    checkpoint = Checkpoint(model=torch.nn.Linear(1, 1), folder=os.environ.get("FOLDER"))
    print("begins", checkpoint.steps, flush=True)
    checkpoint.step()
    checkpoint.save()
    if "--evaluate" in sys.argv:
        subprocess.run([sys.executable, "train.py"], check=True)
    if "--fork" in sys.argv and os.fork() == 0:
        time.sleep(3600)
    open("saved", "w").close()
    if "--fail" in sys.argv:
        sys.exit(1)
    while not os.path.exists("end"):
        time.sleep(0.02)
"""


def test_a_second_run_is_refused_and_the_first_goes_on(box):
    box.script(SCRIPT)
    first = box.start("--output-dir", "out", "train.py", "a")
    wait_for((box.work / "saved").exists)
    second = box.run("--output-dir", "out", "--fresh", "train.py", "b", code=1)
    assert f"run {first.run_id} on " in second.err and "is already training into" in second.err
    assert "begins" not in second.out
    box.mark("end")
    first.finish(0)
    assert not list(box.work.glob("**/.paceline-locks*"))
    assert [x.name for x in (box.work / "out/checkpoints").iterdir()] == ["checkpoint-000001"]


def test_the_folder_stays_the_jobs_while_it_has_no_workers(box):
    box.script(SCRIPT)
    env = {"FOLDER": "ours"}
    first = box.start("--hold", "10m", "train.py", "--fail", env=env)
    wait_for(lambda: (box.work / "saved").exists() and box.json("status")["state"] == "held")
    box.mark("end")
    assert f"paceline stop {first.run_id}" in box.run("train.py", env=env, code=1).err
    box.paceline("restart", first.run_id, "--")
    assert "begins 1" in first.finish(0).out


def test_a_program_that_the_training_starts_may_load_its_checkpoint(box):
    box.script(SCRIPT)
    box.mark("end")
    result = box.run("train.py", "--evaluate", env={"FOLDER": "ours"})
    assert result.lines() == ["begins 0", "begins 1"]


def test_the_lock_ends_with_a_killed_process_whatever_its_children_do(box):
    box.script(SCRIPT)
    box.env["PACELINE_FOLDER_HOLDER"] = "a-common-parent"
    line = [sys.executable, "train.py"]
    first = psutil.Popen([*line, "--fork"], cwd=box.work, env=box.env)
    family = [first]
    try:
        wait_for((box.work / "saved").exists)
        family += first.children()
        refused = box.execute(*line, code=1)
        assert f"process {first.pid} on " in refused.err
        family.pop(0).kill()
        first.wait()
        box.mark("end")
        assert box.execute(*line).out == "begins 1\n"
    finally:
        for process in family:
            process.kill()
        psutil.wait_procs(family, timeout=5)
