"""Neither two runs nor two halves of one job train into one output folder."""

import fcntl
import json
import os
import signal
import threading

import pytest

from paceline.agent.formats import codec
from paceline.agent.formats.claim import Claim
from support.sandbox import wait_for

MEMBER = """
    import helpers, os, sys
    print("up", os.environ["WORLD_SIZE"], os.listdir(os.environ["PACELINE_OUTPUT_DIR"]))
    helpers.mark(sys.argv[1])
    helpers.until("done")
"""
INTO_OUT = ("--resume", "--output-dir", "out")


@pytest.fixture(autouse=True)
def member(box):
    box.script(MEMBER)


def finish(box, *launchers):
    box.mark("done")
    return [launcher.finish() for launcher in launchers]


@pytest.mark.parametrize(
    "second",
    [
        ("run", *INTO_OUT),
        ("run", "--detach", "--fresh", "--resume", "--output-dir", "link/"),
        ("run", "--nodes", 2, *INTO_OUT),
        ("node", "--nodes", "1:2", "--coordinator", "localhost:PORT", *INTO_OUT),
        ("torchrun", "--standalone", *INTO_OUT),
    ],
    ids=lambda words: " ".join(map(str, words[:2])),
)
def test_the_second_run_is_refused_and_names_the_first(box, second):
    first = box.start(*INTO_OUT, "train.py", "a")
    box.marked("a")
    (box.work / "link").symlink_to("out")
    words = [str(word).replace("PORT", str(box.port)) for word in second]
    refused = box.paceline(*words, "train.py", "b", code=2)
    assert f"run {first.run_id} on " in refused.err and "already training into" in refused.err
    assert len(list(box.home.glob("runs/*"))) == 1
    assert finish(box, first)[0].lines() == ["up 1 []"]
    assert not list(box.work.rglob(".paceline-locks*"))
    box.paceline(*words, "train.py", "b")
    box.paceline("wait")


def test_of_runs_that_start_at_once_one_trains(box):
    launchers = [box.start(*INTO_OUT, "train.py", n) for n in range(4)]
    wait_for(lambda: sum(x.process.poll() == 2 for x in launchers) == 3)
    (winner,) = (x for x in launchers if x.process.poll() is None)
    assert finish(box, winner)[0].lines() == ["up 1 []"]


def test_other_folders_and_runs_that_do_not_resume_are_let_be(box):
    long = "x" * 200
    options = [("--resume", "--output-dir", long + n) for n in "12"] + [
        ("--output-dir", long + "1")
    ]
    launchers = [box.start(*words, "train.py", n) for n, words in enumerate(options)]
    for launcher in launchers:
        launcher.wait_for("up 1")
    finish(box, *launchers)


def test_the_claim_ends_with_the_processes(box):
    first = box.start(*INTO_OUT, "train.py", "a")
    box.marked("a")
    first.signal_all(signal.SIGSTOP)
    assert first.run_id in box.run(*INTO_OUT, "train.py", "b", code=2).err
    first.signal_all(signal.SIGKILL)
    wait_for(lambda: not box.processes())
    box.mark("done")
    assert "waiting" not in box.run(*INTO_OUT, "train.py", "b").err
    assert not list(box.work.rglob(".paceline-locks*"))


@pytest.mark.slow
def test_the_claim_outlasts_the_first_node(box):
    options = ("--nodes", "1:2", *INTO_OUT, "train.py", "a")
    first, second = (box.node("--node-rank", n, *options) for n in (0, 1))
    second.wait_for("up 2")
    first.signal_all(signal.SIGKILL)
    second.wait_for("up 1")
    assert second.run_id in box.run(*INTO_OUT, "train.py", "b", code=2).err
    finish(box, second)


@pytest.mark.slow
def test_every_node_of_a_refused_job_ends(box):
    first = box.start(*INTO_OUT, "train.py", "a")
    box.marked("a")
    options = ("--nodes", 2, *INTO_OUT, "train.py", "b")
    for node in [box.node("--node-rank", n, *options) for n in (0, 1)]:
        assert f"run {first.run_id} on " in node.finish(2).err
    finish(box, first)


@pytest.mark.slow
@pytest.mark.parametrize("shows_its_lock", [True, False])
def test_a_claim_from_another_machine_lasts_while_it_is_touched(box, shows_its_lock):
    """The test stands in for that machine, and for a file server that may keep or hide its lock."""
    claim = Claim("far", "0123abcd", True, "far-host", "another boot", "its agent")
    path = box.write("out/.paceline-locks/far.claim", codec.encode(claim).decode())
    assert json.loads(path.read_text())["format"] == 1
    has_died = threading.Event()

    def keep_touching():
        while not has_died.wait(0.2):
            os.utime(path)

    with path.open() as file:
        if shows_its_lock:
            fcntl.flock(file, fcntl.LOCK_EX)
        toucher = threading.Thread(target=keep_touching)
        toucher.start()
        try:
            refused = box.run(*INTO_OUT, "train.py", "b", code=2)
        finally:
            has_died.set()
            toucher.join()
        assert "run 0123abcd on far-host is already training" in refused.err
        box.mark("done")
        box.run("--node-timeout", 5, *INTO_OUT, "train.py", "b")
    assert not path.exists()


@pytest.mark.slow
def test_a_first_node_that_is_started_again_while_cut_off_does_not_train(box, network):
    hosts = [network.add(f"host{n}", f"10.9.0.{n + 1}") for n in range(3)]

    def start(n):
        options = ("--nodes", "1:3", "--node-rank", n, "--node-timeout", 3, "--output-dir", "out")
        return box.node("--coordinator", "10.9.0.1", *options, "train.py", n, host=hosts[n].enter)

    nodes = [start(n) for n in range(3)]
    nodes[2].wait_for("up 3")
    hosts[0].cut_off()
    nodes[2].wait_for("up 2")
    nodes[0].signal_all(signal.SIGKILL)
    nodes[0].finish(None)
    nodes[0] = start(0)
    nodes[0].wait_for("which may be training on without this node", 2)
    assert f"run {nodes[1].run_id} on host1" in nodes[0].so_far().err
    hosts[0].reconnect()
    nodes[0].wait_for("up 3")
    assert finish(box, *nodes)[0].out == "[1] up 3 []\n"


@pytest.mark.slow
def test_nodes_that_are_replaced_beyond_a_partition_are_not_taken_for_dead(box, network):
    hosts = [network.add(f"host{n}", f"10.9.0.{n + 1}") for n in range(3)]

    def start(n, host):
        options = ("--nodes", "1:3", "--node-rank", n, "--node-timeout", 3, "--output-dir", "out")
        options += ("--join-timeout", 20)
        return box.node("--coordinator", "10.9.0.1", *options, "train.py", n, host=host.enter)

    nodes = [start(n, hosts[n]) for n in range(3)]
    nodes[2].wait_for("up 3")
    hosts[0].cut_off()
    nodes[2].wait_for("up 2")
    new = [start(n, hosts[0]) for n in (1, 2)]
    wait_for(lambda: new[0].so_far().out or new[0].process.poll() is not None)
    assert new[0].so_far().out == ""
    assert "may be training on without this node" in nodes[0].finish(1).err
    new[0].finish(1), new[1].finish(1)
    finish(box, *nodes[1:])
