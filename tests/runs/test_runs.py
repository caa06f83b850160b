"""The run store and the commands over it."""

import json
import shutil

import pytest

from support.mounts import on_a_small_disk
from support.sandbox import PACELINE, ROOT

WAITER = "import helpers; print('before'); helpers.until('go'); print('after'); exit(5)"


def test_a_detached_run_from_start_to_removal(box):
    box.script(WAITER)
    run = box.run("--detach", "--name", "night", "--procs", 2, "train.py").out.strip()
    follower = box.background(PACELINE, "logs", "--follow", "--rank", "1")
    follower.wait_for("[1] before")
    status = box.json("status", "night")
    assert (status["id"], status["state"], status["exit_code"]) == (run, "running", None)
    assert [worker["rank"] for worker in status["workers"]] == [0, 1]
    assert "still going" in box.paceline("rm", run, code=2).err
    assert "still running" in box.paceline("wait", "--timeout", "0", code=124).out
    box.mark("go")
    box.paceline("wait", run[:4], code=5)
    assert follower.finish().out.startswith("[1] before\n")
    assert [(r["name"], r["state"], r["exit_code"]) for r in box.json("ls")] == [
        ("night", "failed", 5)
    ]
    assert "had already failed" in box.paceline("stop", run).out
    box.paceline("rm", "night")
    assert box.json("ls") == [] and list((box.home / "runs").iterdir()) == []


def test_rm_force_kills_and_leaves_an_outside_output_folder(box):
    box.script("import helpers; helpers.mark('out/model'); helpers.forever()")
    box.run("--detach", "--output-dir", "out", "train.py")
    box.marked("out/model")
    box.paceline("rm", "--force", "train")
    assert box.json("ls") == [] and (box.work / "out/model").exists()


@pytest.mark.slow
def test_finding_a_run(box):
    assert "no runs" in box.refused("status")
    box.script("")
    for id in ("aa000000", "aa111111"):
        box.run("--name", "twin", "train.py")
        (box.home / "runs" / box.json("status")["id"]).rename(box.home / "runs" / id)
    assert [run["id"] for run in box.json("ls")] == ["aa111111", "aa000000"]
    assert box.json("status", "twin")["id"] == "aa111111"
    assert box.json("status", "aa0")["id"] == "aa000000"
    assert "fits several runs" in box.paceline("status", "aa", code=2).err
    assert "Did you mean 'twin'?" in box.paceline("logs", "twim", code=2).err
    for reference in ("..", "", "../runs/aa000000"):
        assert "there is no run" in box.paceline("rm", reference, code=2).err


@pytest.mark.parametrize("damage", ["half", "empty", "gone", "zeros", "other"])
def test_a_damaged_file_breaks_no_command(box, damage):
    box.script("print('hello'); raise ValueError")
    box.run("train.py", code=1)
    box.paceline("ls")
    (folder,) = (box.home / "runs").iterdir()
    names = ("run.json", "summary.json", "node-0.events", "node-0.log")
    for number, name in enumerate(names):
        path = shutil.copytree(folder, folder.with_name(f"0000000{number}")) / name
        data = path.read_bytes()
        other = b'{"format": 1, "created": 1e999, "name": [], "job": 3, "state": "failed"}'
        path.write_bytes(
            {"half": data[: len(data) // 2], "zeros": bytes(99), "other": other}.get(damage, b"")
        )
        if damage == "gone":
            path.unlink()
    (box.home / "runs" / "notes.txt").touch()
    assert [run["state"] for run in box.json("ls")] == ["failed"] * 5
    assert box.paceline("ls").out.count("failed") == 5
    for number, command in enumerate(("status", "status", "why", "logs")):
        box.paceline(command, f"0000000{number}")


def test_a_later_releases_run_is_named_and_the_rest_are_listed(box):
    box.script("")
    box.run("train.py")
    box.write("runs/ffffffff/run.json", '{"format": 99}', box.home)
    result = box.paceline("ls")
    assert "succeeded" in result.out and "ffffffff was made by a later release" in result.err


def test_a_disk_that_fills_up_costs_neither_training_nor_output(box, need):
    box.install("base")
    box.script("""
        import base, helpers
        for number in range(20_000):
            print(helpers.attempt, number, "x" * 50)
        assert helpers.attempt == 1
    """)
    result = on_a_small_disk(box, need, "$paceline run --max-restarts 1 train.py; $paceline ls")
    assert result.lines() == [f"{a} {n} {'x' * 50}" for a in (0, 1) for n in range(20_000)]
    assert result.err.count("cannot write the run's log (No space left") == 1
    assert "succeeded" in result.err and result.out.endswith("train\n")


def test_a_disk_that_is_full_from_the_start(box, need):
    box.script("print('trained')")
    shell = """
        cat /dev/zero > $PACELINE_HOME/filler 2> /dev/null || true
        $paceline run train.py
        $paceline ls --json > listing
    """
    result = on_a_small_disk(box, need, shell)
    assert result.lines() == ["trained"] and "To see it, run: PACELINE_HOME=" in result.err
    assert json.loads((box.work / "listing").read_text()) == []


def test_a_full_standard_output_costs_no_training(box):
    box.script("print('x' * 100_000); open('done', 'w')")
    box.execute("sh", "-c", f"{PACELINE} run train.py > /dev/full")
    assert (box.work / "done").exists()
    assert "No space" in box.execute("sh", "-c", f"{PACELINE} ls > /dev/full", code=1).err


def test_an_unusable_home(box):
    box.script("")
    assert "PACELINE_HOME" in box.refused("run", "train.py", env={"PACELINE_HOME": "train.py"})


def test_a_run_stored_in_format_1_opens_whole(box):
    shutil.copytree(ROOT / "tests/fixtures/format-1", box.home)
    status = box.json("status", "a76e9bb5")
    assert (status["state"], status["attempts"], status["world_size"]) == ("succeeded", 2, 2)
    why = box.json("why", "a76e9bb5")
    assert (why["kind"], why["rank"], why["message"]) == ("exception", 1, "ValueError: bad batch")
    assert box.paceline("logs", "a76e9bb5", "--rank", 0).lines() == ["attempt 0", "attempt 1"]


def test_rm_deletes_saved_files_only_with_force(box):
    box.script("import os; open(os.environ['PACELINE_OUTPUT_DIR'] + '/model', 'w').close()")
    box.run("train.py")
    (model,) = box.home.glob("runs/*/outputs/model")
    assert str(model) in box.paceline("rm", "train", code=2).err and model.exists()
    box.paceline("rm", "--force", "train")
    assert not model.exists() and box.json("ls") == []
