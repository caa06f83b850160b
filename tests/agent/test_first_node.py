"""The job outlives its first node, and never trains in two groups."""

import os
import signal

import psutil
import pytest

from support.sandbox import is_alive, wait_for

MEMBER = """
    import helpers, os
    env = os.environ
    words = (helpers.attempt, env["WORLD_SIZE"], env["TORCHELASTIC_RESTART_COUNT"])
    print("up", *words)
    helpers.mark(f"a{helpers.attempt}r{helpers.rank}")
    helpers.until("done")
"""


def last_start(node):
    """Its attempt and its world size."""
    lines = node.so_far().out.splitlines()
    return tuple(map(int, lines[-1].split()[2:4])) if lines else (-1, 0)


def all_train(nodes, after=-1):
    def agreed():
        starts = set(map(last_start, nodes))
        attempt, size = max(starts)
        return len(starts) == 1 and attempt > after and size == len(nodes) and [attempt]

    return wait_for(agreed, f"{len(nodes)} nodes to train")[0]


def on_hosts(box, network, count, nodes):
    box.script(MEMBER)
    hosts = [network.add(f"host{n}", f"10.9.0.{n + 1}") for n in range(count)]

    def start(n):
        options = ("--nodes", nodes, "--node-rank", n, "--node-timeout", 3, "--max-restarts", 1)
        return box.node("--coordinator", "10.9.0.1", *options, "train.py", host=hosts[n].enter)

    return hosts, [start(n) for n in range(count)], start


def finish(box, nodes):
    box.mark("done")
    return [node.finish() for node in nodes]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "preempted", "frozen", "cut off"])
def test_the_others_train_on_and_the_first_joins_again(box, network, fault):
    hosts, nodes, start = on_hosts(box, network, 3, "1:3" if fault == "cut off" else "2:3")
    attempt = all_train(nodes)
    os.kill(box.marked(f"a{attempt}r1"), signal.SIGKILL)
    attempt = all_train(nodes, after=attempt)
    first, worker = nodes[0], box.marked(f"a{attempt}r0")
    if fault == "cut off":
        hosts[0].cut_off()
    elif fault == "preempted":
        first.process.send_signal(signal.SIGTERM)
    else:
        first.signal_all(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    assert all_train(nodes[1:], after=attempt) == attempt + 1
    assert fault == "frozen" or not is_alive(worker)
    assert nodes[1].so_far().out.endswith(" 2 1\n"), "it knows of the restart that was spent"
    why = box.json("why", nodes[2].run_id)
    assert (why["kind"], why["node"]) == ("preempted" if fault == "preempted" else "node-lost", 0)
    if fault == "cut off":
        first.wait_for("no word from host1, host2")
        assert last_start(first) == (attempt, 3)
        hosts[0].reconnect()
    elif fault == "frozen":
        first.signal_all(signal.SIGCONT)
    else:
        first.finish(None)
        nodes[0] = start(0)
    all_train(nodes, after=attempt + 1)
    box.enter = hosts[0].enter
    assert sum(len(x["ranks"]) for x in box.json("stacks", nodes[0].run_id)["groups"]) == 3
    for result in finish(box, nodes):
        starts = [line.split()[2:4] for line in result.out.splitlines()]
        assert all(size != "1" for number, size in starts if int(number) > attempt), "it was alone"


@pytest.mark.slow
def test_of_two_nodes_the_first_wins_a_partition_and_the_second_outlives_its_death(box, network):
    hosts, nodes, _ = on_hosts(box, network, 2, "1:2")
    attempt = all_train(nodes)
    hosts[0].cut_off()
    all_train(nodes[:1], after=attempt)
    nodes[1].wait_for("waiting for the coordinator", count=2)
    assert last_start(nodes[1]) == (attempt, 2)
    hosts[0].reconnect()
    attempt = all_train(nodes, after=attempt)
    nodes[0].signal_all(signal.SIGKILL)
    all_train(nodes[1:], after=attempt)
    finish(box, nodes[1:])


def test_a_local_run_is_followed_scaled_and_stopped_without_its_first_node(box):
    box.script(MEMBER)
    launcher = box.start("--nodes", "1:3", "train.py")

    def trains_on(nodes):
        def found():
            status = box.json("status", launcher.run_id)
            return status["nodes"] == len(status["workers"]) == nodes and status["workers"]

        return wait_for(found)

    for nodes in (3, 2):
        psutil.Process(trains_on(nodes)[0]["pid"]).parent().kill()
    trains_on(1)
    box.paceline("scale", launcher.run_id, 3)
    trains_on(3)
    assert box.json("stacks")["groups"]
    box.paceline("stop", launcher.run_id)
    assert launcher.finish(143).err.count("takes over as the coordinator") == 2
    assert [x["kind"] for x in box.json("report")["failures"]] == ["node-lost"] * 2


def test_a_spare_takes_the_first_nodes_place(box):
    box.script(MEMBER)
    nodes = [box.node("--nodes", 2, "--node-rank", rank, "train.py") for rank in (0, 1)]
    all_train(nodes)
    nodes.append(box.node("--nodes", 2, "train.py"))
    nodes[2].wait_for("is ready to take a node's place")
    nodes[0].signal_all(signal.SIGKILL)
    all_train(nodes[1:], after=0)
    finish(box, nodes[1:])


@pytest.mark.slow
def test_a_node_that_slept_through_the_jobs_end_does_not_train_alone(box):
    box.script(MEMBER)
    options = ("--nodes", "1:2", "--node-timeout", 2, "--join-timeout", 8, "train.py")
    nodes = [box.node("--node-rank", rank, *options) for rank in (0, 1)]
    attempt = all_train(nodes)
    nodes[1].signal_all(signal.SIGSTOP)
    all_train(nodes[:1], after=attempt)
    nodes[0].wait_for("running, ")  # by now it has slept for long
    finish(box, nodes[:1])
    nodes[1].signal_all(signal.SIGCONT)
    nodes[1].finish(1)
    assert last_start(nodes[1]) == (attempt, 2)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_node_is_found_before_the_timeout(box, frozen):
    box.script(MEMBER)
    nodes = [box.node("--nodes", "2:3", "--node-rank", n, "train.py") for n in range(3)]
    attempt = all_train(nodes)
    nodes.pop(frozen).signal_all(signal.SIGSTOP)
    all_train(nodes, after=attempt)
    assert "was frozen for" in box.json("why", nodes[0].run_id)["message"]
    finish(box, nodes)
    box.clean_up()


@pytest.mark.slow
def test_a_node_that_is_stuck_on_its_disk_is_not_frozen(box):
    """Its agent blocks as it hashes a module whose file has become a pipe."""
    box.script("""
        import helpers, os
        if helpers.rank == 0:
            helpers.forever()
        os.mkfifo("slow.py")
        helpers.__file__ = os.path.abspath("slow.py")
    """)
    launcher = box.start("--nodes", 2, "--node-timeout", 10, "train.py")
    launcher.wait_for("was silent for 10s")
    box.clean_up()
