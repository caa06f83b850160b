"""The gap between steps when the first of three hosts is lost, and when a spare takes over.

The hosts are network namespaces, so this needs root, iproute2 and nftables. Prints Markdown.
"""

import argparse
import contextlib
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from elastic import GIVE_UP, LAUNCHERS, longest_gap
from harness import FRESH_STORE, WORKLOADS, Steps, family, kill_tree, launched, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import Network

SPARE = "The second is killed, and a spare stands by"
KILLED, FREEZES, CUT_OFF = (f"The first {x}" for x in ("is killed", "freezes", "is cut off"))
NAMES = "\n".join(f"10.9.0.{n + 1} host{n}" for n in range(3))
_TIME_TO_WARM_UP = 15


def measure(launcher: list[str], event: str, folder: Path) -> float:
    steps, network = Steps(folder / "steps"), Network(folder)
    env = {**FRESH_STORE, "STEP_LOG": str(steps.path), "PACELINE_HOME": str(folder)}
    env["GLOO_SOCKET_IFNAME"] = "fabric"
    command = [*launcher, "--nnodes=2" if event == SPARE else "--nnodes=2:3", "--max-restarts=9"]
    command += ["--rdzv-endpoint=host0:29400", str(WORKLOADS / "ddp.py")]
    with contextlib.ExitStack() as stack:
        stack.callback(network.close)
        hosts = [network.add(f"host{n}", f"10.9.0.{n + 1}", NAMES) for n in range(3)]
        nodes = []
        for world, host in enumerate(hosts, 1):
            began = time.monotonic()
            node = launched([*host.enter, *command], env, folder / "output")
            nodes.append(stack.enter_context(node))
            if world == 3 and event == SPARE:
                time.sleep(_TIME_TO_WARM_UP)
            elif world > 1 and longest_gap(steps, world, began) == float("inf"):
                raise TimeoutError((folder / "output").read_text())
        time.sleep(2)
        began = time.monotonic()
        if event == CUT_OFF:
            hosts[0].cut_off()
        elif event == FREEZES:
            for process in family(nodes[0]):
                process.send_signal(signal.SIGSTOP)
        else:
            kill_tree(nodes[event == SPARE])
        return longest_gap(steps, 2, began)


def cell(gaps: list[float]) -> str:
    if statistics.median(gaps) == float("inf"):
        return f"no step in {GIVE_UP} s"
    return spread(gaps, " s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for event in (SPARE, KILLED, FREEZES, CUT_OFF):
        for _ in range(rounds):
            for name, launcher in LAUNCHERS.items():
                if float("inf") in results[event][name]:
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    results[event][name].append(measure(launcher, event, Path(folder)))
                print(event, name, results[event][name][-1], file=sys.stderr)
    print("| Longest gap between steps | torchrun | Paceline |\n| --- | --- | --- |")
    for event, gaps in results.items():
        print(f"| {event} | {' | '.join(cell(gaps[name]) for name in LAUNCHERS)} |")


if __name__ == "__main__":
    main()
