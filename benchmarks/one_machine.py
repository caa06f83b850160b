"""Start, restart, memory and speed beside torchrun, on one machine. Prints Markdown."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import BIN, TORCHRUN_AT_ITS_BEST, WORKLOADS, Steps, launched, memory, spread

WORKERS = 4
KILLS = 2
SETTLE = 2.0
WINDOW = 4.0

TORCHRUN, FIRST, LATER = "torchrun", "first launch", "later launch"

# What is measured, in which of our launches, and its unit.
ROWS = [
    ("SIGKILL of a worker to the next step", "restart", LATER, " s"),
    ("The same, in a first launch", "restart", FIRST, " s"),
    ("Command to first step, first launch ever", "start", FIRST, " s"),
    ("Command to first step, a later launch", "start", LATER, " s"),
    ("Memory of all processes (PSS)", "memory", LATER, " MB"),
    ("The same, in a first launch", "memory", FIRST, " MB"),
    ("Steps a second", "rate", LATER, ""),
]


def measure(command: list[str], env: dict[str, str], folder: Path) -> dict[str, list[float]]:
    steps = Steps(folder / "steps")
    began = time.monotonic()
    with launched(command, {**env, "STEP_LOG": str(steps.path)}, folder / "output") as launcher:
        first, pids = steps.first_by_new_workers(WORKERS)
        time.sleep(SETTLE)
        found = {"start": [first - began], "rate": [steps.rate(WINDOW)], "restart": []}
        found["memory"] = [memory(launcher)]
        for kill in range(KILLS):
            killed = time.monotonic()
            os.kill(pids[(kill + 1) % WORKERS], signal.SIGKILL)
            first, pids = steps.first_by_new_workers(WORKERS)
            found["restart"].append(first - killed)
            time.sleep(1)
    return found


def compare(workload: str, rounds: int) -> None:
    shared = ["--nproc-per-node", str(WORKERS), "--max-restarts", str(KILLS)]
    shared.append(str(WORKLOADS / f"{workload}.py"))
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            ours = ([str(BIN / "paceline"), "run", *shared], {"PACELINE_HOME": folder})
            launches = {FIRST: ours, LATER: ours}
            theirs = {TORCHRUN: ([str(BIN / "torchrun"), *shared], TORCHRUN_AT_ITS_BEST)}
            for name, launch in (launches | theirs if round % 2 else theirs | launches).items():
                found = measure(*launch, Path(folder))
                print(workload, round, name, found, file=sys.stderr)
                for figure, values in found.items():
                    results[name][figure] += values

    print(f"\n### {workload}\n\n| | torchrun | Paceline | Ratio |\n| --- | --- | --- | --- |")
    for title, figure, launch, unit in ROWS:
        base, own = results[TORCHRUN][figure], results[launch][figure]
        ratio = statistics.median(own) / statistics.median(base)
        said = f"{1 / ratio:.1f}x shorter" if figure == "restart" else f"{ratio:.2f}x"
        print(f"| {title} | {spread(base, unit)} | {spread(own, unit)} | {said} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ddp", "hf_trainer", "lightning_fit"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        compare(workload, arguments.rounds)


if __name__ == "__main__":
    main()
