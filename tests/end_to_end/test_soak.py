"""Three hosts train under seeded random faults, which spare no node."""

import os
import random
import signal
import statistics
import time

import psutil
import pytest

from harness import WORKLOADS, Steps
from support.sandbox import wait_for

FAULTS = ("kill a worker", "raise", "hang", "kill a node", "partition")
OPTIONS = ("--nodes=2:3", "--max-restarts=1000", "--hang-timeout=6", "--node-timeout=4")
BLAME = {"kill a worker": "signal", "raise": "exception", "hang": "hang"}


class Soak:
    def __init__(self, box, network, chance):
        self.box, self.chance = box, chance
        self.hosts = [network.add(f"host{n}", f"10.9.0.{n + 1}") for n in range(3)]
        self.steps = Steps(box.root / "steps")
        self.nodes = {n: self.start(n) for n in range(3)}
        self.cut = None
        self.first_nodes_lost = 0
        self.vitals = []
        self.workers = {}
        self.await_training()

    def start(self, n):
        where = ("--coordinator", "10.9.0.1:29400", f"--node-rank={n}")
        env = {"STEP_LOG": str(self.steps.path), "SAVE_EVERY": "100"}
        options = {"host": self.hosts[n].enter, "env": env}
        return self.box.node(*where, *OPTIONS, WORKLOADS / "resuming.py", **options)

    @property
    def members(self):
        return [n for n in sorted(self.nodes) if n != self.cut]

    def await_training(self):
        old = {*self.workers.values()}

        def under_way():
            self.steps.refresh()
            recent = {(rank, pid) for rank, pid, _ in self.steps.seen[-30:]}
            del self.steps.seen[:-30]
            whole = len(recent) == len(dict(recent)) == len(self.members)
            return whole and not old & {pid for _, pid in recent} and dict(recent)

        self.workers = wait_for(under_way, "new workers to train", pause=0.05)

    def strike(self, fault):
        rank = self.chance.randrange(len(self.members))
        pid = self.workers[rank]
        launchers = {parent.pid for parent in psutil.Process(pid).parents()}
        host = next(n for n, node in self.nodes.items() if node.pid in launchers)
        witness = self.nodes[next(n for n in self.members if n != host)].run_id
        known = len(self.box.json("report", witness)["failures"])
        self.first_nodes_lost += rank == 0 and fault not in BLAME
        if fault == "kill a worker":
            os.kill(pid, signal.SIGKILL)
        elif fault in BLAME:
            self.box.write(f"fault-{pid}", fault)
        elif fault == "kill a node":
            self.nodes.pop(host).signal_all(signal.SIGKILL)
        else:
            self.cut = host
            self.hosts[host].cut_off()
        self.await_training()
        failures = self.box.json("report", witness)["failures"][known:]
        expected = (BLAME.get(fault, "node-lost"), rank if fault in BLAME else None, rank)
        assert [(x["kind"], x["rank"], x["node"]) for x in failures] == [expected]

    def join(self):
        if self.cut is None:
            (host,) = {0, 1, 2} - self.nodes.keys()
            self.nodes[host] = self.start(host)
        else:
            self.hosts[self.cut].reconnect()
            self.cut = None
        self.await_training()

    def examine(self):
        """The coordinating agent, while the job has all its nodes. The lowest of several looks."""
        agent, looks = psutil.Process(self.workers[0]).parent(), []
        for _ in range(5):
            self.steps.refresh()
            count = len(self.steps.seen)
            wait_for(lambda n=count: self.steps.refresh() or len(self.steps.seen) > n + 60)
            looks.append((agent.num_fds(), len(self.box.processes()), agent.memory_info().rss))
        self.vitals.append(tuple(map(min, zip(*looks, strict=True))))


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("seconds", "count"), [(0, 0), (600, 30)], ids=["short", "long"])
def test_a_soak(box, network, seconds, count):
    """`count` faults at random times. More follow at once, until each kind has come."""
    chance = random.Random(int(os.environ.get("SEED", 0)))
    soak, deck, done = Soak(box, network, chance), [], []
    began, schedule = time.monotonic(), sorted(chance.uniform(0, seconds) for _ in range(count))

    def train_until(moment):
        time.sleep(max(began + moment - time.monotonic(), 0))

    while schedule or {*FAULTS} - {*done} or not soak.first_nodes_lost or len(soak.members) < 3:
        train_until(schedule.pop(0) if schedule else 0)
        deck = deck or chance.sample(FAULTS, len(FAULTS))
        if len(soak.members) < 3 and (deck[-1] not in BLAME or chance.random() < 0.5):
            soak.join()
            done.append("join")
        else:
            done.append(deck.pop())
            soak.strike(done[-1])
        if len(soak.members) == 3:
            soak.examine()
    train_until(seconds)
    box.mark("done")
    for node in soak.nodes.values():
        assert "finished after" in node.finish().out
    report = box.json("report", soak.nodes[0].run_id)
    assert report["restarts"] == sum(fault in BLAME for fault in done)
    wait_for(lambda: not box.processes(), "all processes to end", timeout=10)

    half = len(soak.vitals) // 2
    # The highest, since an early look may come before a new node has forked its spare worker.
    fds, processes, memory = map(max, zip(*soak.vitals[:half], strict=True))
    late = [statistics.median(column) for column in zip(*soak.vitals[half:], strict=True)]
    print(f"\n{time.monotonic() - began:.0f} s:", {x: done.count(x) for x in sorted({*done})})
    print(f"the coordinator was lost {soak.first_nodes_lost} times")
    print(f"descriptors {fds} -> {late[0]}, processes {processes} -> {late[1]}")
    print(f"the agent's memory {memory / 1e6:.1f} -> {late[2] / 1e6:.1f} MB;", report["seconds"])
    assert late[0] <= fds and late[1] <= processes and late[2] < memory + 2e6
