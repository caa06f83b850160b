"""Snapshots on a real Slurm and a real Kubernetes."""

import re
from pathlib import Path

import pytest

from support import resuming
from support.sandbox import PACELINE, wait_for

pytestmark = pytest.mark.cluster


def start(cluster, nodes):
    variables = resuming.settings("found", PAUSE="0.4", EPOCHS="1000000")
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += ["--code", Path(resuming.CHECKPOINT).parent, "--node-timeout", 6]
    return cluster.start("--nodes", nodes, *options, resuming.CHECKPOINT)


def train_a_little(launcher):
    """Return the step that it has reached."""
    launcher.wait_for("[0] step", launcher.so_far().out.count("[0] step") + 6)
    return int(re.findall(r"\[0\] step (\d+)", launcher.so_far().out)[-1])


def next_resume(launcher, disturb):
    """Return the step that training had reached, and what it says as it goes on."""
    reached, count = train_a_little(launcher), launcher.so_far().err.count("resumed at step")
    disturb()
    wait_for(lambda: launcher.so_far().err.count("resumed at step") > count, "a resume", 200)
    step, words = re.findall(r"resumed at step (\d+), (.*)", launcher.so_far().err)[count]
    assert int(step) >= reached - 3
    return words


def test_on_slurm_a_lost_node_and_a_requeue_lose_no_work(box, slurm):
    def requeue():
        box.execute("scontrol", "requeue", slurm.queue()[0])
        slurm.hurry()

    launcher = start(slurm, "2:3")
    wait_for(lambda: "3 workers" in launcher.so_far().err, "all nodes", 200)
    assert "snapshot in memory" in next_resume(launcher, lambda: slurm.power("kill", "node3"))
    next_resume(launcher, requeue)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def test_on_kubernetes_a_pod_that_is_killed_loses_no_work(box, kubernetes):
    def kill():
        kubernetes.kubectl("delete", "pod", kubernetes.pods()[2], "--force", "--grace-period=0")

    launcher = start(kubernetes, "2:3")
    wait_for(lambda: "3 workers" in launcher.so_far().err, "all nodes", 200)
    next_resume(launcher, kill)
    wait_for(lambda: launcher.so_far().err.count("3 workers") > 1, "its replacement", 200)
    reached = train_a_little(launcher)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    second = box.background(PACELINE, "restart")
    wait_for(lambda: resuming.resumed_steps(second.so_far()), "the second run", 200)
    assert resuming.resumed_steps(second.so_far())[0] >= reached
    box.paceline("stop", second.run_id)
    second.finish(143)


@pytest.mark.parametrize("platform", ["slurm", "ssh", "plugin"])
def test_a_job_fails_while_another_run_trains_into_its_folder(box, request, platform):
    cluster = request.getfixturevalue(platform)
    box.script("import time; print('up'); time.sleep(600)")
    # An SSH host has a disk of its own.
    into_it = cluster.options() if platform == "ssh" else ("--output-dir", box.work)
    first = box.start(*into_it, "--resume", "train.py")
    first.wait_for("[0] up")
    second = cluster.run("--resume", "--nodes", 2, "train.py", code=2)
    assert f"run {first.run_id} on " in second.err and not second.out, second
    box.paceline("stop", first.run_id)
    first.finish(143)
