"""Many nodes on one machine: membership, faults, and who is turned away."""

import contextlib
import json
import os
import random
import signal
import socket
import sys

import psutil
import pytest

from paceline.agent.formats import protocol
from support.sandbox import ROOT, is_alive, wait_for

# Says where it stands, and runs until the file `done` exists.
MEMBER = """
    import helpers, os
    env = os.environ
    print("up", *(env[n] for n in ("PACELINE_ATTEMPT", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")))
    helpers.mark(f"a{helpers.attempt}r{helpers.rank}")
    helpers.until("done")
"""
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.fixture
def member(box):
    box.script(MEMBER)


def pair(box, *options, nodes="2"):
    """Two `paceline node`s whose first attempt is running."""
    started = [box.node("--nodes", nodes, "--node-rank", n, *options, "train.py") for n in (0, 1)]
    wait_for(lambda: all("up " in node.so_far().out for node in started))
    return started


def test_local_nodes_divide_the_gpus_and_get_env_byte_for_byte(box):
    box.script(SHOW)
    options = ("--env", "A=64(x2)", "--env", 'B={"k": "v"}', "--env", "CUDA_VISIBLE_DEVICES=4,5,6")
    box.write("bin/nvidia-smi", "#!/bin/sh\n" + "echo GPU 0: a\n" * 8, executable=True)
    env = {"PATH": f"{box.work}/bin:{os.environ['PATH']}"}
    result = box.run("--nodes", 2, *options, "train.py", env=env)
    names = ("GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "A", "B")
    seen = [[json.loads(result.lines(rank)[0])[name] for name in names] for rank in range(3)]
    places = [["0", "0", "3", "4"], ["1", "0", "3", "5,6"], ["1", "1", "3", "5,6"]]
    assert seen == [[*place, "64(x2)", '{"k": "v"}'] for place in places]


@pytest.mark.slow
def test_nodes_of_different_sizes_reduce_together(box):
    box.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(dist.get_world_size(), int(total))
        dist.destroy_process_group()
    """)
    nodes = [box.node("--nodes", 2, "--procs", procs, "train.py") for procs in (1, 2)]
    lines = sorted(line for node in nodes for line in node.finish().out.splitlines())
    assert lines == ["[0] 3 6", "[1] 3 6", "[2] 3 6"]


def test_both_nodes_end_with_the_same_cause(box):
    box.script("import helpers; helpers.forever() if helpers.rank == 0 else exit(1)")
    nodes = [box.node("--nodes", 2, "--node-rank", rank, "train.py") for rank in (0, 1)]
    assert all("rank 1 (node 1) exited with 1" in node.finish(1).err for node in nodes)
    first, second = (box.json("why", node.run_id) for node in nodes)
    assert first == second and (first["rank"], first["node"]) == (1, 1)


@pytest.mark.slow
def test_scale_down_and_up(box, member):
    launcher = box.start(
        "--nodes", "1:3", "--name", "job", "--secret", "KEY", "train.py", env={"KEY": "value"}
    )
    wait_for(lambda: " 3 0" in launcher.so_far().out)
    for nodes in (1, 2):
        box.paceline("scale", "job", nodes)
        wait_for(
            lambda n=nodes: len(box.json("status")["workers"]) == box.json("status")["nodes"] == n
        )
    added = psutil.Process(box.json("status")["workers"][1]["pid"])
    assert added.environ()["KEY"] == "value" and added.cwd() == str(box.work)
    assert "outside the run's --nodes 1:3" in box.paceline("scale", "job", 4, code=2).err
    box.mark("done")
    launcher.finish()
    assert box.json("why") is None and box.json("status")["restarts"] == 0
    assert "has ended" in box.paceline("scale", "job", 1, code=2).err


def test_the_launchers_death_ends_nodes_that_were_added_later(box, member):
    launcher = box.start("--nodes", "1:2", "--name", "job", "train.py")
    box.marked("a0r0")
    for nodes in (2, 1, 2):
        box.paceline("scale", "job", nodes)
        wait_for(lambda n=nodes: box.json("status")["nodes"] == n)
    os.kill(launcher.pid, signal.SIGKILL)
    wait_for(lambda: not box.processes())


@pytest.mark.parametrize(
    ("number", "kind", "code"),
    [(signal.SIGTERM, "preempted", 143), (signal.SIGKILL, "node-lost", -9)],
)
def test_the_job_shrinks_and_grows_and_spends_no_restart(box, member, number, kind, code):
    first, second = pair(box, "--max-restarts", 0, nodes="1:2")
    before = int(second.so_far().lines(1)[0].split()[1])
    os.kill(second.pid, number)
    second.finish(code)
    first.wait_for(f"up {before + 1} 1 0")
    again = box.node("--nodes", "1:2", "--node-rank", 1, "train.py")
    for node in (first, again):
        node.wait_for(f"up {before + 2} 2 0")
    box.mark("done")
    first.finish(), again.finish()
    why = box.json("why", first.run_id)
    assert (why["kind"], why["node"], why["rank"]) == (kind, 1, None)


@pytest.mark.slow
def test_a_replaced_agent_sees_the_jobs_attempt_and_a_fresh_port(box):
    box.script(MEMBER.replace('"WORLD_SIZE"', '"MASTER_PORT"'))
    first, second = pair(box, "--max-restarts", 1)
    os.kill(box.marked("a0r1"), signal.SIGKILL)
    box.marked("a1r0"), box.marked("a1r1")
    second.signal_all(signal.SIGKILL)
    first.wait_for("missing: node rank 1")
    third = box.node("--nodes", 2, "--node-rank", 1, "train.py")
    box.marked("a2r0"), box.marked("a2r1")
    box.mark("done")
    lines = first.finish().lines(0)
    assert third.finish().lines(1) == lines[2:] and lines[2].endswith(" 1")
    assert lines[2].split()[2] != lines[1].split()[2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restarted_coordinator_takes_its_nodes_back(box, member, number):
    first, second = pair(box, "--max-restarts", 3)
    os.kill(box.marked("a0r1"), signal.SIGKILL)
    worker, _ = box.marked("a1r1"), box.marked("a1r0")
    os.kill(first.pid, number)
    first.finish(None)
    second.wait_for("lost the coordinator")
    wait_for(lambda: not is_alive(worker), "the fence to stop the worker")
    again = box.node("--nodes", 2, "--node-rank", 0, "--max-restarts", 3, "train.py")
    box.marked("a2r0"), box.marked("a2r1")
    box.mark("done")
    assert again.finish().lines(0) == second.finish().lines(1)[-1:] == ["up 2 2 1"]


@pytest.mark.slow
def test_with_the_coordinator_gone_for_good_a_stubborn_worker_is_killed(box):
    box.script("\n    import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + MEMBER)
    first, second = pair(box, "--join-timeout", 5)
    worker = box.marked("a0r1")
    first.signal_all(signal.SIGKILL)
    assert f"no sign of the coordinator at 127.0.0.1:{box.port}" in second.finish(1).err
    assert not is_alive(worker) and box.json("why", second.run_id)["kind"] == "node-lost"


@pytest.mark.slow
def test_a_frozen_node_is_dropped_and_taken_back_when_it_thaws(box, member):
    first, second = pair(box, "--node-timeout", 3, nodes="1:2")
    before = int(second.so_far().lines(1)[0].split()[1])
    second.signal_all(signal.SIGSTOP)
    first.wait_for(f"up {before + 1} 1 0")
    assert "was silent for 3s" in box.json("why", first.run_id)["message"]
    second.signal_all(signal.SIGCONT)
    second.wait_for(f"up {before + 2} 2 0")
    box.mark("done")
    first.finish(), second.finish()


def test_a_joining_node_is_admitted_only_once_it_is_warm(box):
    slow = "import os, time\nwhile os.getenv('SLOW') and not os.path.exists('warm'):\n"
    box.install("lib", slow + "    open('warming', 'w').close(); time.sleep(0.01)")
    box.script("\n    import lib" + MEMBER)
    first = box.node("--nodes", "1:2", "train.py")
    worker = box.marked("a0r0")
    second = box.node("--nodes", "1:2", "train.py", env={"SLOW": "1"})
    wait_for((box.work / "warming").exists)
    assert box.json("stacks", second.run_id)["groups"][0]["ranks"] == [0], "it has joined"
    assert is_alive(worker)
    box.mark("warm")
    second.wait_for("attempt 1: 2 workers on 2 nodes, warm start")
    box.mark("done")
    first.finish(), second.finish()


def test_a_spare_node_steps_in(box, member):
    first, second = pair(box)
    spare = box.node("--nodes", 2, "train.py")
    spare.wait_for("stands by")
    second.signal_all(signal.SIGKILL)
    spare.wait_for("up 1 2 0")
    box.paceline("stop", spare.run_id)
    first.finish(143), spare.finish(143)


@pytest.mark.parametrize(("grace", "saved"), [("30s", True), ("0.5s", False)])
def test_a_preempted_node_gives_every_rank_the_grace(box, grace, saved):
    handler = "lambda *_: (time.sleep(3), print('saved'), exit())"
    box.script(f"\n    import signal, time; signal.signal(signal.SIGTERM, {handler})" + MEMBER)
    first, second = pair(box, "--grace", grace)
    os.kill(second.pid, signal.SIGTERM)
    first.wait_for("got SIGTERM")
    os.kill(first.pid, signal.SIGINT)
    for result in (second.finish(143), first.finish(130)):
        assert ("saved" in result.out, "was cut off" in result.err) == (saved, not saved)


@pytest.mark.slow
def test_a_wait_for_nodes_says_who_is_missing_and_ends(box, member):
    options = ("--nodes", 4, "--join-timeout", 6, "train.py")
    nodes = [box.node("--node-rank", rank, *options) for rank in (0, 2)]
    for node in nodes:
        err = node.finish(1).err
        assert "waiting: " in err and "too few nodes after --join-timeout (6s): 2 of 4" in err
        assert "missing: node ranks 1, 3" in err


@pytest.mark.slow
def test_outsiders_are_turned_away_and_training_does_not_notice(box, member):
    first, second = pair(box)
    hello = json.dumps({"type": "hello", "version": 99}).encode() + b"\n"
    strangers = {
        b"": "it closed the connection",
        b"GET /healthz HTTP/1.1\r\n\r\n": "it sent something that is not a Paceline message",
        b"x" * 100_000: "it sent a message of more than 4096 bytes",
        b'{"type": "stop", "reason": "", "at_once": true}\n': "it is not a Paceline agent",
        hello: f"it speaks protocol 99 and the coordinator {protocol.VERSION}",
    }
    for data, said in [*strangers.items()] * 2:
        with (
            socket.create_connection(("127.0.0.1", box.port)) as sock,
            contextlib.suppress(OSError),
        ):
            sock.recv(4096)
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(4096):
                pass
        first.wait_for(f"turned away a connection from 127.0.0.1: {said}")
    agents = [
        (("--nodes", 2), {"PACELINE_TOKEN": "wrong"}, "its token is not the coordinator's"),
        (("--nodes", 2), {"PACELINE_TOKEN": ""}, "its token is not the coordinator's"),
        (("--nodes", 2, "--name", "other"), {}, "it belongs to job 'other', not 'train'"),
        (("--nodes", "2:3"), {}, f"{socket.gethostname()} was started with --nodes 2:3"),
    ]
    for options, env, said in agents:
        assert said in box.node(*options, "train.py", env=env).finish(2).err
        first.wait_for(said)
    assert "cannot listen on" in box.node("--nodes", 2, "--node-rank", 0, "train.py").finish(2).err
    box.mark("done")
    result = first.finish()
    assert result.err.count("turned away") == 8 and result.lines() == ["up 0 2 0"]
    second.finish()


def test_a_one_machine_job_listens_on_loopback_alone(box, member):
    launcher = box.start("--nodes", 2, "train.py")
    agent = psutil.Process(box.marked("a0r0")).parent()
    assert {c.laddr.ip for c in agent.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    box.mark("done")
    launcher.finish()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["node", "--nodes", "2"], "Add --coordinator"),
        (["node", "--nodes", "2", "--coordinator", "::1:5"], "IPv6 address in brackets"),
        (["node", "--nodes", "2", "--coordinator", "localhost:99999"], "Give HOST:PORT"),
        (["node", "--nodes", "2", "--coordinator", "localhost", "--node-rank", "2"], "give 0 to 1"),
        (["run", "--nodes", "1000"], "64 nodes at most"),
        (["run", "--nodes", "3", "--env", "CUDA_VISIBLE_DEVICES=0,1"], "cannot divide 2 GPUs"),
        (["run", "--hang-timeout", "soon"], "--hang-timeout: 'soon' is not a duration"),
    ],
)
def test_a_wrong_call(box, member, arguments, said):
    assert said in box.refused(*arguments, "train.py")


def test_one_coordinator_regroups_many_nodes(box):
    result = box.execute(sys.executable, ROOT / "benchmarks/many_nodes.py", "--rounds", 1, 200)
    assert "| 200 |" in result.out  # it checks that each regroup gives dense ranks


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hundred_faults_in_a_row(box):
    box.script("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total, world = torch.ones(1), dist.get_world_size()
        dist.all_reduce(total)
        assert total == world
        with open("trained", "a") as log:
            log.write(f"{os.environ['PACELINE_ATTEMPT']} {world} {os.getpid()}\\n")
        while True:
            done = torch.tensor(int(os.path.exists("done")))
            dist.all_reduce(done)
            if done:
                break
            time.sleep(0.05)
        dist.destroy_process_group()
    """)
    log, chance = box.write("trained", ""), random.Random(0)

    def start(rank):
        return box.node("--nodes", "1:4", "--max-restarts", 100, "--node-rank", rank, "train.py")

    def workers_after(attempt):
        rows = [list(map(int, line.split())) for line in log.read_text().split("\n")[:-1]]
        last = max((row[0] for row in rows), default=-1)
        pids = [pid for at, world, pid in rows if at == last > attempt and world == len(nodes)]
        return len(pids) == len(nodes) and (last, pids)

    nodes, attempt, crashes = [start(0)], -1, 0
    for _ in range(100):
        attempt, pids = wait_for(lambda a=attempt: workers_after(a))
        faults = ["crash"] + ["join"] * (len(nodes) < 4) + ["kill"] * (len(nodes) > 1)
        fault = chance.choice(faults)
        if fault == "crash":
            os.kill(chance.choice(pids), signal.SIGKILL)
            crashes += 1
        elif fault == "join":
            nodes.append(start(chance.choice([n for n in (1, 2, 3) if n not in ranks(nodes)])))
        else:
            nodes.pop(chance.randrange(1, len(nodes))).signal_all(signal.SIGKILL)
    wait_for(lambda: workers_after(attempt))
    box.mark("done")
    for node in nodes:
        node.finish()
    assert box.json("status", nodes[0].run_id)["restarts"] == crashes


def ranks(nodes):
    return [int(node.process.args[node.process.args.index("--node-rank") + 1]) for node in nodes]


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(0)"])
def test_workers_that_are_signalled_before_their_agent_were_preempted(box, handler):
    box.script(f"""
        import helpers, os, signal, sys
        signal.signal(signal.SIGTERM, {handler})
        helpers.mark(f"up{{helpers.attempt}}.{{helpers.rank}}")
        helpers.until("done")
    """)
    launcher = box.start("--nodes", "1:2", "train.py")
    workers = [box.marked(f"up0.{rank}") for rank in (0, 1)]
    agent = psutil.Process(workers[1]).ppid()
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not any(map(is_alive, workers)))
    os.kill(agent, signal.SIGTERM)
    box.marked("up1.0")
    box.mark("done")
    launcher.finish()
    assert box.json("why")["kind"] == "preempted"
