"""Back ends that other packages add. The contract suite runs the example too."""

import contextlib
import json
import sys

import psutil
import pytest

from support.clusters import STEPS
from support.sandbox import wait_for

# It keeps each request, and runs the command as often as `-o copies` says.
THEIRS = """
import dataclasses, json, os, subprocess
from paceline.plugin import JobState, Scheduler

class Theirs(Scheduler):
    settings, resources = ("ask", "copies", "fail"), ("gpus", "memory")

    def plan(self, job):
        subprocess.run(job.settings.get("ask", "true"), check=True)
        return dataclasses.asdict(job)

    def submit(self, request):
        subprocess.run(request["settings"].get("fail", ":"), shell=True, check=True, stdout=-1)
        json.dump(dict(os.environ), open("environment", "w"))
        with open(request["log_file"], "a") as log:
            for _ in range(int(request["settings"].get("copies", 1))):
                subprocess.run(request["command"], stdout=log, stderr=log)
        return 7

    def state(self, job_id):
        states = open("states").read().split() if os.path.exists("states") else ["ended"]
        open("states", "w").write(" ".join(states[1:] or states))
        return JobState(states[0], "status 9")

    def cancel(self, job_id):
        pass
"""


def install(box, source):
    box.script("import os; print('hello', os.environ.get('HIDDEN', '')[::-1])")
    box.install("theirs", source)
    box.write("theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1", box.site)
    points = "[paceline.backends]\nbasement = theirs:Theirs"
    box.write("theirs-1.dist-info/entry_points.txt", points, box.site)


def test_an_entry_point_may_name_a_whole_back_end(box):
    install(box, "from paceline.backends.local import Local as Theirs")
    assert box.run("--on", "basement", "--python", sys.executable, "train.py").lines() == ["hello "]
    assert box.json("status")["backend"] == "basement"


def test_a_scheduler_gets_what_it_can_grant_and_the_rest_is_refused(box):
    install(box, THEIRS)
    options = ("--nodes=2:3", "--gpus=a100:8", "--memory=2G", "--time=1h", "-o", "copies=1")
    request = json.loads(box.run("--on=basement", "--dry-run", *options, "train.py").out)
    assert request.pop("command")[-1].endswith(".json") and request.pop("log_file")
    assert request == {
        "name": "train-run-id",
        "nodes": 3,
        "settings": {"copies": "1"},
        "min_nodes": 2,
        "procs": None,
        "grace": 30,
        "gpus": 8,
        "gpu_type": "a100",
        "cpus": None,
        "memory_mib": 2048,
        "time_limit": 3750,
    }
    for option in ("--cpus=2", "--image=x", "--mount=/a:/b"):
        said = box.refused("run", "--on=basement", option, "train.py")
        assert f"{option.partition('=')[0]}: basement does not support" in said
    assert "Did you mean 'copies'?" in box.refused("run", "--on=basement", "-ocopy=1", "train.py")


def test_a_scheduler_never_sees_a_secret_and_cannot_run_a_node_twice(box):
    install(box, THEIRS)
    options = ("--on=basement", "--secret=HIDDEN", "-ocopies=2")
    assert box.run(*options, "train.py", env={"HIDDEN": "s3cr3t"}).lines() == ["hello t3rc3s"]
    assert "s3cr3t" not in (box.work / "environment").read_text()
    (output,) = box.home.glob("runs/*/scheduler.out")
    assert "must not run it again" in output.read_text()


@pytest.mark.slow
def test_a_schedulers_faults_are_told_in_its_own_words(box):
    install(box, THEIRS)
    said = box.refused("run", "--on=basement", "-ofail=echo no quota; exit 1", "train.py")
    assert "basement did not take the job: no quota." in said
    for program in ("false", "no-such-qstat"):
        said = box.refused("run", "--on=basement", f"-oask={program}", "train.py")
        assert "basement could not plan the job" in said and program in said
    result = box.run("--on=basement", "-ocopies=0", "train.py", code=1)
    assert "basement job 7 ended: status 9" in result.err and box.json("why")["kind"] == "platform"
    box.write("states", "DONE")
    assert "unknown state 'DONE'" in box.run("--on=basement", "train.py", code=2).err


@pytest.mark.slow
def test_a_scheduler_that_is_wrong_for_a_moment_is_not_believed(box):
    install(box, THEIRS)
    box.write("states", "ended pending")
    id = box.run("--on=basement", "-ocopies=0", "--detach", "train.py").out.strip()
    assert box.json("status")["state"] == "pending"
    (box.home / "runs" / id / "ranks").mkdir()  # as the first node does when it starts
    box.write("states", "pending pending pending ended")
    box.paceline("stop", id)
    assert (box.home / "runs" / id / "control").read_text() == "stop\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "rule", "opened", "line"),
    [
        (".gitignore", "data/", "'data/[a].bin'", "!/data"),
        (".gitignore", "*.bin", "os.path.abspath('data/[a].bin')", r"!/data/\[a].bin"),
        ("data/.gitignore", "*", "'./data/[a].bin'", r"!/\[a].bin"),
    ],
)
def test_a_file_that_was_not_sent_is_named_with_the_line_that_sends_it(
    box, rules, rule, opened, line
):
    install(box, THEIRS)
    box.write(rules, rule)
    box.write("data/[a].bin", "samples")
    box.script(f"import os; print(open({opened}).read())")
    ours = (box.work / rules).with_name(".pacelineignore")
    for said in (box.run("--on=basement", "train.py", code=1).err, box.paceline("why").out):
        assert "data/[a].bin was not sent" in said and f"add the line {line} to {ours}" in said
    ours.write_text(line)
    assert "samples" in box.run("--on=basement", "train.py").lines()


@pytest.mark.parametrize("name", ["absent.bin", "/elsewhere/a.bin", "../a.bin"])
def test_a_file_that_is_missing_for_another_reason_gets_no_such_advice(box, name):
    install(box, THEIRS)
    box.write(".gitignore", "*.bin")
    box.write("a.bin", "")
    box.script(f"open({name!r})")
    said = box.run("--on=basement", "train.py", code=1).err
    assert "raised FileNotFoundError" in said and "not sent" not in said


@pytest.mark.slow
def test_an_ended_run_is_continued_in_its_output_folder(box):
    install(box, THEIRS)
    box.run("--on=basement", "train.py")
    first = box.json("status")
    box.paceline("restart")
    second = box.json("status")
    assert second["id"] != first["id"] and second["output_dir"] == first["output_dir"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import their_sdk", "No module named 'their_sdk'"),
        ("", "no attribute 'Theirs'"),
        ("from paceline.plugin import Scheduler as Theirs", "cancel, plan, state, submit"),
    ],
)
def test_a_broken_package_is_named(box, source, expected):
    install(box, source)
    said = box.refused("run", "--on=basement", "train.py")
    assert "the back end basement (theirs:Theirs)" in said and expected in said


def test_a_run_whose_package_was_removed_says_so(box):
    install(box, THEIRS)
    box.run("--on=basement", "train.py")
    (box.site / "theirs-1.dist-info/entry_points.txt").unlink()
    assert "Install the package" in box.paceline("logs", code=2).err


@pytest.mark.cluster
def test_a_queued_job_says_why_and_can_be_stopped(box, task_spooler):
    box.script("print('ran')")
    task_spooler.tsp("sh", "-c", f"until [ -e {box.work}/free ]; do sleep 0.05; done")
    first, second = (task_spooler.detach("train.py") for _ in range(2))
    assert "in Task Spooler's queue" in box.paceline("status", first).out
    box.paceline("stop", first)
    box.mark("free")
    assert box.json("wait", second)["state"] == "succeeded"
    assert (
        box.json("status", first)["state"] == "stopped" and not box.paceline("logs", first).lines()
    )


@pytest.mark.cluster
def test_a_range_outlives_its_first_node(box, task_spooler):
    box.script(STEPS)
    launcher = task_spooler.start("--nodes", "1:2", "train.py")
    launcher.wait_for(" of 2 ")
    worker = psutil.Process(next(x["pid"] for x in box.json("status")["workers"] if not x["rank"]))
    wait_for((box.work / "step").exists)
    for process in worker.parents()[:2]:  # the agent and its guard
        with contextlib.suppress(psutil.NoSuchProcess):  # each ends when the other has
            process.kill()
    launcher.wait_for("takes over as the coordinator")
    launcher.wait_for(" of 1 resumed")
    box.mark("done")
    launcher.finish()
    assert box.json("why")["kind"] == "node-lost"
