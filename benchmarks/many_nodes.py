"""How long one coordinator takes to regroup many nodes, on real sockets. Prints Markdown."""

import argparse
import multiprocessing
import resource
import socket
import sys
import time
from multiprocessing.connection import Connection as Pipe

import psutil

from harness import spread
from paceline.agent.decisions.policy import RestartLimits
from paceline.agent.decisions.rules import Rules
from paceline.agent.formats import protocol
from paceline.agent.formats.electors import Views
from paceline.agent.system.connection import Connection
from paceline.agent.system.loop import EventLoop
from paceline.agent.transport.credentials import Credentials
from paceline.agent.transport.server import AdmissionPolicy, Server, ServerCallbacks

TOKEN = "benchmark"
PROCS = 8


def coordinate(size: int, pipe: Pipe) -> None:
    loop, listener = EventLoop(), socket.create_server(("127.0.0.1", 0), backlog=4096)
    rules = Rules(1, size, RestartLimits(0, restart_delay=0), last_call=60)
    admission = AdmissionPolicy("job", Credentials(TOKEN), "0", 600, "torch")
    Server(loop, listener, rules, admission, ServerCallbacks(print)).lead(Views(), ())
    pipe.send(listener.getsockname())
    loop.run()


class Crowd:
    """Nodes that answer at once."""

    def __init__(self, address: tuple[str, int], size: int) -> None:
        self._loop, self._size = EventLoop(), size
        self._starts: dict[int, protocol.Start] = {}
        self._nodes: list[Connection] = []
        self._address = address
        self._add_a_node()
        self._await_the_start()

    def lose_one(self) -> float:
        """Seconds until each of the others has its place in the next attempt."""
        began = time.perf_counter()
        self._nodes.pop().close()
        self._await_the_start()
        return time.perf_counter() - began

    def close(self) -> None:
        for node in self._nodes:
            node.close()

    def _await_the_start(self) -> None:
        self._starts.clear()
        self._loop.run()
        firsts = sorted(start.membership.first_rank for start in self._starts.values())
        assert firsts == list(range(0, len(self._nodes) * PROCS, PROCS))

    def _add_a_node(self) -> None:
        """One after the other, since a connection that says nothing for long is turned away."""
        number, round = len(self._nodes), 0

        def receive(message: protocol.FromCoordinator) -> None:
            nonlocal round
            if isinstance(message, protocol.Challenge):
                node.send(self._hello(number, message.challenge))
            elif isinstance(message, protocol.Propose):
                node.send(protocol.InRound(0, protocol.Accept(message.serial, message.views, [])))
            elif isinstance(message, protocol.Welcome | protocol.Halt):
                if isinstance(message, protocol.Welcome):
                    node.send(protocol.InRound(0, protocol.Accept(0, Views(), [])))
                    if len(self._nodes) < self._size:
                        self._add_a_node()
                node.send(protocol.InRound(round, protocol.Ready(1, [])))
            elif isinstance(message, protocol.Start):
                round, self._starts[number] = message.round, message
                if len(self._starts) == len(self._nodes):
                    self._loop.stop()

        node = Connection(
            self._loop,
            socket.create_connection(self._address),
            protocol.parse_from_coordinator,
            receive,
            sys.exit,
        )
        self._nodes.append(node)

    def _hello(self, number: int, challenge: str) -> protocol.Hello:
        return protocol.Hello(
            job="job",
            framework="torch",
            id=str(number),
            name=f"host-{number}",
            nodes=f"1:{self._size}",
            procs=PROCS,
            node_rank=None,
            counters=protocol.JobCounters(),
            has_token=True,
            proofs=Credentials(TOKEN).offer("node", challenge),
        )


def measure(size: int, rounds: int) -> tuple[list[float], float]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    coordinator = context.Process(target=coordinate, args=(size, theirs), daemon=True)
    coordinator.start()
    address, process = ours.recv(), psutil.Process(coordinator.pid)
    idle = process.memory_info().rss
    crowd = Crowd(address, size)
    times = [crowd.lose_one() * 1000 for _ in range(rounds)]
    grown = process.memory_info().rss - idle
    coordinator.kill()
    crowd.close()
    return times, grown / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print("| Nodes | Regroup | Coordinator's memory, over idle |\n| --- | --- | --- |")
    for size in arguments.sizes:
        times, memory = measure(size, arguments.rounds)
        print(f"| {size} | {spread(times, ' ms')} | {memory:.1f} MB |")


if __name__ == "__main__":
    main()
