"""The longest gap between steps when a node joins, is killed or freezes. Prints Markdown."""

import argparse
import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, family, kill_tree, launched, spread
from paceline.agent.system.network import free_port

TUNED = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
LAUNCHERS = {
    "torchrun": [str(BIN / "torchrun"), "--rdzv-backend=c10d", f"--rdzv-conf={TUNED}"],
    "paceline": [str(BIN / "paceline"), "torchrun", "--rdzv-backend=c10d"],
}
GIVE_UP = 60
JOINS, KILLED, FREEZES = "A third node joins", "One of three is killed", "One of two freezes"


def longest_gap(steps: Steps, world: int, since: float) -> float:
    """The longest time with no step by anyone, until `world` new workers are well under way."""
    while time.monotonic() < since + GIVE_UP:
        time.sleep(0.5)
        steps.refresh()
        pids = {pid for _, pid, moment in steps.seen if moment > time.monotonic() - 1}
        old = {pid for _, pid, moment in steps.seen if moment < since}
        if len(pids) == world and not pids & old:
            times = sorted(moment for *_, moment in steps.seen if moment > since - 1)
            return max(b - a for a, b in itertools.pairwise(times))
    return float("inf")


def measure(launcher: list[str], folder: Path, freeze: bool) -> dict[str, float]:
    steps = Steps(folder / "steps")
    env = {**FRESH_STORE, "STEP_LOG": str(steps.path), "PACELINE_HOME": str(folder)}
    command = [*launcher, "--nnodes=1:3", "--max-restarts=9"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", str(WORKLOADS / "ddp.py")]
    with contextlib.ExitStack() as stack:
        nodes: list[psutil.Popen] = []
        for world in (1, 2, 3):
            began = time.monotonic()
            nodes.append(stack.enter_context(launched(command, env, folder / "output")))
            gaps = {JOINS: longest_gap(steps, world, began)}
            time.sleep(2)
        began = time.monotonic()
        kill_tree(nodes[2])
        gaps[KILLED] = longest_gap(steps, 2, began)
        if freeze:
            time.sleep(2)
            began = time.monotonic()
            for process in family(nodes[1]):
                process.send_signal(signal.SIGSTOP)
            gaps[FREEZES] = longest_gap(steps, 1, began)
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round in range(rounds):
        for name, launcher in LAUNCHERS.items():
            with tempfile.TemporaryDirectory() as folder:
                gaps = measure(launcher, Path(folder), freeze=round == 0)
            print(round, name, gaps, file=sys.stderr)
            for event, gap in gaps.items():
                results[event][name].append(gap)
    print("| Longest gap between steps | torchrun | Paceline | Ratio |\n| --- | --- | --- | --- |")
    for event, gaps in results.items():
        theirs, ours = (statistics.median(gaps[name]) for name in LAUNCHERS)
        if theirs == float("inf"):
            print(f"| {event} | no step in {GIVE_UP} s | {spread(gaps['paceline'], ' s')} | |")
        else:
            both = " | ".join(spread(gaps[name], " s") for name in LAUNCHERS)
            print(f"| {event} | {both} | {theirs / ours:.1f}x shorter |")


if __name__ == "__main__":
    main()
