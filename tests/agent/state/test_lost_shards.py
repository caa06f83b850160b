"""Sharded state outlives a node, and FSDP 2 goes on with another number of ranks."""

import re
from pathlib import Path

import pytest

from support import journals, resuming
from support.resuming import settings
from support.sandbox import ROOT, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

SCRIPT = str(ROOT / "tests/fixtures/resume/with_shards.py")
PAUSE = "0.1"
"""Long enough for a snapshot, and its copy, every few steps."""
NODE = ("--grace", 1, "--output-dir", "out")


def stopped_at(box, step, *launchers):
    def has_stopped():
        assert all(x.process.poll() is None for x in launchers), [x.so_far() for x in launchers]
        return (box.work / f"stopped-at-{step}").exists()

    wait_for(has_stopped)


def has_the_unbroken_result(box, tolerance=0.0):
    return all(resuming.largest_difference(box, x) <= tolerance for x in ("weights", "average"))


def test_spares_take_the_place_of_the_second_node_and_of_the_first(box, network):
    resuming.undisturbed(box, SCRIPT, "--procs", 2, DROPOUT="0.3")
    env = settings("found", DROPOUT="0.3", PAUSE=PAUSE, STOPS="20 40")
    arguments = ("--nodes", 2, "--coordinator", "10.0.0.1:29400", *NODE, SCRIPT)

    def node(number):
        host = network.add(f"host{number}", f"10.0.0.{number}")
        return box.node(*arguments, host=host.enter, env=env)

    first, second = node(1), node(2)
    first.wait_for("attempt 0: 2 workers")
    third = node(3)
    first.wait_for("host3 is ready to take a node's place")
    stopped_at(box, 20, first, second)
    second.signal_all(9)
    first.wait_for("attempt 1: 2 workers")
    fourth = node(4)
    first.wait_for("host4 is ready to take a node's place")
    stopped_at(box, 40, first, third)
    assert box.json("status", first.run_id)["verified"] == "exact"
    first.signal_all(9)
    fourth.finish()
    [once], [twice] = map(resuming.resumed_steps, (first.so_far(), third.finish()))
    assert 0 < once < 20 < twice < 40 and has_the_unbroken_result(box)
    assert box.json("status", third.run_id)["verified"] == "exact"


def test_fewer_ranks_go_on_from_memory_and_more_from_disk(box):
    resuming.undisturbed(box, SCRIPT, "--procs", 1)
    env = settings("found", "none:-1:0 raise:0:40", PAUSE=PAUSE, STOPS="20")
    env["PACELINE_TOKEN"] = ""
    arguments = ("--nodes", "1:2", "--max-restarts", 0, *NODE, SCRIPT)
    first = box.node("--node-rank", 0, "--procs", 1, *arguments, env=env)
    second = box.node("--node-rank", 1, "--procs", 2, *arguments, env=env)
    stopped_at(box, 20, first, second)
    second.signal_all(9)
    assert "from a snapshot in memory that 3 ranks took" in first.finish(1).err
    again = box.run("--procs", 2, "--output-dir", "out", SCRIPT, env=settings("found"))
    assert resuming.resumed_steps(again)[0] > 20 and has_the_unbroken_result(box, 1e-12)


@pytest.mark.soak
@pytest.mark.parametrize(("before", "after"), [((4, 2), (3, 1)), ((3, 1), (4, 2))])
def test_replicas_of_the_shards_come_and_go(box, before, after):
    resuming.undisturbed(box, SCRIPT, "--procs", 1, BATCH=12)
    env = settings("found", "raise:0:14", PAUSE=PAUSE, BATCH=12, REPLICAS=before[1])
    box.run("--procs", before[0], "--max-restarts", 0, *NODE, SCRIPT, env=env, code=1)
    env = settings("found", BATCH=12, REPLICAS=after[1])
    again = box.run("--procs", after[0], *NODE, SCRIPT, env=env)
    assert f"that {before[0]} ranks took" in again.err and has_the_unbroken_result(box, 1e-12)


def test_a_job_that_fails_for_a_lost_node_writes_that_nodes_shards_too(box):
    env = settings("found", PAUSE=PAUSE, STOPS="20")
    arguments = ("--nodes", 2, "--join-timeout", 600, *NODE, SCRIPT)
    first, second = (box.node("--node-rank", rank, *arguments, env=env) for rank in (0, 1))
    stopped_at(box, 20, first, second)
    second.signal_all(9)
    first.wait_for("attempt 0 failed")
    box.paceline("stop", first.run_id)
    saved = int(re.search(r"step (\d+) is saved", first.finish(143).err)[1])
    again = box.run("--procs", 2, *NODE, SCRIPT, env=settings("found", EPOCHS=3))
    assert resuming.resumed_steps(again) == [saved] and box.json("status")["verified"] == "exact"


@pytest.mark.soak
def test_with_two_nodes_lost_it_goes_on_from_a_checkpoint_and_says_so(box):
    resuming.undisturbed(box, SCRIPT, "--procs", 3)
    env = settings("found", PAUSE=PAUSE, STOPS="39", EVERY=21)
    arguments = ("--nodes", 3, *NODE, SCRIPT)
    nodes = [box.node("--node-rank", rank, *arguments, env=env) for rank in range(3)]
    stopped_at(box, 39, *nodes)
    for rank in (1, 2):
        nodes[rank].signal_all(9)
    nodes[1:] = [box.node("--node-rank", rank, *arguments, env=env) for rank in (1, 2)]
    result, *_ = [node.finish() for node in nodes]
    assert re.search("goes on from .*, since .* no rank reaches some of its shards", result.err)
    assert resuming.resumed_steps(result) == [21] and has_the_unbroken_result(box)


@pytest.mark.soak
def test_the_others_move_up_when_a_node_in_the_middle_is_lost(box):
    resuming.undisturbed(box, SCRIPT, "--procs", 6, DROPOUT="0.3")
    env = settings("found", "none:-1:0 kill:0:30", DROPOUT="0.3", PAUSE=PAUSE, STOPS="20")
    arguments = ("--nodes", 3, "--procs", 2, "--max-restarts", 1, *NODE, SCRIPT)
    nodes = [box.node("--node-rank", rank, *arguments, env=env) for rank in range(3)]
    stopped_at(box, 20, *nodes)
    nodes[1].signal_all(9)
    nodes[1] = box.node(*arguments, env=env)
    result, *_ = [node.finish() for node in nodes]
    assert result.err.count("from a snapshot in memory") == 2 and has_the_unbroken_result(box)


@pytest.mark.soak
def test_a_node_dies_in_a_copy_that_takes_longer_than_many_steps(box, network):
    variables = {"DROPOUT": "0.3", "BALLAST": 500_000, "EPOCHS": 50}
    resuming.undisturbed(box, SCRIPT, "--procs", 2, **variables)
    env = settings("found", PAUSE=PAUSE, **variables)
    arguments = ("--nodes", 2, "--coordinator", "10.0.0.1:29400", *NODE, SCRIPT)
    hosts = [network.add(f"host{number}", f"10.0.0.{number}") for number in (1, 2, 3)]
    hosts[1].run("tc qdisc add dev fabric root tbf rate 20mbit burst 32k limit 64k")
    first, second = (box.node(*arguments, host=host.enter, env=env) for host in hosts[:2])
    first.wait_for("attempt 0: 2 workers")
    third = box.node(*arguments, host=hosts[2].enter, env=env)

    def has_sent_one_and_a_half_copies():
        counters = Path(f"/proc/{hosts[1].holder.pid}/net/dev").read_text()
        return int(counters.partition("fabric:")[2].split()[8]) > 1.6 * 4_000_000

    wait_for(has_sent_one_and_a_half_copies)
    second.signal_all(9)
    reached = len(first.so_far().lines())
    third.finish()
    [resumed] = resuming.resumed_steps(first.finish())
    assert 0 < resumed < reached - 20 and has_the_unbroken_result(box)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("script", "cases"),
    [
        ("sharded_checkpoint.py", "zero1 zero2-bf16 zero3 fsdp1 redundancy"),
        ("sharded_trainer.py", "zero3-bf16-lora fsdp2"),
        ("sharded_lightning.py", "zero2-bf16"),
    ],
)
def test_each_kind_of_shard_outlives_its_node(box, network, script, cases):
    journals.copy_scripts(box.work)
    journal, cases = journals.Journal(box, "hang", pause=0.3), cases.split()
    arguments = ("--nodes", 2, "--coordinator", "10.0.0.1:29400", "--resume", *NODE, script, *cases)
    hosts = (network.add(f"host{number}", f"10.0.0.{number}") for number in range(1, 100))
    first, second = (box.node(*arguments, host=next(hosts).enter, env=journal.env) for _ in "12")
    for count in range(len(cases)):
        journal.wait_for(lambda count=count: len(journal.entries("hanging")) > count, first)
        second.signal_all(9)
        second = box.node(*arguments, host=next(hosts).enter, env=journal.env)
    second.finish()
    assert first.finish().err.count("from a snapshot in memory") == len(cases), first.so_far()
    assert journal.results() == journals.unbroken("--procs", 2, script, *cases)
    assert box.json("status", first.run_id)["verified"] == "exact"


@pytest.mark.soak
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("fsdp2", "resumed at step [1-9].* that 2 ranks took"),
        ("fsdp1", "its 2 shards cannot be cut anew for another number of ranks"),
    ],
)
def test_a_trainer_on_another_number_of_ranks(box, case, expected):
    journals.copy_scripts(box.work)
    arguments = ("--resume", "--max-restarts", 0, *NODE, "sharded_trainer.py", case)
    journals.follow(box, "run", "--procs", 2, *arguments, faults="kill", pause=0.3, code=None)
    again = journals.follow(box, "run", "--procs", 3, *arguments)
    assert re.search(expected, again.result.err), again.result
